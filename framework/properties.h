// What an operator can tell the passes about itself. A pass asks for a property and not for a name,
// so it treats a plug-in's operator as well as a built-in one. Operator has the questions.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

namespace lodflow {

/// Some of an operator's arguments: those of one slot, or one of them.
template <bool kIsOutput>
struct SlotHandle {
  int first = 0;
  int size = 0;

  SlotHandle operator[](int index) const { return {first + index, 1}; }
};
using InputSlot = SlotHandle<false>;
using OutputSlot = SlotHandle<true>;

/// Where a batch may be cut, so that the results for the parts, one after another, are the results
/// for the whole. For a random operator they only need to have the same distribution.
struct Independence {
  /// Each level implies the one before it.
  enum class Of : uint8_t {
    kNothing,
    /// The batch may be cut between top-level sequences, or between rows if it has no LoD.
    kSequences,
    /// Row i of each result comes from row i of the batch alone, whatever the LoD is.
    kRows,
  };

  /// This, or nothing unless the condition holds.
  Independence If(bool condition) const { return condition ? *this : Independence(); }

  Of of = Of::kNothing;
  /// The inputs that hold the batch. All others are weights, which each part gets whole.
  std::vector<InputSlot> batch;
  /// Whether the batch gives only the number of rows, so that their order does not matter.
  bool only_counts = false;
};

inline Independence RowWise(std::vector<InputSlot> batch) {
  return {Independence::Of::kRows, std::move(batch)};
}
inline Independence SequenceWise(std::vector<InputSlot> batch) {
  return {Independence::Of::kSequences, std::move(batch)};
}

/// Says that an operator's only output is its only input, reduced along some axes.
struct ReducedAxes {
  enum class By : uint8_t { kSum, kMean, kMax, kMin, kProduct };

  By by;
  /// In ascending order, and none is negative.
  std::vector<int64_t> axes;
  /// Whether the result keeps those axes, with the size 1.
  bool kept = false;
};

}  // namespace lodflow
