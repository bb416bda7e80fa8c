// lstm, lstmp and gru in plain loops, straight from their definitions.
#pragma once

#include "tests/cases/case.h"

namespace lodflow::test {

struct RecurrentSetup {
  std::string type = "lstm";
  int64_t width = 2;
  /// For lstmp.
  int64_t projection = 0;
  LoD lod = {{0, 3, 4, 6}};
  bool reverse = false;
  /// An lstm's peepholes, or a gru's origin_mode.
  bool variant = false;
  bool first_states = false;
  /// The activation of the candidate, and of an lstm's cell and projection.
  std::string activation = "tanh";
  /// For lstmp.
  double clip = 0;
  /// Ends every variable's name, and selects the random inputs.
  int number = 0;
};

/// Random inputs, and the results `h<number>` and, but for a gru, `c<number>`.
Case RecurrentCase(const std::string& name, const RecurrentSetup& setup);
/// Both cases in one program, with the product of their outputs as `y`.
Case SideBySide(Case first, const Case& second);

}  // namespace lodflow::test
