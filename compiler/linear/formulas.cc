// The formulas of a linear scan. A summary is a pair (A, b) that takes a chunk's first state h to
// A h + b. One more step takes b through the step itself, and each column of A through the step's
// linear part. That part comes from forward-mode differentiation, which also shows whether the step
// is affine, however it is written.
#include <algorithm>
#include <set>

#include "compiler/linear/elements.h"

namespace lodflow::linear {
namespace {

using Entry = scan::LinearScan::Entry;
using Nodes = std::vector<int>;

constexpr int kZero = -1;
constexpr size_t kMaxEntries = 32;
constexpr size_t kMaxReused = 8;

// Gives each of the first `count` nodes its tangent, from those of some inputs. Throws unless the
// nodes in `results` are affine in those inputs. `errors` are added to the tangents of their nodes.
Nodes Tangents(ScalarGraph& graph, int count, const std::map<int, int>& seeds, const Nodes& results,
               const std::map<int, int>& errors = {}) {
  constexpr int kNotAffine = -2;
  Nodes tangents(count, kZero);
  const auto or_zero = [&](int tangent) { return tangent == kZero ? graph.Literal(0) : tangent; };
  for (int n = 0; n < count; ++n) {
    const ScalarGraph::Node node = graph[n];
    if (seeds.contains(n)) tangents[n] = seeds.at(n);
    std::array<int, 3> t = {kZero, kZero, kZero};
    std::ranges::transform(node.Operands(), t.begin(),
                           [&](int operand) { return tangents[operand]; });
    if (std::ranges::count(t, kZero) == 3) continue;
    const auto [a, b, c] = node.operands;
    const Opcode opcode = node.opcode;
    const bool multiplies = opcode == Opcode::kMultiply || opcode == Opcode::kMultiplyNoNan;
    int& tangent = tangents[n] = kNotAffine;
    if (std::ranges::count(t, kNotAffine) > 0) continue;
    if (opcode == Opcode::kAdd && (t[0] == kZero || t[1] == kZero)) {
      tangent = std::max(t[0], t[1]);
    } else if (opcode == Opcode::kAdd || opcode == Opcode::kSubtract) {
      tangent = t[1] == kZero ? t[0] : graph.Compute(opcode, or_zero(t[0]), t[1]);
    } else if ((multiplies || opcode == Opcode::kDivide) && t[1] == kZero) {
      tangent = graph.Compute(opcode, t[0], b);
    } else if (multiplies && t[0] == kZero) {
      tangent = graph.Compute(opcode, a, t[1]);
    } else if (opcode == Opcode::kSelect && t[0] == kZero) {
      tangent = graph.Compute(opcode, a, or_zero(t[1]), or_zero(t[2]));
    }
    if (errors.contains(n)) tangent = graph.Compute(Opcode::kAdd, tangent, errors.at(n));
  }
  Nodes wanted;
  for (const int result : results) {
    if (wanted.emplace_back(tangents[result]) == kNotAffine)
      throw Obstacle{"it is not affine in its state"};
  }
  return wanted;
}

// What rounding takes from each sum of `x` and a smaller term, as in Dekker's Fast2Sum.
std::map<int, int> RoundingErrors(ScalarGraph& graph, int x) {
  const auto minus = [&](int a, int b) { return graph.Compute(Opcode::kSubtract, a, b); };
  std::map<int, int> errors;
  for (int n = x + 1, count = graph.size(); n < count; ++n) {
    const Opcode opcode = graph[n].opcode;
    const int a = graph[n].operands[0], b = graph[n].operands[1];
    if (opcode == Opcode::kAdd && (a == x || b == x))
      errors[n] = minus(a == x ? b : a, minus(n, x));
    if (opcode == Opcode::kSubtract && a == x) errors[n] = minus(minus(x, n), b);
  }
  return errors;
}

// The entries of A that may not be zero, as inputs of the graph and after one more step.
struct Matrix {
  Matrix(ScalarGraph& graph, const Nodes& carried, const Nodes& next) {
    const int count = graph.size();
    std::map<int, int> all;
    for (const int node : carried) all[node] = node;
    Tangents(graph, count, all, next);
    for (int column = 0; column < std::ssize(carried); ++column) {
      std::map<int, int> seeds;
      Nodes tangents(carried.size(), kZero);
      // A column starts with its diagonal, and spreads to the states that read those it has.
      for (size_t known = 0; known == 0 || known < seeds.size();) {
        known = seeds.size();
        for (int row = 0; row < std::ssize(carried); ++row) {
          if ((row == column || tangents[row] != kZero) && !seeds.contains(carried[row]))
            seeds[carried[row]] = graph.Input({graph.size()});
        }
        tangents = Tangents(graph, count, seeds, next);
      }
      for (int row = 0; row < std::ssize(carried); ++row) {
        if (!seeds.contains(carried[row])) continue;
        entries.push_back({row, column});
        before.push_back(seeds.at(carried[row]));
        after.push_back(tangents[row] == kZero ? graph.Literal(0) : tangents[row]);
      }
      if (entries.size() > kMaxEntries)
        throw Obstacle{"too many of its states depend on each other"};
    }
    for (size_t k = 0, plain = entries.size(); k < plain && entries.size() < kMaxEntries; ++k) {
      if (std::ranges::count(entries, entries[k].column, &Entry::column) == 1) Compensate(graph, k);
    }
  }

  // A step such as h + r (x - h) leaves h alone where it equals x, whatever r is. But its entry
  // would take the same rounding error in each step, which for a small r is a large part of r.
  void Compensate(ScalarGraph& graph, size_t k) {
    const int count = graph.size(), lost = graph.Input({count});
    const std::map<int, int> seeds = {{before[k], lost}}, errors = RoundingErrors(graph, before[k]);
    const int next = Tangents(graph, count, seeds, {after[k]}, errors)[0];
    if (next == Tangents(graph, count, seeds, {after[k]})[0]) return;
    entries.push_back({entries[k].row, entries[k].column, /*compensates=*/true});
    before.push_back(lost);
    after.push_back(next);
  }

  std::vector<Entry> entries;
  Nodes before, after;
};

Nodes Joined(std::initializer_list<Nodes> lists) {
  Nodes all;
  for (const Nodes& list : lists) all.insert(all.end(), list.begin(), list.end());
  return all;
}

// Input k of the formula is inputs[k], unless that is kZero. The CPU writes the `kept` results over
// inputs, so none of them may itself be one.
Expression FormulaOf(const ScalarGraph& graph, const Nodes& inputs, const Nodes& stored,
                     const Nodes& kept) {
  std::map<int, Symbol> known;
  for (int k = 0; k < std::ssize(inputs); ++k) known.emplace(inputs[k], Symbol::Input(k));
  std::vector<Symbol> results;
  for (const int node : stored) results.push_back(graph.SymbolOf(node, known));
  for (const int node : kept) {
    const Symbol symbol = graph.SymbolOf(node, known);
    results.push_back(std::ranges::count(inputs, node) > 0 ? symbol * Symbol(1.0) : symbol);
  }
  return Expression(results);
}

// `fixed` are the inputs that come before the carried ones.
scan::LinearScan::Direction DirectionOf(ScalarGraph& graph, const Nodes& fixed, const Nodes& stored,
                                        const Nodes& carried, const Nodes& next) {
  const Matrix matrix(graph, carried, next);
  const Nodes inputs = Joined({fixed, carried, matrix.before});
  return {{FormulaOf(graph, inputs, stored, next),
           FormulaOf(graph, inputs, {}, Joined({next, matrix.after}))},
          matrix.entries};
}

// The last results of slow functions on the way to some nodes.
Nodes SlowValues(const ScalarGraph& graph, const Nodes& results) {
  Nodes slow;
  for (std::set<int, std::greater<>> left(results.begin(), results.end());
       !left.empty() && slow.size() < kMaxReused;) {
    const int n = left.extract(left.begin()).value();
    if (graph[n].opcode >= Opcode::kSqrt) slow.push_back(n);
    std::ranges::copy(graph[n].Operands(), std::inserter(left, left.end()));
  }
  return slow;
}

}  // namespace

bool IsAffineIn(const Expression& formula, std::array<bool, 2> varies) {
  ScalarGraph graph;
  const Nodes inputs = {graph.Input({0}), graph.Input({1})};
  const int result = graph.Inline(formula, inputs);
  std::map<int, int> seeds;
  for (int k = 0; k < 2; ++k) {
    if (varies.at(k)) seeds[inputs[k]] = inputs[k];
  }
  try {
    Tangents(graph, graph.size(), seeds, {result});
    return true;
  } catch (const Obstacle&) {
    return false;
  }
}

void DeriveFormulas(ElementStep& s) {
  const Nodes given = Joined({s.loads, s.constants, s.cotangents});
  const Nodes with_states = Joined({given, s.states});
  s.scan.forward = DirectionOf(s.graph, Joined({given, Nodes(s.states.size(), kZero)}), s.outputs,
                               s.states, s.next_states);
  const Nodes gradients = Joined({s.load_gradients, s.constant_gradients});
  s.scan.backward =
      DirectionOf(s.graph, with_states, gradients, s.next_gradients, s.state_gradients);
  const Nodes reused = Joined({s.next_states, SlowValues(s.graph, s.next_states)});
  s.scan.backward.formulas.insert(
      s.scan.backward.formulas.end(),
      {FormulaOf(s.graph, with_states, s.next_states, {}),
       FormulaOf(s.graph, with_states, reused, {}),
       FormulaOf(s.graph, Joined({with_states, s.next_gradients, reused}), gradients,
                 s.state_gradients)});
}

}  // namespace lodflow::linear
