// A cell whose matrices fit in the registers of a cluster runs in one launch. Any other takes a
// product and a kernel for each stage of each step.
#include <algorithm>
#include <bit>
#include <limits>
#include <map>
#include <mutex>

#include "operators/recurrent/tracks.h"
#include "platform/cuda/check.h"

namespace lodflow::recurrent {
namespace {

int64_t DivideUp(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <class T>
Buffer Upload(DeviceContext& device, const PooledVector<T>& list) {
  const int64_t bytes = std::ssize(list) * sizeof(T);
  Buffer copy = device.allocator().Allocate(bytes);
  device.Copy(copy.data(), device.place(), list.data(), Place::Cpu(), bytes);
  return copy;
}

void Launch(const cudaLaunchConfig_t& config, const void* kernel, void* argument) {
  CheckCuda(cudaLaunchKernelExC(&config, kernel, &argument), "launch a recurrent kernel");
}

void RunStepByStep(DeviceContext& device, const Job& job, const Sequences& sequences) {
  const Workspace workspace(device, job, sequences);
  const Buffer list = Upload(device, sequences);
  const Buffer sums = device.allocator().Allocate(std::ssize(sequences) * workspace.sums_width() *
                                                  SizeOf(job.type));
  StepLaunch launch = {.job = job,
                       .sequences = list.data<Sequence>(),
                       .running = std::ssize(sequences),
                       .state = workspace.State(0),
                       .pitch = workspace.pitch(),
                       .state_units = workspace.units()};
  for (; launch.step < sequences[0].length; ++launch.step) {
    while (sequences[launch.running - 1].length <= launch.step) --launch.running;
    for (int stage = 0; stage < job.StageCount(); ++stage) {
      const bool multiplies = workspace.Multiplies(stage, launch.step);
      if (multiplies) device.Multiply(workspace.ProductOf(stage, {0, launch.running}, sums.data()));
      launch.sums = multiplies ? sums.data() : nullptr;
      launch.next = workspace.Operand(job.After(stage), 0);
      const unsigned units = job.stages[stage].units;
      const unsigned across = std::clamp<unsigned>(std::bit_ceil(units), kWarp, kStepThreads);
      const dim3 block(across, kStepThreads / across);
      const dim3 grid(DivideUp(launch.running, block.y), DivideUp(units, block.x));
      Launch({grid, block, 0, static_cast<cudaStream_t>(device.stream())},
             job.code->step_kernels[stage][job.type == DataType::kFloat64], &launch);
    }
  }
  workspace.Finish();
}

// How a cell of some width runs on clusters.
class ClusterShape {
 public:
  /// Null if it cannot.
  static const ClusterShape* Find(const Job& job, int device) {
    const auto blocks = static_cast<int>(DivideUp(job.stages[0].units, kWarp));
    const auto* limit = std::ranges::lower_bound(kClusterLimits, blocks);
    if (job.type != DataType::kFloat32 || limit == kClusterLimits.end()) return nullptr;
    const void* kernel = job.code->cluster_kernels[limit - kClusterLimits.begin()];
    if (kernel == nullptr) return nullptr;

    static std::mutex mutex;
    static auto& known = *new std::map<std::tuple<int, const void*, int>, ClusterShape>;
    const std::lock_guard lock(mutex);
    const ClusterShape& shape =
        known.try_emplace({device, kernel, blocks}, *job.code, kernel, blocks, device)
            .first->second;
    return shape.resident_ > 0 ? &shape : nullptr;
  }

  ClusterShape(const CellCode& code, const void* kernel, int blocks, int device)
      : kernel_(kernel), blocks_(blocks) {
    // A GPU may have clusters and still be given the code for an older one.
    cudaFuncAttributes compiled;
    CheckCuda(cudaFuncGetAttributes(&compiled, kernel), "describe a kernel");
    if (compiled.ptxVersion < 90) return;

    const int units = blocks * kWarp;
    for (const Stage& stage : code.stages) {
      operand_floats_ = std::max(operand_floats_, units * stage.operands + units / 2 / stage.sums);
    }
    int bytes = 0;
    CheckCuda(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
              "describe the GPU");
    bytes -= static_cast<int>(compiled.sharedSizeBytes);
    most_tracks_ = std::min(blocks, bytes / TrackBytes());
    CheckCuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
              "give a kernel shared memory");
    CheckCuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
              "allow large clusters");
    cudaLaunchAttribute attribute;
    const cudaLaunchConfig_t config = Config(1, 1, most_tracks_, attribute);
    if (cudaOccupancyMaxActiveClusters(&resident_, kernel, &config) != cudaSuccess) {
      cudaGetLastError();
      resident_ = 0;
    }
  }

  // All clusters must be resident at once, or the last would double the time.
  void Run(DeviceContext& device, std::span<const Job> jobs, const Sequences& sequences) const {
    const int64_t count = std::ssize(sequences);
    const auto clusters =
        static_cast<int>(std::clamp<int64_t>(resident_ / std::ssize(jobs), 1, count));
    ClusterLaunch launch = {
        .tracks = static_cast<int>(std::min<int64_t>(most_tracks_, DivideUp(count, clusters))),
        .blocks = blocks_,
        .operand_floats = operand_floats_};
    std::ranges::copy(jobs, launch.jobs);
    const PooledVector<Leg> legs = LayTracks(sequences, clusters, launch.tracks);
    const Buffer list = legs.size() > kFewLegs ? Upload(device, legs) : Buffer();
    if (list) {
      launch.legs = list.data<Leg>();
    } else {
      std::ranges::copy(legs, launch.few_legs);
    }
    cudaLaunchAttribute attribute;
    cudaLaunchConfig_t config =
        Config(clusters, static_cast<int>(jobs.size()), launch.tracks, attribute);
    config.stream = static_cast<cudaStream_t>(device.stream());
    Launch(config, kernel_, &launch);
  }

 private:
  // Two operands, and four partial sums for each thread.
  int TrackBytes() const { return (2 * operand_floats_ + 4 * blocks_ * kWarp) * 4; }

  cudaLaunchConfig_t Config(int clusters, int jobs, int tracks,
                            cudaLaunchAttribute& attribute) const {
    attribute = {.id = cudaLaunchAttributeClusterDimension};
    attribute.val.clusterDim = {static_cast<unsigned>(blocks_), 1, 1};
    return {dim3(clusters * blocks_, jobs),
            dim3(blocks_ * kWarp),
            static_cast<size_t>(tracks * TrackBytes()),
            nullptr,
            &attribute,
            1};
  }

  const void* kernel_;
  int blocks_;
  int operand_floats_ = 0;
  int most_tracks_ = 0;
  int resident_ = 0;
};

// With very many rows at each step, cuBLAS's products outweigh its launches.
bool SuitsClusters(const Job& job, const Sequences& sequences) {
  constexpr int64_t kMostRowsPerStep = 2048;
  const int64_t rows = job.lod.NumRows();
  return rows <= kMostRowsPerStep * sequences[0].length &&
         std::max(rows, std::ssize(job.lod.last())) < std::numeric_limits<int>::max();
}

}  // namespace

void RunOnGpu(DeviceContext& device, std::span<const Job> jobs) {
  while (!jobs.empty()) {
    const Job& job = jobs[0];
    const Sequences sequences = SortedSequences(job.lod);
    size_t taken = 1;
    if (!sequences.empty() && job.stages[0].units > 0) {
      const ClusterShape* shape = ClusterShape::Find(job, device.place().device);
      if (shape != nullptr && SuitsClusters(job, sequences)) {
        while (taken < std::min<size_t>(jobs.size(), kMostJobs) && jobs[taken].lod == job.lod &&
               ClusterShape::Find(jobs[taken], device.place().device) == shape) {
          ++taken;
        }
        shape->Run(device, jobs.first(taken), sequences);
      } else {
        RunStepByStep(device, job, sequences);
      }
    }
    jobs = jobs.subspan(taken);
  }
}

}  // namespace lodflow::recurrent
