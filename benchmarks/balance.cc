// Sequence operators, forward and backward, on two batches with equally many rows: 2,000 sequences
// of one length, and 1,001 of which one is a thousand times as long as the others.
#include <benchmark/benchmark.h>

#include "api/builder.h"
#include "api/model.h"

namespace lodflow {
namespace {

constexpr int64_t kLength = 24;
constexpr int64_t kStretch = 1000;
constexpr int64_t kWidth = 128;

Var Apply(Builder& b, const std::string& name, const Var& x) {
  const auto pooled = [&](const std::string& type) {
    return b.Op("sequence_pool", {{"X", x}}, {{"pooltype", type}});
  };
  const auto filter = [&](int64_t rows) {
    return b.Parameter("filter", {rows, kWidth}, Uniform(1));
  };
  if (name == "pool_sum") return pooled("SUM");
  if (name == "pool_max") return pooled("MAX");
  if (name == "concat") return b.Op("sequence_concat", {{"X", Names{x, x}}});
  if (name == "expand_as") return b.Op("sequence_expand_as", {{"X", pooled("FIRST")}, {"Y", x}});
  if (name == "row_conv") return b.Op("row_conv", {{"X", x}, {"Filter", filter(3)}});
  if (name == "conv") {
    return b.Op("sequence_conv", {{"X", x}, {"Filter", filter(3 * kWidth)}},
                {{"contextLength", 3}, {"contextStart", -1}});
  }
  return b.Op("sequence_" + name, {{"X", x}});
}

void Balance(benchmark::State& state, const std::string& name, Place place) try {
  std::vector<int64_t> lengths(2 * kStretch, kLength);
  if (state.range(0) == 1) {
    lengths.resize(kStretch);
    lengths.push_back(kStretch * kLength);
  }
  const LoD lod = LoD::FromLengths({lengths});
  const int64_t width = name == "softmax" ? 1 : kWidth;
  Builder b;
  const Var x = b.Input("x", {-1, width}, 1);
  const Var loss = b.Op("mean", {{"X", Apply(b, name, x)}});
  Model model(b.program(), {.place = place, .results_on_device = true});
  model.RunStartup(b.startup());
  const Function step = model.Differentiate(loss, {loss, GradientName(x)});

  Tensor rows;
  rows.CopyFrom(
      LoDTensor::FromValues(std::vector<float>(lod.NumRows() * width, 1), {lod.NumRows(), width}),
      place);
  const Batch feeds = {{x, LoDTensor(lod, rows)}};
  std::vector<LoDTensor> results;
  step.Run(feeds, results);
  for ([[maybe_unused]] const auto iteration : state) step.Run(feeds, results);
} catch (const Error& error) {
  state.SkipWithError(error.what());
}

const bool registered = [] {
  for (const Place place : {Place::Cpu(), Place::Cuda()}) {
    for (const std::string name : {"pool_sum", "pool_max", "softmax", "concat", "reverse",
                                   "expand_as", "conv", "row_conv"}) {
      // NOLINTNEXTLINE(clang-analyzer-cplusplus.NewDeleteLeaks): the library keeps it.
      benchmark::RegisterBenchmark(Format("Balance/{}/{}", place, name).c_str(), Balance, name,
                                   place)
          ->ArgName("skewed")
          ->Arg(0)
          ->Arg(1)
          ->UseRealTime()
          ->Unit(benchmark::kMicrosecond);
    }
  }
  return true;
}();

}  // namespace
}  // namespace lodflow
