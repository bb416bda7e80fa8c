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
    const void* kernel = job.Kernel(KernelPath::kCluster, *limit);
    if (kernel == nullptr) return nullptr;

    static std::mutex mutex;
    static auto& known = *new std::map<std::tuple<int, const void*, int>, ClusterShape>;
    const std::lock_guard lock(mutex);
    const ClusterShape& shape =
        known.try_emplace({device, kernel, blocks}, job, kernel, blocks, device).first->second;
    return shape.resident_ > 0 ? &shape : nullptr;
  }

  ClusterShape(const Job& job, const void* kernel, int blocks, int device)
      : kernel_(kernel), blocks_(blocks) {
    if (ArchitectureOf(kernel) < 90) return;

    // This is the map of shared memory that cluster_kernel.h draws.
    const auto operand_bytes = static_cast<int>(SizeOf(job.type));
    const auto vec4_bytes = static_cast<int>(4 * SizeOf(job.precision.accumulator));
    const int units = blocks * kWarp;
    for (const Stage& stage : job.code->stages) {
      const int bytes = stage.op == CrossUnitOp::kGemm
                            ? units * Padded(stage.operands) * operand_bytes +
                                  4 * blocks / Padded(stage.sums) * kSliceGapBytes
                            : blocks * vec4_bytes;
      operand_pitch_ = std::max(operand_pitch_, bytes / operand_bytes);
    }
    // Twice: an operand, and four partial sums for each thread that the kernel allows.
    const int threads = *std::ranges::lower_bound(kClusterLimits, blocks) * kWarp;
    pack_bytes_ = 2 * (operand_pitch_ * operand_bytes + threads * vec4_bytes);
    int bytes = 0;
    CheckCuda(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
              "describe the GPU");
    max_packs_ = std::min(blocks, (bytes - kBarrierBytes) / pack_bytes_);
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
        .operand_pitch = operand_pitch_};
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

  cudaLaunchConfig_t Config(int clusters, int jobs, int packs, Attributes& attributes) const {
    attributes = {{{.id = cudaLaunchAttributeClusterDimension},
                   {.id = cudaLaunchAttributeClusterSchedulingPolicyPreference}}};
    attributes[0].val.clusterDim = {static_cast<unsigned>(blocks_), 1, 1};
    attributes[1].val.clusterSchedulingPolicyPreference = cudaClusterSchedulingPolicySpread;
    return {dim3(clusters * blocks_, jobs),
            dim3(blocks_ * kWarp),
            static_cast<size_t>(kBarrierBytes + packs * pack_bytes_),
            nullptr,
            attributes.data(),
            2};
  }

  const void* kernel_;
  int blocks_;
  int operand_pitch_ = 0;
  int pack_bytes_ = 0;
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
