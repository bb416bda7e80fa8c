#include <cmath>
#include <numbers>

#include "framework/registry.h"
#include "operators/tensor/shape_attribute.h"
#include "platform/for_each.h"

namespace lodflow {
namespace {

template <class Distribution, class Shape>
struct Random : Operator {
  using Operator::Operator;
  OutputSlot out = Output("Out", "The values.");
  Shape shape{*this};
  DataType dtype = Attr("dtype", DataType::kFloat32, "The element type.");
  int64_t seed = Attr("seed", int64_t{0}, "If not 0, every run draws the same values from it.");
  Distribution distribution{*this};

  bool IsRandom() const override { return seed == 0; }
  Independence Independent(Context& /*ctx*/) const override { return shape.Independent(); }
  void InferShape(Context& ctx) const override { ctx.SetShape(out, dtype, shape.Get(ctx)); }

  template <class T>
  void Draw(Context& ctx) const {
    const RandomStream random = seed == 0 ? ctx.NextRandom() : RandomStream{0}.Fork(seed);
    const Distribution draw = distribution;
    T* values = ctx.Write<T>(out);
    ForEach(
        ctx.device(), ctx.Output<Tensor>(out)->numel(),
        LODFLOW_LAMBDA(int64_t i) { values[i] = Convert<T>(draw(random, i)); });
  }

  // The kernel is chosen by the type of the input that gives the batch size, if there is one.
  template <class Chosen>
  void Compute(Context& ctx) const {
    VisitAmong<float16, bfloat16, float, double>(dtype, [&]<class T>(T) { Draw<T>(ctx); });
  }
};

template <class Distribution>
using InShape = Random<Distribution, GivenShape>;
template <class Distribution>
using ForBatch = Random<Distribution, BatchSizeLike<false>>;

struct Uniform {
  explicit Uniform(Operator& op)
      : min(op.Attr("min", -1.0, "The lower bound.")),
        max(op.Attr("max", 1.0, "The upper bound.")),
        marks(op.Attr("diag_num", 0, "How many elements of a diagonal are set to diag_val.")),
        gap(op.Attr("diag_step", 0, "The elements between two of them: a matrix's width.")),
        mark(op.Attr("diag_val", 1.0, "Their value.")) {
    LODFLOW_CHECK(gap >= 0, "diag_step is {}; it must not be negative", gap);
  }
  LODFLOW_DEVICE double operator()(RandomStream random, int64_t i) const {
    if (i < marks * (gap + 1) && i % (gap + 1) == 0) return mark;
    return min + (max - min) * random.Uniform(i);
  }
  double min;
  double max;
  int64_t marks;
  int64_t gap;
  double mark;
};
LODFLOW_OPERATOR(uniform_random, InShape<Uniform>, NoGradient, "Uniformly distributed values.");
LODFLOW_KERNELS(uniform_random, InShape<Uniform>, float16, bfloat16, float, double);
LODFLOW_OPERATOR(uniform_random_batch_size_like, ForBatch<Uniform>, NoGradient,
                 "uniform_random, with one size taken from another tensor.");
LODFLOW_KERNELS(uniform_random_batch_size_like, ForBatch<Uniform>, LODFLOW_ALL_TYPES);

// The Box-Muller transform.
struct Gaussian {
  explicit Gaussian(Operator& op)
      : mean(op.Attr("mean", 0.0, "The mean.")),
        deviation(op.Attr("std", 1.0, "The standard deviation.")) {}
  LODFLOW_DEVICE static double Standard(RandomStream random, int64_t i) {
    const double radius = std::sqrt(-2 * std::log(1 - random.Uniform(2 * i)));
    return radius * std::cos(2 * std::numbers::pi * random.Uniform(2 * i + 1));
  }
  LODFLOW_DEVICE double operator()(RandomStream random, int64_t i) const {
    return mean + deviation * Standard(random, i);
  }
  double mean;
  double deviation;
};
LODFLOW_OPERATOR(gaussian_random, InShape<Gaussian>, NoGradient, "Normally distributed values.");
LODFLOW_KERNELS(gaussian_random, InShape<Gaussian>, float16, bfloat16, float, double);
LODFLOW_OPERATOR(gaussian_random_batch_size_like, ForBatch<Gaussian>, NoGradient,
                 "gaussian_random, with one size taken from another tensor.");
LODFLOW_KERNELS(gaussian_random_batch_size_like, ForBatch<Gaussian>, LODFLOW_ALL_TYPES);

struct TruncatedGaussian : Gaussian {
  using Gaussian::Gaussian;
  LODFLOW_DEVICE double operator()(RandomStream random, int64_t i) const {
    for (int64_t attempt = 0;; ++attempt) {
      const double z = Standard(random.Fork(i), attempt);
      if (std::abs(z) <= 2) return mean + deviation * z;
    }
  }
};
LODFLOW_OPERATOR(truncated_gaussian_random, InShape<TruncatedGaussian>, NoGradient,
                 "Normally distributed values, without those over twice `std` from the mean.");
LODFLOW_KERNELS(truncated_gaussian_random, InShape<TruncatedGaussian>, float16, bfloat16, float,
                double);

}  // namespace
}  // namespace lodflow
