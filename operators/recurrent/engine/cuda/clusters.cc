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
    if (ArchitectureOf(kernel, device) < 90) return;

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
    max_packs_ =
        std::min(blocks, (AllowLargeLaunches(kernel, device) - kBarrierBytes) / pack_bytes_);
    Attributes attributes;
    const cudaLaunchConfig_t config = Config(1, 1, max_packs_, attributes);
    if (cudaOccupancyMaxActiveClusters(&resident_, kernel, &config) != cudaSuccess) {
      cudaGetLastError();
      resident_ = 0;
    }
  }

  int64_t Cycles(std::span<const Job> jobs, const Sequences& sequences) const {
    const Job& job = jobs[0];
    const int clusters = ClustersFor(jobs, sequences);
    const int64_t rows = job.lod.NumRows();
    const int64_t steps =
        StepsOf(sequences, rows, int64_t{clusters} * PacksFor(clusters, sequences));
    const int64_t exchanges =
        job.StageCount() - std::ranges::count(job.code->stages, CrossUnitOp::kNone, &Stage::op);
    return 1000 * exchanges * steps +
           std::max(rows / clusters, steps) * job.Weights() / blocks_ / 80;
  }

  void Run(DeviceContext& device, std::span<const Job> jobs, const Sequences& sequences) const {
    const int clusters = ClustersFor(jobs, sequences);
    ClusterLaunch launch = {
        .packs = PacksFor(clusters, sequences), .blocks = blocks_, .operand_pitch = operand_pitch_};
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

  // All clusters must be resident at once, or the last would double the time.
  int ClustersFor(std::span<const Job> jobs, const Sequences& sequences) const {
    // More would only make the longest sequence share a multiprocessor.
    const int64_t useful =
        blocks_ == 1 ? resident_ : DivideUp(3 * jobs[0].lod.NumRows(), 2 * sequences[0].length);
    return static_cast<int>(std::clamp<int64_t>(resident_ / std::ssize(jobs), 1,
                                                std::min(std::ssize(sequences), useful)));
  }
  int PacksFor(int clusters, const Sequences& sequences) const {
    return static_cast<int>(
        std::min<int64_t>(max_packs_, DivideUp(std::ssize(sequences), clusters)));
  }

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

int64_t CyclesOnClusters(const DeviceContext& device, std::span<const Job> jobs,
                         const Sequences& sequences) {
  const ClusterShape* shape = ClusterShape::Find(jobs[0], device.place().device);
  return shape != nullptr ? shape->Cycles(jobs, sequences) : 0;
}

void RunOnClusters(DeviceContext& device, std::span<const Job> jobs, const Sequences& sequences) {
  ClusterShape::Find(jobs[0], device.place().device)->Run(device, jobs, sequences);
}

}  // namespace lodflow::recurrent
