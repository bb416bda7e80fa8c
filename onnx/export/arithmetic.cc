// Operators that combine the elements of several tensors.
#include <algorithm>

#include "framework/paddle2.h"
#include "onnx/export/families.h"
#include "onnx/export/translator.h"
#include "operators/math/broadcast.h"

namespace lodflow::onnx::exporting {
namespace {

struct Operands {
  Wire x;
  Wire y;
};

// ONNX always aligns the ends of two shapes, whereas `axis` may put the shorter anywhere.
Operands Aligned(Emitter& g, Call& op) {
  op.Ignore({"force_cpu"});
  const Alignment wanted = Align(op.In("X").dims, op.In("Y").dims, op.Int("axis"));
  const auto fitted = [&](const Value& operand, const Dims& dims) {
    const bool fits = std::equal(operand.dims.begin(), operand.dims.end(),
                                 dims.end() - operand.rank(), dims.end());
    return fits ? operand.name : Reshaped(g, operand, dims);
  };
  return {fitted(op.In("X"), wanted.x), fitted(op.In("Y"), wanted.y)};
}

void Binary(Emitter& g, Call& op) {
  const auto [x, y] = Aligned(g, op);
  op.Set(g(op.counterpart(), {x, y}));
}

Wire AreEqual(Emitter& g, Call& op) {
  const auto [x, y] = Aligned(g, op);
  const DataType dtype = op.In().dtype;
  Wire same = g("Equal", {x, y});
  if (!IsFloat(dtype) || !op.translator().program().IsFluids()) return same;
  return g("Or", {same, g("Less", {g("Abs", {g("Sub", {x, y})}), g.Number(dtype, 1e-8)})});
}

void Equal(Emitter& g, Call& op) { op.Set(AreEqual(g, op)); }

void NotEqual(Emitter& g, Call& op) { op.Set(g("Not", {AreEqual(g, op)})); }

void Remainder(Emitter& g, Call& op) {
  const auto [x, y] = Aligned(g, op);
  const DataType dtype = op.In().dtype;
  const bool truncates = op.Int(kPaddleVersion) < kPaddle20;
  if (!IsFloat(dtype)) {
    return op.Set(truncates ? g("Sub", {x, g("Mul", {g("Div", {x, y}), y})}) : g("Mod", {x, y}));
  }
  // For floats, ONNX has only the remainder with the sign of x.
  const Wire rest = g("Mod", {x, y}, {{"fmod", 1}});
  const Wire opposed = g("Less", {g("Mul", {rest, g("Sign", {y})}), g.Number(dtype, 0)});
  op.Set(g("Where", {opposed, g("Add", {rest, y}), rest}));
}

void FloorDivide(Emitter& g, Call& op) {
  const auto [x, y] = Aligned(g, op);
  LODFLOW_CHECK(!IsFloat(op.In().dtype), "of floats");
  const bool truncates = op.Int(kPaddleVersion) < kPaddle26;
  op.Set(g("Div", {truncates ? x : g("Sub", {x, g("Mod", {x, y})}), y}));
}

void Sum(Emitter& g, Call& op) {
  Wire sum;
  for (const Value& term : op.All()) sum = sum.empty() ? term.name : g("Add", {sum, term});
  op.Set(sum);
}

void Select(Emitter& g, Call& op) {
  op.Set(Choose(g, op.In("Condition"), op.In("X"), op.In("Y"), op.In("X").dtype));
}

constexpr Translation kArithmetic[] = {
    {"elementwise_add", Binary, "Add"},
    {"elementwise_div", Binary, "Div"},
    {"elementwise_floordiv", FloorDivide},
    {"elementwise_max", Binary, "Max"},
    {"elementwise_min", Binary, "Min"},
    {"elementwise_mod", Remainder},
    {"elementwise_mul", Binary, "Mul"},
    {"elementwise_pow", Binary, "Pow"},
    {"elementwise_sub", Binary, "Sub"},
    {"equal", Equal},
    {"greater_equal", Binary, "GreaterOrEqual"},
    {"greater_than", Binary, "Greater"},
    {"less_equal", Binary, "LessOrEqual"},
    {"less_than", Binary, "Less"},
    {"logical_and", Binary, "And"},
    {"logical_or", Binary, "Or"},
    {"logical_xor", Binary, "Xor"},
    {"not_equal", NotEqual},
    {"select", Select},
    {"sum", Sum},
    {"where", Select},
};

}  // namespace

Translations Arithmetic() { return kArithmetic; }

}  // namespace lodflow::onnx::exporting
