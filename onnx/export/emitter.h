// Builds an ONNX graph, a node at a time:
//
//   const Wire product = g("MatMul", {x, w});
//   const Wire best = g("ArgMax", {product}, {{"axis", 1}});
//
// A node that the graph already has is not added again, and one that no output needs is dropped. So
// a translation may simply ask for whatever it needs.
#pragma once

#include <functional>
#include <initializer_list>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "onnx/graph.h"

namespace lodflow::onnx::exporting {

/// The name of a value in the graph. An empty one leaves out an optional input.
using Wire = std::string;
using WireView = std::string_view;
using Attributes = decltype(Node::attributes);

class Emitter {
 public:
  /// A value that a loop hands from step to step.
  struct State {
    Wire first;
    DataType dtype;
  };
  /// Given the number of the step and the states, it returns the next states and then its outputs.
  using Body = std::function<Names(const Wire& step, const Names& states)>;

  /// Keeps a name for an input or output. Returns false if it is taken.
  bool Reserve(const std::string& name) { return names_.insert(name).second; }
  /// The nodes that follow are named after this variable.
  void NameAfter(std::string variable) { prefix_ = std::move(variable); }

  /// Adds a node with one output.
  Wire operator()(std::string_view type, std::initializer_list<WireView> inputs,
                  std::initializer_list<Attributes::value_type> attributes = {});
  /// Adds any node.
  Names Add(std::string_view type, Names inputs, Attributes attributes, size_t outputs = 1);
  /// Returns the outputs of all steps, on a new first axis. `steps` must be positive, or else
  /// nothing would tell their shapes.
  Names Loop(WireView steps, const std::vector<State>& states, const Body& body);

  Wire Constant(const Tensor& tensor, const std::string& name);
  /// Constants with no axes.
  Wire Number(DataType dtype, double value);
  Wire Index(int64_t value);
  /// A vector of int64.
  Wire List(const Integers& values);

  // Short forms. A size is an int64 of the shape [1].

  Wire Cast(WireView x, DataType dtype);
  Wire Concat(const Names& parts, int64_t axis);
  Wire Gather(WireView x, WireView indices, int64_t axis = 0);
  Wire Reshape(WireView x, const Integers& shape);
  Wire Slice(WireView x, int64_t axis, int64_t begin, int64_t end);
  Wire Transpose(WireView x, Integers order);
  Wire Squeeze(WireView x, int64_t axis);
  Wire Unsqueeze(WireView x, const Integers& axes);
  /// One of the Reduce operators, along an axis that it removes.
  Wire Reduce(std::string_view type, WireView x, int64_t axis);
  Wire Size(WireView x, int64_t axis);
  /// 0, 1, ..., size - 1
  Wire Range(WireView size);

  /// Null unless a node of this type, in the current graph, computes the value.
  const Node* Producer(WireView value, std::string_view type) const;
  /// Null unless it is a constant.
  const Tensor* FindConstant(WireView value) const;

  /// `results` has a value for each of `outputs`.
  Graph Finish(std::vector<ValueInfo> inputs, std::vector<ValueInfo> outputs, const Names& results);

 private:
  // The main graph, or the body of a loop.
  struct Scope {
    std::vector<Node> nodes;
    std::map<std::string, Names> outputs_by_signature;
  };

  std::string Fresh(const std::string& name);
  Wire Shared(const Tensor& constant, const std::string& description);
  Graph Close(std::vector<ValueInfo> inputs, std::vector<ValueInfo> outputs, const Names& results);

  std::vector<Scope> scopes_ = std::vector<Scope>(1);
  Batch constants_;
  std::map<std::string, Wire> constants_by_description_;
  NameSet names_;
  std::string prefix_;
};

}  // namespace lodflow::onnx::exporting
