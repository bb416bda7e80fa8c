// Compares a program that has loops with the same program on the plain path.
#pragma once

#include <string>
#include <vector>

#include "api/model.h"
#include "compiler/loops/loops.h"

namespace lodflow::test {

struct LoopProgram {
  /// In the notation of script.h.
  std::string script;
  /// They run in turn, on one model. Float64 stands for the type under test.
  std::vector<Batch> batches;
  Names outputs;
  /// The outputs that make up the loss. With none, there is no backward pass.
  Names scored;
  /// The variables whose gradients are compared.
  Names differentiated;
};

/// Empty if the outputs, their LoDs and the gradients agree, in inference and in training. Else it
/// describes the first difference or error. The plain path's results must be finite.
std::string DifferenceFromPlainPath(const LoopProgram& loop, Place place, DataType real);

/// What the compiler does with its loops.
std::vector<LoopReport> ReportsOn(const LoopProgram& loop);

}  // namespace lodflow::test
