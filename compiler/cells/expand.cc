// Scalarization: from what a step does to whole rows, to what one unit of the engine computes. The
// gradient is derived on the way, by reverse-mode differentiation on a tape.
//
// This is the way from operators to a cell, for an LSTM with 4 units. σ is the sigmoid.
//
//   operators              row graph        column chunks       unit graph
//                          (trace.cc)       (cuts.cc)           (this file)
//
//   h, c                   state,  4 wide   [ h ]  [ c ]        h, c = states
//   xt                     input, 16        [x0 |x1 |x2 |x3 ]   x0 .. x3 = loads
//   p = mul(h, w)          GEMM,  16        [p0 |p1 |p2 |p3 ]   p0 .. p3 = exchange(h)
//   z = add(p, xt)         map,   16        [z0 |z1 |z2 |z3 ]   z0 = p0 + x0, and so on
//   i, f, o, g = split(z)  slices, 4        [z0 ] [z1 ] ...     no node: i is z0, f is z1, ...
//   c' = σ(f) c + σ(i) tanh(g)   maps, 4    [c' ]               c' = σ(z1) c + σ(z0) tanh(z3)
//   h' = σ(o) tanh(c')           maps, 4    [h' ]               h' = σ(z2) tanh(c')
//
// Unit u holds column u of every chunk, so unit 1 has columns 1, 5, 9 and 13 of z. That is why a
// split or a concat costs nothing. Only in an *exchange*, which is a GEMM or a reduction, does a
// unit need the values of others. schedule.cc cuts the graph at the exchanges, into stages:
//
//   forward    stage 0                         passes on h
//              stage 1   p0 .. p3 = h · w      computes c' and h', and stores h'
//   backward   stage 0                         computes dc, and passes on dz0 .. dz3
//              stage 1   dh = dz · wᵀ
//
// Two rules make this work for rows of any width. Suppose that p has only 3 columns, and that the
// step is s = reduce_sum(p), y = h s:
//
//   unit                             0       1       2       3
//   p                                p₀      p₁      p₂      ?       1. a narrow chunk
//   mask                             1       1       1       0
//   m = select(mask, p, 0)           p₀      p₁      p₂      0
//   s = sum of m over the units      s       s       s       s       2. a uniform value
//   y = h s                          h₀ s    h₁ s    h₂ s    h₃ s
//
//   ds = dy h                        dy₀ h₀  dy₁ h₁  dy₂ h₂  dy₃ h₃  partial gradients
//   dm = sum of ds over the units    d       d       d       d
//   dp = select(mask, dm, 0)         d       d       d       0
//
// 1. The units beyond a narrow chunk compute garbage, which may be NaN. A mask stops it, in both
//    directions, wherever it could leave its unit or its step: at an exchange, and at a state.
// 2. A *uniform* value, such as a row's sum, is the same in all units. Each unit keeps only its own
//    part of the gradient, and the parts are added where the value was made. So a uniform value
//    costs the gradient one reduction, however often it is used.
#include "compiler/cells/expand.h"

#include <algorithm>

#include "compiler/analysis/gradient_tape.h"

namespace lodflow::cells {
namespace {

using recurrent::GeneratedCell;
using Part = GeneratedCell::Part;

// One column chunk of a row.
struct Chunk : GradientTape::Value {
  int64_t width;
  bool uniform;
};
using Chunks = std::vector<Chunk>;

class Expander {
 public:
  // `masks` are the widths that need one, as far as they are known. The result has them all.
  Expander(const RowGraph& rows, const Cuts& cuts, bool compensated, std::vector<int64_t> masks)
      : rows_(rows), cuts_(cuts), compensated_(compensated), chunks_(rows.rows.size()) {
    out_.masks = std::move(masks);
  }

  Expansion Expand() {
    ListTensors();
    for (int r = 0; r < std::ssize(rows_.rows); ++r) {
      if (chunks_[r].empty()) chunks_[r] = ChunksOf(r);
    }
    std::vector<Chunks> nexts;
    nexts.reserve(rows_.states.size());
    for (const auto& [old, next] : rows_.states) nexts.push_back(Masked(chunks_[next]));
    out_.boundary = graph_.size();

    std::vector<std::pair<Chunk, size_t>> carried;
    for (int s = 0; s < std::ssize(nexts); ++s) {
      for (int k = 0; k < std::ssize(nexts[s]); ++k) {
        const Chunk& old = chunks_[rows_.states[s].old][k];
        const Location location = cell_.At(Part::kState, s, k);
        const Location last = cell_.At(Part::kFinal, s, k);
        out_.forward.states.push_back({old.node, nexts[s][k].node, location, last});
        carried.emplace_back(old, out_.backward.states.size());
        const int gradient = graph_.NewState();
        out_.backward.states.push_back({gradient, 0, last, location});
        tape_.AddGradient(nexts[s][k], gradient);
      }
    }
    ForEachChunk(rows_.outputs, Part::kOutput, [&](const Chunk& value, Location location) {
      out_.forward.stores.push_back({value.node, location});
      tape_.AddGradient(value, graph_.Load(location));
    });
    tape_.Backpropagate();

    for (const auto& [old, state] : carried) {
      out_.backward.states[state].next = tape_.GradientOf(old);
    }
    ForEachChunk(out_.inputs, Part::kInputGradient, [&](const Chunk& value, Location location) {
      out_.backward.stores.push_back({tape_.GradientOf(value), location});
    });
    SumGradientsOfConstants();
    return std::move(out_);
  }

 private:
  // A state adds up a constant's gradient along each sequence. If asked, and if there is room, a
  // second keeps what rounding has lost, which is Kahan's compensated summation.
  void SumGradientsOfConstants() {
    std::vector<std::pair<int, Location>> terms;
    ForEachChunk(out_.constants, Part::kConstantGradient, [&](const Chunk& value, Location at) {
      if (tape_.HasGradient(value)) terms.emplace_back(tape_.GradientOf(value), at);
    });
    std::vector<Routine::State>& states = out_.backward.states;
    int64_t room = recurrent::kMaxStates - std::ssize(states) - std::ssize(terms);
    for (const auto& [term, location] : terms) {
      const int total = graph_.NewState();
      if (!compensated_ || room-- <= 0) {
        states.push_back({total, graph_.Compute(Opcode::kAdd, total, term), {}, location});
        continue;
      }
      const int excess = graph_.NewState();
      const int wanted = graph_.Compute(Opcode::kSubtract, term, excess);
      const int next = graph_.Compute(Opcode::kAdd, total, wanted);
      const int added = graph_.Compute(Opcode::kSubtract, next, total);
      states.push_back({total, next, {}, location});
      states.push_back({excess, graph_.Compute(Opcode::kSubtract, added, wanted), {}, {}});
    }
  }

  int ChunkCount(int row) const { return static_cast<int>(cuts_.widths[row].size()); }

  void ListTensors() {
    cell_.units = static_cast<int>(cuts_.units);
    for (int r = 0; r < std::ssize(rows_.rows); ++r) {
      if (rows_.rows[r].kind == Row::Kind::kInput) out_.inputs.push_back(r);
      if (rows_.rows[r].kind == Row::Kind::kConstant) out_.constants.push_back(r);
    }
    for (const int r : out_.inputs) cell_.inputs.push_back(ChunkCount(r));
    for (const int r : out_.constants) cell_.constants.push_back(ChunkCount(r));
    cell_.constants.resize(out_.constants.size() + out_.masks.size(), 1);
    for (const auto& [old, next] : rows_.states) cell_.states.push_back(ChunkCount(old));
    for (const int r : rows_.outputs) cell_.outputs.push_back(ChunkCount(r));
  }

  template <class Visit>
  void ForEachChunk(const std::vector<int>& rows, Part part, const Visit& visit) {
    for (int i = 0; i < std::ssize(rows); ++i) {
      for (int k = 0; k < ChunkCount(rows[i]); ++k)
        visit(chunks_[rows[i]][k], cell_.At(part, i, k));
    }
  }

  Chunk AsChunk(GradientTape::Value value, int64_t width, bool uniform) const {
    return {value, width, uniform || cuts_.units == 1};
  }

  // A selection, and not a multiplication by the mask, since 0 × NaN is NaN.
  int Mask(int node, int64_t width, double rest) {
    if (width == cuts_.units) return node;
    if (std::ranges::count(out_.masks, width) == 0) out_.masks.push_back(width);
    const auto mask =
        std::ranges::find(out_.masks, width) - out_.masks.begin() + std::ssize(out_.constants);
    return graph_.Compute(Opcode::kSelect,
                          graph_.Constant(cell_.At(Part::kConstant, static_cast<int>(mask), 0)),
                          node, graph_.Literal(rest));
  }
  Chunk Masked(const Chunk& x, int64_t width, double rest = 0) {
    if (width == cuts_.units) return x;
    const auto backward = [this, x, width](int gradient) {
      tape_.AddGradient(x, Mask(gradient, width, 0));
    };
    return AsChunk(tape_.Custom(Mask(x.node, width, rest), backward), width, false);
  }
  Chunks Masked(Chunks values, double rest = 0) {
    for (Chunk& value : values) value = Masked(value, value.width, rest);
    return values;
  }

  // The sum or the maximum of a row. Each unit first combines its own chunks, so that one exchange
  // serves a row of any width.
  Chunk Reduced(const Chunks& chunks, bool sum) {
    const Chunks terms = Masked(chunks, sum ? 0 : -HUGE_VAL);
    int combined = terms[0].node;
    for (size_t k = 1; k < terms.size(); ++k) {
      combined = graph_.Compute(sum ? Opcode::kAdd : Opcode::kMax, combined, terms[k].node);
    }
    const int result = graph_.Reduce(sum ? CrossUnitOp::kSum : CrossUnitOp::kMax, combined);
    const auto backward = [this, terms, result, sum](int partial) {
      const int total = graph_.Reduce(CrossUnitOp::kSum, partial);
      for (const Chunk& term : terms) {
        const auto if_largest = [&] {
          return graph_.Compute(Opcode::kSelect, graph_.Compute(Opcode::kLess, term.node, result),
                                graph_.Literal(0), total);
        };
        tape_.AddGradient(term, sum ? total : if_largest());
      }
    };
    return AsChunk(tape_.Custom(result, backward), 1, true);
  }

  // A uniform operand is masked where it meets a narrow chunk. Otherwise the units beyond the chunk
  // would add their garbage to its gradient.
  Chunk Mapped(const Formulas& formulas, const Chunks& operands, int64_t width) {
    const bool uniform = std::ranges::all_of(operands, &Chunk::uniform);
    std::vector<GradientTape::Value> values;
    for (const Chunk& operand : operands) {
      const bool spreads = operand.uniform && !uniform && !graph_[operand.node].IsLiteral();
      values.push_back(spreads ? Masked(operand, width) : operand);
    }
    return AsChunk(tape_.Apply(formulas, values), width, uniform);
  }

  Chunks Map(int r) {
    const Row& row = rows_.rows[r];
    std::vector<Chunks> operands;
    for (const int operand : row.operands) {
      Chunks& chunks = operands.emplace_back(chunks_[operand]);
      if (rows_.rows[operand].width == row.width) continue;
      // A row of width 1 is stretched. If only unit 0 has it, a masked sum gives it to all.
      chunks.assign(ChunkCount(r), chunks[0].uniform ? chunks[0] : Reduced(chunks, true));
    }
    Chunks results;
    for (int k = 0; k < ChunkCount(r); ++k) {
      Chunks chunks;
      for (const Chunks& operand : operands) chunks.push_back(operand[k]);
      results.push_back(Mapped(row.formulas.value(), chunks, cuts_.widths[r][k]));
    }
    return results;
  }

  // Does all the GEMMs that have the same left operand as this one.
  Chunks Multiply(int r) {
    const auto number = static_cast<int>(out_.matrices.size());
    Expansion::Matrix& matrix = out_.matrices.emplace_back();
    const Chunks operands = Masked(chunks_[rows_.rows[r].operands[0]]);
    for (const Chunk& operand : operands) matrix.operands.push_back(operand.node);
    for (int other = r; other < std::ssize(rows_.rows); ++other) {
      const Row& row = rows_.rows[other];
      if (row.kind != Row::Kind::kGemm || row.operands != rows_.rows[r].operands) continue;
      matrix.gemms.push_back(other);
      matrix.sums += ChunkCount(other);
      matrix.transposed |= row.transposed;
    }
    const std::vector<int> nodes = graph_.Multiply(matrix.operands, number, matrix.sums);
    Chunks sums;
    for (const int gemm : matrix.gemms) {
      for (const int64_t width : cuts_.widths[gemm]) {
        chunks_[gemm].push_back(
            sums.emplace_back(AsChunk(tape_.Leaf(nodes[sums.size()]), width, false)));
      }
    }
    tape_.Record([this, number, operands, sums] {
      if (std::ranges::none_of(sums, [&](const Chunk& sum) { return tape_.HasGradient(sum); }))
        return;
      std::vector<int>& gradients = out_.matrices[number].gradients;
      for (const Chunk& sum : sums) gradients.push_back(Mask(tape_.GradientOf(sum), sum.width, 0));
      const std::vector<int> back =
          graph_.Multiply(gradients, number, static_cast<int>(operands.size()));
      for (size_t k = 0; k < back.size(); ++k) tape_.AddGradient(operands[k], back[k]);
    });
    return chunks_[r];
  }

  // The chunks of the operands, side by side, that the row covers.
  Chunks Covered(const Row& row) const {
    Chunks chunks;
    int64_t column = 0;
    for (const int operand : row.operands) {
      for (const Chunk& chunk : chunks_[operand]) {
        if (column >= row.first && column < row.first + row.width) chunks.push_back(chunk);
        column += chunk.width;
      }
    }
    return chunks;
  }

  Chunk Leaf(int r, int chunk) {
    const Row& row = rows_.rows[r];
    const auto location = [&](Part part, const std::vector<int>& list) {
      return cell_.At(part, static_cast<int>(std::ranges::find(list, r) - list.begin()), chunk);
    };
    const auto leaf = [&](int node, bool uniform) {
      return AsChunk(tape_.Leaf(node), cuts_.widths[r][chunk], uniform);
    };
    if (row.kind == Row::Kind::kState) return leaf(graph_.NewState(), false);
    if (row.kind == Row::Kind::kLiteral) return leaf(graph_.Literal(row.literal), true);
    return leaf(row.kind == Row::Kind::kInput
                    ? graph_.Load(location(Part::kInput, out_.inputs))
                    : graph_.Constant(location(Part::kConstant, out_.constants)),
                row.width == 1);
  }

  Chunks ChunksOf(int r) {
    const Row& row = rows_.rows[r];
    switch (row.kind) {
      case Row::Kind::kMap:
        return Map(r);
      case Row::Kind::kGemm:
        return Multiply(r);
      case Row::Kind::kConcat:
      case Row::Kind::kSlice:
        return Covered(row);
      case Row::Kind::kSum:
      case Row::Kind::kMax:
        return {Reduced(chunks_[row.operands[0]], row.kind == Row::Kind::kSum)};
      default:
        Chunks leaves;
        for (int k = 0; k < ChunkCount(r); ++k) leaves.push_back(Leaf(r, k));
        return leaves;
    }
  }

  const RowGraph& rows_;
  const Cuts& cuts_;
  const bool compensated_;
  Expansion out_;
  UnitGraph& graph_ = out_.graph;
  GeneratedCell& cell_ = out_.cell;
  std::vector<Chunks> chunks_;  // Of each row.
  GradientTape tape_{graph_};
};

}  // namespace

Expansion Expand(const RowGraph& rows, const Cuts& cuts, bool compensated) {
  // The masks come before other tensors, but only an expansion shows which of them are needed.
  std::vector<int64_t> masks = Expander(rows, cuts, compensated, {}).Expand().masks;
  return Expander(rows, cuts, compensated, std::move(masks)).Expand();
}

}  // namespace lodflow::cells
