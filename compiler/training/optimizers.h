// The part of a training program that follows the backward pass.
#pragma once

#include <optional>

#include "framework/lod_tensor.h"
#include "framework/optimizer.h"
#include "framework/program.h"

namespace lodflow {

/// Throws if there is no such optimizer or frozen parameter, or a number is not usable.
void CheckOptimizer(const Optimizer& optimizer, const ProgramDesc& program);

/// The persistable variable from which the updates read their learning rate, with this value.
Batch LearningRate(double rate);

/// The parameters that training may change: floating ones, not frozen, without `stop_gradient`.
Names TrainableParameters(const ProgramDesc& program, const Optimizer& optimizer);

/// Keeps operators from writing back state that is frozen, such as running statistics.
void FreezeState(ProgramDesc& program, const Optimizer& optimizer);

/// Asks for sparse gradients of embeddings, if the optimizer can skip the other rows, or if they
/// are to be `exchanged` between ranks.
void PreferSparseGradients(ProgramDesc& program, const Optimizer& optimizer,
                           bool exchanged = false);

/// Appends an update of each parameter from its gradient. Returns the first values of the
/// persistable state that the updates keep. `with_norm` also computes kGradientNorm.
Batch AppendOptimizer(ProgramDesc& program, const Names& parameters, const Optimizer& optimizer,
                      bool with_norm);

/// A variable that an optimizer keeps for a parameter.
struct OptimizerState {
  /// Nothing if the name is no such variable's.
  static std::optional<OptimizerState> Named(const std::string& name);

  std::string name() const;
  /// What it holds before the first step, for a parameter of this type and shape.
  LoDTensor First(DataType dtype, const Dims& dims, const Optimizer& settings) const;

  std::string parameter;
  std::string optimizer;
  std::string slot;
};

}  // namespace lodflow
