#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "onnx/graph.h"

namespace lodflow::onnx::importing {

struct Operation;

/// A tensor of the graph, as far as the importer knows it. A null one is an absent input.
class Value {
 public:
  /// In `elements`, an integer that only a run will know.
  static constexpr int32_t kOpenElement = -0x5EED5EED;

  struct Facts {
    /// Of the program's variable. A constant gets one when an operator reads it.
    std::string name;
    /// It has memory if the value is constant. A scalar has no axes here, and one in the program.
    LoDTensor tensor;
    /// For a shape of which some sizes are known: those, and else kOpenElement.
    Tensor elements;
    /// Whether every element is 0, whatever the shape.
    bool zeros = false;
    /// The operator that computes it. The emitter owns that.
    const Operation* source = nullptr;
  };

  Value() = default;
  explicit Value(Facts facts) : facts_(std::make_shared<const Facts>(std::move(facts))) {}

  explicit operator bool() const { return facts_ != nullptr; }
  /// Whether both are one variable, or one constant.
  bool operator==(const Value& other) const;
  const Facts& facts() const;

  DataType dtype() const { return facts().tensor.dtype(); }
  const Dims& dims() const { return facts().tensor.dims(); }
  int rank() const { return dims().rank(); }
  int Axis(int64_t axis) const { return dims().Axis(axis); }
  /// kUnknown if only a run knows it.
  int64_t size(int64_t axis) const { return dims()[Axis(axis)]; }
  int64_t numel() const { return facts().tensor.numel(); }

  bool is_constant() const { return facts_ != nullptr && facts_->tensor.has_memory(); }
  /// The elements of a constant.
  Integers integers() const;
  std::vector<double> reals() const;
  /// Whether it is a constant whose elements all equal `number`.
  bool IsAll(double number) const;

  /// The operator that computes it, if that has this type.
  const Operation* From(std::string_view type) const;
  /// The same variable, known to have this shape.
  Value WithDims(const Dims& dims) const;
  /// With `rank` 0, the same variable as a scalar. Else this.
  Value WithRank(int rank) const { return rank == 0 ? WithDims(Dims::Scalar()) : *this; }

 private:
  std::shared_ptr<const Facts> facts_;
};

using Values = std::vector<Value>;

/// A slot of an operator and its values. One with a null value is left out.
struct Operand {
  Operand(std::string_view slot, Value value);
  Operand(std::string_view slot, Values values) : slot(slot), values(std::move(values)) {}

  std::string_view slot;
  Values values;
};
using Operands = std::vector<Operand>;

struct Operation {
  /// Null if the slot is absent.
  Value Input(std::string_view slot = "X") const;
  /// The operator must have been given that attribute.
  const Attribute& Attr(std::string_view name) const;

  std::string type;
  Operands inputs;
  OpDesc::Attributes attrs;
};

Value Constant(Tensor tensor);
/// An int64 vector.
Value Constant(const Integers& integers);
/// A scalar.
Value Constant(DataType dtype, double number);

}  // namespace lodflow::onnx::importing
