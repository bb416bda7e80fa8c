// GEMM splitting, by the distributive law. The part that reads only the scan's inputs can then be
// hoisted:
//
//                                      w1, w2 = split(w, axis=0)
//   @scan(xt in x)                     @scan(xt in x)
//       c = concat(xt, h)      =>          p1 = mul(xt, w1)
//       p = mul(c, w)                      p2 = mul(h, w2)
//                                          p = elementwise_add(p1, p2)
#include <algorithm>

#include "compiler/loops/row_wise.h"
#include "compiler/loops/scan_editor.h"
#include "framework/registry.h"

namespace lodflow {
namespace {

bool TransposesMatrix(const OpDesc& op) {
  return op.type != "mul" && AttrOf<bool>(op, op.type == "matmul" ? "transpose_Y" : "trans_y");
}

bool IsPlainGemm(const ScanEditor& e, const OpDesc& op) {
  const bool plain = op.type == "mul" || op.type == "matmul_v2" ||
                     (op.type == "matmul" && AttrOf<double>(op, "alpha") == 1);
  return plain && IsRowWise(e, op) && e.ShapeOf(op.Input("X")[0]).dims().rank() == 2 &&
         e.ShapeOf(op.Input("Y")[0]).dims().rank() == 2;
}

// Neighbouring parts of a concat that all come from outside the step, or all from within.
struct Run {
  bool early;
  Names parts;
  int64_t width = 0;
};

std::vector<Run> RunsOf(const ScanEditor& e, const std::string& operand) {
  const auto concat = std::ranges::find(e.step(), Names{operand}, &OpDesc::Writes);
  if (concat == e.step().end() || concat->type != "concat" || !e.IsPure(*concat) ||
      !IsRowWise(e, *concat) || !e.CanBypass(operand)) {
    return {};
  }
  std::vector<Run> runs;
  for (const std::string& part : concat->Input("X")) {
    const int64_t width = e.ShapeOf(part).dims()[1];
    if (width <= 0 || !e.IsFlat(part) || e.Writers(part) > 1) return {};
    const bool early = std::ranges::count(e.scan.inputs, part, &Scan::Port::inner) > 0 ||
                       std::ranges::count(e.scan.statics, part, &Scan::Port::inner) > 0;
    if (runs.empty() || runs.back().early != early) runs.push_back({early});
    runs.back().parts.push_back(part);
    runs.back().width += width;
  }
  return runs;
}

void Split(ScanEditor& e) {
  Ops ops;
  for (const OpDesc& op : e.step()) {
    const std::vector<Run> runs =
        IsPlainGemm(e, op) ? RunsOf(e, op.Input("X")[0]) : std::vector<Run>();
    if (runs.size() < 2) {
      ops.push_back(op);
      continue;
    }
    const auto emit = [&](const std::string& type, std::vector<Slot> inputs,
                          OpDesc::Attributes attrs) {
      std::string result = e.NewInner(op.Writes()[0]);
      ops.push_back(
          {BuiltInType(type), std::move(inputs), {{"Out", {result}}}, std::move(attrs), op.origin});
      return result;
    };
    std::vector<int64_t> widths(runs.size());
    std::ranges::transform(runs, widths.begin(), &Run::width);
    const bool transposed = TransposesMatrix(op);
    const Names weights = e.Split(op.Input("Y")[0], transposed ? 1 : 0, widths);
    std::string total;
    for (size_t i = 0; i < runs.size(); ++i) {
      const Names& parts = runs[i].parts;
      const std::string x =
          parts.size() > 1 ? emit("concat", {{"X", parts}}, {{"axis", 1}}) : parts[0];
      const std::vector<Slot> factors = {{"X", {x}}, {"Y", {weights[i]}}};
      const std::string term =
          transposed ? emit("matmul_v2", factors, {{"trans_y", true}}) : emit("mul", factors, {});
      total = i == 0 ? term : emit("elementwise_add", {{"X", {total}}, {"Y", {term}}}, {});
    }
    ops.back().outputs = op.outputs;
  }
  e.step() = std::move(ops);
}

}  // namespace

void SplitProducts(Loops& loops) { EditScans(loops, Split); }

}  // namespace lodflow
