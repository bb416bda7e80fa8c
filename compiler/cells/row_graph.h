// A step of a loop, as a dataflow graph of what happens to the rows of one sequence.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "compiler/loops/scan_editor.h"
#include "operators/math/formulas.h"

namespace lodflow::cells {

struct Row {
  enum class Kind {
    kInput,     ///< This step's row of the outer tensor `name`.
    kConstant,  ///< The outer tensor `name`, which is one row.
    kState,
    kLiteral,
    kMap,  ///< Operands of width 1 are stretched. Without derivatives, it stops gradients.
    kConcat,
    kSlice,
    kSum,
    kMax,
    kGemm,  ///< With the outer matrix `name`.
    // Only for Ranks::kAny. In both, the longer row is seen in the shape `sizes`, and `strides` say
    // where each of its elements is in the other.
    kStrided,  ///< A broadcast or a transposition.
    kAxisSum,
  };

  Kind kind;
  int64_t width;
  /// The positions of earlier rows in the graph.
  std::vector<int> operands;
  std::string name;
  int64_t first = 0;  ///< Of a slice.
  double literal = 0;
  std::optional<Formulas> formulas;
  bool transposed = false;  ///< Whether a GEMM's matrix has a row for each column of the result.
  /// For an input or a constant, `sizes` is the shape of its row.
  std::vector<int64_t> sizes, strides;
};

struct RowGraph {
  struct State {
    int old;
    int next;
  };

  DataType type = DataType::kFloat32;
  std::vector<Row> rows;
  /// In the scan's order.
  std::vector<State> states;
  std::vector<int> outputs;
};

/// Whether a value may have several axes for each sequence. Its row then has them flattened.
enum class Ranks { kMatrices, kAny };

/// Throws an Obstacle if the step has any other work. May add operators before the scan.
RowGraph Trace(ScanEditor& editor, Ranks ranks);

/// Whether the tracer knows an operator by name, as one in which no result needs several elements
/// of an input.
bool IsElementwisePrimitive(const OpDesc& op);
/// Whether it knows one as linear in so many of its inputs together.
bool IsLinearPrimitive(const OpDesc& op, int64_t inputs);

struct MatrixSizes {
  int64_t count, m, k, n;
  bool transpose_x, transpose_y;
};
/// Those of an operator that multiplies some matrices of each sequence by as many others.
std::optional<MatrixSizes> BatchedProductOf(const LoopContext& loop, const OpDesc& op);

/// The engine works on column chunks, which all have `units` columns. Each row is cut into pieces
/// of at most that width, such that no piece is cut again or meets one of another width.
struct Cuts {
  int64_t units;
  /// The widths of the pieces of each row.
  std::vector<std::vector<int64_t>> widths;
};

/// Throws an Obstacle if that takes too many pieces.
Cuts CutRows(const RowGraph& graph);

}  // namespace lodflow::cells
