// Lowering of a scan that did not become a cell. It is the inverse of raise.cc:
//
//                                      xs = lod_tensor_to_array(x, table)
//                                      memory = assign(h0)
//   y = @scan(xt in x, h from h0)      while(t < max_sequence_len(table))
//                                          xt = read_from_array(xs, t)
//                                          h = shrink_rnn_memory(memory, table, t)
//       ...                    =>          ...
//       @yield(next, out)                  memory = assign(next)
//                                          ys = write_to_array(out, t)
//                                          t = increment(t)
//                                      y = array_to_lod_tensor(ys, table)
#include "compiler/loops/scan_editor.h"
#include "framework/gradient.h"
#include "framework/registry.h"

namespace lodflow {
namespace {

void Lower(ScanEditor& e) {
  const Scan& scan = e.scan;
  const Slot table = {"RankTable", {scan.table}};
  const auto in_order = [&](Ops& ops, const std::string& tensor) {
    return scan.reverse ? e.Emit(ops, "sequence_reverse", {{"X", {tensor}}}, {}, "Y") : tensor;
  };
  const std::string counter = e.Emit(
      e.before, "fill_constant", {},
      {{"shape", std::vector<int64_t>{1}}, {"dtype", DataType::kInt64}, {"force_cpu", true}});
  const Slot step = {"I", {counter}};
  const std::vector<Slot> compared = {{"X", {counter}},
                                      {"Y", {e.Emit(e.before, "max_sequence_len", {table})}}};
  const std::string more = e.Emit(e.before, "less_than", compared, {{"force_cpu", true}});

  Ops first;
  Ops last;
  const auto add = [&](Ops& ops, const std::string& type, std::vector<Slot> inputs,
                       const std::string& out) {
    ops.push_back({BuiltInType(type), std::move(inputs), {{"Out", {out}}}, {}, scan.origin});
  };
  if (!scan.counter.empty()) first.push_back(AssignOp(counter, scan.counter));
  for (const auto& [outer, inner] : scan.inputs) {
    const std::string steps =
        e.Emit(e.before, "lod_tensor_to_array", {{"X", {in_order(e.before, outer)}}, table});
    add(first, "read_from_array", {{"X", {steps}}, step}, inner);
  }
  for (const auto& [outer, inner] : scan.statics) {
    const std::string ranked =
        e.Emit(e.before, "reorder_lod_tensor_by_rank", {{"X", {outer}}, table});
    add(first, "shrink_rnn_memory", {{"X", {ranked}}, table, step}, inner);
  }
  for (const auto& [initial, old, next] : scan.states) {
    const std::string memory = e.Emit(e.before, "assign", {{"X", {initial}}});
    add(first, "shrink_rnn_memory", {{"X", {memory}}, table, step}, old);
    last.push_back(AssignOp(next, memory));
  }
  for (const auto& [outer, inner] : scan.outputs) {
    const std::string steps = e.NewOuter(outer);
    add(last, "write_to_array", {{"X", {inner}}, step}, steps);
    in_order(e.after, e.Emit(e.after, "array_to_lod_tensor", {{"X", {steps}}, table}));
    e.after.back().outputs[0].arguments = {outer};
  }
  add(last, "increment", {{"X", {counter}}}, counter);
  last.push_back({BuiltInType("less_than"), compared, {{"Out", {more}}}, {{"force_cpu", true}}});

  e.step().insert(e.step().begin(), first.begin(), first.end());
  e.step().insert(e.step().end(), last.begin(), last.end());
  e.Emit(e.before, "while", {{"Condition", {more}}}, {{"sub_block", Attribute::Block(e.body)}},
         "StepScopes");
  e.replaced = true;
}

}  // namespace

void LowerScans(Loops& loops) { EditScans(loops, Lower); }

}  // namespace lodflow
