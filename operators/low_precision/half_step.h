#pragma once

#include <array>
#include <cstdint>

namespace lodflow {

/// One operator of an @half_stack, whose values lie in numbered slots. All its fields are words, so
/// that a list of steps is one attribute.
struct HalfStep {
  // NOLINTNEXTLINE(performance-enum-size)
  enum Kind : int64_t { kRound, kDense, kGate, kRotation, kAttention, kNorm };
  using Three = std::array<int64_t, 3>;
  static constexpr int64_t kNone = -1;

  Kind kind;
  /// Slots, in the order of the operator's own.
  Three in = {kNone, kNone, kNone}, out = {kNone, kNone, kNone};
  /// The columns of each of `in`, and of the results.
  Three in_widths = {};
  int64_t out_width = 0;
  /// It takes so many weights or gains from the stack's parameters, and then so many biases.
  int64_t weights = 0, biases = 0;
  int64_t transposed = 0, widens = 0, activation = 0;
  int64_t heads = 0, window = 0;
  /// Attention's scale, or the norm's ε.
  double constant = 0;
};

using HalfStepWords = std::array<int64_t, sizeof(HalfStep) / sizeof(int64_t)>;

}  // namespace lodflow
