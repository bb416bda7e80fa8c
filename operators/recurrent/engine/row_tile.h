#pragma once

#include <algorithm>
#include <array>
#include <cstring>

#include "platform/cpu/simd.h"
#include "platform/expression.h"

namespace lodflow::recurrent {

/// Where one row's inputs and outputs of a formula are.
template <class T>
struct RowPlaces {
  std::array<const T*, Expression::kMaxInputs> inputs;
  std::array<T*, Expression::kMaxInputs> outputs;
  int input_count = 0;
  int output_count = 0;
};

/// Runs a formula on rows. Starting an instruction costs as much as a hundred of its elements, so
/// narrow rows are first copied side by side. The formula reads and writes the same places of every
/// row, or none.
template <class T>
class RowTile {
 public:
  /// How many rows are worth taking at once, given the most inputs and outputs of any formula.
  static int64_t Height(int64_t width, int64_t values) {
    const int64_t rows =
        std::min({simd::kTile / width, kCapacity / (width * values), kMaxOutputs / values});
    return rows >= 4 ? rows : 1;
  }

  /// `locate(i, places)` fills in those of row i.
  template <class Locate>
  static void Run(const Expression& formula, int64_t rows, int64_t width, const Locate& locate) {
    RowPlaces<T> row;
    if (rows == 1) {
      locate(0, row);
      return formula.Evaluate(row.inputs.data(), row.outputs.data(), width);
    }
    alignas(64) std::array<T, kCapacity> memory;
    std::array<T*, kMaxOutputs> targets;
    const auto part = [&](int64_t k) { return memory.data() + k * rows * width; };
    for (int64_t i = 0; i < rows; ++i) {
      locate(i, row);
      for (int k = 0; k < row.input_count; ++k) {
        if (row.inputs[k] != nullptr && formula.Reads(k))
          Copy(row.inputs[k], width, part(k) + i * width);
      }
      std::copy_n(row.outputs.begin(), row.output_count, targets.begin() + i * row.output_count);
    }
    for (int k = 0; k < row.input_count; ++k) {
      if (row.inputs[k] != nullptr) row.inputs[k] = part(k);
    }
    for (int k = 0; k < row.output_count; ++k) {
      if (row.outputs[k] != nullptr) row.outputs[k] = part(row.input_count + k);
    }
    formula.Evaluate(row.inputs.data(), row.outputs.data(), rows * width);
    for (int64_t i = 0; i < rows; ++i) {
      for (int k = 0; k < row.output_count; ++k) {
        if (row.outputs[k] != nullptr)
          Copy(row.outputs[k] + i * width, width, targets[i * row.output_count + k]);
      }
    }
  }

 private:
  static constexpr int64_t kCapacity = 32 * simd::kTile;
  static constexpr int64_t kMaxOutputs = 2048;

  // Copies of a fixed size need no call. The last may overlap the one before.
  static void Copy(const T* from, int64_t count, T* to) {
    constexpr int64_t kRun = 16;
    if (count < kRun) return void(std::copy_n(from, count, to));
    for (int64_t i = 0; i < count; i += kRun) {
      const int64_t first = std::min(i, count - kRun);
      std::memcpy(to + first, from + first, kRun * sizeof(T));
    }
  }
};

}  // namespace lodflow::recurrent
