#include "operators/recurrent/engine/cuda/block_groups.h"

#include <algorithm>
#include <map>
#include <mutex>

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
  if (ask(cudaDevAttrCooperativeLaunch) != 0 && ArchitectureOf(kernel) >= 80) {
    capacity = {ask(cudaDevAttrMultiProcessorCount), ask(cudaDevAttrMaxSharedMemoryPerBlockOptin)};
    CheckCuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                   capacity.shared_bytes),
              "give a kernel shared memory");
  }
  return known[{device, kernel}] = capacity;
}

}  // namespace

BlockGroups GridGroups(const DeviceContext& device, const Job& job) {
  BlockGroups groups = {.kernel = job.Kernel(KernelPath::kGrid),
                        .shared_bytes = kTileFloats * sizeof(float)};
  for (int s = 0; s < job.StageCount(); ++s) {
    if (job.code->stages[s].op != CrossUnitOp::kGemm) continue;
    const int64_t splits = DivideUp(job.OperandWidth(s), TileDepth(job.code->stages[s]));
    groups.blocks = std::max(groups.blocks, splits * DivideUp(job.SumsWidth(s), kTileColumns));
    groups.sums_pitch = std::max(groups.sums_pitch, splits * job.SumsWidth(s));
  }
  groups.capacity = CapacityFor(groups.kernel, device.place().device).blocks / groups.blocks;
  return groups;
}

// A block takes a second unit group only if more of the jobs can then run at once.
BlockGroups ColumnGroups(const DeviceContext& device, const Job& job, int64_t jobs) {
  const void* kernel = job.Kernel(KernelPath::kColumn);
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
