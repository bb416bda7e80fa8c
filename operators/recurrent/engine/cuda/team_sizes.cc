#include "operators/recurrent/engine/cuda/team_sizes.h"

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

Teams TileTeams(const DeviceContext& device, const Job& job) {
  Teams teams = {.kernel = job.code->grid_kernels[device.tf32],
                 .shared_bytes = kTileFloats * sizeof(float)};
  for (int s = 0; s < job.StageCount(); ++s) {
    if (job.code->stages[s].mix != CrossUnitOp::kProduct) continue;
    const int64_t parts = DivideUp(job.OperandWidth(s), TileDepth(job.code->stages[s]));
    teams.blocks = std::max(teams.blocks, parts * DivideUp(job.SumsWidth(s), kTileColumns));
    teams.sums_pitch = std::max(teams.sums_pitch, parts * job.SumsWidth(s));
  }
  teams.capacity = CapacityFor(teams.kernel, device.place().device).blocks / teams.blocks;
  return teams;
}

// A block takes a second octet only if more of the jobs can then run at once.
Teams ColumnTeams(const DeviceContext& device, const Job& job, int64_t jobs) {
  const Capacity capacity = CapacityFor(job.code->column_kernel, device.place().device);
  Teams best;
  for (const int octets : {1, 2}) {
    Teams teams = {.kernel = job.code->column_kernel,
                   .blocks = DivideUp(job.stages[0].units, octets * kOctet),
                   .octets = octets};
    int64_t floats = kStepWarps * kWarp;
    for (int s = 0; s < job.StageCount(); ++s) {
      const int64_t depth = ColumnDepth(static_cast<int>(job.OperandWidth(s)));
      teams.sums_pitch = std::max(teams.sums_pitch, depth);
      floats += job.code->stages[s].sums * octets * kOctet * (depth + 4);
    }
    teams.shared_bytes = (floats + kColumnRows * teams.sums_pitch) * sizeof(float);
    teams.capacity = std::min(capacity.blocks / teams.blocks, jobs);
    if (teams.shared_bytes <= capacity.shared_bytes && teams.capacity > best.capacity) best = teams;
  }
  return best;
}

}  // namespace lodflow::recurrent
