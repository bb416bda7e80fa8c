#include "compiler/passes/defer_weight_gradients.h"

#include <algorithm>

#include "compiler/analysis/properties.h"
#include "framework/analysis/blocks.h"
#include "framework/gradient.h"

namespace lodflow {
namespace {

// Whether the weight is the same in every step. Then its gradient is only added to, in any order.
bool IsConstantIn(const ProgramDesc& program, int body, const std::string& weight) {
  return program.blocks[body].FindVar(weight) == nullptr &&
         !AccessOfBlock(program, body).writes.contains(weight);
}

// Rewrites the gradient block of a loop in `outer`, and returns what is to follow the loop.
Ops Defer(ProgramDesc& program, BlockDesc& outer, BlockDesc& gradient) {
  Ops after;
  Ops& ops = gradient.ops;
  for (auto op = ops.begin(); op != ops.end(); ++op) {
    if (op->type != "mul_grad" || op->Output("Y@GRAD").size() != 1) continue;
    const std::string weight = op->Input("Y")[0];
    const std::string part = op->Output("Y@GRAD")[0];
    const std::string total = GradientName(weight);
    const auto addition = std::find_if(op, ops.end(), [&](const OpDesc& later) {
      return later.type == BuiltInType("sum") && later.Reads() == Names{total, part};
    });
    if (addition == ops.end() || !IsConstantIn(program, gradient.forward, weight)) continue;
    ops.erase(addition);

    const std::string factors = outer.AddVar({part + "@FACTORS"}).name;
    const std::string product = outer.AddVar({part + "@PRODUCT"}).name;
    after.push_back({"@multiply_factors",
                     {{"Y", {weight}}, {"Factors", {factors}}},
                     {{"Y@GRAD", {product}}},
                     op->attrs,
                     op->origin});
    after.push_back(SumOp({total, product}, total));
    OpDesc collect = {"@collect_factors",
                      {{"X", op->Input("X")}, {"Out@GRAD", op->Input("Out@GRAD")}},
                      {{"Factors", {factors}}}};
    collect.origin = op->origin;
    op->SetOutput("Y@GRAD", {});
    op = ops.insert(op, collect) + 1;
  }
  return after;
}

// An embedding's gradient may be sparse, and then a step adds only to a few rows.
bool HasDenseGradient(const ProgramDesc& program, int body, const std::string& name) {
  bool dense = true;
  ForEachOp(program, body,
            [&](int /*block*/, const OpDesc& op) { dense &= SparseInputOf(op) != name; });
  const VarDesc* var = FindVar(program, body, name);
  return dense && var != nullptr && var->kind == VarDesc::Kind::kTensor;
}

// As Defer, for the other gradients that each step adds to.
Ops SumPairwise(ProgramDesc& program, BlockDesc& outer, BlockDesc& gradient) {
  Ops after;
  for (OpDesc& op : gradient.ops) {
    const Names terms = op.Reads();
    if (op.type != BuiltInType("sum") || terms.size() != 2 || op.Writes() != Names{terms[0]})
      continue;
    const std::string& total = terms[0];
    const std::optional<std::string> name = ForwardName(total);
    if (!name || total != GradientName(*name) || !IsConstantIn(program, gradient.forward, *name) ||
        !HasDenseGradient(program, gradient.forward, *name)) {
      continue;
    }
    const std::string stem = Format("{}@{}.{}", total, gradient.forward, after.size());
    const std::string partial = outer.AddVar({stem + "@PARTIAL"}).name;
    const std::string sum = outer.AddVar({stem + "@SUM"}).name;
    after.push_back({"@finish_sum", {{"Partial", {partial}}}, {{"Out", {sum}}}});
    after.push_back(SumOp({total, sum}, total));
    op = {"@add_term", {{"X", {terms[1]}}}, {{"Partial", {partial}}}, {}, op.origin};
  }
  return after;
}

}  // namespace

void DeferWeightGradients(ProgramDesc& program) {
  for (BlockDesc& block : program.blocks) {
    for (auto op = block.ops.begin(); op != block.ops.end(); ++op) {
      if (op->type != "while_grad") continue;
      BlockDesc& gradient = program.blocks[*op->SubBlock()];
      Ops after = Defer(program, block, gradient);
      std::ranges::move(SumPairwise(program, block, gradient), std::back_inserter(after));
      op = block.ops.insert(op + 1, after.begin(), after.end()) - 1;
    }
  }
}

}  // namespace lodflow
