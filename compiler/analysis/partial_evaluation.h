// What can be known of an operator's results before a run. A value is a tensor, which is a constant
// if it has memory, and otherwise abstract.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "framework/lod_tensor.h"
#include "framework/operator.h"

namespace lodflow {

/// Null for a variable that is not known to hold a tensor.
using ValueLookup = std::function<const LoDTensor*(const std::string& name)>;

/// A constant with no more elements than this is cheap to keep in a program.
inline constexpr int64_t kSmallConstant = 1 << 14;

/// Moves constant inputs into the attributes that they override, and instantiates the operator.
std::unique_ptr<Operator> FoldOverrides(OpDesc& desc, const ValueLookup& lookup);

/// Whether the results depend only on constants and known shapes.
bool IsConstant(const Operator& op, const ValueLookup& lookup);

/// The outputs' abstract values, in the order of the operator's arguments.
std::vector<LoDTensor> InferResults(const Operator& op, const ValueLookup& lookup);
/// The outputs themselves, for an operator that IsConstant.
std::vector<LoDTensor> ComputeResults(const OpDesc& desc, std::unique_ptr<Operator> op,
                                      const ValueLookup& lookup);

/// The number of elements of all of them, or kUnknown.
int64_t CountElements(const std::vector<LoDTensor>& tensors);

template <class T>
std::vector<T> ElementsAs(const Tensor& constant) {
  std::vector<T> elements(constant.numel());
  VisitType(constant.dtype(), [&]<class From>(From) {
    const From* from = constant.data<From>();
    std::transform(from, from + constant.numel(), elements.begin(), Convert<T, From>);
  });
  return elements;
}

/// An operator that writes a small constant to a variable. Integers stay on the host.
OpDesc ConstantOperator(const std::string& name, const Tensor& constant);

}  // namespace lodflow
