// A float for formulas of plain arithmetic, whose selections have no branches. The compiler can
// then vectorise a whole formula as one loop, where an Expression makes a pass for each operation.
// Both give the same bits.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

namespace lodflow {

struct Branchless {
  struct Mask {
    int32_t bits;
  };

  explicit Branchless(double number) : value(static_cast<float>(number)) {}
  explicit Branchless(float number) : value(number) {}
  explicit Branchless(int number) : value(static_cast<float>(number)) {}

  friend Branchless operator+(Branchless a, Branchless b) { return Branchless(a.value + b.value); }
  friend Branchless operator-(Branchless a, Branchless b) { return Branchless(a.value - b.value); }
  friend Branchless operator*(Branchless a, Branchless b) { return Branchless(a.value * b.value); }
  friend Branchless operator/(Branchless a, Branchless b) { return Branchless(a.value / b.value); }
  friend Branchless operator-(Branchless a) { return Branchless(-a.value); }
  friend Mask operator<(Branchless a, Branchless b) { return {a.value < b.value ? -1 : 0}; }
  friend Mask operator>(Branchless a, Branchless b) { return b < a; }

  // With ?:, GCC would move the arithmetic into branches, and keep them in case it traps.
  friend Branchless Select(Mask mask, Branchless yes, Branchless no) {
    return Branchless(std::bit_cast<float>((std::bit_cast<int32_t>(yes.value) & mask.bits) |
                                           (std::bit_cast<int32_t>(no.value) & ~mask.bits)));
  }
  friend Branchless Max(Branchless a, Branchless b) { return Select(b.OrIsNan(a < b), b, a); }
  friend Branchless Min(Branchless a, Branchless b) { return Select(b.OrIsNan(b < a), b, a); }
  friend Branchless MultiplyNoNan(Branchless a, Branchless b) {
    return a * Select(Mask{a.value == 0 ? -1 : 0}, Branchless(0), b);
  }
  friend Branchless Abs(Branchless a) { return Branchless(std::abs(a.value)); }
  friend Branchless Sqrt(Branchless a) { return Branchless(std::sqrt(a.value)); }

  Mask OrIsNan(Mask mask) const { return {mask.bits | (value != value ? -1 : 0)}; }

  float value;
};

}  // namespace lodflow
