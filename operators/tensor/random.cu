#include <cmath>
#include <numbers>

#include "framework/registry.h"
#include "operators/tensor/shape_attribute.h"
#include "platform/for_each.h"

namespace lodflow {
namespace {

template <class Distribution>
struct Random : Operator {
  using Operator::Operator;
  OutputSlot out = Output("Out", "The values.");
  Dims shape = ShapeAttr(*this);
  DataType dtype = Attr("dtype", DataType::kFloat32, "The element type.");
  int64_t seed = Attr("seed", int64_t{0}, "If not 0, every run draws the same values from it.");
  Distribution distribution{*this};

  bool IsRandom() const override { return seed == 0; }
  void InferShape(Context& ctx) const override { ctx.SetShape(out, dtype, Known(shape)); }

  template <class T>
  void Compute(Context& ctx) const {
    const RandomStream random = seed == 0 ? ctx.NextRandom() : RandomStream{0}.Fork(seed);
    const Distribution draw = distribution;
    T* values = ctx.Write<T>(out);
    ForEach(
        ctx.device(), shape.Product(),
        LODFLOW_LAMBDA(int64_t i) { values[i] = Convert<T>(draw(random, i)); });
  }
};

struct Uniform {
  explicit Uniform(Operator& op)
      : min(op.Attr("min", -1.0, "The lower bound.")),
        max(op.Attr("max", 1.0, "The upper bound.")) {}
  LODFLOW_DEVICE double operator()(RandomStream random, int64_t i) const {
    return min + (max - min) * random.Uniform(i);
  }
  double min;
  double max;
};
LODFLOW_OPERATOR(uniform_random, Random<Uniform>, NoGradient, "Uniformly distributed values.");
LODFLOW_KERNELS(uniform_random, Random<Uniform>, float16, bfloat16, float, double);

// The Box-Muller transform.
struct Gaussian {
  explicit Gaussian(Operator& op)
      : mean(op.Attr("mean", 0.0, "The mean.")),
        deviation(op.Attr("std", 1.0, "The standard deviation.")) {}
  LODFLOW_DEVICE double operator()(RandomStream random, int64_t i) const {
    const double radius = std::sqrt(-2 * std::log(1 - random.Uniform(2 * i)));
    return mean + deviation * radius * std::cos(2 * std::numbers::pi * random.Uniform(2 * i + 1));
  }
  double mean;
  double deviation;
};
LODFLOW_OPERATOR(gaussian_random, Random<Gaussian>, NoGradient, "Normally distributed values.");
LODFLOW_KERNELS(gaussian_random, Random<Gaussian>, float16, bfloat16, float, double);

}  // namespace
}  // namespace lodflow
