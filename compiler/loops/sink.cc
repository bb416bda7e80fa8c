// Code sinking, which is loop fission for the work that no state depends on. The scan gives out
// what that work reads, and it runs once on the rows of all steps:
//
//   y = @scan(xt in x)                   hs = @scan(xt in x)
//       next = sum(xt, h)                    next = sum(xt, h)
//       out = mul(next, v)       =>          @yield(Next=next, Output=next)
//       @yield(Next=next, Output=out)    y = @as_steps(mul(hs, v))
#include <algorithm>

#include "compiler/loops/row_wise.h"
#include "compiler/loops/scan_editor.h"

namespace lodflow {
namespace {

class Sinker {
 public:
  explicit Sinker(ScanEditor& editor) : e_(editor), scan_(editor.scan) {}

  void Sink(const NameSet& fusible) {
    const Ops sunk = TakeOperators(fusible);
    const std::vector<Scan::Port> outputs = std::exchange(scan_.outputs, {});
    NameSet outside;
    for (const OpDesc& op : sunk)
      std::ranges::copy(op.Writes(), std::inserter(outside, outside.end()));
    for (const std::vector<Scan::Port>* ports : {&scan_.inputs, &scan_.statics}) {
      for (const Scan::Port& port : *ports) outside.insert(port.inner);
    }
    std::vector<Scan::Port> sunk_outputs;
    for (const Scan::Port& output : outputs) {
      const bool leaves = outside.contains(output.inner) && e_.IsFlat(output.inner);
      (leaves ? sunk_outputs : scan_.outputs).push_back(output);
    }
    for (const OpDesc& op : sunk) Move(op);
    for (const auto& [outer, inner] : sunk_outputs) {
      // Even rows that have the right LoD need this view, which gives them the output's name.
      const std::string whole = Whole(inner);
      e_.after.push_back(e_.AsSteps(whole, scan_.like, outer));
    }
  }

 private:
  Ops TakeOperators(const NameSet& fusible) {
    NameSet needed, from_states;
    for (const Scan::State& state : scan_.states) from_states.insert(state.old);
    for (const OpDesc& op : e_.step()) {
      if (std::ranges::none_of(op.Reads(),
                               [&](const std::string& name) { return from_states.contains(name); }))
        continue;
      for (const std::string& name : op.Writes()) {
        from_states.insert(name);
        if (fusible.contains(name)) needed.insert(name);
      }
    }
    for (const Scan::State& state : scan_.states) needed.insert(state.next);
    for (const Scan::Port& output : scan_.outputs) {
      if (!e_.IsFlat(output.inner)) needed.insert(output.inner);
    }
    const auto is_needed = [&](const std::string& name) { return needed.contains(name); };
    // Steps can be joined only if their rows are alike, which an unknown size need not be.
    const auto leaves = [&](const std::string& name) {
      return e_.IsInvariant(name) || (e_.IsFlat(name) && e_.Writers(name) <= 1 &&
                                      e_.ShapeOf(name).dims().With(0, 1).Product() != kUnknown);
    };
    Ops sunk;
    Ops& ops = e_.step();
    for (auto op = ops.end(); op != ops.begin();) {
      --op;
      if (e_.IsPure(*op) && std::ranges::none_of(op->Writes(), is_needed) &&
          std::ranges::all_of(op->Reads(), leaves) && IsRowWise(e_, *op)) {
        sunk.insert(sunk.begin(), std::move(*op));
        op = ops.erase(op);
      } else {
        needed.merge(AccessOf(e_.program, *op).reads);
      }
    }
    return sunk;
  }

  // The outer tensor with all steps of a value.
  std::string Whole(const std::string& name) {
    std::string& whole = wholes_[name];
    if (!whole.empty()) return whole;
    const auto input = std::ranges::find(scan_.inputs, name, &Scan::Port::inner);
    const auto fixed = std::ranges::find(scan_.statics, name, &Scan::Port::inner);
    if (fixed != scan_.statics.end()) return whole = e_.AtEveryStep(fixed->outer);
    if (input != scan_.inputs.end()) return whole = e_.WithLoDOf(input->outer, scan_.like);
    whole = e_.NewOuter(name);
    const int levels = std::max(e_.ShapeOf(scan_.like).NumLevels(), 1);
    e_.Declare(whole, {LoD::Empty(levels), e_.ShapeOf(name)});
    scan_.outputs.push_back({whole, name});
    return whole;
  }

  void Move(OpDesc op) {
    for (const std::string& name : op.Reads()) {
      if (!e_.IsInvariant(name)) op.RenameInputs(name, Whole(name));
    }
    for (const std::string& name : op.Writes()) {
      op.RenameOutputs(name, wholes_[name] = e_.NewOuter(name));
      e_.Declaration(wholes_[name]).stop_gradient = e_.Declaration(name).stop_gradient;
    }
    e_.after.push_back(std::move(op));
    ++e_.report().moved_after;
  }

  ScanEditor& e_;
  Scan& scan_;
  std::map<std::string, std::string> wholes_;
};

}  // namespace

void SinkAllBut(ScanEditor& editor, const NameSet& fusible) {
  if (editor.scan.flat) Sinker(editor).Sink(fusible);
}

void SinkFromScans(Loops& loops) {
  EditScans(loops, [](ScanEditor& editor) { SinkAllBut(editor, {}); });
}

}  // namespace lodflow
