// What the recurrent engine runs. A step of a *cell* is a list of *stages*. Each multiplies an
// operand by a matrix, and then does the same work for each of its *units*, which gives the operand
// of the next stage, or of the next step. A plain RNN is:
//
//   struct Rnn {
//     static constexpr int kStates = 0;
//     static constexpr int kStages = 1;
//     static constexpr bool kSquare = true;  // All stages have equally many units.
//     static constexpr Stage Shape(int) { return {.operands = 1, .sums = 1, .loads = 1, .stores =
//     1}; } template <int kStage, class T> void Run(const Unit<T>& u) const { u.next[0] =
//     u.stores[0] = Tanh(u.loads[0] + u.sums[0]); }
//   };
//
// If `Special()` is true, a GPU runs `Specialized()` instead: an equal cell whose options the
// compiler can see.
//
// A gradient is a cell too, which runs the other way over the transposed matrices.
//
// Like the kernels in cuda/, this file needs no standard header, so that NVRTC can compile it.
#pragma once

namespace lodflow::recurrent {

inline constexpr int kMostStages = 2;
inline constexpr int kMostStates = 2;
inline constexpr int kMostValues = 8;

/// How many values a unit has of each kind. With D units, and E in the stage before, the matrix is
/// [operands × E, sums × D].
struct Stage {
  int operands = 0;
  int sums = 0;
  int loads = 0;
  int constants = 0;
  int stores = 0;
};

/// One unit of one sequence at one step. T is a number or a Symbol.
template <class T>
struct Unit {
  const T* sums;       ///< From the product.
  const T* loads;      ///< From this step's row of some tensors.
  const T* constants;  ///< The same at every step.
  T* state;            ///< Kept from stage to stage.
  T* stores;           ///< For this step's row of some tensors.
  T* next;             ///< The next operand.
};

/// Some columns of a matrix. Without data, the pitch is 0; they then read as zeros, and are not
/// written.
struct Columns {
  void* data = nullptr;
  int pitch = 0;
  int width = 0;
};

/// Where a stage's values are. Each kind lies in blocks of `units` columns.
struct StageData {
  int units = 0;
  int pitch = 0;
  bool transposed = false;
  const void* matrix = nullptr;
  Columns loads[kMostValues];
  Columns stores[kMostValues];
  const void* constants[kMostValues] = {};
};

/// A cell bound to memory.
struct Recurrence {
  StageData stages[kMostStages];
  /// These have a row for each sequence. That of an empty sequence is not written.
  Columns first_operand;
  Columns last_operand;
  Columns first_state[kMostStates];
  Columns last_state[kMostStates];
  bool reverse = false;
  /// The cell's own members.
  alignas(8) unsigned char cell[24] = {};
};

struct Sequence {
  long long first_row;
  long long length;
  long long index;  ///< Its place in the batch.
};

}  // namespace lodflow::recurrent
