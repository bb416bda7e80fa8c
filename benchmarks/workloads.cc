#include "benchmarks/workloads.h"

#include <cmath>
#include <regex>
#include <span>

#include "api/builder.h"
#include "benchmarks/cells.h"
#include "lengths.h"

namespace lodflow::bench {
namespace {

using Lengths = std::vector<std::vector<int64_t>>;

// Lengths [first, first + count) of consecutive runs of `size`, wrapping around the corpus.
Lengths Runs(std::span<const int> corpus, int64_t size, int64_t first, int64_t count,
             int stretch = 1) {
  Lengths batches(kBatches);
  for (int64_t batch = 0; batch < kBatches; ++batch) {
    for (int64_t i = first; i < first + count; ++i) {
      batches[batch].push_back(corpus[(batch * size + i) % corpus.size()] * stretch);
    }
  }
  return batches;
}

struct Layer {
  std::string cell;
  bool train;
  int64_t width;
  int64_t batch;
  bool both_ways = true;
  std::span<const int> corpus = kSentences;
  int stretch = 1;
};

// With a `stretch`, this corpus gives a dense batch of so many steps.
constexpr int kEqual[] = {1};

// A workload, whose first input is `x`, as it is being written.
struct Draft {
  Draft(const Layer& layer, DataType real) : train(layer.train), real(real) {
    x = Sequences("x", layer.width, layer, real);
  }

  Var Sequences(const std::string& name, int64_t width, const Layer& layer, DataType type) {
    workload.lengths[name] = Runs(layer.corpus, layer.batch, 0, layer.batch, layer.stretch);
    if (type == real) differentiated.push_back(name);
    return b.Input(name, {-1, width}, 1, type);
  }

  Var Add(const std::string& name, const Weight& weight) {
    workload.weights[name] = weight;
    differentiated.push_back(name);
    return train ? b.Input(name, weight.dims, 0, real)
                 : b.Parameter(name, weight.dims, Constant(0), real);
  }

  Workload Finish(const Var& y) {
    workload.fetches = {y};
    if (train) {
      workload.loss = b.Op("mean", {{"X", b.Op("square", {{"X", y}})}});
      workload.fetches = {workload.loss};
      for (const std::string& name : differentiated) workload.fetches.push_back(GradientName(name));
    }
    workload.program = b.program();
    return workload;
  }

  bool train;
  DataType real;
  Builder b;
  Workload workload;
  Names differentiated;
  Var x;
};

Var BuiltIn(Builder& b, const std::string& cell, const LayerInputs& in, bool reverse) {
  const Var projected = b.Op("mul", {{"X", in.x}, {"Y", in.input_weights}});
  Var y = b.Local("hidden");
  b.Write(cell, {{"Input", projected}, {"Weight", in.state_weights}, {"Bias", in.bias}},
          {{"Hidden", y}}, {{"is_reverse", reverse}, {"use_peepholes", false}});
  return y;
}

Var FromPrimitives(Builder& b, const std::string& cell, LayerInputs in, bool reverse) {
  const auto turned = [&](const Var& x) {
    return reverse ? b.Op("sequence_reverse", {{"X", x}}) : x;
  };
  in.x = turned(in.x);
  return turned(cell.ends_with("gru") ? PrimitiveGru(b, in) : PrimitiveLstm(b, in));
}

Workload Recurrent(const Layer& layer, DataType real) {
  Draft draft(layer, real);
  const int64_t gates = (layer.cell.ends_with("gru") ? 3 : 4) * layer.width;
  const double limit = 1 / std::sqrt(layer.width);
  Names outputs;
  for (const std::string way : {"forward", "reverse"}) {
    if (way == "reverse" && !layer.both_ways) break;
    const LayerInputs in = {layer.width,
                            real,
                            draft.x,
                            draft.Add(way + "_x", {{layer.width, gates}, limit}),
                            draft.Add(way + "_h", {{layer.width, gates}, limit}),
                            draft.Add(way + "_b", {{1, gates}, limit})};
    outputs.push_back(layer.cell.starts_with("primitive_")
                          ? FromPrimitives(draft.b, layer.cell, in, way == "reverse")
                          : BuiltIn(draft.b, layer.cell, in, way == "reverse"));
  }
  return draft.Finish(layer.both_ways ? draft.b.Op("concat", {{"X", outputs}}, {{"axis", 1}})
                                      : outputs[0]);
}

Workload CustomCell(DataType real) {
  constexpr int64_t kWidth = 256;
  Draft draft({.train = true, .width = kWidth, .batch = 64}, real);
  const Weight matrix = {{kWidth, 4 * kWidth}, 0.05 * std::sqrt(3)};  // The peers' deviation.
  const LayerInputs in = {kWidth,
                          real,
                          draft.x,
                          draft.Add("wx", matrix),
                          draft.Add("wh", matrix),
                          draft.Add("bias", {{4 * kWidth}, 0})};
  return draft.Finish(NormalisedLstm(draft.b, in, draft.Add("gain", {{4 * kWidth}, 0, 1})));
}

Workload Linear(const Layer& layer, DataType real) {
  Draft draft(layer, real);
  return draft.Finish(MinimalGru(draft.b, draft.x, layer.width / 2, real));
}

Workload Selective(DataType real) {
  constexpr int64_t kChannels = 512, kStates = 16;
  const Layer layer = {.train = true, .width = kChannels, .batch = 32, .corpus = kReviews};
  Draft draft(layer, real);
  return draft.Finish(
      SelectiveScan(draft.b, {.dims = {kChannels, kStates},
                              .real = real,
                              .u = draft.x,
                              .delta = draft.Sequences("delta", kChannels, layer, real),
                              .b = draft.Sequences("b", kStates, layer, real),
                              .c = draft.Sequences("c", kStates, layer, real),
                              .a = draft.Add("a", {{kChannels, kStates}, 0.5, -1})}));
}

Workload Ctc(DataType real) {
  Draft draft({.train = true, .width = kClasses, .batch = 32, .corpus = kEqual, .stretch = 400},
              real);
  const Var labels = draft.Sequences("labels", 1, {.batch = 32, .corpus = kEqual, .stretch = 60},
                                     DataType::kInt32);
  return draft.Finish(draft.b.Op("warpctc", {{"Logits", draft.x}, {"Label", labels}}));
}

Workload Moving(bool pool, int64_t size, DataType real) {
  Builder b;
  Workload workload;
  Names inputs;
  const int count = pool ? 1 : 2;
  for (int i = 0; i < count; ++i) {
    inputs.push_back(b.Input(Format("x{}", i), {-1, 256}, 1, real));
    workload.lengths[inputs[i]] = Runs(kSentences, count * size, i * size, size);
  }
  workload.fetches = {pool ? b.Op("sequence_pool", {{"X", inputs}}, {{"pooltype", "SUM"}})
                           : b.Op("sequence_concat", {{"X", inputs}})};
  workload.program = b.program();
  return workload;
}

}  // namespace

Names UsualWorkloads(bool gpu) {
  Names names = {"tagger-train", "custom-cell-train", "tagger-infer", "single-infer", "concat",
                 "pool"};
  if (gpu) names.insert(names.begin() + 1, {"reviews-train", "wide-train"});
  return names;
}

Workload MakeWorkload(const std::string& name, bool gpu, DataType real) {
  if (name == "concat") return Moving(false, gpu ? 8192 : 512, real);
  if (name == "pool") return Moving(true, gpu ? 16384 : 1024, real);
  if (name == "custom-cell-train") return CustomCell(real);
  if (name == "selective-scan") return Selective(real);
  if (name == "ctc") return Ctc(real);
  const std::map<std::string, Layer> linear = {
      {"linear-reviews-train", {"", true, 1024, 32, false, kReviews}},
      {"linear-reviews-infer", {"", false, 1024, 32, false, kReviews}},
      {"linear-long-train", {"", true, 1024, 2, false, kEqual, 32768}},
      {"linear-long-infer", {"", false, 1024, 2, false, kEqual, 32768}},
  };
  if (linear.contains(name)) return Linear(linear.at(name), real);
  const std::map<std::string, Layer> layers = {
      {"tagger-train", {"lstm", true, 256, 64}},
      {"tagger-infer", {"lstm", false, 256, 64}},
      {"single-infer", {"lstm", false, 128, 1}},
      {"reviews-train", {"lstm", true, 128, 32, false, kReviews}},
      {"wide-train", {"lstm", true, 1024, 256, false}},
      {"hydrology-365x256", {"lstm", true, 256, 256, false, kEqual, 365}},
      {"basecall-1000x128", {"lstm", true, 384, 128, false, kEqual, 1000}},
      {"flashrnn-1024x16", {"lstm", true, 768, 16, false, kEqual, 1024}},
  };
  if (layers.contains(name)) return Recurrent(layers.at(name), real);
  const std::regex form(
      R"(((?:primitive_)?(?:lstm|gru))-(train|infer)-([1-9]\d{0,4})-([1-9]\d{0,5})(?:-([1-9]\d{0,3}))?)");
  std::smatch parts;
  LODFLOW_CHECK(
      std::regex_match(name, parts, form),
      "there is no workload '{}'; use one of peers.py, such as {}, or a name like gru-train-100-16",
      name, Join(UsualWorkloads(true)));
  return Recurrent({.cell = parts[1],
                    .train = parts[2] == "train",
                    .width = std::stoi(parts[3]),
                    .batch = std::stoi(parts[4]),
                    .stretch = parts[5].matched ? std::stoi(parts[5]) : 1},
                   real);
}

}  // namespace lodflow::bench
