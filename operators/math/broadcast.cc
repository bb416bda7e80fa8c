#include "operators/math/broadcast.h"

namespace lodflow {

Alignment Align(const Dims& x, const Dims& y, int axis) {
  if (x == y) return {x, x, x};
  const bool y_is_shorter = y.rank() <= x.rank();
  const Dims& longer = y_is_shorter ? x : y;
  const Dims& shorter = y_is_shorter ? y : x;
  LODFLOW_CHECK(axis >= -1, "axis is {}; it must be -1 or an axis", axis);

  // Trailing ones may stick out past the end.
  int used = shorter.rank();
  while (used > 0 && shorter[used - 1] == 1) --used;
  const bool fits = used == 0 || axis <= longer.rank() - used;
  if (axis == -1 || (x.rank() == y.rank() && (!fits || MayEqual(x, y)))) {
    axis = longer.rank() - shorter.rank();
  } else {
    LODFLOW_CHECK(fits, "the shape {} does not fit in {} from axis {} on", shorter, longer, axis);
  }

  Dims padded;
  Dims out;
  for (int i = 0; i < longer.rank(); ++i) {
    const int64_t a = longer[i];
    const int64_t b = i >= axis && i - axis < used ? shorter[i - axis] : 1;
    LODFLOW_CHECK(a == 1 || b == 1 || MayEqual(a, b), "the shapes {} and {} do not broadcast", x,
                  y);
    padded.push_back(b);
    out.push_back(a == 1 || (a == kUnknown && b != 1) ? b : a);
  }
  return y_is_shorter ? Alignment{x, padded, out} : Alignment{padded, y, out};
}

Broadcast::Broadcast(const Dims& from, const Dims& to) {
  if (from == to) return;
  for (int axis = to.rank() - 1; axis >= 0; --axis) {
    if (to[axis] == 1) continue;
    const bool stretched = from[axis] == 1;
    if (rank == 0) first_stretched = stretched;
    if (rank == 0 || Stretches(rank - 1) != stretched) sizes[rank++] = 1;
    sizes[rank - 1] *= to[axis];
  }
}

void Broadcast::SumBack(DeviceContext& device, const Tensor& stretched, void* out) const {
  Tensor partial = stretched;
  int64_t inner = 1;
  for (int axis = 0; axis < rank; ++axis) {
    if (!Stretches(axis)) {
      inner *= sizes[axis];
      continue;
    }
    const int64_t outer = Dims(std::span(sizes).subspan(axis + 1, rank - axis - 1)).Product();
    Tensor next(stretched.dtype(), {outer, inner});
    const bool last = axis + 2 >= rank;
    device.SumAxis(stretched.dtype(), partial.raw_data(), {outer, sizes[axis], inner}, 1,
                   last ? out : next.Allocate(device.allocator()));
    partial = next;
  }
}

}  // namespace lodflow
