// The 16-bit operand types of tensor cores. Each has these members:
//
//   kParts                how many 16-bit numbers stand for one float
//   Pack(a, b, words)     gives a word for each part, with that of `a` in its lower half
//   MultiplyAdd(a, b, c)  c[16, 8] += a[16, 16] · b[16, 8], for fragments as in mma_tile.h
//
// This file needs no standard header, so that NVRTC can compile it.
#pragma once

namespace lodflow::cuda {

#define LODFLOW_MMA_16BIT(type)                                                                  \
  __device__ __forceinline__ static void MultiplyAdd(const uint4& a, const uint2& b, float* c) { \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                                   \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                   \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                         \
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));                           \
  }

struct Float16 {
  static constexpr int kParts = 1;
  /// Gradients would underflow in it, unless they are multiplied by a Float16Scale.
  static constexpr bool kNeedsScale = true;

  __device__ static void Pack(float a, float b, unsigned* words) {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(words[0]) : "f"(a), "f"(b));
  }
  /// For a value that is only stored. One beyond the range becomes the largest.
  __device__ static unsigned short Rounded(float value) {
    unsigned short bits;
    asm("cvt.rn.satfinite.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
  }
  __device__ static float Widen(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
  LODFLOW_MMA_16BIT("f16")
};

struct BFloat16 {
  static constexpr int kParts = 1;
  static constexpr bool kNeedsScale = false;

  __device__ static void Pack(float a, float b, unsigned* words) {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(words[0]) : "f"(a), "f"(b));
  }
  __device__ static unsigned short Rounded(float value) {
    unsigned word;
    Pack(value, 0, &word);
    return word;
  }
  __device__ static float Widen(unsigned short bits) { return __uint_as_float(bits << 16); }
  LODFLOW_MMA_16BIT("bf16")
};

#undef LODFLOW_MMA_16BIT

/// A float as the sum of three bfloat16 numbers, largest first. That is exact from 1e-33 up, and
/// unlike a split into float16 it needs no scale. Of the nine products of two such sums, the three
/// smallest are below float32's rounding error, which leaves six.
///
/// The lower parts of an infinity are NaN. So where the product of the first parts is not finite,
/// that alone is the result.
struct BFloat16x3 : BFloat16 {
  static constexpr int kParts = 3;

  __device__ static void Pack(float a, float b, unsigned* words) {
    // The first part is truncated, since rounding could overflow.
    asm("cvt.rz.bf16x2.f32 %0, %2, %1;" : "=r"(words[0]) : "f"(a), "f"(b));
#pragma unroll
    for (int part = 1; part < kParts; ++part) {
      a -= __uint_as_float(words[part - 1] << 16);
      b -= __uint_as_float(words[part - 1] & 0xffff0000U);
      BFloat16::Pack(a, b, words + part);
    }
  }
};

__device__ inline bool IsFinite(float value) { return fabsf(value) < __int_as_float(0x7f800000); }

/// The power of two that brings some floats into the upper end of float16's range.
struct Float16Scale {
  /// The larger of two results is that of the larger value.
  __device__ static unsigned MagnitudeOf(float value) {
    return IsFinite(value) ? __float_as_uint(fabsf(value)) : 0;
  }

  __device__ explicit Float16Scale(unsigned largest_magnitude) {
    const unsigned exponent = max(largest_magnitude >> 23, 15U) - 14;
    factor = __uint_as_float((254 - exponent) << 23);
    inverse = __uint_as_float(exponent << 23);
  }

  float factor;
  float inverse;
};

}  // namespace lodflow::cuda
