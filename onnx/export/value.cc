#include "onnx/export/value.h"

#include <algorithm>
#include <cctype>
#include <numeric>

namespace lodflow::onnx::exporting {
namespace {

Integers SizesOtherThanOne(const Dims& dims) {
  Integers sizes(dims.begin(), dims.end());
  std::erase(sizes, 1);
  return sizes;
}

Integers AxesOfSizeOne(const Dims& dims) {
  Integers axes = AxesBetween(0, dims.rank());
  std::erase_if(axes, [&](int64_t axis) { return dims[axis] != 1; });
  return axes;
}

}  // namespace

Wire Reshaped(Emitter& g, const Value& x, const Dims& dims) {
  if (std::ranges::count(dims, kUnknown) <= 1)
    return x.dims == dims ? x.name : g.Reshape(x, Integers(dims.begin(), dims.end()));
  LODFLOW_CHECK(SizesOtherThanOne(x.dims) == SizesOtherThanOne(dims), "from the shape {} to {}",
                x.dims, dims);
  const Integers removed = AxesOfSizeOne(x.dims);
  return g.Unsqueeze(removed.empty() ? x.name : g("Squeeze", {x, g.List(removed)}),
                     AxesOfSizeOne(dims));
}

// ONNX Runtime's Where does not take the types of one byte.
Wire Choose(Emitter& g, WireView condition, WireView yes, WireView no, DataType dtype) {
  if (SizeOf(dtype) > 1) return g("Where", {condition, yes, no});
  constexpr DataType kWide = DataType::kInt32;
  return g.Cast(g("Where", {condition, g.Cast(yes, kWide), g.Cast(no, kWide)}), dtype);
}

std::string ActivationName(std::string activation) {
  activation[0] = static_cast<char>(std::toupper(activation[0]));
  return activation;
}

Wire Activated(Emitter& g, const std::string& activation, WireView x) {
  return activation == "identity" ? Wire(x) : g(ActivationName(activation), {x});
}

Wire Channels::ToFirst(Emitter& g, WireView x) const {
  Integers order = AxesBetween(0, rank_ - 1);
  order.insert(order.begin() + 1, rank_ - 1);
  return last_ ? g.Transpose(x, order) : Wire(x);
}

Wire Channels::Back(Emitter& g, WireView x) const {
  Integers order = AxesBetween(0, rank_);
  std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return last_ ? g.Transpose(x, order) : Wire(x);
}

Integers Channels::Extent(const Dims& dims) const {
  return last_ ? Integers(dims.begin() + 1, dims.end() - 1)
               : Integers(dims.begin() + 2, dims.end());
}

Integers AxesBetween(int64_t first, int64_t last) {
  Integers axes(last - first);
  std::iota(axes.begin(), axes.end(), first);
  return axes;
}

}  // namespace lodflow::onnx::exporting
