// Chooses a path. A float32 cell whose matrices fit in a cluster runs in one persistent kernel.
#include <algorithm>
#include <limits>

#include "operators/recurrent/engine/cuda/paths.h"
#include "platform/cuda/primitives.h"

namespace lodflow::recurrent {
namespace {

// A Segment counts in 32 bits.
bool FitsSegments(const Job& job) {
  constexpr int64_t kMaxSequences = 1 << 20;
  return job.lod.NumRows() < std::numeric_limits<int>::max() &&
         std::ssize(job.lod.last()) < kMaxSequences;
}

// With very many rows at each step, cuBLAS's GEMMs outweigh its launches. And few clusters of
// more than eight blocks are resident, which leaves much of the GPU idle.
bool SuitsClusters(const Job& job, const Sequences& sequences) {
  const int64_t max_rows_per_step = job.stages[0].units <= 8 * kWarp ? 1024 : 40;
  return job.lod.NumRows() <= max_rows_per_step * sequences[0].length && job.narrow_tensors == 0;
}

bool SuitsTensorCores(const DeviceContext& device, const Job& job) {
  return job.type == DataType::kFloat32 && job.precision.operand <= OperandType::kBFloat16x3 &&
         job.code->is_square && job.Weights() > 0 && cuda::ArchitectureOf(device) >= 90;
}

bool Alike(const Job& a, const Job& b) {
  const auto units = &StageData::units;
  return a.code->kernels == b.code->kernels && a.precision == b.precision &&
         std::ranges::equal(a.stages, b.stages, {}, units, units) && a.lod == b.lod &&
         a.time_major == b.time_major && a.narrow_tensors == b.narrow_tensors;
}

void RunAlike(DeviceContext& device, std::span<const Job> jobs, const Sequences& sequences) {
  const Job& job = jobs[0];
  if (FitsSegments(job)) {
    const int64_t on_clusters =
        SuitsClusters(job, sequences) ? CyclesOnClusters(device, jobs, sequences) : 0;
    const int64_t rival = on_clusters > 0 ? on_clusters : CyclesInWorkspace(jobs, sequences);
    if (SuitsTensorCores(device, job) && RunOnTensorCores(device, jobs, sequences, rival)) return;
    if (on_clusters > 0) return RunOnClusters(device, jobs, sequences);
  }
  RunInWorkspace(device, jobs, sequences);
}

}  // namespace

void RunOnGpu(DeviceContext& device, std::span<const Job> jobs) {
  while (!jobs.empty()) {
    const auto alike = jobs.first(jobs.size() >= kMaxJobs && Alike(jobs[0], jobs[1]) ? 2 : 1);
    jobs = jobs.subspan(alike.size());
    const Sequences sequences = SortedSequences(alike[0]);
    if (!sequences.empty()) RunAlike(device, alike, sequences);
  }
}

}  // namespace lodflow::recurrent
