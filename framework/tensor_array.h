#pragma once

#include <cstdint>

#include "framework/lod_tensor.h"
#include "platform/memory/pooled.h"

namespace lodflow {

/// A list of LoDTensors, usually one for each step of a loop. Entries may be unwritten.
///
/// While a program is built, an array has no entries and `prototype` stands for any of them.
struct TensorArray {
  /// The most entries, which keeps a wild index from taking all memory.
  static constexpr int64_t kMaxSize = int64_t{1} << 24;

  int64_t size() const { return std::ssize(entries); }
  bool Has(int64_t index) const {
    return index >= 0 && index < size() && entries[index].has_memory();
  }

  /// An entry that must have been written.
  const LoDTensor& Written(int64_t index) const {
    LODFLOW_CHECK(Has(index), "entry {} was never written; the array's length is {}", index,
                  size());
    return entries[index];
  }

  /// An entry to write, for which the array grows.
  LoDTensor& Grow(int64_t index) {
    LODFLOW_CHECK(index >= 0 && index < kMaxSize, "array index {} is outside [0, {})", index,
                  int64_t{kMaxSize});
    if (index >= size()) entries.resize(index + 1);
    return entries[index];
  }

  const LoDTensor& Prototype() const {
    LODFLOW_CHECK(prototype.dims().is_set(), "nothing declares or writes the array");
    return prototype;
  }

  /// What an empty array reads as: the entries' type, width and LoD depth, with no rows or memory.
  LoDTensor NoRows() const {
    Dims dims = Prototype().dims().With(0, 0);
    for (int axis = 1; axis < dims.rank(); ++axis) dims[axis] = std::max<int64_t>(dims[axis], 0);
    return {LoD::Empty(prototype.NumLevels()), Tensor(prototype.dtype(), dims)};
  }

  PooledVector<LoDTensor> entries;
  LoDTensor prototype;
};

}  // namespace lodflow
