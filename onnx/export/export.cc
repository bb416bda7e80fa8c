#include "onnx/export/export.h"

#include <algorithm>

#include "framework/analysis/blocks.h"
#include "onnx/export/ragged.h"
#include "onnx/export/translator.h"

namespace lodflow::onnx {
namespace exporting {
namespace {

constexpr int64_t kOpset = 18;

// The graph's inputs and outputs, at which sequences are padded.
class Interface {
 public:
  Interface(Emitter& g, const ProgramDesc& program) : g_(g) {
    for (const Names& names : {program.Feeds(), program.Fetches()}) {
      for (const std::string& name : names) {
        LODFLOW_CHECK(g.Reserve(name) && g.Reserve(LengthsName(name)),
                      "in ONNX, '{}' or its lengths would have the name of another input or "
                      "output; give it a name of its own",
                      name);
      }
    }
  }

  void AddInput(Translator& translator, const std::string& name) {
    g_.NameAfter(name);
    Value value = translator.Describe(0, name);
    if (translator.LevelsOf(0, name) > 0) {
      value.sequences = {g_("Max", {LengthsName(name), g_.Index(0)}), name};
      value.name = Unpad(g_, name, value.sequences.lengths);
    } else if (translator.IsScalar(0, name)) {
      value.name = g_.Reshape(name, {1});
      value.dims = Dims::Scalar();
    } else {
      value.name = name;
    }
    translator.Define(0, name, value, value.sequences);
    Declare(name, value, inputs_);
  }

  void AddOutput(Translator& translator, const std::string& name) {
    g_.NameAfter(name);
    Value value = translator.Find(name);
    if (translator.IsScalar(0, name)) value = {g_.Squeeze(value, 0), value.dtype, Dims::Scalar()};
    Declare(name, value, outputs_);
    if (!value.has_sequences()) return results_.push_back(value.name);
    const auto& [lengths, input] = value.sequences;
    const Wire steps = input.empty() ? Longest(g_, lengths) : g_.Size(input, 1);
    results_.insert(results_.end(), {Pad(g_, value, lengths, steps), lengths});
  }

  Graph Finish() { return g_.Finish(inputs_, outputs_, results_); }

 private:
  static std::string LengthsName(const std::string& name) { return name + ".lengths"; }

  static void Declare(const std::string& name, const Value& value, std::vector<ValueInfo>& all) {
    std::vector<ValueInfo::Axis> shape;
    for (const int64_t size : value.dims) shape.push_back({size});
    if (!value.has_sequences()) return all.push_back({name, value.dtype, shape});
    const std::string& owner = value.sequences.input.empty() ? name : value.sequences.input;
    const ValueInfo::Axis batch = {kUnknown, owner + ".batch"};
    shape[0] = {kUnknown, owner + ".steps"};
    shape.insert(shape.begin(), batch);
    all.push_back({name, value.dtype, shape});
    all.push_back({LengthsName(name), DataType::kInt64, std::vector{batch}});
  }

  Emitter& g_;
  std::vector<ValueInfo> inputs_;
  std::vector<ValueInfo> outputs_;
  Names results_;
};

// A parameter that is fed is an input like any other.
Batch WeightsOf(const ProgramDesc& program, const Batch& parameters) {
  const Names feeds = program.Feeds();
  const NameSet needed = AccessOfBlock(program, 0).reads_first;
  Batch weights;
  for (const std::string& name : program.ParameterNames()) {
    if (std::ranges::count(feeds, name) > 0 || !needed.contains(name)) continue;
    LODFLOW_CHECK(parameters.contains(name), "the parameter '{}' is not set", name);
    weights[name] = parameters.at(name);
  }
  return weights;
}

Graph GraphOf(const ProgramDesc& program, const Batch& parameters) {
  Emitter g;
  Interface interface(g, program);
  Translator translator(g, program, WeightsOf(program, parameters));
  for (const std::string& name : program.Feeds()) interface.AddInput(translator, name);
  translator.TranslateBlock(0);
  translator.CheckNothingIsRefused();
  for (const std::string& name : program.Fetches()) interface.AddOutput(translator, name);
  return interface.Finish();
}

}  // namespace
}  // namespace exporting

ModelFile Export(const ProgramDesc& program, const Batch& parameters) {
  return {exporting::GraphOf(program, parameters), exporting::kOpset, "lodflow"};
}

}  // namespace lodflow::onnx
