// The loop compiler; see docs/loops.md. Its passes are in loops/.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "framework/program.h"

namespace lodflow {

struct LoopReport {
  enum class Path {
    kPlain,         ///< As written.
    kStepByStep,    ///< Still a loop, with less in it.
    kWholeBatch,    ///< No step needs another, so no loop is left.
    kCell,          ///< In the recurrent engine.
    kParallelScan,  ///< A linear recurrence, whose steps run in chunks side by side.
  };

  OpDesc::Origin origin;
  Path path = Path::kPlain;
  int moved_before = 0;
  int moved_after = 0;
  /// What kept it from a faster path.
  std::string obstacle;
};

struct CellOptions {
  /// Gradients are added up in a slower way, whose error does not grow with the steps.
  bool compensated = false;
  /// The run may save gates in 16 bits, for which they need a tensor of their own.
  bool narrow_gates = false;
};

using PassObserver = std::function<void(std::string_view pass, const ProgramDesc&)>;

/// The program must be verified, with unique names and no feed or fetch operators. The values of
/// `kept`, and their gradients, stay as they are. Operators that lead to none of them may go.
std::vector<LoopReport> CompileLoops(ProgramDesc& program, const NameSet& kept,
                                     const NameSet& feeds = {}, const PassObserver& after = {},
                                     CellOptions cells = {});

/// A sentence or two, for people.
std::string ToString(const LoopReport& report);

}  // namespace lodflow
