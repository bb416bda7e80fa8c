#include "onnx/import/import.h"

#include "onnx/import/graph_importer.h"
#include "onnx/reader.h"

namespace lodflow::onnx {
namespace importing {
namespace {

Value DeclareInput(const ValueInfo& input, NameSet& lacks) {
  LODFLOW_CHECK(input.dtype || !lacks.empty(), "input '{}' has no type", input.name);
  if (input.dtype && !input.shape)
    lacks.insert(Format("an input of unknown rank, '{}'", input.name));
  if (!input.dtype || !input.shape) return {};
  return Within(Format("input '{}'", input.name), [&] {
    Dims dims = Dims::Scalar();
    for (const ValueInfo::Axis& axis : *input.shape) dims.push_back(axis.size);
    return Emitter::Current().Input(input.name, *input.dtype, dims);
  });
}

Imported Attempt(const ModelFile& model, Assumptions& assumptions, NameSet lacks) {
  const Graph& graph = model.graph;
  NameSet reserved;
  for (const ValueInfo& input : graph.inputs) reserved.insert(input.name);
  for (const ValueInfo& output : graph.outputs) reserved.insert(output.name);
  Emitter emitter(std::move(reserved));
  GraphImporter importer(model, assumptions, lacks);
  Values inputs;
  for (const ValueInfo& input : graph.inputs) inputs.push_back(DeclareInput(input, lacks));
  Values results;
  try {
    results = importer.Translate(graph, inputs);
  } catch (const Unsupported&) {
    // `lacks` says what it was.
  } catch (const Error&) {
    if (lacks.empty()) throw;
  }
  LODFLOW_CHECK(lacks.empty(), "the model needs what lodflow does not have: {}", Join(lacks, "; "));
  LODFLOW_CHECK(!results.empty(), "the model has no outputs");

  std::vector<std::pair<std::string, Value>> outputs;
  std::vector<ValueInfo> described = graph.outputs;
  for (size_t i = 0; i < results.size(); ++i) {
    const DataType type = results[i].dtype();
    LODFLOW_CHECK(described[i].dtype.value_or(type) == type,
                  "output '{}' is {}, but is declared as {}", described[i].name, type,
                  *described[i].dtype);
    described[i].dtype = type;
    outputs.emplace_back(described[i].name, results[i]);
  }
  auto [program, parameters] = emitter.Finish(outputs);
  return {
      std::move(program),
      std::move(parameters),
      {{{}, graph.inputs, described}, model.opset, model.producer, model.version, model.metadata}};
}

Imported ImportModel(const ModelFile& model, NameSet lacks) {
  LODFLOW_CHECK(model.opset > 0 || !lacks.empty() ||
                    std::ranges::none_of(model.graph.nodes, FindTranslation, &Node::type),
                "it names no version of ONNX's operators");
  if (model.opset > kNewestOpset)
    lacks.insert(Format("opset {}, which is newer than {}", model.opset, kNewestOpset));
  constexpr int kMaxAttempts = 16;
  Assumptions assumptions;
  std::optional<std::string> first_error;
  for (int attempt = 0; attempt == 0 || (attempt < kMaxAttempts && assumptions.Backtrack());
       ++attempt) {
    try {
      return Attempt(model, assumptions, lacks);
    } catch (const Error& error) {
      first_error = first_error.value_or(error.what());
    }
  }
  throw Error(*first_error);
}

}  // namespace
}  // namespace importing

Imported ImportBytes(std::string bytes, const std::optional<Path>& file) {
  const std::string name = file ? file->string() : "";
  Imported imported = Within(name, [&] {
    NameSet lacks;
    const ModelFile model = ParseModel(std::move(bytes), file, lacks);
    return importing::ImportModel(model, std::move(lacks));
  });
  imported.program.file = name;
  return imported;
}

Imported Import(const Path& file) { return ImportBytes(ReadFile(file), file); }

}  // namespace lodflow::onnx
