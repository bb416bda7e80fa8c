#include "onnx/import/value.h"

#include "compiler/analysis/partial_evaluation.h"
#include "operators/common/constants.h"

namespace lodflow::onnx::importing {

bool Value::operator==(const Value& other) const {
  if (!*this || !other || facts_ == other.facts_) return facts_ == other.facts_;
  return !is_constant() && !other.is_constant() && facts_->name == other.facts_->name &&
         rank() == other.rank();
}

const Value::Facts& Value::facts() const {
  LODFLOW_CHECK(facts_ != nullptr, "a required input is missing");
  return *facts_;
}

Integers Value::integers() const {
  LODFLOW_CHECK(!IsFloat(dtype()), "expected integers, but got {}", dtype());
  return ElementsAs<int64_t>(facts_->tensor);
}

std::vector<double> Value::reals() const { return ElementsAs<double>(facts().tensor); }

bool Value::IsAll(double number) const {
  if (!is_constant()) return false;
  bool all = true;
  VisitType(dtype(), [&]<class T>(T) {
    const T* elements = facts_->tensor.data<T>();
    all = std::all_of(elements, elements + numel(),
                      [&](T x) { return Convert<double>(x) == number; });
  });
  return all;
}

const Operation* Value::From(std::string_view type) const {
  const Operation* source = facts_ != nullptr ? facts_->source : nullptr;
  return source != nullptr && source->type == type ? source : nullptr;
}

Value Value::WithDims(const Dims& dims) const {
  if (dims == this->dims()) return *this;
  LODFLOW_CHECK(MayEqual(dims.AtLeast1D(), this->dims().AtLeast1D()),
                "expected the shape {}, but got {}", dims, this->dims());
  Facts changed = facts();
  changed.tensor.Resize(dims);
  if (dims.rank() != rank()) changed.source = nullptr;
  return Value(std::move(changed));
}

Operand::Operand(std::string_view slot, Value value) : slot(slot) {
  if (value) values.push_back(std::move(value));
}

Value Operation::Input(std::string_view slot) const {
  const auto found = std::ranges::find(inputs, slot, &Operand::slot);
  return found != inputs.end() && !found->values.empty() ? found->values[0] : Value();
}

const Attribute& Operation::Attr(std::string_view name) const {
  const auto found = std::ranges::find(attrs, name, &OpDesc::Attributes::value_type::first);
  LODFLOW_CHECK(found != attrs.end(), "{} was not given {}", type, name);
  return found->second;
}

Value Constant(Tensor tensor) { return Value({.tensor = LoDTensor(std::move(tensor))}); }

Value Constant(const Integers& integers) {
  return Value({.tensor = LoDTensor::FromValues(integers, {std::ssize(integers)})});
}

Value Constant(DataType dtype, double number) {
  Tensor tensor(dtype, Dims::Scalar());
  VisitType(dtype, [&]<class T>(T) {
    *reinterpret_cast<T*>(tensor.Allocate(HostAllocator())) = ConstantAs<T>(number);
  });
  return Constant(std::move(tensor));
}

}  // namespace lodflow::onnx::importing
