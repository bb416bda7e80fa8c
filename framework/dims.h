#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <span>
#include <string>

#include "platform/device_context.h"
#include "platform/error.h"

namespace lodflow {

/// A size that is not known until the program runs.
inline constexpr int64_t kUnknown = -1;

/// Whether two sizes are equal, or may turn out to be.
inline bool MayEqual(int64_t a, int64_t b) { return a == b || a == kUnknown || b == kUnknown; }
inline int64_t AddSizes(int64_t a, int64_t b) { return a < 0 || b < 0 ? kUnknown : a + b; }

/// The shape of a tensor, stored in place. With no sizes it is unset: the tensor has no shape yet.
/// A true scalar, which has a shape but no axes, is `Dims::Scalar()`. Fluid has none, so its
/// operators and files give a single number the shape [1].
class Dims {
 public:
  static constexpr int kMaxRank = 9;

  Dims() = default;
  Dims(std::initializer_list<int64_t> sizes) : Dims(std::span(sizes.begin(), sizes.size())) {}
  explicit Dims(std::span<const int64_t> sizes) {
    for (const int64_t size : sizes) push_back(size);
  }

  static Dims Scalar() {
    Dims dims;
    dims.scalar_ = true;
    return dims;
  }

  bool is_scalar() const { return scalar_; }
  bool is_set() const { return rank_ > 0 || scalar_; }
  /// This shape, or [1] if it has no axes.
  Dims AtLeast1D() const { return rank_ > 0 ? *this : Dims{1}; }

  int rank() const { return rank_; }
  int64_t operator[](int axis) const { return sizes_[axis]; }
  int64_t& operator[](int axis) { return sizes_[axis]; }
  int64_t back() const { return sizes_[rank_ - 1]; }
  const int64_t* begin() const { return sizes_.data(); }
  const int64_t* end() const { return sizes_.data() + rank_; }
  bool operator==(const Dims& other) const {
    return rank_ == other.rank_ && scalar_ == other.scalar_ &&
           std::equal(begin(), end(), other.begin(), std::equal_to<>());
  }

  void push_back(int64_t size) {
    LODFLOW_CHECK(rank_ < kMaxRank, "a tensor can have at most {} axes", int{kMaxRank});
    sizes_[rank_++] = size;
    scalar_ = false;
  }

  /// This shape, with another size on one axis.
  Dims With(int axis, int64_t size) const {
    Dims changed = *this;
    changed[axis] = size;
    return changed;
  }

  /// The product of the sizes on axes [first, last), or kUnknown. Throws if it is absurdly large.
  int64_t Product(int first, int last) const;
  int64_t Product() const { return Product(0, rank_); }

  /// Turns an axis that may count from the end into one that does not, and checks it.
  int Axis(int64_t axis) const;
  AxisSplit Around(int axis) const {
    return {Product(0, axis), sizes_[axis], Product(axis + 1, rank_)};
  }

 private:
  std::array<int64_t, kMaxRank> sizes_ = {};
  int rank_ = 0;
  bool scalar_ = false;
};

bool MayEqual(const Dims& a, const Dims& b);
std::string ToString(const Dims& dims);

}  // namespace lodflow
