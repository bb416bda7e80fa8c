// The functions of array.h that compute.
#include <cmath>

#include "framework/paddle2.h"
#include "onnx/import/array.h"

namespace lodflow::onnx::importing {
namespace {

// y as a number, if an operator with it as an attribute does the same to x.
std::optional<double> NumberFor(const Value& x, const Value& y) {
  const bool plain =
      y.is_constant() && y.numel() == 1 && y.rank() <= x.rank() && y.dtype() == x.dtype();
  return plain && (IsFloat(y.dtype()) || y.IsAll(0) || y.IsAll(1)) ? std::optional(y.reals()[0])
                                                                   : std::nullopt;
}

Value Scale(const Value& x, double scale, double bias) {
  if (scale == 1 && bias == 0) return x;
  return Apply("scale", x, {{"scale", scale}, {"bias", bias}});
}

// Passes look for a bias or a factor on the right.
bool ShouldSwap(const Value& x, const Value& y) { return x.is_constant() && !y.is_constant(); }

}  // namespace

Value Cast(const Value& x, DataType dtype) {
  if (x.dtype() == dtype) return x;
  return Emit("cast", {{"X", x}}, {{"out_dtype", dtype}}).WithRank(x.rank());
}

Value Widened(const Value& x) {
  if (!x || lodflow::SizeOf(x.dtype()) >= 4) return x;
  // Between two operators, a 16-bit float need not be rounded.
  const Operation* narrowing = IsFloat(x.dtype()) ? x.From("cast") : nullptr;
  if (narrowing != nullptr && narrowing->Input().dtype() == DataType::kFloat32)
    return narrowing->Input();
  return Cast(x, IsFloat(x.dtype()) ? DataType::kFloat32 : DataType::kInt32);
}

Value Apply(const std::string& type, const Value& x, OpDesc::Attributes attrs) {
  const bool as_it_is = IsFloat(x.dtype()) || type == "scale";
  const Value result =
      Emit(type, {{"X", as_it_is ? Widened(x) : Cast(x, DataType::kFloat64)}}, std::move(attrs));
  return Cast(result.WithRank(x.rank()), x.dtype());
}

Value Apply(const std::string& type, const Value& x, const Value& y, OpDesc::Attributes attrs) {
  LODFLOW_CHECK(x.dtype() == y.dtype(), "its operands are {} and {}", x.dtype(), y.dtype());
  const bool logic = type.starts_with("logical");
  LODFLOW_CHECK(!logic || x.dtype() == DataType::kBool, "its operands are {}, not bool", x.dtype());
  const Value result =
      Emit(type, {{"X", logic ? x : Widened(x)}, {"Y", logic ? y : Widened(y)}}, std::move(attrs))
          .WithRank(std::max(x.rank(), y.rank()));
  return result.dtype() == DataType::kBool ? result : Cast(result, x.dtype());
}

Value Where(const Value& condition, const Value& yes, const Value& no) {
  const Value result =
      Emit("select", {{"X", Widened(yes)}, {"Y", Widened(no)}, {"Condition", condition}});
  return Cast(result.WithRank(std::max({condition.rank(), yes.rank(), no.rank()})), yes.dtype());
}

Value Reduce(const std::string& type, const Value& x, const Integers& axes, bool keep) {
  if (axes.empty()) return x;
  Integers sorted;
  for (const int64_t axis : axes) sorted.push_back(x.Axis(axis));
  std::ranges::sort(sorted);
  sorted.erase(std::unique(sorted.begin(), sorted.end()), sorted.end());
  const bool logic = x.dtype() == DataType::kBool && (type == "reduce_max" || type == "reduce_min");
  const Value result = Emit(!logic ? type : (type == "reduce_max" ? "reduce_any" : "reduce_all"),
                            {{"X", logic ? x : Widened(x)}}, {{"dim", sorted}, {"keep_dim", keep}});
  return Cast(result.WithRank(keep ? x.rank() : x.rank() - static_cast<int>(sorted.size())),
              x.dtype());
}

Value MatMul(const Value& a, const Value& b) {
  LODFLOW_CHECK(a.rank() > 0 && b.rank() > 0, "a scalar is no matrix");
  LODFLOW_CHECK(a.dtype() == b.dtype(), "its operands are {} and {}", a.dtype(), b.dtype());
  const auto as_float = [](const Value& x) {
    return IsFloat(x.dtype()) ? Widened(x) : Cast(x, DataType::kFloat64);
  };
  // The GEMM can read a transposed matrix as it lies.
  Integers swapped = Iota(0, b.rank());
  if (b.rank() > 1) std::swap(swapped[b.rank() - 2], swapped[b.rank() - 1]);
  const Operation* source = b.From("transpose");
  const bool turned = source != nullptr && source->Attr("axis").integers.back() == b.rank() - 2;
  const Value result =
      Emit("matmul_v2", {{"X", as_float(a)}, {"Y", as_float(turned ? Transpose(b, swapped) : b)}},
           {{"trans_y", turned}});
  return Cast(result.WithRank(a.rank() + b.rank() - 2), a.dtype());
}

Value Softmax(const Value& x, int64_t axis, const std::string& type) {
  return Apply(type, x, {{"axis", x.Axis(axis)}});
}

Value Checked(const Value& x, const Value& condition, const std::string& message) {
  if (condition.IsAll(1)) return x;
  return Emit("check", {{"X", x}, {"Cond", condition}}, {{"message", message}}).WithRank(x.rank());
}

Value operator+(const Value& x, const Value& y) {
  if (ShouldSwap(x, y)) return y + x;
  const std::optional<double> number = NumberFor(x, y);
  return number ? Scale(x, 1, *number) : Apply("elementwise_add", x, y);
}

Value operator-(const Value& x, const Value& y) {
  if (const std::optional<double> number = NumberFor(x, y)) return Scale(x, 1, -*number);
  const std::optional<double> number = NumberFor(y, x);
  return number ? Scale(y, -1, *number) : Apply("elementwise_sub", x, y);
}

Value operator*(const Value& x, const Value& y) {
  if (ShouldSwap(x, y)) return y * x;
  if (x == y && IsFloat(x.dtype())) return Apply("square", x);
  const std::optional<double> number = NumberFor(x, y);
  return number ? Scale(x, *number, 0) : Apply("elementwise_mul", x, y);
}

Value operator/(const Value& x, const Value& y) {
  const std::optional<double> number = NumberFor(x, y);
  if (number == 1) return x;
  return number && IsFloat(x.dtype()) ? Apply("divide_by", x, {{"divisor", *number}})
                                      : Apply("elementwise_div", x, y);
}

Value operator<(const Value& x, const Value& y) { return Apply("less_than", x, y); }

Value Equal(const Value& x, const Value& y) { return Apply("equal", x, y); }

Value Max(const Value& x, const Value& y) {
  if (ShouldSwap(x, y)) return Max(y, x);
  const std::optional<double> number = NumberFor(x, y);
  if (!number || !IsFloat(x.dtype()) || *number != *number) return Apply("elementwise_max", x, y);
  return *number == 0 ? Apply("relu", x) : Apply("clip", x, {{"min", *number}, {"max", HUGE_VAL}});
}

Value Min(const Value& x, const Value& y) {
  if (ShouldSwap(x, y)) return Min(y, x);
  const std::optional<double> number = NumberFor(x, y);
  if (!number || !IsFloat(x.dtype()) || *number != *number) return Apply("elementwise_min", x, y);
  // Most often this is the second half of a Clip.
  if (const Operation* low = x.From("relu"); low != nullptr && *number >= 0)
    return Apply("clip", low->Input(), {{"min", 0.0}, {"max", *number}});
  return Apply("clip", x, {{"min", -HUGE_VAL}, {"max", *number}});
}

Value Mod(const Value& x, const Value& y) {
  return Apply("elementwise_mod", x, y, {{std::string(kPaddleVersion), kPaddle26}});
}

Value Not(const Value& x) { return Apply("logical_xor", x, Like(x, 1)); }

Value Abs(const Value& x) {
  return IsFloat(x.dtype()) ? Apply("abs", x) : Cast(Max(Widened(x), -Widened(x)), x.dtype());
}

}  // namespace lodflow::onnx::importing
