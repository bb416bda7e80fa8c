// The CPU's float32 kernels against the float64 ones, which share no code with them, on each
// instruction set. The sizes cross vectors, blocks and strips.
#include <cmath>
#include <string>
#include <vector>

#include "api/model.h"
#include "tests/support/gradients.h"
#include "tests/support/relative_error.h"
#include "tests/support/script.h"
#include "tests/support/simd_targets.h"
#include "tests/support/tensors.h"

namespace lodflow::test {
namespace {

// With a gradient among the fetches, `y` is differentiated.
Batch Results(const std::string& script, const Batch& feeds, DataType real, const Names& fetches) {
  const Model model(Script(script, feeds, real), {.threads = 2, .optimize = false});
  return (ForwardName(fetches.back()) ? model.Differentiate("y", fetches)
                                      : model.Run(fetches))(feeds);
}

void ExpectLikeFloat64(const std::string& script, const Batch& given, const Names& fetches,
                       double tolerance = 2e-6) {
  SCOPED_TRACE(Format("{}, of {}", script, given.at("x").dims()));
  const Batch rounded = WithReal(kFloat32, given);
  Batch exact = rounded;
  for (const std::string& name : RealFeeds(given)) exact[name] = As(kFloat64, rounded.at(name));
  const Batch expected = Results(script, exact, kFloat64, fetches);
  OnEachSimdTarget([&] {
    for (const auto& [name, result] : Results(script, rounded, kFloat32, fetches)) {
      EXPECT_LE(RelativeError(result, expected.at(name)), tolerance) << name;
    }
  });
}

// The gradient of a plain sum would be zero for most of these.
std::string Weighted(const std::string& script) { return script + "; y = elementwise_mul(z, w)"; }

std::vector<Dims> Shapes() {
  return {{3, 5},    {83, 10},    {3, 25, 3},  {70, 83}, {2, 2100},
          {2, 5, 3}, {2, 70, 16}, {1, 7, 275}, {0, 4},   {0, 4, 3}};
}

LoDTensor Classes(const Dims& dims) {
  std::vector<double> classes(dims.With(1, 1).Product());
  for (int64_t i = 0; i < std::ssize(classes); ++i)
    classes[i] = i % 3 == 1 ? -100 : i * 7 % dims[1];
  return FromDoubles(classes, kInt64, dims.With(1, 1));
}

TEST(SimdKernels, SoftmaxesAndLengthsHoldAlongAnyAxis) {
  for (const Dims& dims : Shapes()) {
    const Batch feeds = {{"x", Noise(dims, 1)}, {"w", Noise(dims, 2)}};
    for (const char* type : {"softmax", "log_softmax", "norm"}) {
      ExpectLikeFloat64(Weighted(Format("z = {}(x, axis=1)", type)), feeds, {"z", "x@GRAD"});
    }
    for (const double p : {1.0, 2.0, 3.0, 1.5}) {
      ExpectLikeFloat64(Format("y = p_norm(x, axis=1, porder={})", p), {{"x", Noise(dims, 1)}},
                        {"y", "x@GRAD"});
    }
  }
}

TEST(SimdKernels, CrossEntropyHoldsAlongAnyAxis) {
  for (const Dims& dims : Shapes()) {
    const LoDTensor x = Noise(dims, 1);
    const LoDTensor w = Noise(dims.With(1, 1), 2);
    ExpectLikeFloat64(Weighted("p, z = softmax_with_cross_entropy(x, label, axis=1)"),
                      {{"x", x}, {"w", w}, {"label", Classes(dims)}}, {"p", "z", "x@GRAD"});
    ExpectLikeFloat64(
        Weighted("shares = square(label); "
                 "p, z = softmax_with_cross_entropy(x, shares, axis=1, soft_label=true)"),
        {{"x", x}, {"w", w}, {"label", Noise(dims, 3)}}, {"p", "z", "x@GRAD"});
  }
}

TEST(SimdKernels, LayerAndBatchNormHoldForAnyShape) {
  const Names fetches = {"z", "x@GRAD", "s@GRAD", "b@GRAD"};
  for (const Dims& dims : Shapes()) {
    const Batch feeds = {{"x", Noise(dims, 1)},
                         {"w", Noise(dims, 2)},
                         {"s", Noise({dims[1]}, 3)},
                         {"b", Noise({dims[1]}, 4)}};
    if (dims.rank() == 2) ExpectLikeFloat64(Weighted("z = layer_norm(x, s, b)"), feeds, fetches);
    if (dims[0] == 2 && dims.rank() == 2) continue;  // Two values leave a channel no gradient.
    for (const bool frozen : {false, true}) {
      const std::string norm = Format("z = batch_norm(x, s, b, m, v, use_global_stats={})", frozen);
      ExpectLikeFloat64(Weighted("m = sin(b); v = exp(s); stop m; stop v; " + norm), feeds,
                        fetches);
    }
  }
}

TEST(SimdKernels, AnExtremeValueAffectsOnlyItsOwnLine) {
  for (const Dims& dims : {Dims{4, 37}, Dims{1, 37, 4}}) {
    for (const double extreme : {double{NAN}, HUGE_VAL, -HUGE_VAL, 1e30, -200.0}) {
      std::vector<double> x = ToDoubles(Noise(dims, 1));
      x.front() = x.back() = extreme;
      const Batch feeds = {{"x", FromDoubles(x, kFloat64, dims)}};
      for (const char* type : {"softmax", "log_softmax", "norm"}) {
        ExpectLikeFloat64(Format("y = {}(x, axis=1)", type), feeds, {"y"});
      }
    }
  }
}

TEST(SimdKernels, AnInputMayOverrideAConstant) {
  for (const char* number : {"[2]", "[0]", "[-0.5]", "[1.75]"}) {
    for (const char* op :
         {"pow(X=z, FactorTensor=c, factor=3.0)", "scale(X=z, ScaleTensor=c, scale=3.0)",
          "clip(X=z, Min=c, min=-9.0, max=9.0)"}) {
      ExpectLikeFloat64(Format("z = exp(x); y = {}", op),
                        {{"x", Noise({3, 37}, 1)}, {"c", Dense(number)}}, {"y", "x@GRAD"}, 1e-6);
    }
  }
}

TEST(SimdKernels, GeluHoldsInBothTails) {
  std::vector<double> x = {NAN, HUGE_VAL, -HUGE_VAL};
  for (int i = -1500; i < 1500; ++i) x.push_back(i * 0.005);
  ExpectLikeFloat64("y = gelu(x)", {{"x", FromDoubles(x, kFloat64, {std::ssize(x)})}},
                    {"y", "x@GRAD"}, 3e-7);
  ExpectLikeFloat64("y = gelu(x)", {{"x", Dense("[-3e38, -20, -1e10, 1]")}}, {"y", "x@GRAD"}, 3e-7);
}

TEST(SimdKernels, RemaindersAreExact) {
  const std::vector<float> values = {0,     -0.0F, 0.1F,  -0.1F,   1,    -3,       7.5F, 0.3F,
                                     1e-9F, 3e7F,  -2e8F, 0x1p28F, 3e38, INFINITY, NAN};
  const int64_t count = std::ssize(values);
  const std::vector<double> wide(values.begin(), values.end());
  const Batch feeds = {{"x", FromDoubles(wide, kFloat32, {count, 1})},
                       {"d", FromDoubles(wide, kFloat32, {1, count})}};
  OnEachSimdTarget([&] {
    const auto found =
        Results("y = elementwise_mod(x, d)", feeds, kFloat32, {"y"}).at("y").ToVector<float>();
    for (int64_t i = 0; i < count * count; ++i) {
      const float divisor = values[i % count];
      float rest = std::fmod(values[i / count], divisor);
      if (rest != 0 && (rest < 0) != (divisor < 0)) rest += divisor;
      EXPECT_TRUE(std::isnan(rest)
                      ? std::isnan(found[i])
                      : found[i] == rest && std::signbit(found[i]) == std::signbit(rest))
          << values[i / count] << " mod " << divisor << " is " << found[i];
    }
  });
  const Batch ordinary = {{"x", Noise({300}, 1)}, {"d", Noise({300}, 2)}};
  ExpectLikeFloat64("y = elementwise_mod(x, d)", ordinary, {"y"}, 1e-7);
}

}  // namespace
}  // namespace lodflow::test
