// Chooses a shape for mma_kernel.h, and launches it. Costs are in cycles, as measured on an H200.
#include <algorithm>
#include <optional>

#include "operators/recurrent/engine/cuda/mma_layout.h"
#include "operators/recurrent/engine/cuda/paths.h"
#include "operators/recurrent/engine/packing.h"

namespace lodflow::recurrent {
namespace {

// Each shape is compiled when it is first chosen, so there are few.
constexpr std::array kBlockUnits = {32, 48, 64};
constexpr int kMaxTiles = 4;
// For both sides of one, during which their clusters stand still.
constexpr int64_t kHandoverCycles = 5000;

struct Plan {
  MmaLayout layout;
  int clusters;  // For each job.
  bool wraps;
  int64_t cycles;
};

// The kernel has no TF32. float16 has as many digits, but not the range.
Precision PrecisionFor(const Job& job) {
  return job.precision.RoundsTo16Bits() ? job.precision
                                        : Precision{.operand = OperandType::kBFloat16x3};
}

// The tiles take turns, and each one's exchange overlaps with the work of the others.
int64_t StepCycles(const MmaLayout& layout, const Job& job) {
  int64_t cycles = 0;
  for (int s = 0; s < job.StageCount(); ++s) {
    const MmaLayout::Gemm& gemm = layout.gemms[s];
    const int64_t fragments = int64_t{gemm.down} * gemm.across;
    const int64_t multiplying = 16 * fragments * (layout.parts > 1 ? 6 : 1);
    const int64_t reading =
        32 * (fragments * layout.parts - gemm.in_registers) + 16 * gemm.across * layout.parts;
    const int64_t work = std::max(multiplying, reading) +
                         (400 + 300 * layout.lane_units) / job.StageCount() +
                         (fragments > 0 ? 150 : 0);
    const int64_t sending = gemm.received_bytes / 12;
    const int64_t latency = job.code->stages[s].op != CrossUnitOp::kNone ? 300 + sending : 0;
    // The warps that scatter sums wait for them to leave.
    const int64_t turn = layout.scatters ? work + sending : std::max(work, sending);
    cycles += std::max(layout.tiles * turn, work + latency);
  }
  return cycles;
}

std::optional<Plan> BestPlan(const DeviceContext& device, std::span<const Job> jobs,
                             const Sequences& sequences) {
  const Job& job = jobs[0];
  std::array<Stage, kMaxStages> stages;
  std::ranges::copy(job.code->stages, stages.begin());
  const int parts = PrecisionFor(job).Rounds() ? 1 : 3;
  std::optional<Plan> best;
  for (const int block_units : kBlockUnits) {
    const int64_t blocks = DivideUp(job.stages[0].units, block_units);
    if (blocks < 2 || blocks > kMaxMmaBlocks) continue;
    const ClusterCapacity capacity = CapacityOfClusters(device.place().device, blocks);
    const int64_t resident = capacity.clusters / std::ssize(jobs);
    for (int tiles = 1; resident > 0 && tiles <= kMaxTiles; ++tiles) {
      const MmaLayout layout(
          {job.stages[0].units, block_units, tiles, parts, job.code->is_gradient}, stages.data(),
          job.StageCount(), job.code->states());
      if (!layout.fits_registers || layout.bytes > capacity.shared_bytes) break;
      const int packs = kMmaWarps * tiles;
      const int64_t enough = DivideUp(std::ssize(sequences), packs);
      const auto clusters = static_cast<int>(std::min(resident, enough));
      const int64_t rows = job.lod.NumRows(), all = int64_t{clusters} * packs,
                    step = StepCycles(layout, job);
      const int64_t whole = step * StepsOf(sequences, rows, all);
      const int64_t wrapped = step * WrappedSteps(sequences, rows, all) + kHandoverCycles * packs;
      const int64_t cycles = std::min(whole, wrapped);
      if (!best || cycles < best->cycles) best = {layout, clusters, wrapped < whole, cycles};
      if (enough <= resident) break;
    }
  }
  return best;
}

PooledVector<Piece> WholePieces(const Sequences& sequences, int packs) {
  PooledVector<Piece> pieces;
  for (const Segment& segment : PackSequences(sequences, packs, 1))
    pieces.push_back({segment, 0, segment.length});
  return pieces;
}

void Run(DeviceContext& device, std::span<const Job> jobs, const Sequences& sequences,
         const Plan& plan) {
  const MmaLayout& layout = plan.layout;
  const void* kernel = RuntimeKernel(device, jobs,
                                     {.path = KernelPath::kMma,
                                      .precision = PrecisionFor(jobs[0]),
                                      .block_units = layout.block_units,
                                      .tiles = layout.tiles});
  const Job& job = jobs[0];
  const int packs = plan.clusters * kMmaWarps * layout.tiles;
  const PooledVector<Piece> pieces = plan.wraps ? WrapSequences(sequences, job.lod.NumRows(), packs)
                                                : WholePieces(sequences, packs);
  MmaLaunch launch = {};
  std::ranges::copy(jobs, launch.jobs);
  Buffer uploaded, handovers;
  if (pieces.size() <= kFewPieces) {
    std::ranges::copy(pieces, launch.few_pieces);
  } else {
    uploaded = Upload(device, pieces);
    launch.pieces = uploaded.data<Piece>();
  }
  if (plan.wraps) {
    const int64_t count = packs * std::ssize(jobs) * layout.blocks;
    const int64_t values =
        (job.code->states() + job.code->stages[0].operands) * layout.lane_units * kWarp;
    handovers = device.allocator().Allocate(count * (1 + values) * sizeof(float));
    launch.handed_over = handovers.data<unsigned>();
    launch.handover_values = handovers.data<float>() + count;
    device.Zero(launch.handed_over, count * sizeof(unsigned));
  }
  cudaLaunchAttribute cluster = {.id = cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {static_cast<unsigned>(layout.blocks), 1, 1};
  Launch(
      {dim3(plan.clusters * layout.blocks, jobs.size()), dim3(kMmaWarps * kWarp),
       static_cast<size_t>(layout.bytes), static_cast<cudaStream_t>(device.stream()), &cluster, 1},
      kernel, &launch);
}

}  // namespace

bool RunOnTensorCores(DeviceContext& device, std::span<const Job> jobs, const Sequences& sequences,
                      int64_t rival_cycles) {
  const std::optional<Plan> plan = BestPlan(device, jobs, sequences);
  // The kernel takes longer to start, and seconds to compile.
  constexpr int64_t kLeastGain = 30'000;
  if (!plan || plan->cycles + kLeastGain > rival_cycles) return false;
  Run(device, jobs, sequences, *plan);
  return true;
}

}  // namespace lodflow::recurrent
