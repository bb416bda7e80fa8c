// The functions of array.h that move elements.
#include <numeric>

#include "compiler/analysis/partial_evaluation.h"
#include "onnx/import/array.h"
#include "operators/common/axes.h"

namespace lodflow::onnx::importing {
namespace {

// The elements of a shape, with Value::kOpenElement for those that only a run knows.
Integers KnownElements(const Value& shape) {
  LODFLOW_CHECK(shape.numel() != kUnknown,
                "the rank of its result is not known until a run, and lodflow needs it before");
  LODFLOW_CHECK(shape.numel() <= Dims::kMaxRank, "a tensor can have at most {} axes",
                int{Dims::kMaxRank});
  if (shape.is_constant()) return shape.integers();
  const Tensor& elements = shape.facts().elements;
  return elements.has_memory() ? ElementsAs<int64_t>(elements)
                               : Integers(shape.numel(), Value::kOpenElement);
}

// The result of an operator, with the sizes that it could not infer but `sizes` has.
Value Refined(const Value& x, const Integers& sizes, int64_t least) {
  Dims dims = x.dims();
  for (int i = 1; i <= std::ssize(sizes); ++i) {
    int64_t& size = dims[dims.rank() - i];
    if (size == kUnknown && sizes[sizes.size() - i] >= least) size = sizes[sizes.size() - i];
  }
  return x.WithDims(dims);
}

// For an operator whose shape is an input: it learns the rank from the attribute.
Attribute RankOf(const Integers& shape) { return Integers(shape.size(), 1); }

Integers Sorted(const Dims& dims, const Integers& axes) {
  const AxisSet set = AxesOf(dims, axes);
  LODFLOW_CHECK(set.count() == axes.size(), "the axes [{}] repeat one", Join(axes));
  return ListOf(dims, set);
}

// The order of a transpose that computes x, if one does.
std::optional<Integers> OrderOf(const Value& x) {
  const Operation* source = x.From("transpose");
  return source != nullptr ? std::optional(source->Attr("axis").integers) : std::nullopt;
}

Integers InSource(const Integers& order, const Value& x, Integers axes) {
  for (int64_t& axis : axes) axis = order[x.Axis(axis)];
  return axes;
}

}  // namespace

Integers Iota(int64_t begin, int64_t end) {
  Integers values(std::max<int64_t>(end - begin, 0));
  std::iota(values.begin(), values.end(), begin);
  return values;
}

Value Shape(const Value& x) {
  Integers sizes(x.dims().begin(), x.dims().end());
  if (x.numel() != kUnknown) return Constant(sizes);
  std::ranges::replace(sizes, kUnknown, int64_t{Value::kOpenElement});
  Value::Facts facts = Cast(Emit("shape", {{"Input", x}}), DataType::kInt64).facts();
  facts.elements = Constant(sizes).facts().tensor;
  return Value(std::move(facts));
}

Value SizeOf(const Value& x, int64_t axis) {
  if (x.size(axis) != kUnknown) return Constant(Integers{x.size(axis)});
  return Slice(Shape(x), 0, x.Axis(axis), x.Axis(axis) + 1);
}

Value Concat(const Values& parts, int64_t axis) {
  LODFLOW_CHECK(!parts.empty(), "there is nothing to join");
  Values kept;
  for (const Value& part : parts) {
    // Exporters leave empty vectors of any rank among the parts.
    if (!(part.rank() == 1 && part.numel() == 0) && part.size(axis) != 0) kept.push_back(part);
  }
  if (kept.size() <= 1) return kept.empty() ? parts[0] : kept[0];
  return Emit("concat", {{"X", kept}}, {{"axis", axis}});
}

Value Reshape(const Value& x, const Value& shape, bool allow_zero) {
  Integers sizes = KnownElements(shape);
  if (sizes.empty()) return AsScalar(x);
  // One size that is open can be worked out from the others.
  const auto is_open = [](int64_t size) { return size == Value::kOpenElement; };
  const bool inferable = std::ranges::count_if(sizes, is_open) == 1 &&
                         std::ranges::count_if(sizes, [](int64_t size) { return size <= 0; }) == 1;
  if (inferable) std::ranges::replace_if(sizes, is_open, -1);
  if (std::ranges::none_of(sizes, is_open))
    return Emit("reshape", {{"X", x}}, {{"shape", sizes}, {"allow_zero", allow_zero}});
  return Refined(Emit("reshape", {{"X", x}, {"Shape", shape}},
                      {{"shape", RankOf(sizes)}, {"allow_zero", allow_zero}}),
                 sizes, 1);
}

Value Flatten(const Value& x, int first, int count) {
  if (count <= 1) return count == 1 ? x : Unsqueeze(x, Integers{first});
  return Emit("flatten_contiguous_range", {{"X", x}},
              {{"start_axis", first}, {"stop_axis", first + count - 1}});
}

Value AsScalar(const Value& x) {
  if (x.rank() == 0) return x;
  return (x.dims() == Dims{1} ? x : Emit("reshape", {{"X", x}}, {{"shape", Integers{1}}}))
      .WithRank(0);
}

Value Squeeze(const Value& x, const Integers& axes) {
  const Integers sorted = Sorted(x.dims(), axes);
  if (sorted.empty()) return x;
  if (std::ssize(sorted) == x.rank()) return AsScalar(x);
  if (const Operation* source = x.From("unsqueeze");
      source && source->Attr("axes").integers == sorted)
    return source->Input();
  // A transpose that comes later may cancel the one before.
  if (const std::optional<Integers> order = OrderOf(x)) {
    const Integers removed = InSource(*order, x, sorted);
    Integers rest;
    for (const int64_t axis : *order) {
      if (std::ranges::count(removed, axis) == 0)
        rest.push_back(axis -
                       std::ranges::count_if(removed, [&](int64_t gone) { return gone < axis; }));
    }
    return Transpose(Squeeze(x.From("transpose")->Input(), removed), rest);
  }
  return Emit("squeeze", {{"X", x}}, {{"axes", sorted}, {"strict", true}});
}

Value Unsqueeze(const Value& x, const Integers& axes) {
  if (axes.empty()) return x;
  const Integers ones(x.rank() + axes.size(), 1);
  const Integers sorted = Sorted(Dims(ones), axes);
  if (x.rank() > 0) return Emit("unsqueeze", {{"X", x}}, {{"axes", sorted}});
  return ones.size() == 1 ? x.WithDims({1}) : Reshape(x, Constant(ones));
}

Value AxisMask(const Value& axes, int rank) {
  const Value none = Constant(Integers(rank, 0));
  return Cast(Put(none, axes, Full(Shape(axes), DataType::kInt64, 1)), DataType::kBool);
}

Value Squeeze(const Value& x, const Value& axes) {
  if (axes.is_constant()) return Squeeze(x, axes.integers());
  const int64_t left = x.rank() - std::ssize(KnownElements(axes));
  if (left == 0) return AsScalar(x);
  const Value removed = Cast(AxisMask(axes, x.rank()), DataType::kInt64);
  const Value kept = Emitter::Current().Emit(
      "top_k_v2", {{"X", removed}}, {{"k", left}, {"largest", false}}, {"Out", "Indices"})[1];
  return Reshape(x, Take(Shape(x), kept));
}

Value Unsqueeze(const Value& x, const Value& axes) {
  if (axes.is_constant()) return Unsqueeze(x, axes.integers());
  const Value added =
      AxisMask(AsVector(axes), x.rank() + static_cast<int>(KnownElements(axes).size()));
  const Value old = Like(Shape(x), 1) - Cast(added, DataType::kInt64);
  const Value sizes = Concat({Constant(Integers{1}), Shape(x)});
  return Reshape(x, Take(sizes, Emit("cumsum", {{"X", old}}) * old));
}

Value Transpose(const Value& x, const Integers& order) {
  LODFLOW_CHECK(std::ssize(Sorted(x.dims(), order)) == x.rank(), "[{}] is no order of {} axes",
                Join(order), x.rank());
  if (const std::optional<Integers> first = OrderOf(x))
    return Transpose(x.From("transpose")->Input(), InSource(*first, x, order));
  const Integers axes = InSource(Iota(0, x.rank()), x, order);
  return std::ranges::is_sorted(axes) ? x : Emit("transpose", {{"X", x}}, {{"axis", axes}});
}

Value MoveAxis(const Value& x, int64_t from, int64_t to) {
  Integers order = Iota(0, x.rank());
  order.erase(order.begin() + x.Axis(from));
  order.insert(order.begin() + x.Axis(to), x.Axis(from));
  return Transpose(x, order);
}

Value Slice(const Value& x, const Integers& axes, const Value& starts, const Value& ends,
            const Value& steps) {
  if (Sorted(x.dims(), axes).empty()) return x;
  // Only what is kept needs to be transposed.
  if (const std::optional<Integers> order = OrderOf(x)) {
    return Transpose(
        Slice(x.From("transpose")->Input(), InSource(*order, x, axes), starts, ends, steps),
        *order);
  }
  const Value strides = steps ? steps : Constant(Integers(axes.size(), 1));
  const Value result = Emit(
      "strided_slice",
      {{"Input", x}, {"StartsTensor", starts}, {"EndsTensor", ends}, {"StridesTensor", strides}},
      {{"axes", axes},
       {"ends_from_end", true},
       {"starts", RankOf(axes)},
       {"ends", RankOf(axes)},
       {"strides", RankOf(axes)}});
  const bool whole = x.numel() != kUnknown && result.dims() == x.dims() && strides.IsAll(1);
  return whole ? x : result;
}

Value Slice(const Value& x, int64_t axis, int64_t start, int64_t end, int64_t step) {
  if (start == 0 && end == kToTheEnd && step == 1) return x;
  return Slice(x, {axis}, Constant(Integers{start}), Constant(Integers{end}),
               Constant(Integers{step}));
}

Value Take(const Value& x, const Value& indices, int64_t axis) {
  if (indices.rank() == 0 && x.rank() > 1 && indices.is_constant() && x.size(axis) == 1 &&
      (indices.IsAll(0) || indices.IsAll(-1))) {
    return Squeeze(x, Integers{axis});
  }
  const Value taken = Emit("take", {{"X", x}, {"Index", indices}}, {{"axis", x.Axis(axis)}});
  return indices.rank() == 0 ? Squeeze(taken, Integers{x.Axis(axis)}) : taken;
}

Value Take(const Value& x, int64_t index, int64_t axis) {
  return Take(x, AsScalar(Constant(Integers{index})), axis);
}

Value TakeAlongAxis(const Value& x, const Value& indices, int64_t axis) {
  return Take(AsVector(x), Emit("positions_along_axis", {{"X", x}, {"Index", indices}},
                                {{"axis", x.Axis(axis)}}));
}

Value Put(const Value& base, const Value& positions, const Value& values) {
  const Value checked = Emit("positions_along_axis", {{"X", base}, {"Index", positions}});
  return Emit("put", {{"X", base}, {"Index", checked}, {"Updates", Cast(values, base.dtype())}});
}

Value Broadcast(const Value& x, const Value& shape) {
  const Integers sizes = KnownElements(shape);
  if (sizes.empty()) return x;
  return Refined(Emit("broadcast_with", {{"X", x}, {"Shape", shape}}, {{"shape", RankOf(sizes)}}),
                 sizes, 2);
}

Value Full(const Value& shape, DataType dtype, double number) {
  const Integers sizes = KnownElements(shape);
  if (sizes.empty()) return Constant(dtype, number);
  Value::Facts facts = Emit("fill_constant", {{"ShapeTensor", shape}},
                            {{"shape", RankOf(sizes)}, {"dtype", dtype}, {"value", number}})
                           .facts();
  facts.zeros = number == 0;
  return Refined(Value(std::move(facts)), sizes, 0);
}

Value Arange(const Value& end) {
  return Emit("range", {{"Start", Like(end, 0)}, {"End", end}, {"Step", Like(end, 1)}});
}

Value PadWith(const Value& x, int axis, const Value& before, const Value& after,
              const Value& filler) {
  const auto border = [&](const Value& size) {
    const Value shape = Shape(x);
    return Broadcast(
        filler, Concat({Slice(shape, 0, 0, axis), size, Slice(shape, 0, axis + 1, kToTheEnd)}));
  };
  Values parts = {x};
  if (!before.IsAll(0)) parts.insert(parts.begin(), border(before));
  if (!after.IsAll(0)) parts.push_back(border(after));
  return Concat(parts, axis);
}

}  // namespace lodflow::onnx::importing
