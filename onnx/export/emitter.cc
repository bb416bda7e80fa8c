#include "onnx/export/emitter.h"

#include <algorithm>

namespace lodflow::onnx::exporting {
namespace {

// Equal for nodes that compute the same. It is empty if an attribute is not worth comparing.
std::string SignatureOf(const Node& node, size_t outputs) {
  std::string signature = Format("{} {}", node.type, outputs);
  for (const std::string& input : node.inputs) signature += Format(" {}:{}", input.size(), input);
  for (const auto& [name, value] : node.attributes) {
    if (const auto* integer = std::get_if<int64_t>(&value)) {
      signature += Format(" {}={}", name, *integer);
    } else if (const auto* integers = std::get_if<Integers>(&value)) {
      signature += Format(" {}=[{}]", name, Join(*integers));
    } else {
      return "";
    }
  }
  return signature;
}

// Returns the values that the outputs need.
NameSet RemoveDeadNodes(Graph& graph) {
  NameSet needed;
  for (const ValueInfo& output : graph.outputs) needed.insert(output.name);
  std::vector<Node> live;
  for (; !graph.nodes.empty(); graph.nodes.pop_back()) {
    Node& node = graph.nodes.back();
    if (std::ranges::none_of(node.outputs, [&](const Wire& out) { return needed.contains(out); }))
      continue;
    for (std::string& read : ReadsOf(node)) needed.insert(std::move(read));
    live.push_back(std::move(node));
  }
  std::ranges::reverse(live);
  graph.nodes = std::move(live);
  return needed;
}

}  // namespace

Wire Emitter::operator()(std::string_view type, std::initializer_list<WireView> inputs,
                         std::initializer_list<Attributes::value_type> attributes) {
  return Add(type, Names(inputs.begin(), inputs.end()), attributes)[0];
}

Names Emitter::Add(std::string_view type, Names inputs, Attributes attributes, size_t outputs) {
  while (!inputs.empty() && inputs.back().empty()) inputs.pop_back();
  Node node = {std::string(type), std::move(inputs), {}, std::move(attributes)};
  const std::string signature = SignatureOf(node, outputs);
  for (const Scope& scope : scopes_) {
    const auto known = scope.outputs_by_signature.find(signature);
    if (known != scope.outputs_by_signature.end()) return known->second;
  }
  while (node.outputs.size() < outputs) node.outputs.push_back(Fresh(prefix_ + "/" + node.type));
  node.name = node.outputs[0];
  Scope& scope = scopes_.back();
  if (!signature.empty()) scope.outputs_by_signature[signature] = node.outputs;
  return scope.nodes.emplace_back(std::move(node)).outputs;
}

Names Emitter::Loop(WireView steps, const std::vector<State>& states, const Body& body) {
  const std::string prefix = prefix_;
  const std::vector<ValueInfo::Axis> scalar;
  std::vector<ValueInfo> inputs = {{Fresh(prefix + "/step"), DataType::kInt64, scalar},
                                   {Fresh(prefix + "/more"), DataType::kBool, scalar}};
  const Tensor always = LoDTensor::FromValues(std::vector{true}, Dims::Scalar());
  Names operands = {(*this)("Squeeze", {steps}), Shared(always, "true")};
  Names olds;
  for (const State& state : states) {
    operands.push_back(state.first);
    olds.push_back(Fresh(prefix + "/state"));
    inputs.push_back({olds.back(), state.dtype});
  }

  scopes_.emplace_back();
  Names results = body(inputs[0].name, olds);
  prefix_ = prefix;
  const size_t count = results.size();
  results.insert(results.begin(), inputs[1].name);
  std::vector<ValueInfo> outputs(results.size());
  for (ValueInfo& output : outputs) output.name = Fresh(prefix + "/result");
  auto graph = std::make_shared<Graph>(Close(std::move(inputs), std::move(outputs), results));
  RemoveDeadNodes(*graph);

  const Names all = Add("Loop", std::move(operands), {{"body", std::move(graph)}}, count);
  return {all.begin() + std::ssize(states), all.end()};
}

Wire Emitter::Constant(const Tensor& tensor, const std::string& name) {
  return constants_.emplace(Fresh(name), LoDTensor(tensor)).first->first;
}

Wire Emitter::Shared(const Tensor& constant, const std::string& description) {
  Wire& wire = constants_by_description_[description];
  if (wire.empty()) wire = Constant(constant, "constant");
  return wire;
}

Wire Emitter::Number(DataType dtype, double value) {
  Tensor number(dtype, Dims::Scalar());
  VisitType(dtype, [&]<class T>(T) { *number.mutable_data<T>(Place::Cpu()) = Convert<T>(value); });
  return Shared(number, Format("{} {}", dtype, value));
}

Wire Emitter::Index(int64_t value) {
  return Shared(LoDTensor::FromValues(Integers{value}, Dims::Scalar()), Format("{}", value));
}

Wire Emitter::List(const Integers& values) {
  return Shared(LoDTensor::FromValues(values, {std::ssize(values)}), Format("[{}]", Join(values)));
}

Wire Emitter::Cast(WireView x, DataType dtype) {
  return (*this)("Cast", {x}, {{"to", ToOnnxCode(dtype)}});
}

Wire Emitter::Concat(const Names& parts, int64_t axis) {
  return parts.size() == 1 ? parts[0] : Add("Concat", parts, {{"axis", axis}})[0];
}

Wire Emitter::Gather(WireView x, WireView indices, int64_t axis) {
  return (*this)("Gather", {x, indices}, {{"axis", axis}});
}

Wire Emitter::Reshape(WireView x, const Integers& shape) {
  return (*this)("Reshape", {x, List(shape)});
}

Wire Emitter::Slice(WireView x, int64_t axis, int64_t begin, int64_t end) {
  return (*this)("Slice", {x, List({begin}), List({end}), List({axis})});
}

Wire Emitter::Transpose(WireView x, Integers order) {
  return (*this)("Transpose", {x}, {{"perm", std::move(order)}});
}

Wire Emitter::Squeeze(WireView x, int64_t axis) { return (*this)("Squeeze", {x, List({axis})}); }

Wire Emitter::Unsqueeze(WireView x, const Integers& axes) {
  return axes.empty() ? Wire(x) : (*this)("Unsqueeze", {x, List(axes)});
}

Wire Emitter::Reduce(std::string_view type, WireView x, int64_t axis) {
  return (*this)(type, {x, List({axis})}, {{"keepdims", 0}});
}

Wire Emitter::Size(WireView x, int64_t axis) {
  return (*this)("Shape", {x}, {{"start", axis}, {"end", axis + 1}});
}

Wire Emitter::Range(WireView size) {
  return (*this)("Range", {Index(0), (*this)("Squeeze", {size}), Index(1)});
}

const Node* Emitter::Producer(WireView value, std::string_view type) const {
  for (const Node& node : scopes_.back().nodes) {
    if (node.type == type && node.outputs[0] == value) return &node;
  }
  return nullptr;
}

const Tensor* Emitter::FindConstant(WireView value) const {
  const auto found = constants_.find(value);
  return found != constants_.end() ? &found->second : nullptr;
}

Graph Emitter::Finish(std::vector<ValueInfo> inputs, std::vector<ValueInfo> outputs,
                      const Names& results) {
  Graph graph = Close(std::move(inputs), std::move(outputs), results);
  for (const std::string& name : RemoveDeadNodes(graph))
    graph.initializers.insert(constants_.extract(name));
  return graph;
}

std::string Emitter::Fresh(const std::string& name) {
  return Reserve(name) ? name : Fresh(Format("{}_{}", name, names_.size()));
}

// An output needs a node of its own graph, even if it is an input, a constant or another output.
Graph Emitter::Close(std::vector<ValueInfo> inputs, std::vector<ValueInfo> outputs,
                     const Names& results) {
  Graph graph = {std::move(scopes_.back().nodes), std::move(inputs), std::move(outputs)};
  scopes_.pop_back();
  for (size_t i = 0; i < results.size(); ++i) {
    const std::string& name = graph.outputs[i].name;
    graph.nodes.push_back({"Identity", {results[i]}, {name}, {}, name});
  }
  return graph;
}

}  // namespace lodflow::onnx::exporting
