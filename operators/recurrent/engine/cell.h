// What the recurrent engine runs. A step of a *cell* is a list of *stages*. Each begins with an
// operation across the *units* of its operand, usually a GEMM with a matrix. It then does the same
// pointwise work for each unit, which gives the operand of the next stage, or of the next step. A
// plain RNN is:
//
//   struct Rnn {
//     static constexpr int kStates = 0;
//     static constexpr int kStages = 1;
//     static constexpr bool kSquare = true;  // All stages have equally many units.
//     static constexpr CellSource kSource = {"operators/recurrent/rnn.h", "Rnn"};
//     static constexpr Stage Shape(int) {
//       return {.operands = 1, .sums = 1, .loads = 1, .stores = 1};
//     }
//     template <int kStage, class T>
//     void Run(const Unit<T>& u) const { u.next[0] = u.stores[0] = Tanh(u.loads[0] + u.sums[0]); }
//   };
//
// If `Special()` is true, a GPU runs `Specialized()` instead: an equal cell whose options the
// compiler can see. A cell with `kUnits` and `Location Where(Role, stage, k)` says where its values
// are; in any other, each value has a tensor of its own.
//
// A gradient is a cell too, which runs the other way over the transposed matrices.
//
// Like the kernels in cuda/, this file needs no standard header, so that NVRTC can compile it.
#pragma once

namespace lodflow::recurrent {

inline constexpr int kMaxStages = 16;
inline constexpr int kMaxStates = 64;
inline constexpr int kMaxTensors = 64;
inline constexpr int kMaxReductions = 4;  ///< In one stage.

/// How a stage's sums come from its operands.
enum class CrossUnitOp {
  kGemm,
  kSum,   ///< Each unit gets the total of each operand over all units.
  kMax,   ///< Or the largest.
  kNone,  ///< There are neither.
};

/// How many values a unit has of each kind. With D units, and E in the stage before, the matrix is
/// [operands × E, sums × D].
struct Stage {
  constexpr bool Reduces() const { return op == CrossUnitOp::kSum || op == CrossUnitOp::kMax; }
  constexpr bool Reads(int state) const { return (reads >> state & 1U) != 0; }
  constexpr bool Writes(int state) const { return (writes >> state & 1U) != 0; }

  int operands = 0;
  int sums = 0;
  int loads = 0;
  int constants = 0;
  int stores = 0;
  CrossUnitOp op = CrossUnitOp::kGemm;
  /// A bit for each state.
  unsigned long long reads = ~0ULL;
  unsigned long long writes = ~0ULL;
};

/// Where NVRTC finds a built-in cell. The header must be one that cmake/nvrtc.cmake lists.
struct CellSource {
  const char* header;
  const char* name;
  bool is_gradient = false;
};

/// One unit of one sequence at one step. T is a number or a Symbol.
template <class T>
struct Unit {
  const T* sums;       ///< From the GEMM.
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

/// First and last states have a row for each sequence. That of an empty one is not written.
enum class Role { kLoad, kConstant, kStore, kFirstState, kLastState };

/// A *column chunk*, with a column for each unit, in one of a Recurrence's tensors, or nowhere.
struct Location {
  int tensor = -1;
  int chunk = 0;
};

/// The tensor of a stage's first load, in a cell that gives each value its own.
template <class Cell, int kStage>
inline constexpr int kFirstTensor = kFirstTensor<Cell, kStage - 1> + Cell::Shape(kStage - 1).loads
                                    + Cell::Shape(kStage - 1).constants
                                    + Cell::Shape(kStage - 1).stores;
template <class Cell>
inline constexpr int kFirstTensor<Cell, 0> = 2 * Cell::kStates;

template <class Cell, int kStage>
constexpr Location LocationOf(Role role, int k) {
  if constexpr (requires { Cell::Where(role, kStage, k); }) {
    return Cell::Where(role, kStage, k);
  } else {
    constexpr Stage kShape = Cell::Shape(kStage);
    if (role == Role::kFirstState) return {k};
    if (role == Role::kLastState) return {Cell::kStates + k};
    return {kFirstTensor<Cell, kStage> + (role > Role::kLoad ? kShape.loads : 0) +
            (role > Role::kConstant ? kShape.constants : 0) + k};
  }
}

struct StageData {
  int units = 0;
  int pitch = 0;
  bool transposed = false;
  const void* matrix = nullptr;
};

/// What a kernel that is compiled at run time knows of one of a Recurrence's tensors. Several that
/// are columns of one matrix then share an address, and all else is part of the instructions.
struct Binding {
  static constexpr int kUnknown = -1;

  int base = 0;  ///< The tensor whose data is `offset` bytes before this one's.
  int offset = 0;
  int pitch = 0;        ///< It may be kUnknown.
  bool narrow = false;  ///< Whether it holds the 16-bit operand type.
};

/// A cell bound to memory.
struct Recurrence {
  StageData stages[kMaxStages];
  Columns tensors[kMaxTensors];
  /// These have a row for each sequence, as first and last states do.
  Columns first_operand;
  Columns last_operand;
  bool reverse = false;
  /// Step t of a sequence is `t × row_stride` rows after its first, or `step_rows[t]` if there is
  /// such a table. Only a cell with `kTakesStepRows` may have one.
  int row_stride = 1;
  const long long* step_rows = nullptr;
  /// The cell's own members.
  alignas(8) unsigned char cell[24] = {};
};

struct Sequence {
  /// The row of a step, which a reversed recurrence counts from the end.
  constexpr long long RowAt(const Recurrence& job, long long step) const {
    const long long t = job.reverse ? length - 1 - step : step;
    return first_row + (job.step_rows != nullptr ? job.step_rows[t] : t * job.row_stride);
  }

  long long first_row;
  long long length;
  long long index;  ///< Its row in the first and last states.
};

}  // namespace lodflow::recurrent
