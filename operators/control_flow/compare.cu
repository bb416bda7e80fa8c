// Comparisons and logic: the operators that make conditions.
#include "operators/math/binary.h"

namespace lodflow {
namespace {

template <class Test>
struct Predicate : Broadcasting {
  using Broadcasting::Broadcasting;
  bool force_cpu = Attr("force_cpu", false, "Whether to run on the host even if X is on a GPU.");

  bool RunsOnHost() const override { return force_cpu; }
  void InferShape(Context& ctx) const override { InferShapeAs(DataType::kBool, ctx); }

  template <class T>
  void Compute(Context& ctx) const {
    const std::array<Operand<T>, 2> in = Operands<T>(ctx);
    bool* result = ctx.Write<bool>(out);
    const T tolerance = ctx.RunsFluids() ? T(1e-8) : T(0);
    ForEach(
        ctx.device(), ctx.Output<Tensor>(out)->numel(),
        LODFLOW_LAMBDA(int64_t i) { result[i] = Test::Holds(in[0][i], in[1][i], tolerance); });
  }
};

template <class T>
LODFLOW_HOST_DEVICE bool Close(T x, T y, [[maybe_unused]] T tolerance) {
  if constexpr (std::is_floating_point_v<T>) {
    return x == y || std::abs(x - y) < tolerance;
  } else {
    return x == y;
  }
}

#define LODFLOW_PREDICATE(type, test, doc, ...)                                     \
  struct type##_test {                                                              \
    template <class T>                                                              \
    static LODFLOW_HOST_DEVICE bool Holds(T x, T y, [[maybe_unused]] T tolerance) { \
      return test;                                                                  \
    }                                                                               \
  };                                                                                \
  LODFLOW_OPERATOR(type, Predicate<type##_test>, NoGradient, doc);                  \
  LODFLOW_KERNELS(type, Predicate<type##_test>, __VA_ARGS__)

LODFLOW_PREDICATE(less_than, x < y, "x < y.", LODFLOW_NUMBER_TYPES);
LODFLOW_PREDICATE(less_equal, x <= y, "x ≤ y.", LODFLOW_NUMBER_TYPES);
LODFLOW_PREDICATE(greater_than, x > y, "x > y.", LODFLOW_NUMBER_TYPES);
LODFLOW_PREDICATE(greater_equal, x >= y, "x ≥ y.", LODFLOW_NUMBER_TYPES);
LODFLOW_PREDICATE(equal, Close(x, y, tolerance),
                  "x = y. In a program that Fluid wrote, floats closer than 1e-8 are equal.", bool,
                  LODFLOW_NUMBER_TYPES);
LODFLOW_PREDICATE(not_equal, !Close(x, y, tolerance), "The opposite of equal.", bool,
                  LODFLOW_NUMBER_TYPES);
LODFLOW_PREDICATE(logical_and, (x && y), "Both.", bool);
LODFLOW_PREDICATE(logical_or, x || y, "Either.", bool);
LODFLOW_PREDICATE(logical_xor, x != y, "One but not both.", bool);

struct LogicalNot : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "A bool tensor.");
  OutputSlot out = Output("Out", "The result, with X's shape and LoD.");

  Independence Independent(Context& /*ctx*/) const override { return RowWise({x}); }
  void InferShape(Context& ctx) const override { ctx.ShareShape(x, out); }

  template <class T>
  void Compute(Context& ctx) const {
    const T* in = ctx.Read<T>(x);
    T* result = ctx.Write<T>(out);
    ForEach(
        ctx.device(), ctx.Input<Tensor>(x).numel(),
        LODFLOW_LAMBDA(int64_t i) { result[i] = !in[i]; });
  }
};
LODFLOW_OPERATOR(logical_not, LogicalNot, NoGradient, "The opposite.");
LODFLOW_KERNELS(logical_not, LogicalNot, bool);

}  // namespace
}  // namespace lodflow
