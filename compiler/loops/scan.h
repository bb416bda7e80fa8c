#pragma once

#include <string>
#include <vector>

#include "framework/program.h"

namespace lodflow {

/// A loop along the sequences of a rank table, which is the one form of loop that passes see:
///
///   y = @scan(RankTable=table, Like=x, X=x, Initial=h0, x=["xt"], old=["h"])
///       next = elementwise_add(X=xt, Y=h)
///       @yield(Next=next, Output=next)
///
/// Before each step, the scan sets some variables of its *step* block to an item for each running
/// sequence. The block ends with a `@yield`, which hands back the next states and the outputs.
/// Whatever else the step reads or writes, it does as a `while` would.
///
/// This struct is a scan taken apart for editing. Meanwhile its block has no `@yield`, so that a
/// pass sees only the work of the step.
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

  /// Reads a `@scan`, and takes the `@yield` out of its block.
  static Scan Open(ProgramDesc& program, const OpDesc& op);
  /// Ends the block with a `@yield`, and returns the `@scan`.
  OpDesc Close(ProgramDesc& program) const;

  /// The step's variables that are yielded.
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
