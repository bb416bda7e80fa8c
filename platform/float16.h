#pragma once

#include <cstdint>
#include <cstring>

#include "platform/host_device.h"

namespace lodflow {

/// A 16-bit IEEE-style number, for storage only: convert it to compute.
template <int kExponentBits>
class HalfFloat {
 public:
  HalfFloat() = default;

  /// Rounds to nearest, ties to even.
  LODFLOW_HOST_DEVICE explicit HalfFloat(double value) {
    uint64_t wide = 0;
    memcpy(&wide, &value, sizeof wide);
    const auto sign = static_cast<uint16_t>(wide >> 63 << 15);
    const int exponent = static_cast<int>(wide >> 52 & 0x7ff) - 1023 + kBias;
    const int shift = 52 - kFractionBits + (exponent < 1 ? 1 - exponent : 0);
    uint64_t magnitude = 0;
    if (value != value) {
      magnitude = kInfinity | 1U << (kFractionBits - 1);
    } else if (shift < 54) {
      const uint64_t one = uint64_t{1} << 52;
      const uint64_t digits = (wide & (one - 1)) | one;
      const uint64_t below_half = (uint64_t{1} << (shift - 1)) - 1;
      // The leading digit, and any carry from rounding, move into the exponent.
      magnitude = (digits + below_half + (digits >> shift & 1)) >> shift;
      if (exponent > 1) magnitude += static_cast<uint64_t>(exponent - 1) << kFractionBits;
      if (magnitude > kInfinity) magnitude = kInfinity;
    }
    bits_ = sign | static_cast<uint16_t>(magnitude);
  }

  /// Exact.
  LODFLOW_HOST_DEVICE operator float() const {  // NOLINT(google-explicit-constructor)
    const uint32_t magnitude = bits_ & 0x7fffU;
    uint32_t wide = magnitude << (23 - kFractionBits);
    if (magnitude >= kInfinity) wide |= 0x7f800000U;
    float value = 0;
    memcpy(&value, &wide, sizeof value);
    if constexpr (kBias == 15) value *= 0x1p112F;  // From this bias to float's, 127.
    return (bits_ >> 15) != 0 ? -value : value;
  }

 private:
  static constexpr int kFractionBits = 15 - kExponentBits;
  static constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
  static constexpr uint32_t kInfinity = ((1U << kExponentBits) - 1) << kFractionBits;

  uint16_t bits_;
};

using float16 = HalfFloat<5>;
using bfloat16 = HalfFloat<8>;

}  // namespace lodflow
