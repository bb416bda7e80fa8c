// Cuts a unit graph into the stages that the engine runs. Stage 0 starts with no exchange, and each
// later one starts with one GEMM or with some reductions. Nothing but the states lasts from one
// stage to the next. There are three phases:
//
// 1. OrderExchanges is list scheduling. Each new stage takes the first exchange whose operands are
//    ready. That fixes `levels_`, the earliest stage that could compute each node.
// 2. PlaceWork computes each node in the first stage that needs it, its `home_`, and notes its
//    `last_use_`. Loads, constants and literals have neither, since any stage can read them.
// 3. AssignStates is linear-scan register allocation. A node that is used after its home stage gets
//    a spare state, which is free again from its last use on.
//
// Take the LSTM of expand.cc, with a reduction added: h' = σ(z2) tanh(c' / sum(c')). In the table,
// = marks the stage that computes a node, and - each stage up to its last use.
//
//                                                            stage 0    stage 1    stage 2
//   node                     levels_   home_   last_use_     (none)     GEMM of h  sum of c'
//   h, in state 0               0       -1         0         -------
//   c, in state 1               0       -1         1         -------    -------
//   p0, p1, p3                  1        1         1                    =======
//   p2                          1        1         2                    =======    -------  state 2
//   c'                          1        1         2                    =======    -------  state 3
//   σ(p2 + x2)                  1        2         2                               =======
//   s = sum(c')                 2        2         2                               =======
//   h'                          2        2         2                               =======
//
//   is passed to the next exchange                           h          c'
//   is written to a state                                               1 ← c'     0 ← h'
//                                                                       2 ← p2
//                                                                       3 ← c'
//
// The output gate could be had in stage 1, but only stage 2 needs it, so p2 waits in its place.
// Only spare states are allocated, which is why c' gets one although state 1 holds it too.
#include <algorithm>
#include <set>

#include "compiler/cells/unit_graph.h"
#include "compiler/loops/passes.h"

namespace lodflow::cells {
namespace {

using Kind = UnitGraph::Kind;
using recurrent::GeneratedCell;
using recurrent::StageCode;

class Scheduler {
 public:
  Scheduler(const UnitGraph& graph, const Routine& routine)
      : graph_(graph),
        routine_(routine),
        used_(UsedBy(graph, routine)),
        home_(graph.size(), kNever),
        last_use_(graph.size(), -1) {}

  GeneratedCell::Direction Schedule() {
    OrderExchanges();
    PlaceWork();
    AssignStates();
    if (Count() > recurrent::kMaxStages || direction_.code.states() > recurrent::kMaxStates) {
      throw Obstacle{Format("it needs {} stages and {} states, and a cell has room for {} and {}",
                            Count(), direction_.code.states(), recurrent::kMaxStages,
                            recurrent::kMaxStates)};
    }
    for (int stage = 0; stage < Count(); ++stage) Write(stage);
    return std::move(direction_);
  }

 private:
  static constexpr int kNever = 1 << 20;

  struct Plan {
    CrossUnitOp op = CrossUnitOp::kNone;
    int matrix = -1;
    std::vector<int> operands;
    std::vector<int> sums;
    std::vector<Routine::Store> stores;
    std::map<int, int> states;  // The node that each is set to.
  };

  int Count() const { return static_cast<int>(plans_.size()); }

  // Any stage can read these for itself.
  bool IsFree(int node) const {
    const Kind kind = graph_.KindOf(node);
    return routine_.saved.contains(node) || kind == Kind::kLoad || kind == Kind::kConstant ||
           graph_[node].IsLiteral();
  }

  // The first stage in which each node can be had, given the exchanges ordered so far.
  void UpdateLevels() {
    levels_.assign(graph_.size(), 0);
    for (int node = 0; node < graph_.size(); ++node) {
      if (IsFree(node)) continue;
      if (graph_.KindOf(node) == Kind::kExchanged) levels_[node] = home_[node];
      for (const int operand : graph_[node].Operands()) {
        levels_[node] = std::max(levels_[node], levels_[operand]);
      }
    }
  }

  // GEMMs have priority. More reductions are then ready at the same time, and those of one kind
  // can run in one stage.
  void OrderExchanges() {
    plans_.emplace_back();
    std::vector<const UnitGraph::Exchange*> waiting;
    for (const UnitGraph::Exchange& exchange : graph_.exchanges()) {
      const auto computed = [&](int node) { return used_[node] && !IsFree(node); };
      if (std::ranges::any_of(exchange.results, computed)) waiting.push_back(&exchange);
    }
    std::ranges::stable_sort(waiting, {}, &UnitGraph::Exchange::op);
    for (UpdateLevels(); !waiting.empty(); UpdateLevels()) {
      Plan& plan = plans_.emplace_back();
      std::erase_if(waiting, [&](const UnitGraph::Exchange* exchange) {
        const auto ready = [&](int node) { return levels_[node] < kNever; };
        const bool joins = plan.op == exchange->op && plan.op != CrossUnitOp::kGemm &&
                           plan.sums.size() < recurrent::kMaxReductions;
        if (!std::ranges::all_of(exchange->operands, ready) || !(plan.sums.empty() || joins))
          return false;
        plan.op = exchange->op;
        plan.matrix = exchange->matrix;
        std::ranges::copy(exchange->operands, std::back_inserter(plan.operands));
        std::ranges::copy(exchange->results, std::back_inserter(plan.sums));
        return true;
      });
      for (const int sum : plan.sums) home_[sum] = Count() - 1;
    }
  }

  // Stages come in order, so the first that uses a node computes it, with the operands it lacks.
  void Use(int node, int stage) {
    if (IsFree(node)) return;
    last_use_[node] = std::max(last_use_[node], stage);
    if (home_[node] != kNever) return;
    home_[node] = stage;
    for (const int operand : graph_[node].Operands()) Use(operand, stage);
  }

  void PlaceWork() {
    for (const Routine::State& state : routine_.states) home_[state.old] = -1;
    for (int stage = 0; stage < Count(); ++stage) {
      for (const int operand : plans_[(stage + 1) % Count()].operands) Use(operand, stage);
      for (const Routine::Store& store : routine_.stores) {
        if (levels_[store.node] != stage) continue;
        plans_[stage].stores.push_back(store);
        Use(store.node, stage);
      }
      for (const Routine::State& state : routine_.states) {
        if (stage == (IsOldState(state.next) ? Count() - 1 : levels_[state.next]))
          Use(state.next, stage);
      }
    }
  }

  bool IsOldState(int node) const { return home_[node] < 0; }

  void AssignStates() {
    recurrent::CellCode& code = direction_.code;
    // A state is set once its old value has been read for the last time.
    for (const Routine::State& state : routine_.states) {
      slots_[state.old] = code.states();
      if (state.next != state.old) {
        const int stage = IsOldState(state.next)
                              ? Count() - 1
                              : std::max(levels_[state.next], last_use_[state.old]);
        plans_[stage].states[code.states()] = state.next;
        Use(state.next, stage);
      }
      code.first_states.push_back(state.first);
      code.last_states.push_back(state.last);
    }
    // The cell's own states are never free.
    std::vector<int> busy_until(code.states(), kNever);
    for (int stage = 0; stage < Count(); ++stage) {
      for (int node = 0; node < graph_.size(); ++node) {
        if (home_[node] != stage || last_use_[node] <= stage) continue;
        auto slot = std::ranges::find_if(busy_until, [&](int use) { return use <= stage; });
        if (slot == busy_until.end()) slot = busy_until.emplace(slot);
        *slot = last_use_[node];
        slots_[node] = static_cast<int>(slot - busy_until.begin());
        plans_[stage].states[slots_[node]] = node;
      }
    }
    code.first_states.resize(busy_until.size());
    code.last_states.resize(busy_until.size());
  }

  // The nodes that a stage reads or computes.
  std::set<int> NodesOf(int stage, const std::vector<int>& results) const {
    std::set<int> nodes(results.begin(), results.end());
    for (int node = graph_.size() - 1; node >= 0; --node) {
      if (!nodes.contains(node) || IsFree(node) || home_[node] != stage) continue;
      nodes.insert(graph_[node].Operands().begin(), graph_[node].Operands().end());
    }
    return nodes;
  }

  void Write(int stage) {
    const Plan& plan = plans_[stage];
    StageCode code = {{.operands = static_cast<int>(plan.operands.size()),
                       .sums = static_cast<int>(plan.sums.size()),
                       .stores = static_cast<int>(plan.stores.size()),
                       .op = plan.op,
                       .reads = 0,
                       .writes = 0}};
    std::vector<int> results;
    for (const auto& [node, location] : plan.stores) {
      results.push_back(node);
      code.store_locations.push_back(location);
    }
    std::ranges::copy(plans_[(stage + 1) % Count()].operands, std::back_inserter(results));
    const size_t first_state = results.size();
    for (const auto& [slot, node] : plan.states) {
      results.push_back(node);
      code.writes |= 1ULL << slot;
    }

    std::map<int, Symbol> symbols = InputsOfStage(stage, NodesOf(stage, results), code);
    std::vector<Symbol> outputs;
    for (const int node : results) {
      // Results are written in order, so one state cannot be a mere view of another.
      const bool copies = outputs.size() >= first_state && !IsFree(node) && home_[node] != stage;
      const Symbol value = graph_.SymbolOf(node, symbols);
      outputs.push_back(copies ? value * Symbol(1.0) : value);
    }
    LODFLOW_CHECK(std::ssize(outputs) <= Expression::kMaxInputs, "a stage has too many results");
    direction_.code.formulas.emplace_back(outputs);
    direction_.code.stages.push_back(std::move(code));
    direction_.matrices.push_back(plan.matrix);
  }

  // Numbers what the stage reads in the order in which the engine passes it: sums, loads, constants
  // and states. Also lists it in `code`.
  std::map<int, Symbol> InputsOfStage(int stage, const std::set<int>& nodes,
                                      StageCode& code) const {
    std::map<int, Symbol> symbols;
    int inputs = 0;
    const auto input = [&](int node) { symbols.emplace(node, Symbol::Input(inputs++)); };
    for (const int sum : plans_[stage].sums) input(sum);
    for (const int node : nodes) {
      const bool saved = routine_.saved.contains(node);
      if (!saved && graph_.KindOf(node) != Kind::kLoad) continue;
      code.load_locations.push_back(saved ? routine_.saved.at(node) : graph_.LocationOf(node));
      input(node);
    }
    for (const int node : nodes) {
      if (symbols.contains(node) || graph_.KindOf(node) != Kind::kConstant) continue;
      code.constant_locations.push_back(graph_.LocationOf(node));
      input(node);
    }
    code.loads = static_cast<int>(code.load_locations.size());
    code.constants = static_cast<int>(code.constant_locations.size());
    for (const int node : nodes) {
      if (symbols.contains(node) || IsFree(node) || home_[node] == stage) continue;
      code.reads |= 1ULL << slots_.at(node);
      symbols.emplace(node, Symbol::Input(inputs + slots_.at(node)));
    }
    LODFLOW_CHECK(inputs + direction_.code.states() <= Expression::kMaxInputs,
                  "a stage has too many inputs");
    return symbols;
  }

  const UnitGraph& graph_;
  const Routine& routine_;
  const std::vector<bool> used_;
  std::vector<int> levels_;    // The earliest stage that could compute each node.
  std::vector<int> home_;      // The stage that computes each node; -1 for an old state.
  std::vector<int> last_use_;  // The last stage that reads each node.
  std::map<int, int> slots_;   // The state that holds a node.
  std::vector<Plan> plans_;
  GeneratedCell::Direction direction_;
};

}  // namespace

GeneratedCell::Direction Schedule(const UnitGraph& graph, const Routine& routine) {
  try {
    return Scheduler(graph, routine).Schedule();
  } catch (const Error& too_large) {
    throw Obstacle{too_large.what()};
  }
}

}  // namespace lodflow::cells
