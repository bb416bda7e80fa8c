#include "framework/dims.h"

namespace lodflow {

int64_t Dims::Product(int first, int last) const {
  // Zeros do not count towards the limit, so that no part of an accepted shape overflows either.
  constexpr int64_t kMaxElements = int64_t{1} << 56;
  int64_t product = 1;
  bool unknown = false;
  bool empty = false;
  for (int axis = first; axis < last; ++axis) {
    const int64_t size = sizes_[axis];
    LODFLOW_CHECK(size >= kUnknown, "the shape {} has a negative size", *this);
    unknown |= size == kUnknown;
    empty |= size == 0;
    const bool overflow = size > 0 && __builtin_mul_overflow(product, size, &product);
    LODFLOW_CHECK(!overflow && product <= kMaxElements, "the shape {} is too large", *this);
  }
  if (unknown) return kUnknown;
  return empty ? 0 : product;
}

int Dims::Axis(int64_t axis) const {
  LODFLOW_CHECK(axis >= -rank_ && axis < rank_, "the shape {} has no axis {}", *this, axis);
  return static_cast<int>(axis < 0 ? axis + rank_ : axis);
}

bool MayEqual(const Dims& a, const Dims& b) {
  return std::ranges::equal(a, b, [](int64_t x, int64_t y) { return MayEqual(x, y); });
}

std::string ToString(const Dims& dims) { return Format("[{}]", Join(dims)); }

}  // namespace lodflow
