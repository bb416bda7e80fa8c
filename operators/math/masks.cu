// Conditions as the numbers 1 and 0. Unlike the operators on bool, these broadcast, and they are
// formulas, so they fuse with the arithmetic around them.
#include "operators/math/binary.h"

namespace lodflow {
namespace {

struct Indicator {
  enum class Relation : uint8_t { kLess, kLessEqual, kEqual };

  explicit Indicator(Operator& op)
      : relation(static_cast<Relation>(
            op.Choice("relation", {"less", "less_equal", "equal"}, "Of X to Y."))) {}
  LODFLOW_FORMULA Z(T x, T y) const {
    if (relation == Relation::kLess) return Select(x < y, T(1), T(0));
    // The maximum is NaN if either is, and only NaN is neither below 1 nor above 0.
    const T larger = Max(x, y);
    const T ordered = Select(larger < T(1), T(1), Select(larger > T(0), T(1), T(0)));
    const T at_most = Select(x > y, T(0), ordered);
    return relation == Relation::kEqual ? Select(x < y, T(0), at_most) : at_most;
  }
  Relation relation;
};
LODFLOW_OPERATOR(indicator, Binary<Indicator>, NoGradient,
                 "1 where the relation holds, and else 0, in X's type. None holds for NaN.");
LODFLOW_KERNELS(indicator, Binary<Indicator>, float, double);

struct ApplyMask {
  LODFLOW_FORMULA Z(T x, T y) const { return Select(y > T(0), x, T(0)); }
  LODFLOW_FORMULA Dx(T /*x*/, T y, T /*z*/, T dz) const { return Select(y > T(0), dz, T(0)); }
  LODFLOW_FORMULA Dy(T /*x*/, T /*y*/, T /*z*/, T /*dz*/) const { return T(0); }
};
LODFLOW_DIFFERENTIABLE(apply_mask, Binary<ApplyMask>, BinaryGrad<ApplyMask>,
                       "x where y is above 0. Elsewhere it is 0, even if x is not finite.");

struct SurrogateSlope {
  LODFLOW_FORMULA Z(T /*x*/, T /*y*/) const { return T(0); }
  LODFLOW_FORMULA Dx(T /*x*/, T y, T /*z*/, T dz) const { return MultiplyNoNan(dz, y); }
  LODFLOW_FORMULA Dy(T /*x*/, T /*y*/, T /*z*/, T /*dz*/) const { return T(0); }
};
LODFLOW_DIFFERENTIABLE(surrogate_slope, Binary<SurrogateSlope>, BinaryGrad<SurrogateSlope>,
                       "Zeros, whose slope with respect to x is taken to be y. Added to a step "
                       "function of x, they give it a surrogate gradient.");

}  // namespace
}  // namespace lodflow
