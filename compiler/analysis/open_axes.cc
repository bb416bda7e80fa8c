#include "compiler/analysis/open_axes.h"

#include <algorithm>

#include "compiler/analysis/formulas_of.h"

namespace lodflow {
namespace {

// If one of these combines different examples, its result has no open axis, or two.
bool IsShownByShapes(const OpDesc& op, const Properties::ShapeOf& shape_of) {
  static const NameSet kTypes = {"assign",      "bmm",       "cast",    "dropout",
                                 "matmul",      "matmul_v2", "p_norm",  "reduce_amax",
                                 "reduce_amin", "stack",     "sum",     "transpose",
                                 "transpose2",  "unbind",    "unstack", "where"};
  return kTypes.contains(op.type) || FormulasOf(op) || Properties(op, shape_of).Reduces();
}

bool IsReshape(const OpDesc& op) {
  static const NameSet kTypes = {"flatten",  "flatten2",  "flatten_contiguous_range",
                                 "reshape",  "reshape2",  "squeeze",
                                 "squeeze2", "unsqueeze", "unsqueeze2"};
  return kTypes.contains(op.type);
}

// The axes along which it works, if it leaves the others alone.
std::optional<std::vector<int64_t>> AxesOf(const OpDesc& op) {
  if (NameSet{"concat", "log_softmax", "softmax", "split"}.contains(op.type))
    return std::vector{AttrOf<int64_t>(op, "axis")};
  if (op.type == "slice" || op.type == "strided_slice")
    return AttrOf<std::vector<int64_t>>(op, "axes");
  return std::nullopt;
}

int OpenAxisOf(const Dims& dims) {
  return static_cast<int>(std::ranges::find(dims, kUnknown) - dims.begin());
}

}  // namespace

bool IsSeparableAlongOpenAxis(const OpDesc& op, const Properties::ShapeOf& shape_of,
                              const Properties::Predicate& is_batch) {
  const auto open_axes = [&](const std::string& name) {
    return std::ranges::count(shape_of(name).dims(), kUnknown);
  };
  const Names reads = op.Reads();
  if (std::ranges::any_of(reads,
                          [&](const auto& x) { return open_axes(x) != (is_batch(x) ? 1 : 0); }) ||
      std::ranges::any_of(op.Writes(), [&](const auto& y) { return open_axes(y) != 1; })) {
    return false;
  }
  if (op.type == "sequence_rnn") {
    return op.Input("Order").empty() && OpenAxisOf(shape_of(op.Input("Input")[0]).dims()) ==
                                            (AttrOf<bool>(op, "time_major") ? 1 : 0);
  }
  const Dims dims = shape_of(*std::ranges::find_if(reads, is_batch)).dims();
  if (IsReshape(op)) {
    const Dims result = shape_of(op.Output("Out")[0]).dims();
    return dims.Product(0, OpenAxisOf(dims)) == result.Product(0, OpenAxisOf(result));
  }
  if (const auto axes = AxesOf(op)) {
    return std::ranges::all_of(reads, is_batch) && std::ranges::none_of(*axes, [&](int64_t axis) {
             return dims.Axis(axis) == OpenAxisOf(dims);
           });
  }
  return IsShownByShapes(op, shape_of);
}

}  // namespace lodflow
