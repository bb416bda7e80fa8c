#include "platform/cpu/openmp.h"

#include <dlfcn.h>

#include <utility>

#include "platform/cpu/subnormals.h"

namespace lodflow {
namespace {

// GCC's interface, which the runtimes of LLVM and Intel have too.
struct OpenMp {
  template <class Function>
  static Function* Find(const char* name) {
    return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
  }
  using Parallel = void(void (*)(void*), void*, unsigned threads, unsigned flags);

  Parallel* parallel = Find<Parallel>("GOMP_parallel");
  int (*thread_number)() = Find<int()>("omp_get_thread_num");
  int (*thread_count)() = Find<int()>("omp_get_num_threads");
};

const OpenMp& TheOpenMp() {
  static const OpenMp runtime;
  return runtime;
}

thread_local bool on_openmp = false;

}  // namespace

OnOpenMpThreads::OnOpenMpThreads()
    : was_active_(std::exchange(on_openmp, TheOpenMp().parallel != nullptr)) {}

OnOpenMpThreads::~OnOpenMpThreads() { on_openmp = was_active_; }

bool OnOpenMpThreads::IsActive() { return on_openmp; }

// The region has all the threads even if there are fewer parts, since GCC's runtime would end the
// others, and start new ones for the next region.
void OnOpenMpThreads::Run(int threads, int parts, detail::RangeFunction run, const void* work) {
  auto share = [&] {
    const FlushSubnormals flush;
    const OpenMp& omp = TheOpenMp();
    for (int part = omp.thread_number(); part < parts; part += omp.thread_count())
      run(work, part, part + 1);
  };
  TheOpenMp().parallel([](void* call) { (*static_cast<decltype(share)*>(call))(); }, &share,
                       threads, 0);
}

}  // namespace lodflow
