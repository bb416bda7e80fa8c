#pragma once

#include "compiler/cells/row_graph.h"
#include "compiler/cells/unit_graph.h"

namespace lodflow::cells {

/// A step in column chunks, with its gradient.
struct Expansion {
  /// GEMMs with the same left operand become one, by a matrix that has theirs side by side.
  struct Matrix {
    std::vector<int> gemms;     ///< Rows.
    std::vector<int> operands;  ///< Nodes.
    int sums = 0;
    bool transposed = false;     ///< Whether any of theirs is.
    std::vector<int> gradients;  ///< Of the sums; none if no gradient reaches them.
  };

  UnitGraph graph;
  /// Without the stores and loads that connect the two.
  Routine forward;
  Routine backward;
  /// The first node that only the gradient has.
  int boundary = 0;

  /// The rows that the cell's tensors stand for.
  std::vector<int> inputs;
  std::vector<int> constants;
  /// After those, the cell has a constant for each of these widths, which is 1 on so many units.
  std::vector<int64_t> masks;
  std::vector<Matrix> matrices;
  /// With its sizes filled in.
  recurrent::GeneratedCell cell;
};

/// An input or a constant of width 1 is expected in every unit, and any other chunk in the first
/// units. With `compensated`, the gradients of constants stay accurate over any number of steps.
Expansion Expand(const RowGraph& rows, const Cuts& cuts, bool compensated);

/// Chooses what the forward direction saves for the backward one, and schedules both.
recurrent::GeneratedCell BuildCell(Expansion expansion, bool narrow_gates);

/// Moves saved values to where they can take the place of an input, and yield it to its gradient.
void RecycleInput(recurrent::GeneratedCell& cell, bool narrow_gates);

}  // namespace lodflow::cells
