#include "operators/recurrent/engine/cuda/block_groups.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "operators/recurrent/engine/cell_source.h"
#include "operators/recurrent/engine/cuda/mma_layout.h"
#include "operators/recurrent/engine/cuda/paths.h"

namespace lodflow::recurrent {
namespace {

// What a kernel can have of a GPU.
struct Capacity {
  int blocks = 0;
  int shared_bytes = 0;
};

Capacity CapacityFor(const void* kernel, int device) {
  if (kernel == nullptr) return {};
  static std::mutex mutex;
  static auto& known = *new std::map<std::pair<int, const void*>, Capacity>;
  const std::lock_guard lock(mutex);
  if (const auto found = known.find({device, kernel}); found != known.end()) return found->second;
  const auto ask = [&](cudaDeviceAttr attribute) {
    int value = 0;
    CheckCuda(cudaDeviceGetAttribute(&value, attribute, device), "describe the GPU");
    return value;
  };
  Capacity capacity;
  if (ask(cudaDevAttrCooperativeLaunch) != 0 && ArchitectureOf(kernel, device) >= 80) {
    capacity = {ask(cudaDevAttrMultiProcessorCount), ask(cudaDevAttrMaxSharedMemoryPerBlockOptin)};
    CheckCuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                   capacity.shared_bytes),
              "give a kernel shared memory");
  }
  return known[{device, kernel}] = capacity;
}

// The 16-bit parts of the grid kernel's operands, or 0. They pay only with enough rows in a step,
// and with enough in all to be worth compiling a kernel.
int PartsFor(const DeviceContext& device, const Job& job, int64_t steps) {
  if (job.narrow_tensors != 0) return 1;
  const int64_t rows = job.lod.NumRows();
  if (rows < 12 * steps || rows * job.Weights() < int64_t{1} << 29) return 0;
  if (job.precision.RoundsTo16Bits()) return 1;
  return job.precision.operand == OperandType::kBFloat16x3 && cuda::IsHopper(device) ? 3 : 0;
}

}  // namespace

BlockGroups GridGroups(const DeviceContext& device, std::span<const Job> jobs, int64_t steps) {
  const Job& job = jobs[0];
  const bool possible = SuitsGrid(*job.code) && cuda::ArchitectureOf(device) >= 80;
  const int parts = possible ? PartsFor(device, job, steps) : 0;
  BlockGroups groups = {.shared_bytes = StagingBytes(parts),
                        .on_tensor_cores = parts > 0 || job.precision.Rounds()};
  for (int s = 0; s < job.StageCount(); ++s) {
    if (job.code->stages[s].op != CrossUnitOp::kGemm) continue;
    const int depth = TileDepth(job.code->stages[s]);
    const int64_t splits = DivideUp(job.OperandWidth(s), depth);
    groups.blocks =
        std::max(groups.blocks, splits * DivideUp(job.SumsWidth(s), TileColumns(parts)));
    groups.sums_pitch = std::max(groups.sums_pitch, splits * job.SumsWidth(s));
    groups.shared_bytes += SpilledBytes(parts, depth);
  }
  // Any kernel tells how many multiprocessors there are, before one is compiled in vain.
  if (parts > 0 &&
      groups.blocks > CapacityFor(job.Kernel(KernelPath::kStep), device.place().device).blocks)
    return {};
  groups.kernel = parts > 0 ? RuntimeKernel(device, jobs, {KernelPath::kGrid, job.precision})
                            : job.Kernel(KernelPath::kGrid);
  groups.capacity = CapacityFor(groups.kernel, device.place().device).blocks / groups.blocks;
  return groups;
}

// A block takes a second unit group only if more of the jobs can then run at once.
BlockGroups ColumnGroups(const DeviceContext& device, const Job& job, int64_t jobs) {
  const void* kernel = job.narrow_tensors == 0 ? job.Kernel(KernelPath::kColumn) : nullptr;
  const Capacity capacity = CapacityFor(kernel, device.place().device);
  BlockGroups best;
  for (const int unit_groups : {1, 2}) {
    BlockGroups groups = {.kernel = kernel,
                          .blocks = DivideUp(job.stages[0].units, unit_groups * kUnitGroup),
                          .unit_groups = unit_groups};
    int64_t floats = kStepWarps * kWarp;
    for (int s = 0; s < job.StageCount(); ++s) {
      const int64_t depth = ColumnDepth(static_cast<int>(job.OperandWidth(s)));
      groups.sums_pitch = std::max(groups.sums_pitch, depth);
      floats += job.code->stages[s].sums * unit_groups * kUnitGroup * (depth + 4);
    }
    groups.shared_bytes = (floats + kColumnRows * groups.sums_pitch) * sizeof(float);
    groups.capacity = std::min(capacity.blocks / groups.blocks, jobs);
    if (groups.shared_bytes <= capacity.shared_bytes && groups.capacity > best.capacity)
      best = groups;
  }
  return best;
}

}  // namespace lodflow::recurrent
