// Where the sequences of a batch lie among its rows. Some operators take either of two forms:
//
//   packed   [1, 2, 3]          with the LoD [[0, 1, 3]]
//   padded   [[1, _], [2, 3]]   with the lengths [1, 2]
#pragma once

#include "framework/context.h"
#include "platform/host_device.h"

namespace lodflow {

/// The last-level sequences of a batch, as plain data that a kernel can capture.
struct Sequences {
  static constexpr int64_t kPacked = -1;

  const int64_t* offsets;
  int64_t count;
  /// The rows from one padded sequence to the next.
  int64_t pitch = kPacked;

  LODFLOW_HOST_DEVICE int64_t Length(int64_t i) const { return offsets[i + 1] - offsets[i]; }
  LODFLOW_HOST_DEVICE int64_t First(int64_t i) const {
    return pitch == kPacked ? offsets[i] : i * pitch;
  }

  /// The sequence that holds a row of the packed form.
  LODFLOW_HOST_DEVICE int64_t Holding(int64_t row) const {
    int64_t low = 0;
    for (int64_t high = count; high - low > 1;) {
      const int64_t middle = (low + high) / 2;
      (offsets[middle] <= row ? low : high) = middle;
    }
    return low;
  }
};

inline Sequences SequencesOf(const LoD& lod) {
  return {lod.last().data(), std::ssize(lod.last()) - 1};
}
inline Sequences SequencesOn(DeviceContext& device, const LoD& lod) {
  return {lod.OffsetsOn(device, lod.NumLevels() - 1), std::ssize(lod.last()) - 1};
}

int64_t LongestSequence(const LoD& lod);

/// The levels of `lod` above the last, and an empty last level to add lengths to.
inline LoDBuilder WithoutLastLengths(const LoD& lod) { return {lod.Upper(lod.NumLevels() - 1), 1}; }

/// A batch in either form.
class SequenceLayout {
 public:
  /// `data` is padded if the kHostValue `lengths` is present, with its steps on axis 1, or on axis
  /// 0 if `time_major`.
  SequenceLayout(Context& ctx, InputSlot data, InputSlot lengths, bool time_major = false);

  bool padded() const { return padded_; }
  /// The number of sequences, which may be kUnknown while a program is built.
  int64_t count() const { return count_; }
  /// The LoD of the packed form.
  const LoD& lod() const { return lod_; }

  Sequences OnHost() const { return {lod_.last().data(), count_, pitch_}; }
  Sequences On(DeviceContext& device) const {
    return {SequencesOn(device, lod_).offsets, count_, pitch_};
  }

 private:
  LoD lod_;
  bool padded_;
  int64_t count_;
  int64_t pitch_ = Sequences::kPacked;
};

/// Checks that an input holds one value in each row: its shape is [T, 1] or [T].
void ExpectColumn(Context& ctx, InputSlot slot);
/// Checks that an input holds int32 or int64.
void ExpectIntegers(Context& ctx, InputSlot slot);
/// Checks that an input holds one integer for each of `count` sequences.
void ExpectOneForEach(Context& ctx, InputSlot slot, int64_t count);
/// Checks that an input holds one integer for each step of a batch, padded or not.
void ExpectTokens(Context& ctx, InputSlot slot, const SequenceLayout& layout);
/// Checks that two inputs line up, and even in a program of Fluid's have the same last level.
void ExpectSameLengths(Context& ctx, InputSlot slot, InputSlot like);

}  // namespace lodflow
