#pragma once

#include <functional>
#include <string>

#include "framework/lod_tensor.h"
#include "framework/program.h"

namespace lodflow {

struct Operands {
  /// Whether a rank has only its own rows of a variable.
  std::function<bool(const std::string&)> is_share;
  /// Its stand-in.
  std::function<LoDTensor(const std::string&)> shape;
};

/// Whether the operator's results for a batch are its results for any shares of it, one after
/// another. False if that is not known.
bool KeepsSequencesApart(const OpDesc& op, const Operands& operands);

}  // namespace lodflow
