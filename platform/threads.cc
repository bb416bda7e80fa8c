#include "platform/threads.h"

#include <omp.h>

#include <algorithm>

namespace lodflow {

int DefaultThreads() { return omp_get_max_threads(); }

void detail::RunOnThreads(int threads, int64_t count, int64_t parts, RangeFunction run,
                          const void* work) {
  // Small work leaves threads idle instead of asking for fewer: OpenMP allocates a new team
  // whenever the size changes.
#pragma omp parallel num_threads(threads)
  {
    const int64_t used = std::min({parts, count, int64_t{omp_get_num_threads()}});
    const int64_t part = omp_get_thread_num();
    if (part < used) run(work, count * part / used, count * (part + 1) / used);
  }
}

}  // namespace lodflow
