// The DeviceContext of a GPU: a stream, a caching allocator and cuBLAS.
#include <cublas_v2.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

#include "platform/cuda/check.h"
#include "platform/cuda/current_device.h"
#include "platform/cuda/primitives.h"
#include "platform/device_context_pool.h"
#include "platform/grouped_launch.h"
#include "platform/memory/pooled.h"

namespace lodflow {
namespace {

void CheckCublas(cublasStatus_t status, const char* what) {
  LODFLOW_CHECK(status == CUBLAS_STATUS_SUCCESS, "cuBLAS failed to {}: {}", what,
                cublasGetStatusString(status));
}

cudaDataType CublasType(DataType type) {
  if (type == DataType::kFloat16) return CUDA_R_16F;
  if (type == DataType::kBFloat16) return CUDA_R_16BF;
  return type == DataType::kFloat32 ? CUDA_R_32F : CUDA_R_64F;
}

cublasComputeType_t ComputeType(Precision precision) {
  if (precision.accumulator == DataType::kFloat64) return CUBLAS_COMPUTE_64F;
  return precision == kTf32Precision ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
}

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

class CudaContext final : public DeviceContext, public LaunchQueue {
 public:
  explicit CudaContext(int device) : DeviceContext(DeviceMemory(device)) {
    const cuda::OnDevice on(device);
    architecture_ = cuda::CodeArchitecture();
    device_in_use = device;
    CheckCuda(cudaStreamCreateWithFlags(&queue_, cudaStreamNonBlocking), "create a stream");
    stream_ = queue_;
    constexpr int64_t kBytes = cuda::kCounters * sizeof(unsigned);
    CheckCuda(cudaMalloc(&counters_, kBytes), "allocate memory");
    CheckCuda(cudaMemsetAsync(counters_, 0, kBytes, queue_), "clear memory");
  }

  bool has_dependent_launch() const { return architecture_ >= 90; }
  unsigned* counters() const { return static_cast<unsigned*>(counters_); }

  const void* Staged(const void* data, int64_t bytes) {
    const std::lock_guard lock(staging_mutex_);
    return Stage(data, bytes);
  }

  void Hold() override { holding_ = true; }
  void Release(bool launch) override {
    holding_ = copying_ = false;
    const PooledVector<Product> gemms = std::exchange(gemms_, {});
    const PooledVector<Product> tf32_gemms = std::exchange(tf32_gemms_, {});
    const PooledVector<StridedCopy> copies = std::exchange(copies_, {});
    if (!launch) return;
    InGroups<Product>(tf32_gemms, cuda::MultiplyTf32Group);
    InGroups<Product>(gemms, cuda::MultiplySmall);
    InGroups<StridedCopy>(copies, cuda::CopyStrided);
  }

  void UseStream(void* stream) override {
    const cuda::OnDevice on(place().device);
    // The old stream may still use memory that the allocator takes for free. If it was a caller's,
    // it may also have been destroyed, so only the whole device can be waited for.
    CheckCuda(has_callers_stream_ ? cudaDeviceSynchronize() : cudaStreamSynchronize(queue_),
              "finish its work");
    if (!std::exchange(has_callers_stream_, true)) cudaStreamDestroy(queue_);
    stream_ = queue_ = static_cast<cudaStream_t>(stream);
    if (cublas_ != nullptr) CheckCublas(cublasSetStream(cublas_, queue_), "take a stream");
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
    const Product p = {type, 1, axis.inner, axis.count, nullptr, false, in, false, out};
    if (holding_ && axis.outer == 1 && scale == 1 && cuda::IsSmall(p, OperandType::kFloat32)) {
      if (axis.inner > 0) gemms_.push_back(p.WithPitches());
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

  void Multiply(const Product& gemm) override {
    const Product p = gemm.WithPitches();
    if (p.m * p.n * p.batch.count == 0) return;
    const Precision precision = PrecisionOf(p);
    if (cuda::IsSmall(p, precision.operand)) {
      return holding_ ? gemms_.push_back(p) : cuda::MultiplySmall(*this, {&p, 1});
    }
    if (precision == kTf32Precision && architecture_ >= 80 && cuda::SuitsTf32Group(p, holding_)) {
      return holding_ ? tf32_gemms_.push_back(p) : cuda::MultiplyTf32Group(*this, {&p, 1});
    }
    // Sums that are wider than c wait in memory of their own, so that the epilogue rounds them
    // once.
    Product sums = p;
    Buffer wide;
    if (precision.accumulator != p.type) {
      wide = allocator().Allocate(p.batch.count * p.m * p.n * SizeOf(precision.accumulator));
      sums.c = wide.data();
      sums.c_pitch = p.n;
      sums.batch.c = p.m * p.n;
      sums.accumulate = false;
    }
    // A deep GEMM goes in k-blocks, which bounds its rounding error. Those of a batch of narrow
    // ones are shorter, since cuBLAS is less accurate there.
    const int64_t k_block = p.batch.count > 1 && p.k > 8 * p.n ? 1 << 10 : 1 << 15;
    for (int64_t k = 0; k < p.k; k += k_block) {
      VisitAmong<float, double>(precision.accumulator, [&]<class Sum>(Sum) {
        Gemm<Sum>(KBlockOf(sums, k, k_block), precision);
      });
    }
    if (wide || p.k == 0 || p.bias != nullptr || p.activation != Activation::kIdentity) {
      cuda::RunEpilogue(*this, p, sums.c);
    }
  }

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

  template <class T>
  void InGroups(std::span<const T> all, void (*launch)(DeviceContext&, std::span<const T>)) {
    for (size_t i = 0; i < all.size(); i += cuda::kMaxMerged) {
      launch(*this, all.subspan(i, std::min<size_t>(cuda::kMaxMerged, all.size() - i)));
    }
  }

  // Up to `count` terms of each sum, from `first` on. All but the first k-block add to c.
  static Product KBlockOf(Product p, int64_t first, int64_t count) {
    const int64_t bytes = first * SizeOf(p.type);
    p.a = static_cast<const std::byte*>(p.a) + bytes * (p.transpose_a ? p.a_pitch : 1);
    p.b = static_cast<const std::byte*>(p.b) + bytes * (p.transpose_b ? 1 : p.b_pitch);
    p.k = std::min(count, p.k - first);
    p.accumulate |= first > 0;
    return p;
  }

  // Here c has the accumulator's type, Sum. cuBLAS is column-major, so it computes cᵀ = bᵀ · aᵀ.
  template <class Sum>
  void Gemm(const Product& p, Precision precision) {
    const Sum one = 1;
    const Sum kept = p.accumulate ? 1 : 0;
    const cudaDataType type = CublasType(precision.storage);
    const cudaDataType sum_type = CublasType(precision.accumulator);
    const cublasComputeType_t compute = ComputeType(precision);
    const auto turn_a = p.transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N;
    const auto turn_b = p.transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N;
    CheckCublas(p.batch.count == 1
                    ? cublasGemmEx_64(Cublas(), turn_b, turn_a, p.n, p.m, p.k, &one, p.b, type,
                                      p.b_pitch, p.a, type, p.a_pitch, &kept, p.c, sum_type,
                                      p.c_pitch, compute, CUBLAS_GEMM_DEFAULT)
                    : cublasGemmStridedBatchedEx_64(
                          Cublas(), turn_b, turn_a, p.n, p.m, p.k, &one, p.b, type, p.b_pitch,
                          p.batch.b, p.a, type, p.a_pitch, p.batch.a, &kept, p.c, sum_type,
                          p.c_pitch, p.batch.c, p.batch.count, compute, CUBLAS_GEMM_DEFAULT),
                "multiply");
  }

  cublasHandle_t Cublas() {
    if (cublas_ == nullptr) {
      CheckCublas(cublasCreate(&cublas_), "start");
      CheckCublas(cublasSetStream(cublas_, queue_), "take a stream");
    }
    return cublas_;
  }

  cudaStream_t queue_ = nullptr;
  cublasHandle_t cublas_ = nullptr;
  void* counters_ = nullptr;
  int architecture_ = 0;
  bool holding_ = false;
  bool copying_ = false;  // Whether a list of copies has been launched since Hold.
  PooledVector<Product> gemms_;
  PooledVector<Product> tf32_gemms_;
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

const bool registered = SetCudaBackend({NewCudaContext, PinnedMemory, MarkStream});

}  // namespace

bool cuda::HasDependentLaunch(DeviceContext& device) {
  return static_cast<CudaContext&>(device).has_dependent_launch();
}

unsigned* cuda::CountersOf(DeviceContext& device) {
  return static_cast<CudaContext&>(device).counters();
}

const void* cuda::Staged(DeviceContext& device, const void* data, int64_t bytes) {
  return static_cast<CudaContext&>(device).Staged(data, bytes);
}

}  // namespace lodflow
