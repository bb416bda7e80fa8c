// What two passes gain. Each benchmark runs with the argument 0 on the plain path, and 1 optimized.
#include <benchmark/benchmark.h>

#include "api/builder.h"
#include "api/model.h"

namespace lodflow {
namespace {

constexpr int64_t kWidth = 256;

LoDTensor Rows(int64_t count) {
  return LoDTensor::FromValues(std::vector<float>(count * kWidth, 0.5), {count, kWidth});
}

void Time(benchmark::State& state, const Builder& builder, const Batch& feeds, const Var& loss,
          const Names& gradients) {
  Model model(builder.program(), {.threads = 1, .optimize = state.range(0) != 0});
  model.RunStartup(builder.startup());
  const Function run = gradients.empty() ? model.Run({loss}) : model.Differentiate(loss, gradients);
  std::vector<LoDTensor> results;
  run.Run(feeds, results);
  for ([[maybe_unused]] const auto iteration : state) run.Run(feeds, results);
}

// Ten operators: GELU by way of tanh, of x + bias, and a residual.
void ElementwiseChain(benchmark::State& state, bool backward) {
  Builder b;
  const auto apply = [&](const char* type, const Var& x, const Var& y) {
    return b.Op(type, {{"X", x}, {"Y", y}});
  };
  const auto scale = [&](const Var& x, double factor, double bias) {
    return b.Op("scale", {{"X", x}}, {{"scale", factor}, {"bias", bias}});
  };
  const Var x = b.Input("x", {-1, kWidth});
  const Var v = apply("elementwise_add", x, b.Parameter("bias", {kWidth}, Uniform(0.5)));
  const Var cubic = apply("elementwise_mul", scale(b.Op("square", {{"X", v}}), 0.044715, 1), v);
  const Var gate = scale(b.Op("tanh", {{"X", scale(cubic, 0.797885, 0)}}), 1, 1);
  const Var y = apply("elementwise_add", scale(apply("elementwise_mul", v, gate), 0.5, 0), x);
  Time(state, b, {{"x", Rows(8192)}}, y, backward ? Names{"x@GRAD", "bias@GRAD"} : Names());
}
BENCHMARK_CAPTURE(ElementwiseChain, forward, false)->DenseRange(0, 1);
BENCHMARK_CAPTURE(ElementwiseChain, backward, true)->DenseRange(0, 1);

// 200 steps of h = h · w, over so many rows, and the gradient of w.
void LoopWeightGradient(benchmark::State& state, int64_t rows) {
  Builder b;
  const Var w = b.Parameter("w", {kWidth, kWidth}, Uniform(0.11));
  const Var h = b.Op("assign", {{"X", b.Input("x", {-1, kWidth})}});
  const Var steps = b.Input("steps", {1}, 0, DataType::kInt64);
  const Var t = b.Op("fill_zeros_like", {{"X", steps}});
  const Var going = b.Op("less_than", {{"X", t}, {"Y", steps}});
  b.While(going, [&] {
    b.Write("mul", {{"X", h}, {"Y", w}}, {{"Out", h}});
    b.Write("increment", {{"X", t}}, {{"Out", t}});
    b.Write("less_than", {{"X", t}, {"Y", steps}}, {{"Out", going}});
  });
  Time(state, b, {{"x", Rows(rows)}, {"steps", LoDTensor::FromValues<int64_t>({200}, {1})}}, h,
       {"w@GRAD"});
}
BENCHMARK_CAPTURE(LoopWeightGradient, 4_rows, 4)->DenseRange(0, 1);
BENCHMARK_CAPTURE(LoopWeightGradient, 32_rows, 32)->DenseRange(0, 1);

}  // namespace
}  // namespace lodflow
