// From an ONNX graph to an ordinary program. Translations (translation.h) write each node in terms
// of NumPy-like functions (array.h), whose operators go to the emitter (emitter.h). That computes
// at once whatever depends only on constants.
#pragma once

#include <optional>
#include <string>

#include "framework/io/files.h"
#include "onnx/graph.h"

namespace lodflow::onnx {

inline constexpr int kNewestOpset = 29;

struct Imported {
  ProgramDesc program;
  Batch parameters;
  /// What the file says of itself. Its graph keeps only the inputs and outputs.
  ModelFile description;
};

/// A model that needs more than lodflow has is refused, with all that it lacks in one message.
Imported Import(const Path& file);
Imported ImportBytes(std::string bytes, const std::optional<Path>& file = {});

/// Sorted.
Names ImportedOperators();

}  // namespace lodflow::onnx
