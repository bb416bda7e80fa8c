#include "platform/cuda/gemm_queue.h"

#include <algorithm>
#include <utility>

#include "platform/cuda/cublas.h"
#include "platform/cuda/primitives.h"

namespace lodflow::cuda {
namespace {

bool HasEpilogue(const Product& p) {
  return p.bias != nullptr || p.activation != Activation::kIdentity;
}

// Whether 16-bit copies of the operands take less time to make than they save over TF32. That needs
// many multiplications for each value. A scale takes one more pass, and a shared copy half of one.
bool GainsFrom16Bits(const Product& p, OperandType type, bool shares_copies) {
  const int64_t least = (type == OperandType::kFloat16 ? 560 : 400) / (shares_copies ? 2 : 1);
  return p.batch.count == 1 && p.m * p.n >= least * (p.m + p.n) &&
         p.k >= std::max<int64_t>((int64_t{1} << 32) / (p.m * p.n), 128);
}

FloatMatrix LeftOf(const Product& p) {
  return {p.a, p.transpose_a ? p.k : p.m, p.transpose_a ? p.m : p.k, p.a_pitch};
}

// Up to `count` terms of each sum, from `first` on. All but the first k-block add to c.
Product KBlockOf(Product p, int64_t first, int64_t count) {
  const int64_t bytes = first * SizeOf(p.type);
  p.a = static_cast<const std::byte*>(p.a) + bytes * (p.transpose_a ? p.a_pitch : 1);
  p.b = static_cast<const std::byte*>(p.b) + bytes * (p.transpose_b ? 1 : p.b_pitch);
  p.k = std::min(count, p.k - first);
  p.accumulate |= first > 0;
  return p;
}

}  // namespace

void GemmQueue::Multiply(const Product& gemm, bool hold) {
  const Product p = gemm.WithPitches();
  if (p.m * p.n * p.batch.count == 0) return;
  const Precision precision = device_.PrecisionOf(p);
  if (const Kernel kernel = KernelFor(p, precision, hold); kernel != kKernels) {
    hold ? held_[kernel].push_back(p) : Launch(kernel, {&p, 1});
  } else if (Rounds(p, hold)) {
    MultiplyRounded(p, Rounded(LeftOf(p), precision.operand, hold), hold);
  } else {
    MultiplyAsStored(p, precision);
  }
}

int64_t GemmQueue::BytesOfCopy(const Product& gemm) const {
  const Product p = gemm.WithPitches();
  const bool copies =
      p.m * p.n > 0 && Rounds(p, true) && KernelFor(p, device_.PrecisionOf(p), true) == kKernels;
  return copies ? RoundedMatrix{LeftOf(p)}.bytes() : 0;
}

void GemmQueue::WriteCopy(const Product& gemm, std::byte* to) {
  RoundedMatrix{LeftOf(gemm.WithPitches()), to}.Write(device_, device_.PrecisionOf(gemm).operand);
}

void GemmQueue::MultiplyCopy(const Product& gemm, bool hold) {
  const Product p = gemm.WithPitches();
  if (p.n > 0)
    MultiplyRounded(p, {LeftOf(p), static_cast<std::byte*>(const_cast<void*>(p.a))}, hold);
}

void GemmQueue::Release(bool launch) {
  rounded_.clear();
  const auto held = std::exchange(held_, {});
  for (int kernel = 0; launch && kernel < kKernels; ++kernel) {
    for (std::span<const Product> rest = held[kernel]; !rest.empty();) {
      const size_t count = std::min<size_t>(kMaxMerged, rest.size());
      Launch(static_cast<Kernel>(kernel), rest.first(count));
      rest = rest.subspan(count);
    }
  }
}

void GemmQueue::FollowStream() {
  if (cublas_ == nullptr) return;
  CheckCublas(cublasSetStream(cublas_, static_cast<cudaStream_t>(device_.stream())),
              "take a stream");
}

GemmQueue::Kernel GemmQueue::KernelFor(const Product& p, Precision precision, bool hold) const {
  if (IsSmall(p, precision.Rounds())) return kSmall;
  if (precision.Rounds() && ArchitectureOf(device_) >= 80 && SuitsTf32Group(p, hold)) return kTf32;
  const bool splits = precision.operand == OperandType::kBFloat16x3 && IsHopper(device_);
  return splits && SuitsSplitGroup(p, hold) ? kSplit : kKernels;
}

bool GemmQueue::Rounds(const Product& p, bool hold) const {
  const Precision precision = device_.PrecisionOf(p);
  return precision.RoundsTo16Bits() && ArchitectureOf(device_) >= 80 &&
         GainsFrom16Bits(p, precision.operand, hold);
}

void GemmQueue::Launch(Kernel kernel, std::span<const Product> gemms) {
  constexpr std::array kLaunches = {MultiplyTf32Group, MultiplySplitGroup, MultiplySmall};
  kLaunches.at(kernel)(device_, gemms);
}

RoundedMatrix GemmQueue::Rounded(const FloatMatrix& matrix, OperandType type, bool hold) {
  const auto found = std::ranges::find(rounded_, matrix, &RoundedMatrix::source);
  if (found != rounded_.end()) return *found;
  RoundedMatrix rounded = {matrix};
  rounded.memory = device_.allocator().Allocate(rounded.bytes());
  rounded.values = rounded.memory.data();
  rounded.Write(device_, type);
  if (hold) rounded_.push_back(rounded);
  return rounded;
}

void GemmQueue::MultiplyRounded(const Product& p, const RoundedMatrix& a, bool hold) {
  const OperandType type = device_.PrecisionOf(p).operand;
  const RoundedMatrix b =
      Rounded({p.b, p.transpose_b ? p.n : p.k, p.transpose_b ? p.k : p.n, p.b_pitch}, type, hold);
  Product narrow = p;
  narrow.type = type == OperandType::kFloat16 ? DataType::kFloat16 : DataType::kBFloat16;
  narrow.a = a.values;
  narrow.a_pitch = a.pitch();
  narrow.b = b.values;
  narrow.b_pitch = b.pitch();
  const Buffer factors = type == OperandType::kFloat16 ? GemmFactors(device_, a, b) : Buffer();
  CallCublas(narrow, p.type, CUBLAS_COMPUTE_32F, factors ? factors.data<float>() : nullptr);
  if (HasEpilogue(p)) RunEpilogue(device_, p, p.c);
}

void GemmQueue::MultiplyAsStored(const Product& p, Precision precision) {
  // Sums that are wider than c wait in memory of their own, so that the epilogue rounds them once.
  Product sums = p;
  Buffer wide;
  if (precision.accumulator != p.type) {
    wide = device_.allocator().Allocate(p.batch.count * p.m * p.n * SizeOf(precision.accumulator));
    sums.c = wide.data();
    sums.c_pitch = p.n;
    sums.batch.c = p.m * p.n;
    sums.accumulate = false;
  }
  const cublasComputeType_t single =
      precision.Rounds() ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
  // A deep GEMM goes in k-blocks, which bounds its rounding error. Those of a batch of narrow ones
  // are shorter, since cuBLAS is less accurate there.
  const int64_t k_block = p.batch.count > 1 && p.k > 8 * p.n ? 1 << 10 : 1 << 15;
  for (int64_t k = 0; k < p.k; k += k_block) {
    CallCublas(KBlockOf(sums, k, k_block), precision.accumulator,
               p.type == DataType::kFloat64 ? CUBLAS_COMPUTE_64F : single);
  }
  if (wide || p.k == 0 || HasEpilogue(p)) RunEpilogue(device_, p, sums.c);
}

// Here c has the accumulator's type. cuBLAS is column-major, so it computes cᵀ = bᵀ · aᵀ.
void GemmQueue::CallCublas(const Product& p, DataType sum_type, cublasComputeType_t compute,
                           const float* factors) {
  CheckCublas(cublasSetPointerMode(Cublas(), factors != nullptr ? CUBLAS_POINTER_MODE_DEVICE
                                                                : CUBLAS_POINTER_MODE_HOST),
              "find its factors");
  const void* alpha = nullptr;
  const void* beta = nullptr;
  VisitAmong<float, double>(sum_type, [&]<class Sum>(Sum) {
    static constexpr Sum kUnscaled[] = {1, 0, 1};
    const Sum* three = factors != nullptr ? reinterpret_cast<const Sum*>(factors) : kUnscaled;
    alpha = three;
    beta = three + (p.accumulate ? 2 : 1);
  });
  const cudaDataType type = CublasType(p.type);
  const auto turn_a = p.transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N;
  const auto turn_b = p.transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N;
  CheckCublas(p.batch.count == 1
                  ? cublasGemmEx_64(cublas_, turn_b, turn_a, p.n, p.m, p.k, alpha, p.b, type,
                                    p.b_pitch, p.a, type, p.a_pitch, beta, p.c,
                                    CublasType(sum_type), p.c_pitch, compute, CUBLAS_GEMM_DEFAULT)
                  : cublasGemmStridedBatchedEx_64(
                        cublas_, turn_b, turn_a, p.n, p.m, p.k, alpha, p.b, type, p.b_pitch,
                        p.batch.b, p.a, type, p.a_pitch, p.batch.a, beta, p.c, CublasType(sum_type),
                        p.c_pitch, p.batch.c, p.batch.count, compute, CUBLAS_GEMM_DEFAULT),
              "multiply");
}

cublasHandle_t GemmQueue::Cublas() {
  if (cublas_ == nullptr) {
    CheckCublas(cublasCreate(&cublas_), "start");
    FollowStream();
  }
  return cublas_;
}

}  // namespace lodflow::cuda
