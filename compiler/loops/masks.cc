#include <algorithm>

#include "compiler/formulas_of.h"
#include "compiler/loops/scan_editor.h"
#include "framework/built_in.h"
#include "framework/registry.h"

namespace lodflow {
namespace {

bool IsPlainDropout(const ScanEditor& e, const OpDesc& op) {
  if (op.type != "dropout" || !IsBuiltIn(op.type) || op.Reads().size() != 1) return false;
  const Names& mask = op.Output("Mask");
  const Names results = e.scan.Results();
  const auto reads_mask = [&](const OpDesc& other) {
    return AccessOf(e.program, other).reads.contains(mask[0]);
  };
  return mask.empty() || (e.IsLocal(mask[0]) && std::ranges::none_of(e.step(), reads_mask) &&
                          std::ranges::count(results, mask[0]) == 0);
}

bool Upscales(const OpDesc& op) {
  return AttrOf(op, "dropout_implementation", std::string()) == "upscale_in_train";
}

// Random numbers are drawn in order, so either all of a step's draws move or none.
bool CanDrawAhead(const ScanEditor& e) {
  bool can = e.scan.flat;
  ForEachOp(e.program, e.body, [&](int block, const OpDesc& op) {
    if (!Instantiate(op)->IsRandom()) return;
    can = can && block == e.body && IsPlainDropout(e, op) && e.IsFlat(op.Reads()[0]) &&
          e.ShapeOf(op.Reads()[0]).dims().With(0, 1).Product() != kUnknown;
  });
  return can;
}

void DrawAhead(ScanEditor& e) {
  const bool ahead = CanDrawAhead(e);
  Names masks;
  std::vector<double> chances;
  std::vector<double> factors;
  for (OpDesc& op : e.step()) {
    if (!IsPlainDropout(e, op)) continue;
    const double chance = AttrOf(op, "dropout_prob", 0.5);
    const std::vector<Slot> result = {{"Out", op.Output("Out")}};
    const std::string x = op.Reads()[0];
    if (AttrOf(op, "is_test", false)) {
      op = {"scale", {{"X", {x}}}, result, {{"scale", Upscales(op) ? 1 : 1 - chance}},
            {},      op.origin};
    } else if (ahead && Instantiate(op)->IsRandom()) {
      const Scan::Port mask = {masks.emplace_back(e.NewOuter("mask")), e.NewInner("mask")};
      e.Declare(mask.inner, e.ShapeOf(x));
      e.Declare(mask.outer, e.ShapeOf(x));
      e.scan.inputs.push_back(mask);
      chances.push_back(chance);
      factors.push_back(Upscales(op) && chance < 1 ? 1 / (1 - chance) : 1);
      op = {"elementwise_mul", {{"X", {x}}, {"Y", {mask.inner}}}, result, {}, {}, op.origin};
    }
  }
  if (masks.empty()) return;
  e.before.push_back({"@step_masks",
                      {{"Like", {e.scan.like}}, {"RankTable", {e.scan.table}}},
                      {{"Out", masks}},
                      {{"chances", chances}, {"factors", factors}, {"reverse", e.scan.reverse}},
                      {},
                      e.scan.origin});
}

}  // namespace

void DrawMasksAhead(Loops& loops) { EditScans(loops, DrawAhead); }

}  // namespace lodflow
