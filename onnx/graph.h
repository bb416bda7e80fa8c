// An ONNX model as plain data. Only the reader and the writer of files see protobuf.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include "framework/lod_tensor.h"
#include "framework/program.h"

namespace lodflow::onnx {

struct Graph;
using Integers = std::vector<int64_t>;

/// The first alternative stands for a kind that lodflow does not read.
using AttributeValue =
    std::variant<std::monostate, int64_t, float, std::string, Tensor, std::shared_ptr<const Graph>,
                 Integers, std::vector<float>, Names>;

struct Node {
  /// Outside ONNX's own domain, it starts with the domain: "com.microsoft.Gelu".
  std::string type;
  /// An empty name leaves out an optional input or output.
  Names inputs;
  Names outputs;
  std::map<std::string, AttributeValue, std::less<>> attributes;
  std::string name;
};

/// What a graph declares of an input or output.
struct ValueInfo {
  struct Axis {
    int64_t size = kUnknown;
    std::string name;  ///< Of a size that varies.
  };

  std::string name;
  std::optional<DataType> dtype;
  std::optional<std::vector<Axis>> shape;
};

struct Graph {
  /// Each comes after those whose results it reads.
  std::vector<Node> nodes;
  std::vector<ValueInfo> inputs;
  std::vector<ValueInfo> outputs;
  /// A scalar has Dims::Scalar().
  Batch initializers;
};

struct ModelFile {
  Graph graph;
  int64_t opset = 0;
  std::string producer;
  int64_t version = 0;
  std::map<std::string, std::string> metadata;
  std::set<std::filesystem::path> external_data;
};

/// The number by which ONNX knows an element type, and back.
int ToOnnxCode(DataType type);
std::optional<DataType> FromOnnxCode(int64_t code);
/// ONNX's name for the type with that number, as in "tensor(float)".
std::string OnnxTypeName(int64_t code);

/// The graphs among a node's attributes.
std::vector<const Graph*> SubgraphsOf(const Node& node);
/// The values that a node reads, and those that its subgraphs read from outside, once for each use.
Names ReadsOf(const Node& node);

}  // namespace lodflow::onnx
