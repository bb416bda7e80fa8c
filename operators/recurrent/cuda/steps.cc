// Launches the kernels that keep a job's state in a Workspace: grid_kernel.h and step_kernel.h.
#include <algorithm>
#include <map>
#include <mutex>

#include "operators/recurrent/cuda/paths.h"

namespace lodflow::recurrent {
namespace {

constexpr int kThreads = kStepWarps * kWarp;
constexpr size_t kTileBytes = kTileFloats * sizeof(float);

SteppedJob Stepped(const Job& job, const Workspace& workspace, const Buffer& sequences, void* sums,
                   int64_t sums_pitch) {
  SteppedJob stepped = {job,
                        sequences.data<Sequence>(),
                        workspace.State(0),
                        {},
                        workspace.pitch(),
                        workspace.units(),
                        sums,
                        sums_pitch};
  for (int s = 0; s < job.StageCount(); ++s) stepped.operands[s] = workspace.Operand(s, 0);
  return stepped;
}

// How many blocks of a grid kernel can wait for each other.
int ResidentBlocks(const void* kernel, int device) {
  static std::mutex mutex;
  static auto& known = *new std::map<std::pair<int, const void*>, int>;
  const std::lock_guard lock(mutex);
  if (const auto found = known.find({device, kernel}); found != known.end()) return found->second;
  int cooperates = 0;
  int blocks = 0;
  CheckCuda(cudaDeviceGetAttribute(&cooperates, cudaDevAttrCooperativeLaunch, device),
            "describe the GPU");
  if (cooperates != 0 && ArchitectureOf(kernel) >= 80) {
    CheckCuda(cudaDeviceGetAttribute(&blocks, cudaDevAttrMultiProcessorCount, device),
              "describe the GPU");
    CheckCuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kTileBytes),
              "give a kernel shared memory");
  }
  return known[{device, kernel}] = blocks;
}

}  // namespace

size_t RunOnGrid(DeviceContext& device, std::span<const Job> jobs, const Sequences& sequences) {
  const Job& job = jobs[0];
  const void* kernel = job.code->grid_kernels[device.tf32];
  if (kernel == nullptr) return 0;
  int64_t blocks = 1;
  int64_t sums_width = 0;
  for (int s = 0; s < job.StageCount(); ++s) {
    if (job.code->stages[s].mix != Mix::kProduct) continue;
    const int64_t parts = DivideUp(job.OperandWidth(s), TileDepth(job.code->stages[s]));
    blocks = std::max(blocks, parts * DivideUp(job.SumsWidth(s), kTileColumns));
    sums_width = std::max(sums_width, parts * job.SumsWidth(s));
  }
  const int64_t room = ResidentBlocks(kernel, device.place().device) / blocks;
  if (room == 0) return 0;
  const int64_t count = std::ssize(sequences);
  const int64_t taken = std::min(room, std::ssize(jobs));
  const int64_t teams = std::min(room / taken, count);

  const Buffer list = Upload(device, sequences);
  const Buffer sums = device.allocator().Allocate(taken * count * sums_width * sizeof(float));
  const int64_t counter_bytes = taken * teams * kCounterPitch * sizeof(unsigned);
  const Buffer counters = device.allocator().Allocate(counter_bytes);
  device.Zero(counters.data(), counter_bytes);
  GridLaunch launch = {.sequences = static_cast<int>(count), .counters = counters.data<unsigned>()};
  PooledVector<Workspace> workspaces;
  for (int64_t j = 0; j < taken; ++j) {
    launch.jobs[j] = Stepped(jobs[j], workspaces.emplace_back(device, jobs[j], sequences), list,
                             sums.data<float>() + j * count * sums_width, sums_width);
  }
  cudaLaunchAttribute together = {.id = cudaLaunchAttributeCooperative};
  together.val.cooperative = 1;
  Launch({dim3(blocks, teams, taken), dim3(kThreads), kTileBytes,
          static_cast<cudaStream_t>(device.stream()), &together, 1},
         kernel, &launch);
  for (const Workspace& workspace : workspaces) workspace.Finish();
  return taken;
}

void RunStepByStep(DeviceContext& device, const Job& job, const Sequences& sequences) {
  const Workspace workspace(device, job, sequences);
  const Buffer list = Upload(device, sequences);
  const Buffer sums = device.allocator().Allocate(std::ssize(sequences) * workspace.sums_width() *
                                                  SizeOf(job.type));
  StepLaunch launch = {Stepped(job, workspace, list, sums.data(), 0), std::ssize(sequences)};
  for (; launch.step < sequences[0].length; ++launch.step) {
    while (sequences[launch.running - 1].length <= launch.step) --launch.running;
    for (int stage = 0; stage < job.StageCount(); ++stage) {
      launch.stage = stage;
      launch.job.sums_pitch = job.SumsWidth(stage);
      launch.parts = workspace.Multiplies(stage, launch.step) ? 1 : 0;
      if (launch.parts > 0)
        device.Multiply(workspace.ProductOf(stage, {0, launch.running}, sums.data()));
      const dim3 grid(DivideUp(launch.running, kStepWarps),
                      DivideUp(job.stages[stage].units, kWarpUnits));
      Launch({grid, dim3(kThreads), 0, static_cast<cudaStream_t>(device.stream())},
             job.code->step_kernels[job.type == DataType::kFloat64], &launch);
    }
  }
  workspace.Finish();
}

}  // namespace lodflow::recurrent
