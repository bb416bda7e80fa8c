// A scan over chunks starts from the kept states, and also yields each state, of which the last
// row is kept. The loop compiler later has the scan write that row alone.
#include <algorithm>

#include "compiler/loops/scan.h"
#include "compiler/streaming/chunk_rewriter.h"

namespace lodflow {
namespace {

// Each sequence has one row in a step, so the step must keep rows apart.
void CheckStep(const ChunkRewriter& w, const Scan& scan) {
  const UseDef& original = w.original();
  NameSet rows;
  for (const auto* ports : {&scan.inputs, &scan.statics}) {
    for (const Scan::Port& port : *ports) rows.insert(port.inner);
  }
  for (const Scan::State& state : scan.states) rows.insert(state.old);
  const auto has_rows = [&](const std::string& name) { return rows.contains(name); };
  const auto shape_of = [&](const std::string& name) {
    return original.ValueOf(scan.block, name).Get<LoDTensor>();
  };
  const auto is_read = [&](const std::string& name) { return !original.Readers(name).empty(); };
  const auto refuse = [&](const OpDesc& op, std::string_view why) {
    w.Refuse(Format("has {} in its step, which {}", op.Where(), why));
  };
  for (const OpDesc& op : w.program().blocks[scan.block].ops) {
    if (op.SubBlock()) refuse(op, "is a loop or a branch");
    if (Instantiate(op)->IsRandom()) refuse(op, "draws random numbers");
    const Names reads = op.Reads();
    for (const std::string& name : reads) {
      if (w.Find(name).kind != Streamed::Kind::kShared)
        refuse(op, Format("reads '{}' of the whole batch", name));
    }
    if (std::ranges::none_of(reads, has_rows)) continue;
    if (Properties(op, shape_of, is_read).Independent(has_rows).of == Independence::Of::kNothing)
      refuse(op, "might mix the streams");
    for (const std::string& name : op.Writes()) {
      if (w.program().blocks[scan.block].FindVar(name) == nullptr)
        refuse(op, Format("writes '{}' outside it", name));
      rows.insert(name);
    }
  }
}

}  // namespace

void StreamScan(ChunkRewriter& w, const OpDesc& op) {
  Scan scan = Scan::Open(w.program(), op);
  if (!scan.counter.empty())
    w.Refuse("reads the number of its step; give it sequence_positions as an input instead");
  CheckStep(w, scan);

  Names stepped = {scan.like};
  for (const Scan::Port& input : scan.inputs) stepped.push_back(input.outer);
  const std::vector<Streamed> chunks = w.Aligned(stepped);
  for (size_t i = 0; i < scan.inputs.size(); ++i) scan.inputs[i].outer = chunks[i + 1].name;
  for (Scan::Port& item : scan.statics) item.outer = w.PerSequence(item.outer);
  scan.like = chunks[0].name;
  scan.table = w.Emit("lod_rank_table", {{"X", {scan.like}}});
  for (const Scan::Port& output : scan.outputs)
    w.Bind(output.outer, {output.outer, Streamed::Kind::kRows, chunks[0].timeline});

  Names kept, steps;
  for (Scan::State& state : scan.states) {
    const std::string initial = w.PerSequence(state.initial);
    const LoDTensor row = w.ShapeOf(initial);
    kept.push_back(w.NewState(Format("state {} of the scan", kept.size()), row));
    const std::string first =
        w.Emit("@first_state", {{"Kept", {kept.back()}}, {"Initial", {initial}}});
    state.initial =
        w.Emit("reorder_lod_tensor_by_rank", {{"X", {first}}, {"RankTable", {scan.table}}});
    const auto yielded = std::ranges::find(scan.outputs, state.next, &Scan::Port::inner);
    if (yielded != scan.outputs.end()) {
      steps.push_back(yielded->outer);
    } else {
      steps.push_back(w.NewVariable(state.next, {LoD::Empty(1), row}));
      scan.outputs.push_back({steps.back(), state.next});
    }
  }
  w.Add(scan.Close(w.program()));
  for (size_t i = 0; i < kept.size(); ++i) {
    w.KeepRow(kept[i], w.Emit("sequence_pool", {{"X", {steps[i]}}}, {{"pooltype", "LAST"}}),
              scan.like);
  }
}

}  // namespace lodflow
