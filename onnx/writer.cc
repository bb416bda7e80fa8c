#include "onnx/writer.h"

#include <limits>

#include "proto/onnx.pb.h"

namespace lodflow::onnx {
namespace {

// The oldest version of the format that has the operator sets 15 to 18.
constexpr int64_t kWrittenIrVersion = 8;

void Store(const Graph& graph, const std::string& name, proto::Graph& stored);

void Store(const Tensor& tensor, proto::Tensor& stored) {
  for (const int64_t size : tensor.dims()) stored.add_dims(size);
  stored.set_data_type(ToOnnxCode(tensor.dtype()));
  if (tensor.numel() > 0) stored.set_raw_data(tensor.raw_data(), tensor.bytes());
}

void Store(const ValueInfo& info, proto::ValueInfo& stored) {
  stored.set_name(info.name);
  if (!info.dtype) return;
  proto::Type::OfTensor& type = *stored.mutable_type()->mutable_tensor_type();
  type.set_elem_type(ToOnnxCode(*info.dtype));
  if (!info.shape) return;
  proto::Shape& shape = *type.mutable_shape();
  for (const ValueInfo::Axis& axis : *info.shape) {
    proto::Shape::Dimension& dim = *shape.add_dim();
    if (axis.size != kUnknown) {
      dim.set_value(axis.size);
    } else if (!axis.name.empty()) {
      dim.set_name(axis.name);
    }
  }
}

void Store(const std::string& name, const AttributeValue& value, proto::Attribute& stored) {
  stored.set_name(name);
  if (const auto* integer = std::get_if<int64_t>(&value)) {
    stored.set_type(proto::Attribute::INT);
    stored.set_i(*integer);
  } else if (const auto* real = std::get_if<float>(&value)) {
    stored.set_type(proto::Attribute::FLOAT);
    stored.set_f(*real);
  } else if (const auto* text = std::get_if<std::string>(&value)) {
    stored.set_type(proto::Attribute::STRING);
    stored.set_s(*text);
  } else if (const auto* tensor = std::get_if<Tensor>(&value)) {
    stored.set_type(proto::Attribute::TENSOR);
    Store(*tensor, *stored.mutable_t());
  } else if (const auto* graph = std::get_if<std::shared_ptr<const Graph>>(&value)) {
    stored.set_type(proto::Attribute::GRAPH);
    Store(**graph, name, *stored.mutable_g());
  } else if (const auto* integers = std::get_if<Integers>(&value)) {
    stored.set_type(proto::Attribute::INTS);
    for (const int64_t item : *integers) stored.add_ints(item);
  } else if (const auto* reals = std::get_if<std::vector<float>>(&value)) {
    stored.set_type(proto::Attribute::FLOATS);
    for (const float item : *reals) stored.add_floats(item);
  } else if (const auto* texts = std::get_if<Names>(&value)) {
    stored.set_type(proto::Attribute::STRINGS);
    for (const std::string& item : *texts) stored.add_strings(item);
  } else {
    Fail("the attribute {} has no value", name);
  }
}

void Store(const Node& node, proto::Node& stored) {
  stored.set_op_type(node.type);
  stored.set_name(node.name);
  for (const std::string& input : node.inputs) stored.add_input(input);
  for (const std::string& output : node.outputs) stored.add_output(output);
  for (const auto& [name, value] : node.attributes) Store(name, value, *stored.add_attribute());
}

void Store(const Graph& graph, const std::string& name, proto::Graph& stored) {
  stored.set_name(name);
  for (const Node& node : graph.nodes) Store(node, *stored.add_node());
  for (const ValueInfo& input : graph.inputs) Store(input, *stored.add_input());
  for (const ValueInfo& output : graph.outputs) Store(output, *stored.add_output());
  for (const auto& [key, tensor] : graph.initializers) {
    proto::Tensor& initializer = *stored.add_initializer();
    initializer.set_name(key);
    Store(tensor, initializer);
  }
}

}  // namespace

std::string Serialize(const ModelFile& model) {
  proto::Model stored;
  stored.set_ir_version(kWrittenIrVersion);
  stored.set_producer_name(model.producer);
  stored.set_model_version(model.version);
  stored.add_opset_import()->set_version(model.opset);
  for (const auto& [key, value] : model.metadata) {
    proto::Entry& entry = *stored.add_metadata_props();
    entry.set_key(key);
    entry.set_value(value);
  }
  Store(model.graph, "main", *stored.mutable_graph());
  LODFLOW_CHECK(stored.ByteSizeLong() <= size_t{std::numeric_limits<int32_t>::max()},
                "the model has {} bytes, and one ONNX file holds at most 2 GB",
                stored.ByteSizeLong());
  return stored.SerializeAsString();
}

}  // namespace lodflow::onnx
