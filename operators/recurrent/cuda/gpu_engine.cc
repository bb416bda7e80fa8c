// Chooses a path. A float32 cell whose matrices fit in the registers of a cluster, or else in those
// of the GPU, runs in one launch. Any other takes a product and a kernel for each stage of each
// step.
#include <algorithm>
#include <limits>

#include "operators/recurrent/cuda/paths.h"

namespace lodflow::recurrent {
namespace {

// With very many rows at each step, cuBLAS's products outweigh its launches.
bool SuitsOneLaunch(const Job& job, const Sequences& sequences) {
  constexpr int64_t kMostRowsPerStep = 1024;
  constexpr int64_t kMostSequences = 1 << 20;
  const int64_t rows = job.lod.NumRows();
  return job.type == DataType::kFloat32 && rows <= kMostRowsPerStep * sequences[0].length &&
         rows < std::numeric_limits<int>::max() && std::ssize(job.lod.last()) < kMostSequences;
}

// Few clusters of more than eight blocks are resident, which leaves much of the GPU idle.
bool SuitsClusters(const Job& job, const Sequences& sequences) {
  constexpr int64_t kMostRowsPerStep = 40;
  return job.stages[0].units <= 8 * kWarp ||
         job.lod.NumRows() <= kMostRowsPerStep * sequences[0].length;
}

bool Alike(const Job& a, const Job& b) {
  return a.code->step_kernels == b.code->step_kernels && a.type == b.type &&
         a.stages[0].units == b.stages[0].units && a.lod == b.lod;
}

}  // namespace

void RunOnGpu(DeviceContext& device, std::span<const Job> jobs) {
  while (!jobs.empty()) {
    const Sequences sequences = SortedSequences(jobs[0]);
    size_t done = sequences.empty() ? 1 : 0;
    if (done == 0 && SuitsOneLaunch(jobs[0], sequences)) {
      const auto alike = jobs.first(jobs.size() >= kMostJobs && Alike(jobs[0], jobs[1]) ? 2 : 1);
      if (SuitsClusters(jobs[0], sequences)) done = RunOnClusters(device, alike, sequences);
      if (done == 0) done = RunOnGrid(device, alike, sequences);
    }
    if (done == 0) RunStepByStep(device, jobs[0], sequences);
    jobs = jobs.subspan(std::max<size_t>(done, 1));
  }
}

}  // namespace lodflow::recurrent
