// Each piece of a row becomes a value in every unit, and leaves on a tape how to pass its gradient
// on. Two rules make that work for any widths:
//
// - The units beyond a narrow piece compute rubbish. A mask stops it, in both directions, wherever
//   units meet.
// - A *uniform* value, such as a row's sum, is the same in all units. Each unit keeps its own share
//   of the gradient, and the shares are added where the value was made.
#include "compiler/cells/expand.h"

#include <algorithm>
#include <functional>
#include <set>

namespace lodflow::cells {
namespace {

using recurrent::GeneratedCell;
using Part = GeneratedCell::Part;

struct Value {
  int node;
  int number;  // Equal nodes may be different values, with different gradients.
  int64_t width;
  bool uniform;
};
using Values = std::vector<Value>;

class Expander {
 public:
  Expander(const RowGraph& rows, const Cuts& cuts, bool compensated)
      : rows_(rows), cuts_(cuts), compensated_(compensated), values_(rows.rows.size()) {}

  Expansion Expand() {
    ListTensors();
    for (int r = 0; r < std::ssize(rows_.rows); ++r) {
      if (values_[r].empty()) values_[r] = ValuesOf(r);
    }
    std::vector<Values> nexts;
    nexts.reserve(rows_.states.size());
    for (const auto& [old, next] : rows_.states) nexts.push_back(Masked(values_[next]));
    out_.boundary = graph_.size();

    std::vector<std::pair<Value, size_t>> carried;
    for (int s = 0; s < std::ssize(nexts); ++s) {
      for (int k = 0; k < std::ssize(nexts[s]); ++k) {
        const Value& old = values_[rows_.states[s].old][k];
        const Location site = cell_.At(Part::kState, s, k);
        out_.forward.states.push_back({old.node, nexts[s][k].node, site, {}});
        carried.emplace_back(old, out_.backward.states.size());
        AddGradient(
            nexts[s][k],
            out_.backward.states.emplace_back(Routine::State{graph_.NewState(), 0, {}, site}).old);
      }
    }
    ForEachBlock(rows_.outputs, Part::kOutput, [&](const Value& value, Location site) {
      out_.forward.stores.push_back({value.node, site});
      AddGradient(value, graph_.Load(site));
    });
    std::for_each(tape_.rbegin(), tape_.rend(), [](const auto& undo) { undo(); });

    for (const auto& [old, state] : carried) out_.backward.states[state].next = GradientOf(old);
    ForEachBlock(out_.inputs, Part::kInputGradient, [&](const Value& value, Location site) {
      out_.backward.stores.push_back({GradientOf(value), site});
    });
    SumGradientsOfConstants();
    return std::move(out_);
  }

 private:
  // A state adds up a constant's gradient along each sequence. If asked, and if there is room, a
  // second keeps what rounding has lost, which is Kahan's compensated summation.
  void SumGradientsOfConstants() {
    std::vector<std::pair<int, Location>> terms;
    ForEachBlock(out_.constants, Part::kConstantGradient, [&](const Value& value, Location site) {
      if (gradients_.contains(value.number)) terms.emplace_back(GradientOf(value), site);
    });
    std::vector<Routine::State>& states = out_.backward.states;
    int64_t room = recurrent::kMaxStates - std::ssize(states) - std::ssize(terms);
    for (const auto& [term, site] : terms) {
      const int total = graph_.NewState();
      if (!compensated_ || room-- <= 0) {
        states.push_back({total, graph_.Compute(Opcode::kAdd, total, term), {}, site});
        continue;
      }
      const int excess = graph_.NewState();
      const int wanted = graph_.Compute(Opcode::kSubtract, term, excess);
      const int next = graph_.Compute(Opcode::kAdd, total, wanted);
      const int added = graph_.Compute(Opcode::kSubtract, next, total);
      states.push_back({total, next, {}, site});
      states.push_back({excess, graph_.Compute(Opcode::kSubtract, added, wanted), {}, {}});
    }
  }

  int BlocksOf(int row) const { return static_cast<int>(cuts_.widths[row].size()); }

  void ListTensors() {
    cell_.units = static_cast<int>(cuts_.units);
    std::set<int64_t> narrow;
    for (int r = 0; r < std::ssize(rows_.rows); ++r) {
      if (rows_.rows[r].kind == Row::Kind::kInput) out_.inputs.push_back(r);
      if (rows_.rows[r].kind == Row::Kind::kConstant) out_.constants.push_back(r);
      narrow.insert(cuts_.widths[r].begin(), cuts_.widths[r].end());
    }
    narrow.erase(cuts_.units);
    out_.masks.assign(narrow.begin(), narrow.end());
    for (const int r : out_.inputs) cell_.inputs.push_back(BlocksOf(r));
    for (const int r : out_.constants) cell_.constants.push_back(BlocksOf(r));
    cell_.constants.resize(out_.constants.size() + narrow.size(), 1);
    for (const auto& [old, next] : rows_.states) cell_.states.push_back(BlocksOf(old));
    for (const int r : rows_.outputs) cell_.outputs.push_back(BlocksOf(r));
  }

  template <class Visit>
  void ForEachBlock(const std::vector<int>& rows, Part part, const Visit& visit) {
    for (int i = 0; i < std::ssize(rows); ++i) {
      for (int k = 0; k < BlocksOf(rows[i]); ++k) visit(values_[rows[i]][k], cell_.At(part, i, k));
    }
  }

  Value New(int node, int64_t width, bool uniform) {
    return {node, next_number_++, width, uniform || cuts_.units == 1};
  }

  int GradientOf(const Value& value) {
    const auto found = gradients_.find(value.number);
    return found != gradients_.end() ? found->second : graph_.Literal(0);
  }
  void AddGradient(const Value& value, int term) {
    const auto [entry, first] = gradients_.emplace(value.number, term);
    if (!first) entry->second = graph_.Compute(Opcode::kAdd, entry->second, term);
  }
  // `undo` gets the value's gradient, if it has one.
  Value Taped(const Value& value, const std::function<void(int)>& undo) {
    tape_.emplace_back([this, value, undo] {
      if (gradients_.contains(value.number)) undo(GradientOf(value));
    });
    return value;
  }

  int Mask(int node, int64_t width, double rest) {
    if (width == cuts_.units) return node;
    const auto mask =
        std::ranges::find(out_.masks, width) - out_.masks.begin() + std::ssize(out_.constants);
    return graph_.Compute(Opcode::kSelect,
                          graph_.Constant(cell_.At(Part::kConstant, static_cast<int>(mask), 0)),
                          node, graph_.Literal(rest));
  }
  Value Masked(const Value& x, int64_t width, double rest = 0) {
    if (width == cuts_.units) return x;
    return Taped(New(Mask(x.node, width, rest), width, false),
                 [this, x, width](int gradient) { AddGradient(x, Mask(gradient, width, 0)); });
  }
  Values Masked(Values values, double rest = 0) {
    for (Value& value : values) value = Masked(value, value.width, rest);
    return values;
  }

  Value Reduced(const Values& pieces, bool sum) {
    const Values terms = Masked(pieces, sum ? 0 : -HUGE_VAL);
    int combined = terms[0].node;
    for (size_t k = 1; k < terms.size(); ++k) {
      combined = graph_.Compute(sum ? Opcode::kAdd : Opcode::kMax, combined, terms[k].node);
    }
    const int result = graph_.Reduce(sum ? CrossUnitOp::kSum : CrossUnitOp::kMax, combined);
    return Taped(New(result, 1, true), [this, terms, result, sum](int shares) {
      const int total = graph_.Reduce(CrossUnitOp::kSum, shares);
      for (const Value& term : terms) {
        const auto if_largest = [&] {
          return graph_.Compute(Opcode::kSelect, graph_.Compute(Opcode::kLess, term.node, result),
                                graph_.Literal(0), total);
        };
        AddGradient(term, sum ? total : if_largest());
      }
    });
  }

  Value Mapped(const Formulas& formulas, Values operands, int64_t width) {
    const bool uniform = std::ranges::all_of(operands, &Value::uniform);
    std::vector<int> nodes;
    for (Value& operand : operands) {
      if (operand.uniform && !uniform && !graph_[operand.node].IsLiteral())
        operand = Masked(operand, width);
      nodes.push_back(operand.node);
    }
    nodes.push_back(graph_.Inline(formulas.value, nodes));
    return Taped(New(nodes.back(), width, uniform),
                 [this, &formulas, operands, nodes](int gradient) {
                   std::vector<int> inputs = nodes;
                   inputs.push_back(gradient);
                   for (size_t k = 0; k < formulas.derivatives.size(); ++k) {
                     AddGradient(operands[k], graph_.Inline(formulas.derivatives[k], inputs));
                   }
                 });
  }

  Values Map(int r) {
    const Row& row = rows_.rows[r];
    std::vector<Values> operands;
    for (const int operand : row.operands) {
      Values& pieces = operands.emplace_back(values_[operand]);
      if (rows_.rows[operand].width == row.width) continue;
      pieces.assign(BlocksOf(r), pieces[0].uniform ? pieces[0] : Reduced(pieces, true));
    }
    Values results;
    for (int k = 0; k < BlocksOf(r); ++k) {
      Values pieces;
      for (const Values& operand : operands) pieces.push_back(operand[k]);
      results.push_back(Mapped(row.formulas.value(), pieces, cuts_.widths[r][k]));
    }
    return results;
  }

  // Does all products that have the operand of this one.
  Values Multiply(int r) {
    const auto number = static_cast<int>(out_.matrices.size());
    Expansion::Matrix& matrix = out_.matrices.emplace_back();
    const Values operands = Masked(values_[rows_.rows[r].operands[0]]);
    for (const Value& operand : operands) matrix.operands.push_back(operand.node);
    for (int other = r; other < std::ssize(rows_.rows); ++other) {
      const Row& row = rows_.rows[other];
      if (row.kind != Row::Kind::kProduct || row.operands != rows_.rows[r].operands) continue;
      matrix.products.push_back(other);
      matrix.sums += BlocksOf(other);
    }
    const std::vector<int> nodes = graph_.Multiply(matrix.operands, number, matrix.sums);
    Values sums;
    for (const int product : matrix.products) {
      for (const int64_t width : cuts_.widths[product]) {
        values_[product].push_back(sums.emplace_back(New(nodes[sums.size()], width, false)));
      }
    }
    tape_.emplace_back([this, number, operands, sums] {
      if (std::ranges::none_of(sums,
                               [&](const Value& sum) { return gradients_.contains(sum.number); }))
        return;
      std::vector<int>& gradients = out_.matrices[number].gradients;
      for (const Value& sum : sums) gradients.push_back(Mask(GradientOf(sum), sum.width, 0));
      const std::vector<int> back =
          graph_.Multiply(gradients, number, static_cast<int>(operands.size()));
      for (size_t k = 0; k < back.size(); ++k) AddGradient(operands[k], back[k]);
    });
    return values_[r];
  }

  // The pieces of the operands, side by side, that the row covers.
  Values Pieces(const Row& row) const {
    Values pieces;
    int64_t column = 0;
    for (const int operand : row.operands) {
      for (const Value& piece : values_[operand]) {
        if (column >= row.first && column < row.first + row.width) pieces.push_back(piece);
        column += piece.width;
      }
    }
    return pieces;
  }

  Value Leaf(int r, int block) {
    const Row& row = rows_.rows[r];
    const auto site = [&](Part part, const std::vector<int>& list) {
      return cell_.At(part, static_cast<int>(std::ranges::find(list, r) - list.begin()), block);
    };
    const int64_t width = cuts_.widths[r][block];
    if (row.kind == Row::Kind::kState) return New(graph_.NewState(), width, false);
    if (row.kind == Row::Kind::kLiteral) return New(graph_.Literal(row.literal), width, true);
    return New(row.kind == Row::Kind::kInput
                   ? graph_.Load(site(Part::kInput, out_.inputs))
                   : graph_.Constant(site(Part::kConstant, out_.constants)),
               width, row.width == 1);
  }

  Values ValuesOf(int r) {
    const Row& row = rows_.rows[r];
    switch (row.kind) {
      case Row::Kind::kMap:
        return Map(r);
      case Row::Kind::kProduct:
        return Multiply(r);
      case Row::Kind::kConcat:
      case Row::Kind::kSlice:
        return Pieces(row);
      case Row::Kind::kSum:
      case Row::Kind::kMax:
        return {Reduced(values_[row.operands[0]], row.kind == Row::Kind::kSum)};
      default:
        Values leaves;
        for (int k = 0; k < BlocksOf(r); ++k) leaves.push_back(Leaf(r, k));
        return leaves;
    }
  }

  const RowGraph& rows_;
  const Cuts& cuts_;
  const bool compensated_;
  Expansion out_;
  UnitGraph& graph_ = out_.graph;
  GeneratedCell& cell_ = out_.cell;
  std::vector<Values> values_;  // Of each row.
  std::vector<std::function<void()>> tape_;
  std::map<int, int> gradients_;
  int next_number_ = 0;
};

}  // namespace

Expansion Expand(const RowGraph& rows, const Cuts& cuts, bool compensated) {
  return Expander(rows, cuts, compensated).Expand();
}

}  // namespace lodflow::cells
