// Loop reversal. A scan that runs backwards needs no reversed copies of its inputs, and a reversal
// of its output cancels against the one that it now needs:
//
//   r = sequence_reverse(x)
//   s = @scan(xt in r)           =>      s@1 = @scan(xt in x, reverse=true)
//   y = sequence_reverse(s)              y = assign(s@1)
#include <algorithm>

#include "compiler/analysis/properties.h"
#include "compiler/loops/scan_editor.h"
#include "framework/gradient.h"

namespace lodflow {
namespace {

// What `name` is the reverse of, or nothing.
std::string Unreversed(const ScanEditor& e, const std::string& name) {
  const OpDesc* op = e.ReachingDefinition(name, "sequence_reverse");
  if (op == nullptr || !e.CanBypass(name) || e.Writers(name) != 1) return "";
  return e.IsInvariant(op->Input("X")[0]) ? op->Input("X")[0] : "";
}

// Gives the readers of `reversed` the tensor `plain`, where that saves a reversal.
void ReadPlain(ScanEditor& e, const std::string& reversed, const std::string& plain) {
  if (!e.CanBypass(reversed) || e.Writers(reversed) != 1) return;
  for (const size_t i : e.Readers(reversed)) {
    OpDesc& op = e.outer_ops()[i];
    if (i <= e.index) continue;
    const std::string pool = op.type == "sequence_pool" ? AttrOf<std::string>(op, "pooltype") : "";
    if (op.type == "sequence_reverse") {
      op = AssignOp(plain, op.Writes()[0]);
    } else if (pool == "FIRST" || pool == "LAST") {
      op.SetAttr("pooltype", pool == "FIRST" ? "LAST" : "FIRST");
      op.RenameInputs(reversed, plain);
    }
  }
}

void Fold(ScanEditor& e) {
  Scan& scan = e.scan;
  const auto flat = [&](const Scan::Port& port) { return e.IsFlat(port.inner); };
  const auto reversed = [&](const Scan::Port& port) {
    return flat(port) && !Unreversed(e, port.outer).empty();
  };
  if (!scan.flat || scan.inputs.empty() || !std::ranges::all_of(scan.inputs, reversed) ||
      !std::ranges::all_of(scan.outputs, flat)) {
    return;
  }
  scan.reverse = true;
  if (const std::string like = Unreversed(e, scan.like); !like.empty()) {
    // These want only the LoD.
    for (const size_t i : e.Readers(scan.like)) {
      OpDesc& op = e.outer_ops()[i];
      if (i < e.index &&
          (op.type == "lod_rank_table" || op.type == "fill_constant_batch_size_like")) {
        op.RenameInputs(scan.like, like);
      }
    }
    scan.like = like;
  }
  for (Scan::Port& input : scan.inputs) input.outer = Unreversed(e, input.outer);
  for (Scan::Port& output : scan.outputs) {
    const std::string plain = e.NewOuter(output.outer);
    e.Declare(plain, e.ShapeOf(output.outer));
    e.after.push_back({BuiltInType("sequence_reverse"), {{"X", {plain}}}, {{"Y", {output.outer}}}});
    ReadPlain(e, std::exchange(output.outer, plain), plain);
  }
}

}  // namespace

void FoldReversals(Loops& loops) { EditScans(loops, Fold); }

}  // namespace lodflow
