#pragma once

#include "platform/cuda/mma_16bit.h"
#include "platform/data_type.h"

namespace lodflow::cuda {

/// Four neighbours in a row, for a kernel that reads and writes values of 16 bits. In memory they
/// are float32, float16 or bfloat16.
struct alignas(16) Run {
  static constexpr int kSize = 4;

  /// A row of a view need not be aligned.
  __device__ static Run Load(const float* from) {
    if (reinterpret_cast<uintptr_t>(from) % sizeof(Run) == 0)
      return *reinterpret_cast<const Run*>(from);
    return {from[0], from[1], from[2], from[3]};
  }
  __device__ static Run Load(DataType type, const void* from, int64_t at) {
    if (type == DataType::kFloat32) return Load(static_cast<const float*>(from) + at);
    const ushort4 bits = *reinterpret_cast<const ushort4*>(static_cast<const uint16_t*>(from) + at);
    return type == DataType::kFloat16 ? Widened<Float16>(bits) : Widened<BFloat16>(bits);
  }

  __device__ void Store(float* to) const { *reinterpret_cast<Run*>(to) = *this; }
  __device__ void Store(DataType type, void* to, int64_t at) const {
    if (type == DataType::kFloat32) return Store(static_cast<float*>(to) + at);
    *reinterpret_cast<uint2*>(static_cast<uint16_t*>(to) + at) =
        type == DataType::kFloat16 ? Packed<Float16>() : Packed<BFloat16>();
  }

  __device__ float& operator[](int j) { return values[j]; }
  __device__ float operator[](int j) const { return values[j]; }
  __device__ Run& operator+=(const Run& other) {
    for (int j = 0; j < kSize; ++j) values[j] += other[j];
    return *this;
  }

  template <class Half>
  __device__ static Run Widened(ushort4 bits) {
    return {Half::Widen(bits.x), Half::Widen(bits.y), Half::Widen(bits.z), Half::Widen(bits.w)};
  }
  template <class Half>
  __device__ uint2 Packed() const {
    uint2 words = {};
#if __CUDA_ARCH__ >= 800
    Half::Pack(values[0], values[1], &words.x);
    Half::Pack(values[2], values[3], &words.y);
#endif
    return words;
  }

  float values[kSize];
};

/// GELU in the tanh form that cuBLASLt has: x × Gate(x).
struct TanhGelu {
  static constexpr float kLinear = 0.7978845608F;
  static constexpr float kCubic = 0.044715F * kLinear;

  __device__ static float Gate(float x) {
    float y = x * (kLinear + kCubic * x * x);
    asm("tanh.approx.f32 %0, %0;" : "+f"(y));
    return 0.5F + 0.5F * y;
  }
  __device__ static float Of(float x) { return x * Gate(x); }
  __device__ static float Slope(float x) {
    const float gate = Gate(x), spread = 2 * gate * (1 - gate);
    return spread == 0 ? gate : gate + spread * x * (kLinear + 3 * kCubic * x * x);
  }
};

}  // namespace lodflow::cuda
