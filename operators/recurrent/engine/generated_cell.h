// A cell that the compiler made from a loop (compiler/cells/), with its gradient.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "operators/recurrent/engine/job.h"

namespace lodflow::recurrent {

/// It has only numbers in it, and nothing of a program's text. All sizes are in column chunks of
/// `units`.
struct GeneratedCell {
  /// The kinds of tensor, in the order of Recurrence::tensors.
  enum class Part {
    kSaved,     ///< What the gradient needs of each step.
    kRecycled,  ///< More of that: in the shape of the recycled input, or else the gates.
    kTerms,     ///< What the gradients of the matrices need of the gradient's steps.
    kInput,
    kConstant,
    kState,   ///< Its first value, or the gradient of that.
    kFinal,   ///< A state's last value, or the gradient of that.
    kOutput,  ///< Or its gradient.
    kInputGradient,
    kConstantGradient,  ///< A row for each sequence, yet to be added up.
    kEnd,
  };

  struct Matrix {
    int operands = 0;
    int sums = 0;
    /// Whether it is stored with a row for each sum, as PyTorch's are.
    bool transposed = false;
    /// Its gradient is leftᵀ · right, or zeros if these are nowhere.
    Location left;
    Location right;
  };

  struct Direction {
    CellCode code;
    /// For each stage, the matrix that it multiplies by, or -1.
    std::vector<int> matrices;
  };

  Location At(Part part, int index, int chunk) const;
  int Tensors() const { return At(Part::kEnd, 0, 0).tensor; }
  /// Whether the gradient reads an input.
  bool Rereads(int input) const;
  /// Whether what the forward steps store there is the result of a sigmoid or a tanh.
  bool IsGate(Location location) const;

  int units = 0;
  int saved = 0;
  int recycled = 0;
  int terms = 0;
  /// This input, the tensor kRecycled and the input's gradient may be one memory. Or it is -1.
  int recycled_input = -1;
  std::vector<int> inputs;
  std::vector<int> constants;
  std::vector<int> states;
  std::vector<int> outputs;
  std::vector<Matrix> matrices;
  Direction forward;
  Direction backward;
};

/// As an attribute.
std::vector<int64_t> Encode(const GeneratedCell& cell);
/// No words give an empty cell.
GeneratedCell DecodeCell(std::span<const int64_t> words);

/// Gives `code` its kernels, which it compiles or finds in a cache.
void LoadKernels(CellCode& code, int units, DataType type, const DeviceContext& device);

}  // namespace lodflow::recurrent
