// What both the loop compiler and data parallelism must know of how an operator treats rows.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "framework/lod_tensor.h"
#include "framework/program.h"

namespace lodflow {

struct Operands {
  /// Whether an operator sees only some of the rows of a variable: a step's, or a rank's.
  std::function<bool(const std::string&)> is_shard;
  /// Its abstract value.
  std::function<LoDTensor(const std::string&)> shape;
};

/// An attribute that is one integer or a list.
std::vector<int64_t> IntegersOf(const OpDesc& op, std::string_view name, int64_t fallback);

/// A comparison or a logical operator of X and Y, which broadcast as those of arithmetic do.
bool IsComparison(const OpDesc& op);

/// For an operator that broadcasts: whether a shard's rows lie along the first axis of the result,
/// and anything else is stretched there.
bool PairsRowWithRow(const OpDesc& op, const Operands& operands);

/// Whether it is a built-in operator that works along some axes, of which one is the first of `x`.
bool WorksAcrossRows(const OpDesc& op, const Dims& x);

}  // namespace lodflow
