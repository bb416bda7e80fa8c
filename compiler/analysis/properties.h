// How a pass asks an operator for its properties (framework/properties.h).
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "framework/decomposition.h"
#include "framework/registry.h"

namespace lodflow {

/// An operator of a program, with abstract values for its inputs.
class Properties {
 public:
  using ShapeOf = std::function<LoDTensor(const std::string&)>;
  using Predicate = std::function<bool(const std::string&)>;

  /// Without `is_wanted`, every output that the operator names is wanted.
  Properties(const OpDesc& op, const ShapeOf& shape_of, const Predicate& is_wanted = {});

  /// What the operator states. It counts as nothing if the abstract values do not fit it.
  Independence Independent();
  /// The same, but nothing unless its batch is exactly the inputs for which `is_batch` holds.
  Independence Independent(const Predicate& is_batch);

  std::optional<ReducedAxes> Reduces() { return op_->Reduces(ctx_); }
  bool MayHaveSideEffects();
  /// It has no operators if there is none.
  Decomposition Decompose();
  /// The abstract value of each wanted output, in the order of the schema.
  std::vector<std::pair<std::string, LoDTensor>> InferOutputs();

 private:
  const bool built_in_;
  const std::unique_ptr<Operator> op_;
  std::vector<int> positions_;
  std::vector<Variable> values_;
  Context ctx_;
};

/// The variable whose gradient the operator may make sparse, if there is one.
std::optional<std::string> SparseInputOf(const OpDesc& op);

/// An attribute's value, or else the default that the operator declares for it.
template <class T>
T AttrOf(const OpDesc& op, std::string_view name) {
  if (const Attribute* given = op.FindAttr(name)) return given->As<T>();
  for (const Schema::AttrSpec& attr : OperatorInfo(op.type).schema().attrs) {
    if (attr.name == name && attr.fallback) return attr.fallback->As<T>();
  }
  Fail("{} has no attribute {}", op.Where(), name);
}

}  // namespace lodflow
