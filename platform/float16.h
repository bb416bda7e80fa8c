#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "platform/host_device.h"

namespace lodflow {

/// A 16-bit IEEE-style number, for storage only: convert it to its Accumulator to compute.
template <int kExponentBits>
class HalfFloat {
 public:
  HalfFloat() = default;

  /// Rounds to nearest, ties to even. Only a type that a float cannot hold goes by way of double,
  /// so that it is not rounded twice.
  template <class From>
  requires std::is_convertible_v<From, double> LODFLOW_HOST_DEVICE explicit HalfFloat(From value) {
    if constexpr (std::is_same_v<From, float> || sizeof(From) < sizeof(float)) {
      bits_ = Rounded<uint32_t, 8>(static_cast<float>(value));
    } else {
      bits_ = Rounded<uint64_t, 11>(static_cast<double>(value));
    }
  }

  /// Exact.
  LODFLOW_HOST_DEVICE operator float() const {  // NOLINT(google-explicit-constructor)
    const uint32_t magnitude = bits_ & 0x7fffU;
    uint32_t wide = magnitude << (23 - kFractionBits);
    if (magnitude >= kInfinity) wide |= 0x7f800000U;
    float value = 0;
    memcpy(&value, &wide, sizeof value);
    if constexpr (kBias == 15) {
      // The factor goes from this bias to float's, 127. A subnormal float16 is a normal float, but
      // `value` is still subnormal for it, and a run on the CPU would multiply that as a zero.
      const bool subnormal = magnitude < 1U << kFractionBits;
      value = subnormal ? static_cast<float>(magnitude) * 0x1p-24F : value * 0x1p112F;
    }
    return (bits_ >> 15) != 0 ? -value : value;
  }

 private:
  static constexpr int kFractionBits = 15 - kExponentBits;
  static constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
  static constexpr uint32_t kInfinity = ((1U << kExponentBits) - 1) << kFractionBits;

  template <class Word, int kWideExponentBits, class Wide>
  LODFLOW_HOST_DEVICE static uint16_t Rounded(Wide value) {
    constexpr int kSignBit = 8 * sizeof(Word) - 1;
    constexpr int kWideFractionBits = kSignBit - kWideExponentBits;
    constexpr int kWideBias = (1 << (kWideExponentBits - 1)) - 1;
    constexpr Word kOne = Word{1} << kWideFractionBits;
    Word wide = 0;
    memcpy(&wide, &value, sizeof wide);
    // A subnormal number has the smallest exponent, and no leading 1.
    const int field = static_cast<int>(wide << 1 >> (kWideFractionBits + 1));
    const Word digits = (wide & (kOne - 1)) | (field > 0 ? kOne : 0);
    const int exponent = (field > 0 ? field : 1) - kWideBias + kBias;
    const int shift = kWideFractionBits - kFractionBits + (exponent < 1 ? 1 - exponent : 0);
    Word magnitude = 0;
    if (value != value) {
      magnitude = kInfinity | 1U << (kFractionBits - 1);
    } else if (shift < kWideFractionBits + 2) {
      const Word below_half = (Word{1} << (shift - 1)) - 1;
      // The leading digit, and any carry from rounding, move into the exponent.
      magnitude = (digits + below_half + (digits >> shift & 1)) >> shift;
      if (exponent > 1) magnitude += static_cast<Word>(exponent - 1) << kFractionBits;
      if (magnitude > kInfinity) magnitude = kInfinity;
    }
    return static_cast<uint16_t>(wide >> kSignBit << 15 | magnitude);
  }

  uint16_t bits_;
};

using float16 = HalfFloat<5>;
using bfloat16 = HalfFloat<8>;

}  // namespace lodflow
