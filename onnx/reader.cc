#include "onnx/reader.h"

#include <unordered_map>

#include "framework/io/file_kinds.h"
#include "framework/io/reading.h"
#include "onnx/external_data.h"
#include "proto/onnx.pb.h"

namespace lodflow::onnx {
namespace {

// A depth-first search, which keeps the file's order if that is a valid one.
std::vector<Node> InTopologicalOrder(std::vector<Node> nodes) {
  std::unordered_map<std::string, size_t> writers;
  for (size_t i = 0; i < nodes.size(); ++i) {
    for (const std::string& name : nodes[i].outputs) {
      LODFLOW_CHECK(name.empty() || writers.emplace(name, i).second, "'{}' is computed twice",
                    name);
    }
  }
  enum State : uint8_t { kNew, kOpen, kDone };
  std::vector<State> states(nodes.size(), kNew);
  std::vector<std::pair<size_t, Names>> path;  // Each node, and what it still waits for.
  const auto open = [&](size_t i) {
    states[i] = kOpen;
    path.emplace_back(i, ReadsOf(nodes[i]));
  };
  std::vector<Node> sorted;
  sorted.reserve(nodes.size());
  for (size_t root = 0; root < nodes.size(); ++root) {
    if (states[root] == kNew) open(root);
    while (!path.empty()) {
      auto& [node, reads] = path.back();
      if (reads.empty()) {
        states[node] = kDone;
        sorted.push_back(std::move(nodes[node]));
        path.pop_back();
        continue;
      }
      const auto writer = writers.find(reads.back());
      reads.pop_back();
      if (writer == writers.end() || states[writer->second] == kDone) continue;
      LODFLOW_CHECK(states[writer->second] == kNew, "the graph has a cycle through '{}'",
                    writer->first);
      open(writer->second);
    }
  }
  return sorted;
}

template <class T>
T ElementFrom(int32_t stored) {
  if constexpr (sizeof(T) == 2) {
    return std::bit_cast<T>(static_cast<uint16_t>(stored));
  } else {
    return Convert<T>(stored);
  }
}

void ReadElements(const proto::Tensor& message, Tensor& tensor) {
  const auto copy = [&](const auto* from, int64_t count, int64_t size) {
    LODFLOW_CHECK(count * size == tensor.bytes(), "its shape {} needs {} bytes, but it has {}",
                  tensor.dims(), tensor.bytes(), count * size);
    std::copy_n(reinterpret_cast<const std::byte*>(from), tensor.bytes(),
                tensor.Allocate(HostAllocator()));
  };
  const DataType type = tensor.dtype();
  if (message.has_raw_data())
    return copy(message.raw_data().data(), std::ssize(message.raw_data()), 1);
  if (type == DataType::kFloat32)
    return copy(message.float_data().data(), message.float_data_size(), 4);
  if (type == DataType::kFloat64)
    return copy(message.double_data().data(), message.double_data_size(), 8);
  if (type == DataType::kInt64)
    return copy(message.int64_data().data(), message.int64_data_size(), 8);
  LODFLOW_CHECK(message.int32_data_size() == tensor.numel(),
                "its shape {} needs {} elements, but it has {}", tensor.dims(), tensor.numel(),
                message.int32_data_size());
  VisitType(type, [&]<class T>(T) {
    std::transform(message.int32_data().begin(), message.int32_data().end(),
                   reinterpret_cast<T*>(tensor.Allocate(HostAllocator())), ElementFrom<T>);
  });
}

class Reader {
 public:
  Reader(const std::optional<Path>& file, NameSet& lacks) : external_(file), lacks_(lacks) {}

  const ExternalData& external() const { return external_; }

  Graph GraphFrom(proto::Graph& message) {
    Graph graph;
    if (message.sparse_initializer_size() > 0) lacks_.insert("sparse initializers");
    for (proto::Tensor& tensor : *message.mutable_initializer()) {
      const std::string name = tensor.name();
      const bool fresh = graph.initializers.emplace(name, LoDTensor(TensorFrom(tensor))).second;
      LODFLOW_CHECK(fresh, "there are two initializers '{}'", name);
    }
    // An initializer that is listed as an input is a constant all the same.
    for (const proto::ValueInfo& input : message.input()) {
      if (!graph.initializers.contains(input.name())) graph.inputs.push_back(InfoFrom(input));
    }
    for (const proto::ValueInfo& output : message.output())
      graph.outputs.push_back(InfoFrom(output));
    for (proto::Node& node : *message.mutable_node()) graph.nodes.push_back(NodeFrom(node));
    graph.nodes = InTopologicalOrder(std::move(graph.nodes));
    return graph;
  }

 private:
  std::optional<DataType> TypeFrom(int code) {
    const std::optional<DataType> type = FromOnnxCode(code);
    if (!type) lacks_.insert("the type " + OnnxTypeName(code));
    return type;
  }

  // It empties the message, so that no tensor is held twice for long.
  Tensor TensorFrom(proto::Tensor& given) {
    proto::Tensor message;
    message.Swap(&given);
    const std::optional<DataType> type = TypeFrom(message.data_type());
    if (message.has_segment()) lacks_.insert("tensors in segments");
    if (!type || message.has_segment()) return {};
    return Within(Format("tensor '{}'", message.name()), [&] {
      Dims dims = Dims::Scalar();
      for (const int64_t size : message.dims()) {
        LODFLOW_CHECK(size >= 0, "it has an axis of size {}", size);
        dims.push_back(size);
      }
      Tensor tensor(*type, dims);
      if (message.data_location() == 0) {
        ReadElements(message, tensor);
      } else {
        std::map<std::string, std::string> keys;
        for (const proto::Entry& entry : message.external_data()) keys[entry.key()] = entry.value();
        external_.Read(keys, tensor);
      }
      if (*type != DataType::kBool) return tensor;
      std::byte* bytes = tensor.Allocate(HostAllocator());
      std::replace_if(
          bytes, bytes + tensor.numel(), [](std::byte b) { return b != std::byte{0}; },
          std::byte{1});
      return tensor;
    });
  }

  ValueInfo InfoFrom(const proto::ValueInfo& message) {
    const proto::Type& type = message.type();
    if (type.has_sequence_type()) lacks_.insert("values that are sequences of tensors");
    if (type.has_map_type()) lacks_.insert("values that are maps");
    if (type.has_optional_type()) lacks_.insert("values that are optional");
    if (type.has_sparse_tensor_type()) lacks_.insert("sparse tensors");
    ValueInfo info = {message.name()};
    if (type.tensor_type().elem_type() != 0) info.dtype = TypeFrom(type.tensor_type().elem_type());
    if (!type.tensor_type().has_shape()) return info;
    info.shape.emplace();
    for (const proto::Shape::Dimension& axis : type.tensor_type().shape().dim())
      info.shape->push_back(
          {axis.has_value() ? std::max(axis.value(), kUnknown) : kUnknown, axis.name()});
    return info;
  }

  AttributeValue ValueFrom(proto::Attribute& message) {
    switch (message.type()) {
      case proto::Attribute::FLOAT:
        return message.f();
      case proto::Attribute::INT:
        return message.i();
      case proto::Attribute::STRING:
        return message.s();
      case proto::Attribute::TENSOR:
        return TensorFrom(*message.mutable_t());
      case proto::Attribute::GRAPH:
        return std::make_shared<const Graph>(GraphFrom(*message.mutable_g()));
      case proto::Attribute::FLOATS:
        return std::vector<float>(message.floats().begin(), message.floats().end());
      case proto::Attribute::INTS:
        return Integers(message.ints().begin(), message.ints().end());
      case proto::Attribute::STRINGS:
        return Names(message.strings().begin(), message.strings().end());
      default:
        return {};
    }
  }

  Node NodeFrom(proto::Node& message) {
    const bool standard = message.domain().empty() || message.domain() == "ai.onnx";
    Node node = {
        standard ? message.op_type() : Format("{}.{}", message.domain(), message.op_type()),
        {message.input().begin(), message.input().end()},
        {message.output().begin(), message.output().end()},
        {},
        message.name()};
    for (proto::Attribute& attribute : *message.mutable_attribute()) {
      LODFLOW_CHECK(node.attributes.emplace(attribute.name(), ValueFrom(attribute)).second,
                    "node '{}' has two attributes '{}'", node.name, attribute.name());
    }
    return node;
  }

  ExternalData external_;
  NameSet& lacks_;
};

}  // namespace

bool IsOnnxFile(const Path& path) {
  return (HasExtension(path, ".onnx") && !is_directory(path)) ||
         KindOfFile(path) == FileKind::kOnnx;
}

ModelFile ParseModel(std::string bytes, const std::optional<Path>& file, NameSet& lacks) {
  CheckIsNoLfsPointer(bytes);
  LODFLOW_CHECK(!bytes.empty(), "the model is empty");
  LODFLOW_CHECK(bytes.size() <= INT32_MAX, "it has over 2 GiB; save it with external data");
  proto::Model message;
  if (!message.ParseFromString(bytes) || !message.has_graph()) {
    CheckKind(bytes, FileKind::kOnnx);
    Fail("it is no ONNX model, or is cut off or damaged, or nests its graphs over 30 deep");
  }
  std::string().swap(bytes);

  ModelFile model = {.producer = message.producer_name(), .version = message.model_version()};
  for (const proto::OperatorSet& set : message.opset_import()) {
    if (set.domain().empty() || set.domain() == "ai.onnx") model.opset = set.version();
  }
  for (const proto::Entry& entry : message.metadata_props())
    model.metadata[entry.key()] = entry.value();
  Reader reader(file, lacks);
  model.graph = reader.GraphFrom(*message.mutable_graph());
  model.external_data = reader.external().files();
  return model;
}

std::set<Path> ExternalDataOf(const Path& file) {
  NameSet lacks;
  return ParseModel(ReadFile(file), file, lacks).external_data;
}

}  // namespace lodflow::onnx
