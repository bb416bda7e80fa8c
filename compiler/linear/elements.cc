// Scalarization by index analysis. Each result is followed back through the row graph, together
// with an *index*: the affine function from the grid to the columns of a row. A slice shifts it,
// and a broadcast or a transposition changes its strides. At an input, it has become the view to
// load.
//
//   y = sum(h × c, axis 1)      h × c   [512, 16]   16 d + n       y  is stored at d
//                               h       [512, 16]   16 d + n       the element's own state
//                               c       [16]        n              a load
//
// The grid starts with one axis. Where an index would not stay affine, an axis is split in two, and
// the analysis starts again. A state that is several times as large as the grid is several
// states, or *pieces*. They lie side by side, or take turns in shorter *runs*, as the real and
// imaginary parts on a last axis of size 2 do.
#include "compiler/linear/elements.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "compiler/analysis/gradient_tape.h"

namespace lodflow::linear {
namespace {

using cells::Row;
using cells::RowGraph;
using scan::kAxes;
using scan::View;
using Sizes = std::vector<int64_t>;
using Value = GradientTape::Value;

constexpr const char* kMixes = "an element of its state depends on other elements";

// Thrown to have an axis split, such that the inner part has this size.
struct SplitAxis {
  int axis;
  int64_t inner;
};

bool IsSum(const Row& row) {
  return row.kind == Row::Kind::kSum || row.kind == Row::Kind::kAxisSum;
}

// The largest size of which every state, and every piece that is cut from one, is a multiple.
int64_t GridSizeOf(const RowGraph& graph) {
  int64_t size = 0;
  std::vector<bool> of_state(graph.rows.size());
  for (const RowGraph::State& state : graph.states) of_state[state.old] = true;
  for (size_t r = 0; r < graph.rows.size(); ++r) {
    const Row& row = graph.rows[r];
    if (!IsSum(row) && std::ranges::any_of(row.operands, [&](int k) { return of_state[k]; }))
      of_state[r] = true;
    if (of_state[r]) size = std::gcd(size, std::gcd(row.width, row.first));
  }
  return size;
}

// The lengths that a run may have, longest first. Only a transposition can take runs apart.
std::set<int64_t, std::greater<>> RunsOf(const RowGraph& graph, int64_t size) {
  std::set<int64_t, std::greater<>> runs = {size};
  for (const Row& row : graph.rows) {
    if (row.kind != Row::Kind::kStrided) continue;
    int64_t run = 1;
    for (size_t j = row.sizes.size(); j-- > 0 && size % run == 0; run *= row.sizes[j])
      runs.insert(run);
  }
  return runs;
}

class Scalarizer {
 public:
  // The last of `sizes` is the innermost axis of a state.
  Scalarizer(const RowGraph& rows, const Sizes& sizes, int64_t run)
      : rows_(rows), sizes_(sizes), run_(run) {
    for (size_t axis = sizes.size(); axis-- > 0; size_ *= sizes[axis]) own_.strides[axis] = size_;
  }

  ElementStep Run() {
    std::vector<Value> olds, nexts;
    for (int s = 0; s < std::ssize(rows_.states); ++s) {
      for (const View& piece : PiecesOf(rows_.states[s].old)) {
        scan_.states.push_back({s, piece.offset, piece.strides});
        olds.push_back(known_[{rows_.states[s].old, piece}] = NewLeaf(out_.states));
      }
    }
    for (const View& view : scan_.states)
      nexts.push_back(Element(rows_.states[view.tensor].next, {0, view.offset, view.strides}));
    for (int i = 0; i < std::ssize(rows_.outputs); ++i) AddOutput(rows_.outputs[i], i, 0);

    for (const Value& next : nexts) {
      out_.next_states.push_back(next.node);
      tape_.AddGradient(next, NewLeaf(out_.next_gradients).node);
    }
    for (const auto& [view, terms] : outputs_) {
      scan_.outputs.push_back(view);
      int sum = terms[0].node;
      for (size_t k = 1; k < terms.size(); ++k)
        sum = graph_.Compute(Opcode::kAdd, sum, terms[k].node);
      out_.outputs.push_back(sum);
      const int cotangent = NewLeaf(out_.cotangents).node;
      for (const Value& term : terms) tape_.AddGradient(term, cotangent);
    }
    tape_.Backpropagate();
    for (const Value& old : olds) out_.state_gradients.push_back(tape_.GradientOf(old));
    for (const Value& load : loads_) out_.load_gradients.push_back(tape_.GradientOf(load));
    for (const Value& constant : constants_)
      out_.constant_gradients.push_back(tape_.GradientOf(constant));
    CheckLoads();
    AssignAxes();
    return std::move(out_);
  }

 private:
  Value NewLeaf(std::vector<int>& nodes) {
    return tape_.Leaf(nodes.emplace_back(graph_.Input({graph_.size()})));
  }

  // The indices of the grids that a row consists of.
  std::vector<View> PiecesOf(int row) const {
    const int64_t width = rows_.rows[row].width;
    if (width % size_ != 0) throw Obstacle{"an output has another size than the state"};
    if (width / size_ > scan::kMaxViews) throw Obstacle{kMixes};
    std::vector<View> pieces(width / size_);
    scan::PerAxis strides = own_.strides;
    for (int64_t& stride : strides) stride *= stride >= run_ ? width / size_ : 1;
    for (int64_t k = 0; k < std::ssize(pieces); ++k) pieces[k] = {0, k * run_, strides};
    return pieces;
  }

  int64_t LastOf(const View& index) const {
    int64_t last = index.offset;
    for (size_t axis = 0; axis < sizes_.size(); ++axis)
      last += index.strides[axis] * (sizes_[axis] - 1);
    return last;
  }

  // Two indices share no column if their ranges lie apart, as they are or modulo a stride.
  bool MayMeet(const View& a, const View& b) const {
    const auto apart = [&](int64_t period) {
      if (period == 0) return false;
      View x = a, y = b;
      for (View* index : {&x, &y}) {
        index->offset %= period;
        for (int64_t& stride : index->strides) stride %= period;
      }
      return std::max(LastOf(x), LastOf(y)) < period &&
             (LastOf(x) < y.offset || LastOf(y) < x.offset);
    };
    return !apart(std::numeric_limits<int64_t>::max()) && std::ranges::none_of(a.strides, apart);
  }

  // Sees a row in the shape `sizes`, and gives the same elements in a tensor with these strides.
  View Restrided(const View& index, const Sizes& sizes, const Sizes& strides) const {
    View result;
    int64_t pitch = 1;
    for (size_t j = sizes.size(); j-- > 0; pitch *= sizes[j]) {
      const int64_t first = index.offset / pitch % sizes[j];
      int64_t last = first;
      result.offset += first * strides[j];
      for (int axis = 0; axis < std::ssize(sizes_); ++axis) {
        const int64_t stride = index.strides[axis];
        if (stride < pitch || stride >= pitch * sizes[j]) continue;
        if (stride % pitch != 0) throw Obstacle{kMixes};
        const int64_t step = stride / pitch, fits = sizes[j] / step;
        if (sizes_[axis] > fits && sizes[j] % step == 0 && sizes_[axis] % fits == 0)
          throw SplitAxis{axis, fits};
        last += step * (sizes_[axis] - 1);
        result.strides[axis] = step * strides[j];
      }
      if (last >= sizes[j]) throw Obstacle{kMixes};
    }
    return result;
  }

  Value Load(int row, View view, std::vector<int>& rows, std::vector<View>& views,
             std::vector<int>& nodes, std::vector<Value>& values) {
    view.tensor = static_cast<int>(std::ranges::find(rows, row) - rows.begin());
    if (view.tensor == std::ssize(rows)) rows.push_back(row);
    views.push_back(view);
    return values.emplace_back(NewLeaf(nodes));
  }

  Value Element(int r, const View& index) {
    const View wanted = rows_.rows[r].width == 1 ? View{} : index;
    if (const auto found = known_.find({r, wanted}); found != known_.end()) return found->second;
    return known_[{r, wanted}] = NewElement(r, wanted);
  }

  Value NewElement(int r, View index) {
    const Row& row = rows_.rows[r];
    switch (row.kind) {
      case Row::Kind::kInput:
        return Load(r, index, out_.input_rows, scan_.loads, out_.loads, loads_);
      case Row::Kind::kConstant:
        return Load(r, index, out_.constant_rows, scan_.constants, out_.constants, constants_);
      case Row::Kind::kLiteral:
        return tape_.Leaf(graph_.Literal(row.literal));
      case Row::Kind::kMap: {
        std::vector<Value> operands;
        operands.reserve(row.operands.size());
        for (const int operand : row.operands) operands.push_back(Element(operand, index));
        return tape_.Apply(row.formulas.value(), operands);
      }
      case Row::Kind::kSlice:
        index.offset += row.first;
        return Element(row.operands[0], index);
      case Row::Kind::kStrided:
        return Element(row.operands[0], Restrided(index, row.sizes, row.strides));
      case Row::Kind::kConcat:
        for (const int operand : row.operands) {
          if (index.offset >= 0 && LastOf(index) < rows_.rows[operand].width)
            return Element(operand, index);
          index.offset -= rows_.rows[operand].width;
        }
        [[fallthrough]];
      default:
        throw Obstacle{kMixes};
    }
  }

  // Stores a row in an output, from a column on.
  void AddOutput(int r, int tensor, int64_t first) {
    const Row& row = rows_.rows[r];
    if (row.kind == Row::Kind::kConcat) {
      for (const int operand : row.operands)
        AddOutput(operand, tensor, std::exchange(first, first + rows_.rows[operand].width));
      return;
    }
    const int whole = IsSum(row) ? row.operands[0] : r;
    for (const View& piece : PiecesOf(whole)) {
      View view = row.kind == Row::Kind::kSum ? View{} : piece;
      if (row.kind == Row::Kind::kAxisSum) view = Restrided(piece, row.sizes, row.strides);
      outputs_[{tensor, first + view.offset, view.strides}].push_back(Element(whole, piece));
    }
  }

  // Each writes its part of a gradient, so they may not meet.
  void CheckLoads() const {
    for (const auto* views : {&scan_.loads, &scan_.constants, &scan_.states, &scan_.outputs}) {
      if (std::ssize(*views) > scan::kMaxViews)
        throw Obstacle{"the step has more values than a scan has room for"};
    }
    for (const auto* views : {&scan_.loads, &scan_.outputs}) {
      for (const View& a : *views) {
        for (const View& b : *views) {
          if (&a != &b && a.tensor == b.tensor && MayMeet(a, b))
            throw Obstacle{"the step uses the same columns in two ways"};
        }
      }
    }
  }

  // The lanes get an axis that fills a warp, and if possible one that no output sums over. The
  // inner axis is then the last of the others.
  void AssignAxes() {
    std::vector<int> axes(sizes_.size());
    std::iota(axes.begin(), axes.end(), 0);
    const auto lanes = std::ranges::max_element(axes, {}, [&](int axis) {
      const bool kept =
          std::ranges::all_of(scan_.outputs, [&](const View& v) { return v.strides[axis] != 0; });
      return std::tuple(std::min<int64_t>(sizes_[axis], 32), kept, sizes_[axis], axis);
    });
    if (!axes.empty()) std::rotate(lanes, lanes + 1, axes.end());
    const auto arranged = [&](const auto& values, int64_t absent) {
      scan::PerAxis result = {absent, absent, absent};
      for (size_t k = 0; k < axes.size(); ++k) result[kAxes - axes.size() + k] = values[axes[k]];
      return result;
    };
    scan_.sizes = arranged(sizes_, 1);
    for (auto* views : {&scan_.loads, &scan_.constants, &scan_.states, &scan_.outputs}) {
      for (View& view : *views) view.strides = arranged(view.strides, 0);
    }
  }

  const RowGraph& rows_;
  const Sizes sizes_;
  const int64_t run_;
  int64_t size_ = 1;
  View own_;  // The index of an element in a row that is one piece.
  ElementStep out_;
  scan::LinearScan& scan_ = out_.scan;
  ScalarGraph& graph_ = out_.graph;
  GradientTape tape_{graph_};
  std::map<std::pair<int, View>, Value> known_;
  std::map<View, std::vector<Value>> outputs_;  // The terms of each.
  std::vector<Value> loads_, constants_;
};

ElementStep ScalarizeInRuns(const RowGraph& rows, int64_t size, int64_t run) {
  Sizes sizes = {size / run, run};
  for (std::erase(sizes, 1); sizes.size() <= kAxes;) {
    try {
      return Scalarizer(rows, sizes, run).Run();
    } catch (const SplitAxis& split) {
      sizes[split.axis] /= split.inner;
      sizes.insert(sizes.begin() + split.axis + 1, split.inner);
    }
  }
  throw Obstacle{Format("its state has more than {} axes", static_cast<int>(kAxes))};
}

}  // namespace

ElementStep Scalarize(const RowGraph& rows) {
  const int64_t size = GridSizeOf(rows);
  std::vector<Obstacle> obstacles;
  for (const int64_t run : RunsOf(rows, size)) {
    try {
      return ScalarizeInRuns(rows, size, run);
    } catch (const Obstacle& obstacle) {
      obstacles.push_back(obstacle);
    }
  }
  throw Obstacle{obstacles[0].reason};
}

}  // namespace lodflow::linear
