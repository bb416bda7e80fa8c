// Finds the sums through which a loss takes the examples of a batch, such as the two in
// loss = Σ x / Σ count. Each of those can be added up over micro-batches.
#pragma once

#include <map>

#include "framework/lod_tensor.h"
#include "framework/optimizer.h"
#include "framework/program.h"

namespace lodflow {

struct LossSums {
  /// A sum or a mean of all that its input holds.
  struct Sum {
    DataType input_type;
    /// An abstract value.
    Tensor result;
    /// Whether a trainable parameter reaches it.
    bool differentiable;
  };

  /// By their index in block 0.
  std::map<size_t, Sum> sums;
  /// The feeds that the loss reads outside them.
  NameSet constants;
};

/// Throws unless it is sure, or the optimizer assumes, that micro-batches give these sums the terms
/// that their joined batch would.
LossSums FindLossSums(const ProgramDesc& program, const std::string& loss, const Names& feeds,
                      const Optimizer& optimizer);

}  // namespace lodflow
