#include "benchmarks/workloads.h"

#include <regex>
#include <span>

#include "api/builder.h"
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

Workload Recurrent(const Layer& layer, DataType real) {
  Builder b;
  Workload workload = {.width = layer.width};
  workload.lengths["x"] = Runs(layer.corpus, layer.batch, 0, layer.batch, layer.stretch);
  const Var x = b.Input("x", {-1, layer.width}, 1, real);
  const auto weight = [&](const std::string& name, const Dims& dims) {
    workload.weights[name] = dims;
    return layer.train ? b.Input(name, dims, 0, real) : b.Parameter(name, dims, Constant(0), real);
  };
  const int64_t gates = (layer.cell == "gru" ? 3 : 4) * layer.width;
  Names outputs;
  for (const std::string way : {"forward", "reverse"}) {
    if (way == "reverse" && !layer.both_ways) break;
    const Var projected = b.Op("mul", {{"X", x}, {"Y", weight(way + "_x", {layer.width, gates})}});
    b.Write(layer.cell,
            {{"Input", projected},
             {"Weight", weight(way + "_h", {layer.width, gates})},
             {"Bias", weight(way + "_b", {1, gates})}},
            {{"Hidden", outputs.emplace_back(b.Local(way))}},
            {{"is_reverse", way == "reverse"}, {"use_peepholes", false}});
  }
  const Var y = layer.both_ways ? b.Op("concat", {{"X", outputs}}, {{"axis", 1}}) : outputs[0];
  workload.fetches = {y};
  if (layer.train) {
    workload.loss = b.Op("mean", {{"X", b.Op("square", {{"X", y}})}});
    workload.fetches = {workload.loss, GradientName(x)};
    for (const auto& [name, dims] : workload.weights)
      workload.fetches.push_back(GradientName(name));
  }
  workload.program = b.program();
  return workload;
}

Workload Moving(bool pool, int64_t size, DataType real) {
  Builder b;
  Workload workload = {.width = 256};
  Names inputs;
  const int count = pool ? 1 : 2;
  for (int i = 0; i < count; ++i) {
    inputs.push_back(b.Input(Format("x{}", i), {-1, workload.width}, 1, real));
    workload.lengths[inputs[i]] = Runs(kSentences, count * size, i * size, size);
  }
  workload.fetches = {pool ? b.Op("sequence_pool", {{"X", inputs}}, {{"pooltype", "SUM"}})
                           : b.Op("sequence_concat", {{"X", inputs}})};
  workload.program = b.program();
  return workload;
}

}  // namespace

Names UsualWorkloads(bool gpu) {
  Names names = {"tagger-train", "tagger-infer", "single-infer", "concat", "pool"};
  if (gpu) names.insert(names.begin() + 1, {"reviews-train", "wide-train"});
  return names;
}

Workload MakeWorkload(const std::string& name, bool gpu, DataType real) {
  if (name == "concat") return Moving(false, gpu ? 8192 : 512, real);
  if (name == "pool") return Moving(true, gpu ? 16384 : 1024, real);
  const std::map<std::string, Layer> layers = {
      {"tagger-train", {"lstm", true, 256, 64}},
      {"tagger-infer", {"lstm", false, 256, 64}},
      {"single-infer", {"lstm", false, 128, 1}},
      {"reviews-train", {"lstm", true, 128, 32, false, kReviews}},
      {"wide-train", {"lstm", true, 1024, 256, false}},
  };
  if (layers.contains(name)) return Recurrent(layers.at(name), real);
  const std::regex form(
      R"((lstm|gru)-(train|infer)-([1-9]\d{0,4})-([1-9]\d{0,5})(?:-([1-9]\d{0,3}))?)");
  std::smatch parts;
  LODFLOW_CHECK(std::regex_match(name, parts, form),
                "there is no workload '{}'; use one of {}, or a name like gru-train-100-16", name,
                Join(UsualWorkloads(true)));
  return Recurrent({.cell = parts[1],
                    .train = parts[2] == "train",
                    .width = std::stoi(parts[3]),
                    .batch = std::stoi(parts[4]),
                    .stretch = parts[5].matched ? std::stoi(parts[5]) : 1},
                   real);
}

}  // namespace lodflow::bench
