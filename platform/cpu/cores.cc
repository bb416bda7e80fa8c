#include "platform/cpu/cores.h"

#include <dlfcn.h>
#include <link.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <set>
#include <string>

#include "platform/cpu/threads.h"
#include "platform/support/cgroup.h"

namespace lodflow {
namespace {

// Linux is built for up to 8,192 cores, and refuses a smaller mask than it needs.
using Mask = std::array<cpu_set_t, 8192 / CPU_SETSIZE>;

// Wheels bring copies of their own, under names such as libgomp-a34b3233.so.1.
std::vector<std::string> LoadedOpenMpRuntimes() {
  std::vector<std::string> paths;
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t /*size*/, void* found) {
        if (std::string_view(library->dlpi_name).find("/libgomp") != std::string_view::npos) {
          static_cast<std::vector<std::string>*>(found)->emplace_back(library->dlpi_name);
        }
        return 0;
      },
      &paths);
  return paths;
}

// Under OMP_PROC_BIND or OMP_PLACES, GNU's OpenMP runtime binds the thread that loads it to one
// core, as when PyTorch is imported. Its places still tell which cores the process was given.
void AddPlacesOf(const std::string& runtime, std::set<int64_t>& cores) {
  void* library = dlopen(runtime.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (library == nullptr) return;
  const auto places = reinterpret_cast<int (*)()>(dlsym(library, "omp_get_num_places"));
  const auto size = reinterpret_cast<int (*)(int)>(dlsym(library, "omp_get_place_num_procs"));
  const auto list = reinterpret_cast<void (*)(int, int*)>(dlsym(library, "omp_get_place_proc_ids"));
  for (int place = 0; places != nullptr && place < places(); ++place) {
    std::vector<int> members(size(place));
    list(place, members.data());
    cores.insert(members.begin(), members.end());
  }
  dlclose(library);
}

// The variable may be a list, with a number for each level of nesting.
int RequestedThreads() {
  const char* text = std::getenv("OMP_NUM_THREADS");
  return static_cast<int>(
      std::clamp<int64_t>(text != nullptr ? std::strtol(text, nullptr, 10) : 0, 0, 1024));
}

}  // namespace

std::vector<int64_t> UsableCores() {
  Mask mask = {};
  sched_getaffinity(0, sizeof mask, mask.data());
  std::set<int64_t> cores;
  for (size_t core = 0; core < 8 * sizeof mask; ++core) {
    if (CPU_ISSET_S(core, sizeof mask, mask.data())) cores.insert(static_cast<int64_t>(core));
  }
  for (const std::string& runtime : LoadedOpenMpRuntimes()) AddPlacesOf(runtime, cores);
  return {cores.begin(), cores.end()};
}

void RunOnCores(std::span<const int64_t> cores) {
  Mask mask = {};
  for (const int64_t core : cores) CPU_SET_S(core, sizeof mask, mask.data());
  sched_setaffinity(0, sizeof mask, mask.data());
}

int ThreadsFor(double cores, int processes) {
  static const std::optional<double> quota = ReadCgroupLimits().cores;
  if (quota) cores = std::min(cores, *quota / processes);
  const int threads = std::max(1, static_cast<int>(cores + 0.01));
  return RequestedThreads() > 0 ? std::min(threads, RequestedThreads()) : threads;
}

int DefaultThreads() {
  const int requested = RequestedThreads();
  return requested > 0 ? requested : ThreadsFor(static_cast<double>(UsableCores().size()), 1);
}

}  // namespace lodflow
