// Launches cluster_kernel.h.
#include <algorithm>
#include <map>
#include <mutex>

#include "operators/recurrent/engine/cuda/paths.h"
#include "operators/recurrent/engine/packing.h"
#include "platform/cuda/primitives.h"

namespace lodflow::recurrent {
namespace {

// How a cell of some width runs on clusters.
class ClusterShape {
 public:
  /// Null if it cannot.
  static const ClusterShape* Find(const Job& job, int device) {
    const auto blocks = static_cast<int>(DivideUp(job.stages[0].units, kWarp));
    const auto* limit = std::ranges::lower_bound(kClusterLimits, blocks);
    if (limit == kClusterLimits.end()) return nullptr;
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
    if (ArchitectureOf(kernel) < 90) return;

    const int units = blocks * kWarp;
    for (const Stage& stage : code.stages) {
      const int floats = stage.mix == CrossUnitOp::kProduct
                             ? units * Padded(stage.operands) + units / 2 / Padded(stage.sums)
                             : 4 * blocks;
      operand_floats_ = std::max(operand_floats_, floats);
    }
    int bytes = 0;
    CheckCuda(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
              "describe the GPU");
    max_packs_ = std::min(blocks, (bytes - kBarrierBytes) / PackBytes());
    CheckCuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
              "give a kernel shared memory");
    CheckCuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
              "allow large clusters");
    Attributes attributes;
    const cudaLaunchConfig_t config = Config(1, 1, max_packs_, attributes);
    if (cudaOccupancyMaxActiveClusters(&resident_, kernel, &config) != cudaSuccess) {
      cudaGetLastError();
      resident_ = 0;
    }
  }

  // All clusters must be resident at once, or the last would double the time.
  void Run(DeviceContext& device, std::span<const Job> jobs, const Sequences& sequences) const {
    // More would only make the longest sequence share a multiprocessor.
    const int64_t useful =
        blocks_ == 1 ? resident_ : DivideUp(3 * jobs[0].lod.NumRows(), 2 * sequences[0].length);
    const int64_t count = std::ssize(sequences);
    const auto clusters = static_cast<int>(
        std::clamp<int64_t>(resident_ / std::ssize(jobs), 1, std::min(count, useful)));
    ClusterLaunch launch = {
        .packs = static_cast<int>(std::min<int64_t>(max_packs_, DivideUp(count, clusters))),
        .blocks = blocks_,
        .operand_floats = operand_floats_};
    std::ranges::copy(jobs, launch.jobs);
    const PooledVector<Segment> segments = PackSequences(sequences, clusters, launch.packs);
    // Segments that are all read at the start, by few warps, can stay on the host.
    constexpr int64_t kMaxReaders = 512;
    Buffer uploaded;
    if (segments.size() <= kFewSegments) {
      std::ranges::copy(segments, launch.few_segments);
    } else if (std::ssize(segments) == clusters * launch.packs &&
               clusters * blocks_ * blocks_ * std::ssize(jobs) <= kMaxReaders) {
      launch.segments = static_cast<const Segment*>(
          cuda::Staged(device, segments.data(), std::span(segments).size_bytes()));
    } else {
      uploaded = Upload(device, segments);
      launch.segments = uploaded.data<Segment>();
    }
    Attributes attributes;
    cudaLaunchConfig_t config =
        Config(clusters, static_cast<int>(jobs.size()), launch.packs, attributes);
    config.stream = static_cast<cudaStream_t>(device.stream());
    Launch(config, kernel_, &launch);
  }

 private:
  using Attributes = std::array<cudaLaunchAttribute, 2>;
  static constexpr int kBarrierBytes = 16;

  // Twice: an operand, and four partial sums for each thread that the kernel allows.
  int PackBytes() const {
    return 2 * (operand_floats_ + 4 * *std::ranges::lower_bound(kClusterLimits, blocks_) * kWarp) *
           4;
  }

  cudaLaunchConfig_t Config(int clusters, int jobs, int packs, Attributes& attributes) const {
    attributes = {{{.id = cudaLaunchAttributeClusterDimension},
                   {.id = cudaLaunchAttributeClusterSchedulingPolicyPreference}}};
    attributes[0].val.clusterDim = {static_cast<unsigned>(blocks_), 1, 1};
    attributes[1].val.clusterSchedulingPolicyPreference = cudaClusterSchedulingPolicySpread;
    return {dim3(clusters * blocks_, jobs),
            dim3(blocks_ * kWarp),
            static_cast<size_t>(kBarrierBytes + packs * PackBytes()),
            nullptr,
            attributes.data(),
            2};
  }

  const void* kernel_;
  int blocks_;
  int operand_floats_ = 0;
  int max_packs_ = 0;
  int resident_ = 0;
};

}  // namespace

bool RunOnClusters(DeviceContext& device, std::span<const Job> jobs, const Sequences& sequences) {
  const ClusterShape* shape = ClusterShape::Find(jobs[0], device.place().device);
  if (shape != nullptr) shape->Run(device, jobs, sequences);
  return shape != nullptr;
}

}  // namespace lodflow::recurrent
