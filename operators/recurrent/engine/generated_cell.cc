#include "operators/recurrent/engine/generated_cell.h"

#include <algorithm>
#include <numeric>

#include "platform/codegen/expression_code.h"

namespace lodflow::recurrent {
namespace {

struct Writer {
  template <class T>
  void Number(T& value) {
    words.push_back(static_cast<int64_t>(value));
  }
  void Formulas(std::vector<Expression>& formulas, size_t /*count*/) {
    for (const Expression& formula : formulas) lodflow::Encode(formula, words);
  }

  std::vector<int64_t> words;
};

struct Reader {
  template <class T>
  void Number(T& value) {
    value = static_cast<T>(words[0]);
    words = words.subspan(1);
  }
  void Formulas(std::vector<Expression>& formulas, size_t count) {
    while (formulas.size() < count) formulas.push_back(DecodeExpression(words));
  }

  std::span<const int64_t> words;
};

// One list of the members serves both ways.
template <class Way>
struct Transfer : Way {
  template <class... Ts>
  void All(Ts&... members) {
    (One(members), ...);
  }

  template <class T>
  void One(T& number) {
    this->Number(number);
  }
  template <class T>
  void One(std::vector<T>& list) {
    size_t size = list.size();
    One(size);
    list.resize(size);
    for (T& item : list) One(item);
  }
  void One(Location& location) { All(location.tensor, location.chunk); }
  void One(StageCode& s) {
    All(s.operands, s.sums, s.loads, s.constants, s.stores, s.op, s.reads, s.writes,
        s.load_locations, s.constant_locations, s.store_locations);
  }
  void One(GeneratedCell::Matrix& m) { All(m.operands, m.sums, m.transposed, m.left, m.right); }
  void One(GeneratedCell::Direction& d) {
    All(d.code.stages, d.code.first_states, d.code.last_states, d.matrices);
    this->Formulas(d.code.formulas, d.code.stages.size());
  }
  void One(GeneratedCell& c) {
    All(c.units, c.saved, c.terms, c.recycled_input, c.inputs, c.constants, c.states, c.outputs,
        c.matrices, c.forward, c.backward);
  }
};

}  // namespace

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

bool GeneratedCell::Rereads(int input) const {
  const int tensor = At(Part::kInput, input, 0).tensor;
  return std::ranges::any_of(backward.code.stages, [&](const StageCode& stage) {
    return std::ranges::count(stage.load_locations, tensor, &Location::tensor) > 0;
  });
}

std::vector<int64_t> Encode(const GeneratedCell& cell) {
  GeneratedCell copy = cell;
  Transfer<Writer> writer;
  writer.One(copy);
  return writer.words;
}

GeneratedCell DecodeCell(std::span<const int64_t> words) {
  GeneratedCell cell;
  if (!words.empty()) Transfer<Reader>{{words}}.One(cell);
  return cell;
}

}  // namespace lodflow::recurrent
