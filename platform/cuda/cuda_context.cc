// The DeviceContext of a GPU: a stream, a caching allocator and a GemmQueue.
#include <algorithm>
#include <atomic>
#include <cstring>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

#include "platform/cuda/check.h"
#include "platform/cuda/current_device.h"
#include "platform/cuda/gemm_queue.h"
#include "platform/cuda/half_gemm_plans.h"
#include "platform/cuda/loop_queue.h"
#include "platform/cuda/primitives.h"
#include "platform/device_context_pool.h"
#include "platform/grouped_launch.h"
#include "platform/memory/pooled.h"
#include "platform/rounded_operands.h"

namespace lodflow {
namespace {

void* NullIfFull(cudaError_t status, void* memory) {
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    return nullptr;
  }
  CheckCuda(status, "allocate memory");
  return memory;
}

// A destructor may call this, when CUDA has failed or has shut down.
void FreeOn(int device, cudaError_t (*free)(void*), void* memory) {
  try {
    const cuda::OnDevice on(device);
    CheckCuda(free(memory), "free memory");
  } catch (const Error&) {
    // The memory is gone with the context.
  }
}

Allocator::System DeviceMemory(int device) {
  const auto allocate = [device](int64_t bytes) {
    const cuda::OnDevice on(device);
    void* memory = nullptr;
    const cudaError_t status = cudaMalloc(&memory, bytes);
    return NullIfFull(status, memory);
  };
  return {Place::Cuda(device), 256, allocate,
          [device](void* memory) { FreeOn(device, cudaFree, memory); }};
}

// Pinned memory serves all GPUs, but needs the context of one. This one has a context already.
std::atomic<int> device_in_use = 0;

Allocator::System PinnedMemory() {
  const auto allocate = [](int64_t bytes) {
    const cuda::OnDevice on(device_in_use);
    void* memory = nullptr;
    const cudaError_t status = cudaHostAlloc(&memory, bytes, cudaHostAllocPortable);
    return NullIfFull(status, memory);
  };
  return {Place::Pinned(), 64, allocate,
          [](void* memory) { FreeOn(device_in_use, cudaFreeHost, memory); }};
}

class CudaContext final : public DeviceContext, public LaunchQueue, public RoundedOperands {
 public:
  explicit CudaContext(int device) : DeviceContext(DeviceMemory(device)) {
    const cuda::OnDevice on(device);
    architecture_ = cuda::CodeArchitecture(device);
    is_hopper_ = architecture_ == 90 && cuda::DeviceArchitecture(device) == 90;
    device_in_use = device;
    CheckCuda(cudaStreamCreateWithFlags(&queue_, cudaStreamNonBlocking), "create a stream");
    stream_ = queue_;
    constexpr int64_t kBytes = cuda::kCounters * sizeof(unsigned);
    CheckCuda(cudaMalloc(&counters_, kBytes), "allocate memory");
    CheckCuda(cudaMemsetAsync(counters_, 0, kBytes, queue_), "clear memory");
  }

  int architecture() const { return architecture_; }
  bool is_hopper() const { return is_hopper_; }
  cuda::HalfGemmPlans& half_gemms() { return half_gemms_; }
  unsigned* counters() const { return static_cast<unsigned*>(counters_); }

  const void* Staged(const void* data, int64_t bytes) {
    const std::lock_guard lock(staging_mutex_);
    return Stage(data, bytes);
  }

  void Queue(const cuda::Loop& loop) {
    loops_.Add(loop);
    if (!holding_) loops_.Release(*this, true);
  }

  void Hold() override { holding_ = true; }
  void Release(bool launch) override {
    holding_ = copying_ = false;
    const PooledVector<StridedCopy> copies = std::exchange(copies_, {});
    loops_.Release(*this, launch);
    gemms_.Release(launch);
    for (size_t i = 0; launch && i < copies.size(); i += cuda::kMaxMerged) {
      cuda::CopyStrided(*this, std::span(copies).subspan(
                                   i, std::min<size_t>(cuda::kMaxMerged, copies.size() - i)));
    }
  }

  void UseStream(void* stream) override {
    const cuda::OnDevice on(place().device);
    // The old stream may still use memory that the allocator takes for free. If it was a caller's,
    // it may also have been destroyed, so only the whole device can be waited for.
    CheckCuda(has_callers_stream_ ? cudaDeviceSynchronize() : cudaStreamSynchronize(queue_),
              "finish its work");
    if (!std::exchange(has_callers_stream_, true)) cudaStreamDestroy(queue_);
    stream_ = queue_ = static_cast<cudaStream_t>(stream);
    gemms_.FollowStream();
  }

  void Wait() override {
    for (; watchdog != nullptr && cudaStreamQuery(queue_) == cudaErrorNotReady;
         std::this_thread::yield())
      watchdog();
    const std::lock_guard lock(staging_mutex_);
    const cudaError_t status = cudaStreamSynchronize(queue_);
    staging_.clear();
    while (!pending_.empty()) ReleaseOldest();
    CheckCuda(status, "finish its work");
  }

  void ReleaseWhenDone(std::span<const Buffer> in_use) override {
    const std::lock_guard lock(staging_mutex_);
    while (!pending_.empty() && cudaEventQuery(pending_.front().done) != cudaErrorNotReady)
      ReleaseOldest();
    staging_.insert(staging_.end(), in_use.begin(), in_use.end());
    if (staging_.empty()) return;
    if (spare_events_.empty()) {
      cudaEvent_t event = nullptr;
      CheckCuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
      spare_events_.push_back(event);
    }
    CheckCuda(cudaEventRecord(spare_events_.back(), queue_), "record an event");
    pending_.push_back({spare_events_.back(), std::exchange(staging_, {})});
    spare_events_.pop_back();
  }

  void Copy(void* to, Place to_place, const void* from, Place from_place, int64_t bytes) override {
    if (bytes == 0) return;
    const std::lock_guard lock(staging_mutex_);
    if (from_place.is_host()) {
      // Only a copy from pinned memory is sure not to wait for the stream.
      from = Stage(from, bytes);
      // A kernel can fetch a few bytes itself, which saves waiting for the copy engine.
      constexpr int64_t kFewBytes = 256 << 10;
      if (bytes <= kFewBytes && to_place == place()) {
        const CopyRange all = {static_cast<std::byte*>(to), staging_.back().data(), bytes};
        cuda::CopyRanges(*this, {&all, 1});
        return;
      }
    }
    CheckCuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, queue_), "copy memory");
  }

  void CopyRanges(std::span<const CopyRange> ranges) override {
    Buffer list = cuda::CopyRanges(*this, ranges, copying_);
    if (!list) return;
    if (holding_) copying_ = true;
    const std::lock_guard lock(staging_mutex_);
    staging_.push_back(std::move(list));
  }
  void CopyStrided(const StridedCopy& copy) override {
    holding_ ? copies_.push_back(copy) : cuda::CopyStrided(*this, {&copy, 1});
  }
  void Fill(DataType type, void* to, int64_t count, const void* element) override {
    cuda::Fill(*this, type, to, count, element);
  }
  void Add(DataType type, const void* a, const void* b, void* out, int64_t count) override {
    cuda::Add(*this, type, a, b, out, count);
  }
  void SumAxis(DataType type, const void* in, AxisSplit axis, double scale, void* out) override {
    // As a GEMM with a row of ones, it can share a launch.
    Product p = {type, 1, axis.inner, axis.count, nullptr, false, in, false, out};
    if (holding_ && axis.outer == 1 && scale == 1 && cuda::IsSmall(p, false)) {
      p.precision = Precision::Of(type);
      gemms_.Multiply(p, true);
    } else {
      cuda::SumAxis(*this, type, in, axis, scale, out);
    }
  }

  void AddRows(const RowScatter& scatter, void* table) override {
    cuda::ScatterRows(*this, scatter, nullptr, table);
  }
  void MergeRows(const RowScatter& scatter, int64_t* ids, void* rows) override {
    cuda::ScatterRows(*this, scatter, ids, rows);
  }

  void Multiply(const Product& gemm) override { gemms_.Multiply(gemm, holding_); }
  int64_t BytesOfCopy(const Product& gemm) const override { return gemms_.BytesOfCopy(gemm); }
  void WriteCopy(const Product& gemm, std::byte* to) override { gemms_.WriteCopy(gemm, to); }
  void MultiplyCopy(const Product& gemm) override { gemms_.MultiplyCopy(gemm, holding_); }

 private:
  // Memory that the work before an event may still use.
  struct Pending {
    cudaEvent_t done;
    PooledVector<Buffer> buffers;
  };

  void ReleaseOldest() {
    spare_events_.push_back(pending_.front().done);
    pending_.pop_front();
  }

  void* Activate() override { return cuda::SelectDevice(place().device); }
  void Deactivate(void* previous) noexcept override { cuda::RestoreContext(previous); }

  const void* Stage(const void* data, int64_t bytes) {
    staging_.push_back(DeviceContextPool::AllocatorOf(Place::Pinned()).Allocate(bytes));
    return std::memcpy(staging_.back().data(), data, bytes);
  }

  cudaStream_t queue_ = nullptr;
  void* counters_ = nullptr;
  int architecture_ = 0;
  bool is_hopper_ = false;
  bool holding_ = false;
  bool copying_ = false;  // Whether a list of copies has been launched since Hold.
  cuda::GemmQueue gemms_{*this};
  cuda::HalfGemmPlans half_gemms_;
  cuda::LoopQueue loops_;
  PooledVector<StridedCopy> copies_;
  std::mutex staging_mutex_;      // Any thread may copy through a place's shared context.
  PooledVector<Buffer> staging_;  // Sources of uploads that may not have finished.
  std::deque<Pending> pending_;
  std::vector<cudaEvent_t> spare_events_;
};

std::unique_ptr<DeviceContext> NewCudaContext(int device) {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  LODFLOW_CHECK(status != cudaErrorInsufficientDriver,
                "CUDA is not available: no usable GPU (NVIDIA's driver is missing, or older than "
                "CUDA {}, with which lodflow was built)",
                CUDART_VERSION / 1000);
  LODFLOW_CHECK(status == cudaSuccess, "CUDA is not available: no usable GPU ({})",
                cudaGetErrorString(status));
  LODFLOW_CHECK(device < count, "there is no cuda:{}; this machine has {} GPU(s)", device, count);
  return std::make_unique<CudaContext>(device);
}

std::function<bool()> MarkStream(DeviceContext& device, void* stream) {
  const DeviceGuard guard(device);
  cudaEvent_t created = nullptr;
  CheckCuda(cudaEventCreateWithFlags(&created, cudaEventDisableTiming), "create an event");
  const std::shared_ptr<CUevent_st> event(created, cudaEventDestroy);
  CheckCuda(cudaEventRecord(created, static_cast<cudaStream_t>(stream)), "record an event");
  return [event] { return cudaEventQuery(event.get()) != cudaErrorNotReady; };
}

const bool registered =
    SetCudaBackend({NewCudaContext, PinnedMemory, MarkStream, cuda::ArchitectureOf});

}  // namespace

int cuda::ArchitectureOf(const DeviceContext& device) {
  return static_cast<const CudaContext&>(device).architecture();
}

bool cuda::IsHopper(const DeviceContext& device) {
  return static_cast<const CudaContext&>(device).is_hopper();
}

void cuda::Multiply(DeviceContext& device, const HalfGemm& gemm) {
  static_cast<CudaContext&>(device).half_gemms().Multiply(device, gemm);
}

void cuda::Queue(DeviceContext& device, const Loop& loop) {
  static_cast<CudaContext&>(device).Queue(loop);
}

unsigned* cuda::CountersOf(DeviceContext& device) {
  return static_cast<CudaContext&>(device).counters();
}

const void* cuda::Staged(DeviceContext& device, const void* data, int64_t bytes) {
  return static_cast<CudaContext&>(device).Staged(data, bytes);
}

}  // namespace lodflow
