// A training step that reads 1,536 rows of an embedding, by the height of the table.
#include <benchmark/benchmark.h>

#include "api/builder.h"
#include "api/model.h"
#include "platform/random.h"

namespace lodflow {
namespace {

void EmbeddingStep(benchmark::State& state, const std::string& optimizer) {
  constexpr int64_t kRows = 1536;
  const int64_t height = state.range(0);
  Builder b;
  const Var ids = b.Input("ids", {-1, 1}, 0, DataType::kInt64);
  const Var table = b.Parameter("table", {height, 64}, Uniform(1));
  const Var loss = b.Op("mean", {{"X", b.Op("lookup_table", {{"W", table}, {"Ids", ids}})}});
  Model model(b.program(), {.threads = 1});
  model.RunStartup(b.startup());
  const Function step = model.Minimize(loss, {optimizer}, {loss});

  std::vector<int64_t> values(kRows);
  for (int64_t i = 0; i < kRows; ++i)
    values[i] = static_cast<int64_t>(RandomStream{0}.Bits(i) % height);
  const Batch feeds = {{ids, LoDTensor::FromValues(values, {kRows, 1})}};
  std::vector<LoDTensor> results;
  step.Run(feeds, results);
  for ([[maybe_unused]] const auto iteration : state) step.Run(feeds, results);
}

void Heights(benchmark::internal::Benchmark* benchmark) {
  benchmark->Arg(10'000)->Arg(1'000'000)->Unit(benchmark::kMicrosecond);
}
BENCHMARK_CAPTURE(EmbeddingStep, sgd, "sgd")->Apply(Heights);
BENCHMARK_CAPTURE(EmbeddingStep, adagrad, "adagrad")->Apply(Heights);
BENCHMARK_CAPTURE(EmbeddingStep, lazy_adam, "lazy_adam")->Apply(Heights);
BENCHMARK_CAPTURE(EmbeddingStep, adam, "adam")->Apply(Heights);

}  // namespace
}  // namespace lodflow
