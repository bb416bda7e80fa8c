// Runs jobs whose state is in a Workspace. As sequences end, the steps pass from one kernel to the
// next: step_kernel.h after cuBLAS while many rows run, then grid_kernel.h, and column_kernel.h for
// the last few rows. The first can do any step of any cell.
#include <algorithm>

#include "operators/recurrent/engine/cuda/block_groups.h"
#include "operators/recurrent/engine/cuda/paths.h"

namespace lodflow::recurrent {
namespace {

constexpr int kThreads = kStepWarps * kWarp;

class Stepper {
 public:
  Stepper(DeviceContext& device, std::span<const Job> jobs, const Sequences& sequences)
      : device_(device),
        jobs_(jobs),
        job_(jobs[0]),
        sequences_(sequences),
        workspace_(device, jobs, sequences),
        list_(Upload(device, sequences)) {}

  void Run() {
    const int64_t steps = sequences_[0].length;
    const BlockGroups tiles = GridGroups(device_, jobs_, steps);
    const BlockGroups columns = ColumnGroups(device_, job_, std::ssize(jobs_));
    // A change of kernel costs about as much as the column kernel saves in this many steps.
    constexpr int64_t kWorthAChange = 6;
    int64_t few = columns ? StepsWithMoreThan(MaxColumnRows(tiles, columns)) : steps;
    if (few > 0 && steps - few < kWorthAChange) few = steps;
    const int64_t many = tiles ? std::min(StepsWithMoreThan(MaxGridRows(tiles)), few) : few;
    RunEach({0, many});
    RunInOne(tiles, {many, few});
    RunInOne(columns, {few, steps});
    workspace_.Finish();
  }

 private:
  int64_t StepsWithMoreThan(int64_t rows) const {
    return rows < std::ssize(sequences_) ? sequences_[rows].length : 0;
  }
  int64_t RunningAt(int64_t step) const {
    return std::ranges::lower_bound(sequences_, step, std::greater<>(), &Sequence::length) -
           sequences_.begin();
  }

  // Beyond this, cuBLAS's better GEMMs outweigh its launches. Large ones do so sooner.
  int64_t MaxGridRows(const BlockGroups& tiles) const {
    constexpr int64_t kLargeMatrix = 1 << 19;
    const int64_t weights = tiles.blocks * kTileColumns * TileDepth(job_.code->stages[0]);
    return weights > kLargeMatrix && !tiles.on_tensor_cores ? 256 : 1024;
  }

  // The column kernel is ahead for longer if it alone can run both jobs at once.
  int64_t MaxColumnRows(const BlockGroups& tiles, const BlockGroups& columns) const {
    return kMaxColumnRows / (columns.capacity > tiles.capacity ? 1 : 2) /
           (tiles.on_tensor_cores ? 2 : 1);
  }

  SteppedJob Stepped(int64_t j, void* sums, int64_t sums_pitch) const {
    const int64_t first = j * std::ssize(sequences_);
    SteppedJob stepped = {jobs_[j],
                          list_.data<Sequence>(),
                          workspace_.State(first),
                          {},
                          workspace_.pitch(),
                          workspace_.units(),
                          sums,
                          sums_pitch};
    for (int s = 0; s < job_.StageCount(); ++s) stepped.operands[s] = workspace_.Operand(s, first);
    return stepped;
  }

  cudaStream_t Stream() const { return static_cast<cudaStream_t>(device_.stream()); }

  void RunEach(Range steps) const {
    if (steps.size() == 0) return;
    const int64_t bytes = std::ssize(sequences_) * workspace_.sums_width() * SizeOf(job_.type);
    const Buffer sums = device_.allocator().Allocate(std::ssize(jobs_) * bytes);
    const PooledVector<Buffer> matrices = StackMatrices();
    const void* kernel = job_.narrow_tensors != 0
                             ? RuntimeKernel(device_, jobs_, {KernelPath::kStep, job_.precision})
                             : job_.Kernel(KernelPath::kStep);
    StepLaunch launch = {};
    for (int64_t j = 0; j < std::ssize(jobs_); ++j) launch.jobs[j] = Stepped(j, nullptr, 0);
    for (launch.step = steps.begin; launch.step < steps.end; ++launch.step) {
      launch.running = RunningAt(launch.step);
      for (launch.stage = 0; launch.stage < job_.StageCount(); ++launch.stage) {
        launch.splits = workspace_.Multiplies(launch.stage, launch.step) ? 1 : 0;
        for (int64_t j = 0; j < std::ssize(jobs_); ++j) {
          launch.jobs[j].sums = sums.data() + j * bytes;
          launch.jobs[j].sums_pitch = job_.SumsWidth(launch.stage);
        }
        if (launch.splits > 0) Multiply(launch, matrices[launch.stage]);
        const dim3 grid(DivideUp(launch.running, kStepWarps),
                        DivideUp(job_.stages[launch.stage].units, kWarpUnits), jobs_.size());
        Launch({grid, dim3(kThreads), 0, Stream()}, kernel, &launch);
      }
    }
  }

  // The GEMMs of two jobs are one batched call, which fills the GPU better. Its matrices must be
  // a fixed distance apart: cuBLAS repeats its bits only for equal calls, so addresses must not
  // decide the call.
  PooledVector<Buffer> StackMatrices() const {
    PooledVector<Buffer> stacks(job_.StageCount());
    for (int s = 0; jobs_.size() > 1 && s < job_.StageCount(); ++s) {
      if (job_.code->stages[s].op != CrossUnitOp::kGemm) continue;
      const Product shape = job_.GemmOf(s);
      const int64_t rows = shape.transpose_b ? shape.n : shape.k;
      const int64_t row_bytes = (shape.transpose_b ? shape.k : shape.n) * SizeOf(job_.type);
      stacks[s] = device_.allocator().Allocate(std::ssize(jobs_) * rows * row_bytes);
      for (int64_t j = 0; j < std::ssize(jobs_); ++j) {
        const Product own = jobs_[j].GemmOf(s).WithPitches();
        device_.CopyStrided({stacks[s].data() + j * rows * row_bytes, row_bytes,
                             static_cast<const std::byte*>(own.b), own.b_pitch * SizeOf(job_.type),
                             row_bytes, rows});
      }
    }
    return stacks;
  }

  void Multiply(const StepLaunch& launch, const Buffer& matrices) const {
    Product gemm = workspace_.GemmOf(launch.stage, {0, launch.running}, launch.jobs[0].sums);
    if (matrices) {
      const int64_t sequences = std::ssize(sequences_);
      gemm.b = matrices.data();
      gemm.b_pitch = 0;
      gemm.batch = {std::ssize(jobs_), sequences * workspace_.pitch(), gemm.k * gemm.n,
                    sequences * workspace_.sums_width()};
    }
    device_.Multiply(gemm);
  }

  void RunInOne(const BlockGroups& groups, Range steps) const {
    if (steps.size() == 0) return;
    const int64_t running = RunningAt(steps.begin);
    const int64_t at_once = std::min(groups.capacity, std::ssize(jobs_));
    const int64_t each = std::min(groups.capacity / at_once, running);
    const int64_t floats = (groups.unit_groups > 0 ? 2 : 1) * running * groups.sums_pitch;
    const Buffer sums = device_.allocator().Allocate(at_once * floats * sizeof(float));
    const int64_t counter_bytes = std::ssize(jobs_) * each * kCounterPitch * sizeof(unsigned);
    const Buffer counters = device_.allocator().Allocate(counter_bytes);
    device_.Zero(counters.data(), counter_bytes);
    cudaLaunchAttribute cooperative = {.id = cudaLaunchAttributeCooperative};
    cooperative.val.cooperative = 1;
    for (int64_t first = 0; first < std::ssize(jobs_); first += at_once) {
      GridLaunch launch = {.first_step = steps.begin,
                           .end_step = steps.end,
                           .sequences = static_cast<int>(running),
                           .unit_groups = groups.unit_groups,
                           .counters = counters.data<unsigned>() + first * each * kCounterPitch};
      for (int64_t j = 0; j < at_once; ++j) {
        launch.jobs[j] = Stepped(first + j, sums.data<float>() + j * floats, groups.sums_pitch);
      }
      Launch({dim3(groups.blocks, each, at_once), dim3(kThreads),
              static_cast<size_t>(groups.shared_bytes), Stream(), &cooperative, 1},
             groups.kernel, &launch);
    }
  }

  DeviceContext& device_;
  std::span<const Job> jobs_;
  const Job& job_;
  const Sequences& sequences_;
  const Workspace workspace_;
  const Buffer list_;
};

}  // namespace

int64_t CyclesInWorkspace(std::span<const Job> jobs, const Sequences& sequences) {
  const Job& job = jobs[0];
  const int64_t per_cycle =
      job.precision.RoundsTo16Bits() ? 48'000 : (job.precision.Rounds() ? 30'000 : 18'000);
  const int64_t gemms = std::ranges::count(job.code->stages, CrossUnitOp::kGemm, &Stage::op);
  return (job.StageCount() + gemms) * 3500 * sequences[0].length +
         std::ssize(jobs) * job.lod.NumRows() *
             (job.Weights() / per_cycle + job.stages[0].units / 32);
}

void RunInWorkspace(DeviceContext& device, std::span<const Job> jobs, const Sequences& sequences) {
  Stepper(device, jobs, sequences).Run();
}

}  // namespace lodflow::recurrent
