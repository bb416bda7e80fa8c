// Buffer reuse. A cell's widest input, such as an LSTM's x · W, is read once, and its gradient is
// written once. In between, the same memory can hold saved values:
//
//   forward, step t     reads row t of the input       and saves the gates there
//   backward, step t    reads the gates of row t       and writes the input's gradient there
//
// So some saved chunks move to a tensor of their own, which has that input's shape. The operators
// use one buffer for all three if nothing else refers to it.
//
// Gates are the first to move, since a tensor of those alone may have 16 bits. If no input can be
// recycled, they move only for a run in 16 bits.
#include <algorithm>
#include <numeric>

#include "compiler/cells/expand.h"

namespace lodflow::cells {
namespace {

using recurrent::CellCode;
using recurrent::GeneratedCell;
using recurrent::StageCode;
using Part = GeneratedCell::Part;
using Locations = std::vector<Location> StageCode::*;

bool IsAt(Location a, Location b) { return a.tensor == b.tensor && a.chunk == b.chunk; }

// The last stage that has the location in that list, or -1.
int LastStage(const CellCode& code, Locations list, Location location) {
  int last = -1;
  for (int stage = 0; stage < std::ssize(code.stages); ++stage) {
    const auto is_it = [&](Location other) { return IsAt(other, location); };
    if (std::ranges::any_of(code.stages[stage].*list, is_it)) last = stage;
  }
  return last;
}

// Whether a step has done with `read` by the time that it writes `written`. On a CPU, a result that
// is a mere copy of a load is read only after the results before it have been written.
bool MayShare(const CellCode& code, Location read, Location written) {
  const int load = LastStage(code, &StageCode::load_locations, read);
  const int store = LastStage(code, &StageCode::store_locations, written);
  if (load != store) return load < store;
  const StageCode& stage = code.stages[load];
  const Expression& formula = code.formulas[load];
  return std::ranges::none_of(formula.results(), [&](int result) {
    const Expression::Instruction& instruction = formula.instructions()[result];
    const int k = instruction.operands[0] - stage.sums;
    return instruction.opcode == Opcode::kInput && k >= 0 && k < stage.loads &&
           IsAt(stage.load_locations[k], read);
  });
}

// The saved chunks, less those that the gradients of the matrices read after the last step.
std::vector<int> Movable(const GeneratedCell& cell) {
  std::vector<int> chunks(cell.saved);
  std::iota(chunks.begin(), chunks.end(), 0);
  for (const GeneratedCell::Matrix& matrix : cell.matrices) {
    const int first = matrix.left.chunk;
    if (matrix.left.tensor >= 0)
      std::erase_if(chunks, [&](int s) { return s >= first && s < first + matrix.operands; });
  }
  return chunks;
}

// For each chunk of an input, the candidate that can take its place. Nothing unless all have one.
std::vector<int> Successors(const GeneratedCell& cell, int input, std::vector<int> candidates) {
  std::vector<int> successors;
  for (int k = 0; k < cell.inputs[input]; ++k) {
    const Location value = cell.At(Part::kInput, input, k);
    const auto fits = [&](int s) {
      const Location saved = cell.At(Part::kSaved, 0, s);
      return MayShare(cell.forward.code, value, saved) &&
             MayShare(cell.backward.code, saved, cell.At(Part::kInputGradient, input, k));
    };
    const auto found = std::ranges::find_if(candidates, fits);
    if (found == candidates.end() || cell.Rereads(input)) return {};
    successors.push_back(*found);
    candidates.erase(found);
  }
  return successors;
}

}  // namespace

void RecycleInput(GeneratedCell& cell, bool narrow_gates) {
  std::vector<int> movable = Movable(cell), moved;
  const auto gates_end = std::stable_partition(movable.begin(), movable.end(), [&](int s) {
    return cell.IsGate(cell.At(Part::kSaved, 0, s));
  });
  for (int input = 0; input < std::ssize(cell.inputs); ++input) {
    std::vector<int> successors = Successors(cell, input, movable);
    if (successors.size() <= moved.size()) continue;
    moved = std::move(successors);
    cell.recycled_input = input;
  }
  if (moved.empty() && narrow_gates) moved.assign(movable.begin(), gates_end);
  const auto relocate = [&](Location& location) {
    if (location.tensor != cell.At(Part::kSaved, 0, 0).tensor) return;
    const auto found = std::ranges::find(moved, location.chunk);
    const auto before = std::ranges::count_if(moved, [&](int s) { return s < location.chunk; });
    location = found != moved.end()
                   ? cell.At(Part::kRecycled, 0, static_cast<int>(found - moved.begin()))
                   : cell.At(Part::kSaved, 0, location.chunk - static_cast<int>(before));
  };
  for (StageCode& stage : cell.forward.code.stages)
    std::ranges::for_each(stage.store_locations, relocate);
  for (StageCode& stage : cell.backward.code.stages)
    std::ranges::for_each(stage.load_locations, relocate);
  for (GeneratedCell::Matrix& matrix : cell.matrices) relocate(matrix.left);
  cell.recycled = static_cast<int>(moved.size());
  cell.saved -= cell.recycled;
}

}  // namespace lodflow::cells
