// A linear recurrence that the compiler made from a loop (compiler/linear/), with its gradient.
//
// Each element of the states has a recurrence of its own, h' = A h + b, where A and b come from the
// step's inputs. With several states, A is a small matrix. The elements form a *grid* of up to
// three axes. A tensor may lack some of them: an input is then broadcast, and a result is summed.
//
// Such steps compose, so a sequence is cut into *chunks*, which run in three phases:
//
//   1. All chunks at once: compose the steps of each into one A and b, its *summary*.
//   2. Along each sequence: apply the summaries, which gives the state that each chunk starts with.
//   3. All chunks at once: run the steps, and write the results.
//
// The gradient is a linear recurrence too, and runs from the other end. It needs the states, which
// it computes again from a *checkpoint* at the start of each *segment* of a few steps.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "operators/scan/scan_job.h"
#include "platform/device_context.h"
#include "platform/expression.h"

namespace lodflow::scan {

using PerAxis = std::array<int64_t, kAxes>;

/// Where each element of the grid is in a row of a tensor. The stride of an axis that it lacks is
/// 0.
struct View {
  auto operator<=>(const View&) const = default;

  int tensor = 0;
  int64_t offset = 0;
  PerAxis strides = {};
};

struct LinearScan {
  /// An element of the matrix A that may not be zero.
  struct Entry {
    auto operator<=>(const Entry&) const = default;
    /// Its value before the first step.
    int Initial() const { return row == column && !compensates ? 1 : 0; }

    int row = 0;
    int column = 0;
    /// Whether it is a second term of that element: what rounding has taken from the first.
    bool compensates = false;
  };

  /// The formulas of one element. They all have these inputs, in this order: loads, constants, the
  /// gradients of the outputs, the states, the *carried* values, and the entries of A so far. What
  /// is carried is the states going forward, and their gradients going backward.
  struct Direction {
    /// Gives the outputs, or the gradients of loads and constants; and then the carried values.
    const Expression& step() const { return formulas[0]; }
    /// Gives the carried values, and then the entries.
    const Expression& summary() const { return formulas[1]; }

    std::vector<Expression> formulas;
    std::vector<Entry> entries;
  };

  /// Gives the next states from the states, for the gradient.
  const Expression& advance() const { return backward.formulas[2]; }
  /// A pair that a CPU may use instead. The first gives the next states, and the results of its
  /// slow functions. The second takes those in place of the entries.
  const Expression& saving_advance() const { return backward.formulas[3]; }
  const Expression& reusing_step() const { return backward.formulas[4]; }
  int reused() const { return static_cast<int>(saving_advance().results().size()); }

  int first_constant() const { return static_cast<int>(loads.size()); }
  int first_cotangent() const { return first_constant() + static_cast<int>(constants.size()); }
  int first_state() const { return first_cotangent() + static_cast<int>(outputs.size()); }
  int first_carried() const { return first_state() + static_cast<int>(states.size()); }
  int first_entry() const { return first_carried() + static_cast<int>(states.size()); }

  int64_t GridSize() const { return sizes[kOuter] * sizes[kInner] * sizes[kLanes]; }
  /// The steps from one checkpoint to the next.
  int SegmentLength() const { return sizes[kInner] > 1 ? 16 : 8; }
  /// How much of the inner axis a GPU's thread takes.
  int ThreadElements() const;
  /// How many elements of its tensor a view has.
  int64_t CountOf(const View& view) const;

  PerAxis sizes = {1, 1, 1};
  std::vector<View> loads;  ///< No two overlap.
  std::vector<View> constants;
  std::vector<View> states;
  std::vector<View> outputs;
  /// The shape of a row of each tensor.
  std::vector<std::vector<int64_t>> input_shapes;
  std::vector<std::vector<int64_t>> constant_shapes;
  std::vector<std::vector<int64_t>> state_shapes;
  std::vector<std::vector<int64_t>> output_shapes;
  Direction forward;
  Direction backward;
};

/// As an attribute.
std::vector<int64_t> Encode(const LinearScan& scan);
LinearScan DecodeScan(std::span<const int64_t> words);

/// The CUDA source of one direction.
std::string SourceOf(const LinearScan& scan, bool backward, DataType type);

/// How much of each axis one worker of a device adds up by itself. A sum over more than that leaves
/// partial sums.
PerAxis TileOn(const DeviceContext& device, const LinearScan& scan);
/// The steps in a chunk, which are whole segments.
int64_t ChunkLength(const DeviceContext& device, const LinearScan& scan, int64_t rows,
                    int64_t longest);

void RunOnCpu(DeviceContext& device, const LinearScan& scan, DataType type, const ScanJob& job);
void RunOnGpu(DeviceContext& device, const LinearScan& scan, const void* kernel, ScanJob job);
const void* KernelFor(const DeviceContext& device, const LinearScan& scan, bool backward,
                      DataType type);

}  // namespace lodflow::scan
