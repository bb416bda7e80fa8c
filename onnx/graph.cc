#include "onnx/graph.h"

#include <algorithm>

namespace lodflow::onnx {
namespace {

// In the order of DataType.
constexpr int kOnnxCodes[kNumDataTypes] = {9, 2, 3, 6, 7, 10, 16, 1, 11};

// In the order of their numbers.
constexpr const char* kOnnxTypeNames[] = {
    "undefined",      "float",    "uint8",        "int8",           "uint16",
    "int16",          "int32",    "int64",        "string",         "bool",
    "float16",        "double",   "uint32",       "uint64",         "complex64",
    "complex128",     "bfloat16", "float8e4m3fn", "float8e4m3fnuz", "float8e5m2",
    "float8e5m2fnuz", "uint4",    "int4",         "float4e2m1",     "float8e8m0",
    "uint2",          "int2"};

}  // namespace

int ToOnnxCode(DataType type) { return kOnnxCodes[static_cast<int>(type)]; }

std::optional<DataType> FromOnnxCode(int64_t code) {
  const int* found = std::ranges::find(kOnnxCodes, code);
  if (found == std::end(kOnnxCodes)) return std::nullopt;
  return static_cast<DataType>(found - kOnnxCodes);
}

std::string OnnxTypeName(int64_t code) {
  const bool known = code >= 0 && code < std::ssize(kOnnxTypeNames);
  return known ? kOnnxTypeNames[code] : Format("number {}", code);
}

std::vector<const Graph*> SubgraphsOf(const Node& node) {
  std::vector<const Graph*> graphs;
  for (const auto& [name, value] : node.attributes) {
    if (const auto* graph = std::get_if<std::shared_ptr<const Graph>>(&value))
      graphs.push_back(graph->get());
  }
  return graphs;
}

Names ReadsOf(const Node& node) {
  Names reads = node.inputs;
  for (const Graph* graph : SubgraphsOf(node)) {
    NameSet own;
    Names inner;
    for (const ValueInfo& input : graph->inputs) own.insert(input.name);
    for (const auto& [name, tensor] : graph->initializers) own.insert(name);
    for (const Node& each : graph->nodes) {
      own.insert(each.outputs.begin(), each.outputs.end());
      std::ranges::move(ReadsOf(each), std::back_inserter(inner));
    }
    for (const ValueInfo& output : graph->outputs) inner.push_back(output.name);
    std::ranges::copy_if(inner, std::back_inserter(reads),
                         [&](const std::string& name) { return !own.contains(name); });
  }
  std::erase(reads, "");
  return reads;
}

}  // namespace lodflow::onnx
