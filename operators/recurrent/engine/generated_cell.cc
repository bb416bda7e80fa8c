#include "operators/recurrent/engine/generated_cell.h"

#include <algorithm>
#include <numeric>

#include "operators/common/archive.h"

namespace lodflow::recurrent {

template <class Archive>
void Members(Archive& archive, Location& location) {
  archive(location.tensor, location.chunk);
}
template <class Archive>
void Members(Archive& archive, StageCode& s) {
  archive(s.operands, s.sums, s.loads, s.constants, s.stores, s.op, s.reads, s.writes,
          s.load_locations, s.constant_locations, s.store_locations);
}
template <class Archive>
void Members(Archive& archive, GeneratedCell::Matrix& m) {
  archive(m.operands, m.sums, m.transposed, m.left, m.right);
}
template <class Archive>
void Members(Archive& archive, GeneratedCell::Direction& d) {
  archive(d.code.stages, d.code.first_states, d.code.last_states, d.matrices, d.code.formulas);
}
template <class Archive>
void Members(Archive& archive, GeneratedCell& c) {
  archive(c.units, c.saved, c.recycled, c.terms, c.recycled_input, c.inputs, c.constants, c.states,
          c.outputs, c.matrices, c.forward, c.backward);
}

Location GeneratedCell::At(Part part, int index, int chunk) const {
  const size_t counts[] = {1,
                           1,
                           1,
                           inputs.size(),
                           constants.size(),
                           states.size(),
                           states.size(),
                           outputs.size(),
                           inputs.size(),
                           constants.size()};
  return {
      static_cast<int>(std::accumulate(counts, counts + static_cast<int>(part), size_t{0})) + index,
      chunk};
}

bool GeneratedCell::IsGate(Location location) const {
  for (size_t stage = 0; stage < forward.code.stages.size(); ++stage) {
    const std::vector<Location>& stores = forward.code.stages[stage].store_locations;
    const Expression& formula = forward.code.formulas[stage];
    for (size_t k = 0; k < stores.size(); ++k) {
      if (stores[k].tensor != location.tensor || stores[k].chunk != location.chunk) continue;
      const Opcode opcode = formula.instructions()[formula.results()[k]].opcode;
      return opcode == Opcode::kSigmoid || opcode == Opcode::kTanh;
    }
  }
  return false;
}

bool GeneratedCell::Rereads(int input) const {
  const int tensor = At(Part::kInput, input, 0).tensor;
  return std::ranges::any_of(backward.code.stages, [&](const StageCode& stage) {
    return std::ranges::count(stage.load_locations, tensor, &Location::tensor) > 0;
  });
}

std::vector<int64_t> Encode(const GeneratedCell& cell) { return ToWords(cell); }

GeneratedCell DecodeCell(std::span<const int64_t> words) {
  auto cell = FromWords<GeneratedCell>(words);
  cell.backward.code.is_gradient = true;
  return cell;
}

}  // namespace lodflow::recurrent
