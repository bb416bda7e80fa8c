// The executor's cost for each operator of a warm loop body. The tensors hold a few numbers, so the
// time is all overhead: dispatch, InferShape, allocation and release.
#include <benchmark/benchmark.h>

#include <chrono>

#include "api/dynamic_rnn.h"
#include "api/model.h"

namespace lodflow {
namespace {

constexpr int kSteps = 1000;

void TimeLoop(benchmark::State& state, const Builder& builder, const Batch& feeds) {
  // The passes would merge the operators that are being counted.
  Model model(builder.program(), {.threads = 1, .optimize = false});
  model.RunStartup(builder.startup());
  const Function run = model.Predict();
  std::vector<LoDTensor> results;
  run.Run(feeds, results);
  const auto start = std::chrono::steady_clock::now();
  for ([[maybe_unused]] const auto iteration : state) run.Run(feeds, results);
  const std::chrono::duration<double, std::micro> time = std::chrono::steady_clock::now() - start;
  const auto operators = state.iterations() * kSteps * std::ssize(builder.program().blocks[1].ops);
  state.counters["us_per_operator"] = time.count() / static_cast<double>(operators);
}

// A counter, and a chain of one elementwise operator.
void Chain(benchmark::State& state, const std::string& type, bool binary) {
  Builder b;
  const Var x = b.Input("x", {1});
  const Var y = b.Op("assign", {{"X", x}});
  const Var limit = b.Input("limit", {1}, 0, DataType::kInt64);
  const Var i = b.Op("fill_zeros_like", {{"X", limit}});
  const Var more = b.Op("less_than", {{"X", i}, {"Y", limit}});
  b.While(more, [&] {
    const Builder::Arguments inputs =
        binary ? Builder::Arguments{{"X", y}, {"Y", x}} : Builder::Arguments{{"X", y}};
    for (int k = 0; k < 20; ++k) b.Write(type, inputs, {{"Out", y}});
    b.Write("increment", {{"X", i}}, {{"Out", i}});
    b.Write("less_than", {{"X", i}, {"Y", limit}}, {{"Out", more}});
  });
  b.Fetch(y);
  TimeLoop(state, b,
           {{"x", LoDTensor::FromValues<float>({1}, {1})},
            {"limit", LoDTensor::FromValues<int64_t>({kSteps}, {1})}});
}
BENCHMARK_CAPTURE(Chain, scale, "scale", false);
BENCHMARK_CAPTURE(Chain, elementwise_add, "elementwise_add", true);

// h = tanh(x + h · w + bias), with its arrays and shrink_rnn_memory, over one sequence.
void DynamicRnnStep(benchmark::State& state) {
  constexpr int64_t kWidth = 4;
  Builder b;
  const Var x = b.Input("x", {-1, kWidth}, 1);
  const Var w = b.Parameter("w", {kWidth, kWidth}, Uniform(0.5));
  const Var bias = b.Parameter("bias", {kWidth}, Uniform(0.5));
  b.Fetch(DynamicRnn(b, {x}, [&](RnnStep& step) {
    const Var h = step.Memory({kWidth}, 0);
    const Var sum = b.Op("sum", {{"X", Names{step.Input(0), b.Op("mul", {{"X", h}, {"Y", w}})}}});
    const Var next = b.Op("tanh", {{"X", b.Op("elementwise_add", {{"X", sum}, {"Y", bias}})}});
    step.Update(h, next);
    step.Output(next);
  })[0]);
  TimeLoop(state, b,
           {{"x", LoDTensor::FromValues(std::vector<float>(kSteps * kWidth, 0.5), {kSteps, kWidth},
                                        {{0, kSteps}})}});
}
BENCHMARK(DynamicRnnStep);

}  // namespace
}  // namespace lodflow
