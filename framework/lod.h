// A LoD ("level of detail") cuts the rows of a tensor into sequences, and those into longer ones.
// Each level is a list of offsets into the level below; the last level's count rows.
//
//   [[[a], [b, c]], [[d]]]   has the LoD   [[0, 2, 3], [0, 1, 3, 4]]
//
// An *element* of a level is one sequence of it. Level 0 above has two, and level 1 has three.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "platform/device_context.h"
#include "platform/memory/pooled.h"

namespace lodflow {

/// [begin, end).
struct Range {
  int64_t begin;
  int64_t end;

  int64_t size() const { return end - begin; }
  bool operator==(const Range&) const = default;
};

/// An immutable value that is valid by construction. Copies share their offsets.
class LoD {
 public:
  static constexpr int kMaxLevels = 64;
  using Levels = PooledVector<PooledVector<int64_t>>;
  using Lists = std::vector<std::vector<int64_t>>;

  /// No levels: a plain tensor.
  LoD() = default;
  explicit LoD(Levels offsets);
  LoD(std::initializer_list<std::initializer_list<int64_t>> offsets);
  static LoD FromOffsets(const Lists& offsets);
  static LoD FromLengths(const Lists& lengths);
  /// Levels with no sequences. While a program is built, this stands for any LoD of that depth.
  static LoD Empty(int levels);

  bool empty() const { return shared_ == nullptr; }
  int NumLevels() const;
  int64_t NumElements(int level = 0) const { return std::ssize((*this)[level]) - 1; }
  int64_t NumRows() const { return (*this)[NumLevels() - 1].back(); }
  std::span<const int64_t> operator[](int level) const;
  std::span<const int64_t> last() const { return (*this)[NumLevels() - 1]; }
  bool operator==(const LoD& other) const;

  /// The rows under some elements of a level. One level past the last, elements are rows.
  Range Rows(int level, Range elements) const;

  /// Levels [begin, end), over the same rows: the new last level is turned into row offsets.
  LoD SliceLevels(int begin, int end) const;
  /// Elements [begin, end) of a level, with the levels below it and without those above.
  LoD SliceInLevel(int level, int64_t begin, int64_t end) const;
  /// The first `levels` levels, for a tensor with one row for each element of the next.
  LoD Upper(int levels) const;

  /// A level's offsets, where the kernels of `device` can read them. They are uploaded once.
  const int64_t* OffsetsOn(DeviceContext& device, int level) const;

 private:
  struct Shared;
  std::shared_ptr<Shared> shared_;
};

std::string ToString(const LoD& lod);

/// Assembles a LoD from pieces of others.
class LoDBuilder {
 public:
  explicit LoDBuilder(int levels) : levels_(levels, {0}) {}
  /// Starts with the levels of `upper`, and `lower` empty ones below them.
  LoDBuilder(const LoD& upper, int lower) : LoDBuilder(upper.NumLevels() + lower) {
    for (int level = 0; level < upper.NumLevels(); ++level) {
      levels_[level].assign(upper[level].begin(), upper[level].end());
    }
  }

  /// Adds an element of that length to `level`.
  void AddLength(int level, int64_t length) {
    levels_[level].push_back(levels_[level].back() + length);
  }

  /// Adds some elements of `source`'s `level`, and all that they hold, to this LoD's lowest levels.
  /// Returns their rows in `source`.
  Range AddElements(const LoD& source, int level, Range elements);

  LoD Build() { return LoD(std::move(levels_)); }

 private:
  LoD::Levels levels_;
};

}  // namespace lodflow
