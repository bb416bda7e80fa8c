// A step whose elements do not depend on each other, as what one element of its grid computes.
#pragma once

#include <array>
#include <vector>

#include "compiler/analysis/scalar_graph.h"
#include "compiler/cells/row_graph.h"
#include "operators/scan/linear_scan.h"

namespace lodflow::linear {

struct ElementStep {
  /// With its sizes and views, and nothing else yet.
  scan::LinearScan scan;
  /// The rows that the scan's tensors stand for.
  std::vector<int> input_rows;
  std::vector<int> constant_rows;

  // The nodes for each of the scan's views.
  ScalarGraph graph;
  std::vector<int> loads, constants, outputs, states, next_states;
  /// Each is the gradient of what has its name. `cotangents` are those of the outputs.
  std::vector<int> load_gradients, constant_gradients, cotangents, state_gradients, next_gradients;
};

/// Throws an Obstacle if an element of a state depends on other elements.
ElementStep Scalarize(const cells::RowGraph& rows);

/// Whether a formula of one or two inputs is affine in those that vary.
bool IsAffineIn(const Expression& formula, std::array<bool, 2> varies);

/// Gives the scan its formulas. Throws an Obstacle unless the step is affine in its states.
void DeriveFormulas(ElementStep& step);

}  // namespace lodflow::linear
