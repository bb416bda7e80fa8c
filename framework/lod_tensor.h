//   auto words = LoDTensor::FromNested(std::vector<std::vector<int64_t>>{{75, 64, 66}, {}, {48}});
//   words.lod();                            // [[0, 3, 3, 4]]
//   words.dims();                           // [4, 1]
//   ToString(words.SliceInLevel(0, 1, 3));  // "[[], [48]]"
#pragma once

#include <algorithm>
#include <iosfwd>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "framework/lod.h"
#include "framework/tensor.h"

namespace lodflow {

/// A batch of sequences: a Tensor of rows, and the LoD that divides them.
class LoDTensor : public Tensor {
 public:
  LoDTensor() = default;
  explicit LoDTensor(Tensor rows) : Tensor(std::move(rows)) {}
  LoDTensor(LoD lod, Tensor rows) : Tensor(std::move(rows)) { set_lod(std::move(lod)); }

  /// A tensor on the CPU with these values, in row-major order.
  template <class T>
  static LoDTensor FromValues(const std::vector<T>& values, const Dims& dims, LoD lod = {}) {
    Tensor rows(kTypeOf<T>, dims);
    LODFLOW_CHECK(rows.numel() == std::ssize(values), "{} values do not fill the shape {}",
                  values.size(), dims);
    std::ranges::copy(values, reinterpret_cast<T*>(rows.Allocate(HostAllocator())));
    return {std::move(lod), std::move(rows)};
  }

  /// A tensor on the CPU from vectors of vectors. The innermost `row_axes` lists make up a row; if
  /// that is 0, each value is a row of width 1. All lists around a row but the outermost are
  /// levels.
  template <class Item>
  static LoDTensor FromNested(const std::vector<Item>& lists, int row_axes = 0);

  const LoD& lod() const { return lod_; }
  /// Throws if `lod` does not fit the rows.
  void set_lod(LoD lod);
  bool Fits(const LoD& lod) const;
  void CheckFits(const LoD& lod) const;

  int NumLevels() const { return lod_.NumLevels(); }
  int64_t NumElements(int level = 0) const { return lod_.NumElements(level); }
  /// An *item* is a top-level sequence, or a row if there is no LoD.
  int64_t NumItems() const { return lod_.empty() ? dims()[0] : lod_.NumElements(); }

  /// Views, as for LoD's methods of these names.
  LoDTensor SliceLevels(int begin, int end) const { return {lod_.SliceLevels(begin, end), *this}; }
  LoDTensor SliceInLevel(int level, int64_t begin, int64_t end) const;

  /// A copy of the values, wherever they are.
  template <class T>
  std::vector<T> ToVector() const {
    Tensor host;
    host.CopyFrom(*this, Place::Cpu());
    return std::vector<T>(host.data<T>(), host.data<T>() + host.numel());
  }

 private:
  LoD lod_;
};

/// Tensors by the name of their variable.
using Batch = std::map<std::string, LoDTensor, std::less<>>;

/// Nested brackets: "[[1, 2], [], [3]]". A last axis of size 1 is left out.
std::string ToString(const LoDTensor& tensor);
std::ostream& operator<<(std::ostream& out, const LoDTensor& tensor);

/// "float32 [5, 3], lod_level 1"
std::string Describe(const LoDTensor& tensor);

/// The shape of nested lists, from the length of every list at each depth. The `levels` depths
/// inside the outermost list become the LoD. Deeper lists are axes, and must agree in length.
std::pair<LoD, Dims> ShapeOfLists(const LoD::Lists& lengths, int levels);

namespace detail {

template <class T>
struct Nested {
  using Value = T;
  static constexpr int kDepth = 0;
  static void Flatten(const T& value, int /*depth*/, LoD::Lists& /*lengths*/,
                      std::vector<T>& values) {
    values.push_back(value);
  }
};

template <class Item>
struct Nested<std::vector<Item>> {
  using Value = typename Nested<Item>::Value;
  static constexpr int kDepth = Nested<Item>::kDepth + 1;
  static void Flatten(const std::vector<Item>& list, int depth, LoD::Lists& lengths,
                      std::vector<Value>& values) {
    lengths[depth].push_back(std::ssize(list));
    for (const Item& item : list) Nested<Item>::Flatten(item, depth + 1, lengths, values);
  }
};

}  // namespace detail

template <class Item>
LoDTensor LoDTensor::FromNested(const std::vector<Item>& lists, int row_axes) {
  using Nested = detail::Nested<std::vector<Item>>;
  LoD::Lists lengths(Nested::kDepth);
  std::vector<typename Nested::Value> values;
  Nested::Flatten(lists, 0, lengths, values);
  auto [lod, dims] = ShapeOfLists(lengths, Nested::kDepth - 1 - row_axes);
  if (row_axes == 0) dims.push_back(1);
  return FromValues(values, dims, lod);
}

}  // namespace lodflow
