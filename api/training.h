// The part of a training program that follows the backward pass.
#pragma once

#include "api/optimizer.h"
#include "framework/lod_tensor.h"
#include "framework/program.h"

namespace lodflow {

/// Throws if there is no such optimizer, or the learning rate is not a usable number.
void CheckOptimizer(const Optimizer& optimizer);

/// The parameters that training may change: floating ones without `stop_gradient`.
Names TrainableParameters(const ProgramDesc& program);

/// Asks for sparse gradients of embeddings, if the optimizer can skip the other rows.
void PreferSparseGradients(ProgramDesc& program, const Optimizer& optimizer);

/// Appends an update of each parameter from its gradient. Returns the first values of the
/// persistable state that the updates keep.
Batch AppendOptimizer(ProgramDesc& program, const Names& parameters, const Optimizer& optimizer);

}  // namespace lodflow
