// Operators that work along an axis.
#include "onnx/export/families.h"

namespace lodflow::onnx::exporting {
namespace {

// Axes are never negative here: ONNX Runtime mishandles those if the tensor is empty.
Wire ReducedAlong(Emitter& g, std::string_view type, const Value& x, Integers axes, bool keep) {
  if (axes.empty()) axes = AxesBetween(0, x.rank());
  for (int64_t& axis : axes) axis = x.dims.Axis(axis);
  return g(type, {x, g.List(axes)}, {{"keepdims", keep ? 1 : 0}});
}

void ReduceAxes(Emitter& g, Call& op) {
  op.Ignore({"out_dtype", "dim"});
  const DataType dtype = op.Result().dtype;
  Value x = op.In();
  // This operator set reduces no bool.
  const DataType computed = dtype == DataType::kBool ? DataType::kInt32 : dtype;
  if (x.dtype != computed) x.name = g.Cast(x, computed);
  const Integers axes = op.Flag("reduce_all") ? Integers() : op.Ints("dim");
  const Wire result = ReducedAlong(g, op.counterpart(), x, axes, op.Flag("keep_dim"));
  op.SetAtLeast1D("Out",
                  dtype == computed ? result : g("Greater", {result, g.Number(computed, 0)}));
}

void Mean(Emitter& g, Call& op) {
  op.SetAtLeast1D("Out", ReducedAlong(g, "ReduceMean", op.In(), {}, false));
}

// X and the attribute `axis`, or with `flatten` all of X as a vector.
std::pair<Wire, int64_t> Searched(Emitter& g, Call& op) {
  op.Ignore({"axis"});
  if (op.Flag("flatten")) return {g.Reshape(op.In(), {-1}), 0};
  return {op.In().name, op.In().dims.Axis(op.Int("axis"))};
}

void ArgExtreme(Emitter& g, Call& op) {
  op.Ignore({"dtype"});
  const auto [x, axis] = Searched(g, op);
  const Value result = op.Result();
  Wire best = g(op.counterpart(), {x}, {{"axis", axis}, {"keepdims", op.Flag("keepdims") ? 1 : 0}});
  if (op.Flag("flatten")) best = g.Reshape(best, Integers(result.rank(), 1));
  op.SetAtLeast1D("Out", g.Cast(best, result.dtype));
}

void CumulativeSum(Emitter& g, Call& op) {
  const auto [x, axis] = Searched(g, op);
  op.Set(g("CumSum", {x, g.Index(axis)},
           {{"exclusive", op.Flag("exclusive") ? 1 : 0}, {"reverse", op.Flag("reverse") ? 1 : 0}}));
}

void Best(Emitter& g, Call& op, int64_t axis, bool largest) {
  const Wire k = g.Unsqueeze(op.Number("k", DataType::kInt64), {0});
  const Names best =
      g.Add("TopK", {op.In().name, k}, {{"axis", axis}, {"largest", largest ? 1 : 0}}, 2);
  op.Set(best[0]);
  op.Set("Indices", best[1]);
}

void TopK(Emitter& g, Call& op) { Best(g, op, -1, true); }

void TopKV2(Emitter& g, Call& op) { Best(g, op, op.Int("axis"), op.Flag("largest")); }

void Normalize(Emitter& g, Call& op) {
  const Value& x = op.In();
  const Wire squares = ReducedAlong(g, "ReduceSumSquare", x, {op.Int("axis")}, true);
  const Wire norm = g("Sqrt", {g("Add", {squares, op.Number("epsilon", x.dtype)})});
  op.Set(g("Div", {x, norm}));
  op.Set("Norm", norm);
}

void PNorm(Emitter& g, Call& op) {
  op.Ignore({"axis"});
  Value x = op.In();
  const double p = op.Real("porder");
  x.name = g("Pow", {g("Abs", {x}), g.Number(x.dtype, p)});
  const Integers axes = op.Flag("asvector") ? Integers() : Integers{op.Int("axis")};
  const Wire sum = ReducedAlong(g, "ReduceSum", x, axes, op.Flag("keepdim"));
  op.SetAtLeast1D("Out", g("Pow", {sum, g.Number(x.dtype, 1 / p)}));
}

void Cosine(Emitter& g, Call& op) {
  const Wire x = g("Flatten", {op.In("X")}), y = g("Flatten", {op.In("Y")});
  const Wire columns = g.List({1}), zero = g.Number(op.In().dtype, 0);
  const Wire norms = g("Mul", {g("ReduceL2", {x, columns}), g("ReduceL2", {y, columns})});
  const Wire cosine = g("Div", {g("ReduceSum", {g("Mul", {x, y}), columns}), norms});
  op.Set(g("Where", {g("Equal", {norms, zero}), zero, cosine}));
}

constexpr Translation kReductions[] = {
    {"arg_max", ArgExtreme, "ArgMax"},
    {"arg_min", ArgExtreme, "ArgMin"},
    {"cos_sim", Cosine},
    {"cumsum", CumulativeSum},
    {"mean", Mean},
    {"norm", Normalize},
    {"p_norm", PNorm},
    {"reduce_all", ReduceAxes, "ReduceMin"},
    {"reduce_amax", ReduceAxes, "ReduceMax"},
    {"reduce_amin", ReduceAxes, "ReduceMin"},
    {"reduce_any", ReduceAxes, "ReduceMax"},
    {"reduce_max", ReduceAxes, "ReduceMax"},
    {"reduce_mean", ReduceAxes, "ReduceMean"},
    {"reduce_min", ReduceAxes, "ReduceMin"},
    {"reduce_prod", ReduceAxes, "ReduceProd"},
    {"reduce_sum", ReduceAxes, "ReduceSum"},
    {"top_k", TopK},
    {"top_k_v2", TopKV2},
};

}  // namespace

Translations Reductions() { return kReductions; }

}  // namespace lodflow::onnx::exporting
