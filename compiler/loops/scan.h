#pragma once

#include <string>
#include <vector>

#include "framework/program.h"

namespace lodflow {

/// A loop along the sequences of a rank table, as the passes see it. The scan sets some variables
/// of its *step* block before each step, to an item for each running sequence, and takes others
/// afterwards. Whatever else the step reads or writes, it does as a `while` would.
struct Scan {
  static constexpr std::string_view kType = "@scan";

  struct Port {
    std::string outer;
    std::string inner;
  };
  struct State {
    std::string initial;  ///< In the table's order.
    std::string old;
    std::string next;
  };

  static Scan From(const OpDesc& op);
  OpDesc ToOp() const;

  /// The step's variables that the scan takes.
  Names Results() const;
  /// Drops the operators, inputs and states that lead neither to an output nor to `lasting`.
  void Prune(ProgramDesc& program, NameSet lasting);

  std::string table;
  /// The tensor that the table was made from.
  std::string like;
  /// Whether each step takes one row of `like`, and not a sequence.
  bool flat = false;
  bool reverse = false;
  int block = -1;
  /// The number of the step, if it is read.
  std::string counter;
  std::vector<Port> inputs;
  /// These have an item for each sequence, in the batch's order.
  std::vector<Port> statics;
  std::vector<State> states;
  std::vector<Port> outputs;
  OpDesc::Origin origin;
};

}  // namespace lodflow
