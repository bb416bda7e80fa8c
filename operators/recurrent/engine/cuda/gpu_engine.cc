// Chooses a path. A float32 cell whose matrices fit in the registers of a cluster runs in one
// persistent kernel.
#include <algorithm>
#include <limits>

#include "operators/recurrent/engine/cuda/paths.h"

namespace lodflow::recurrent {
namespace {

// With very many rows at each step, cuBLAS's GEMMs outweigh its launches. And few clusters of
// more than eight blocks are resident, which leaves much of the GPU idle.
bool SuitsClusters(const Job& job, const Sequences& sequences) {
  constexpr int64_t kMaxSequences = 1 << 20;
  const int64_t max_rows_per_step = job.stages[0].units <= 8 * kWarp ? 1024 : 40;
  const int64_t rows = job.lod.NumRows();
  return rows <= max_rows_per_step * sequences[0].length &&
         rows < std::numeric_limits<int>::max() && std::ssize(job.lod.last()) < kMaxSequences;
}

bool Alike(const Job& a, const Job& b) {
  const auto units = &StageData::units;
  return a.code->kernels == b.code->kernels && a.precision == b.precision &&
         std::ranges::equal(a.stages, b.stages, {}, units, units) && a.lod == b.lod &&
         a.time_major == b.time_major;
}

}  // namespace

void RunOnGpu(DeviceContext& device, std::span<const Job> jobs) {
  while (!jobs.empty()) {
    const auto alike = jobs.first(jobs.size() >= kMaxJobs && Alike(jobs[0], jobs[1]) ? 2 : 1);
    jobs = jobs.subspan(alike.size());
    const Sequences sequences = SortedSequences(alike[0]);
    if (sequences.empty()) continue;
    if (SuitsClusters(alike[0], sequences) && RunOnClusters(device, alike, sequences)) continue;
    RunInWorkspace(device, alike, sequences);
  }
}

}  // namespace lodflow::recurrent
