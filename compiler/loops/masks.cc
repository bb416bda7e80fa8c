// Dropout is a product with a random mask. The masks of all steps are drawn before the scan, and
// the step is left with an elementwise product, which a cell can do.
#include <algorithm>

#include "compiler/analysis/properties.h"
#include "compiler/loops/scan_editor.h"

namespace lodflow {
namespace {

bool IsPlainDropout(const ScanEditor& e, const OpDesc& op) {
  if (op.type != "dropout" || op.Reads().size() != 1) return false;
  const Names& mask = op.Output("Mask");
  const Names results = e.scan.Results();
  const auto reads_mask = [&](const OpDesc& other) {
    return AccessOf(e.program, other).reads.contains(mask[0]);
  };
  return mask.empty() || (e.IsLocal(mask[0]) && std::ranges::none_of(e.step(), reads_mask) &&
                          std::ranges::count(results, mask[0]) == 0);
}

double ChanceOf(const OpDesc& op) { return AttrOf<double>(op, "dropout_prob"); }

bool Upscales(const OpDesc& op) {
  return AttrOf<std::string>(op, "dropout_implementation") == "upscale_in_train";
}

bool HasKnownRows(const ScanEditor& e, const std::string& name) {
  return e.scan.flat && e.IsFlat(name) && e.ShapeOf(name).dims().With(0, 1).Product() != kUnknown;
}

// Random numbers are drawn in order, so either all of a step's draws move or none.
bool CanDrawAhead(const ScanEditor& e) {
  bool can = true;
  ForEachOp(e.program, e.body, [&](int block, const OpDesc& op) {
    if (!Instantiate(op)->IsRandom()) return;
    can = can && block == e.body && IsPlainDropout(e, op) && HasKnownRows(e, op.Reads()[0]);
  });
  return can;
}

// Turns these dropouts into products with masks that one operator draws, with `attrs`.
void DrawTogether(ScanEditor& e, const std::vector<OpDesc*>& dropouts, OpDesc::Attributes attrs) {
  Names masks;
  std::vector<double> chances;
  std::vector<double> factors;
  for (OpDesc* op : dropouts) {
    const double chance = chances.emplace_back(ChanceOf(*op));
    factors.push_back(Upscales(*op) && chance < 1 ? 1 / (1 - chance) : 1);
    const Scan::Port mask = {masks.emplace_back(e.NewOuter("mask")), e.NewInner("mask")};
    e.Declare(mask.inner, e.ShapeOf(op->Reads()[0]));
    e.Declare(mask.outer, e.ShapeOf(op->Reads()[0]));
    e.scan.inputs.push_back(mask);
    *op = {BuiltInType("elementwise_mul"),
           {{"X", op->Reads()}, {"Y", {mask.inner}}},
           {{"Out", op->Output("Out")}},
           {},
           op->origin};
  }
  attrs.insert(attrs.end(),
               {{"chances", chances}, {"factors", factors}, {"reverse", e.scan.reverse}});
  e.before.push_back({"@step_masks",
                      {{"Like", {e.scan.like}}, {"RankTable", {e.scan.table}}},
                      {{"Out", masks}},
                      std::move(attrs),
                      e.scan.origin});
}

void DrawAhead(ScanEditor& e) {
  std::vector<OpDesc*> random;
  for (OpDesc& op : e.step()) {
    if (!IsPlainDropout(e, op)) continue;
    if (AttrOf<bool>(op, "is_test")) {
      const double factor = Upscales(op) ? 1 : 1 - ChanceOf(op);
      op = {BuiltInType("scale"),
            {{"X", op.Reads()}},
            {{"Out", op.Output("Out")}},
            {{"scale", factor}},
            op.origin};
    } else if (Instantiate(op)->IsRandom()) {
      random.push_back(&op);
    } else if (HasKnownRows(e, op.Reads()[0])) {
      DrawTogether(e, {&op}, {{"fix_seed", true}, {"seed", AttrOf<int64_t>(op, "seed")}});
    }
  }
  if (!random.empty() && CanDrawAhead(e)) DrawTogether(e, random, {});
}

}  // namespace

void DrawMasksAhead(Loops& loops) { EditScans(loops, DrawAhead); }

}  // namespace lodflow
