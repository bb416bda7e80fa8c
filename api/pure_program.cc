#include "api/pure_program.h"

#include "framework/analysis/blocks.h"
#include "framework/analysis/inference.h"
#include "framework/autodiff/backward.h"
#include "framework/registry.h"

namespace lodflow {

ProgramDesc PureProgram(ProgramDesc program) {
  RemoveBackward(program);
  ForEachOp(program, 0, [&](int block, const OpDesc& op) {
    if (op.IsFeedOrFetch()) return;
    LODFLOW_CHECK(!Instantiate(op)->IsRandom(),
                  "{} draws random numbers, so the program cannot be run again for its gradient",
                  op.Where());
    for (const std::string& name : op.Writes()) {
      LODFLOW_CHECK(!FindVar(program, block, name)->IsParameter(),
                    "{} changes the parameter '{}', so the program cannot be run again for its "
                    "gradient",
                    op.Where(), name);
    }
  });
  for (const VarDesc& parameter : program.Parameters()) {
    VarDesc* var = program.blocks[0].FindVar(parameter.name);
    LODFLOW_CHECK(var != nullptr, "the parameter '{}' is not declared in block 0", parameter.name);
    var->persistable = false;
  }
  return program;
}

std::string CotangentName(std::string_view fetch) { return Format("{}@COTANGENT", fetch); }

std::string AppendPullback(ProgramDesc& program) {
  ShapeInference inference(program);
  inference.InferBlock(0);
  BlockDesc& block = program.blocks[0];
  const auto append = [&](const std::string& type, std::vector<Slot> inputs,
                          OpDesc::Attributes attrs = {}) {
    std::string out = Format("@PULLBACK@{}", block.ops.size());
    block.ops.push_back({type, std::move(inputs), {{"Out", {out}}}, std::move(attrs)});
    return out;
  };
  Names terms;
  for (const std::string& fetch : program.Fetches()) {
    const auto& like = inference.Current(0, fetch).Get<LoDTensor>();
    const std::string cotangent = CotangentName(fetch);
    if (!IsFloat(like.dtype()) || block.FindVar(cotangent) != nullptr) continue;
    block.AddVar({cotangent, VarDesc::Kind::kTensor, like.dtype(), like.dims()});
    const std::string product = append("elementwise_mul", {{"X", {fetch}}, {"Y", {cotangent}}});
    const std::string total = append("reduce_sum", {{"X", {product}}}, {{"reduce_all", true}});
    terms.push_back(append("cast", {{"X", {total}}}, {{"out_dtype", DataType::kFloat64}}));
  }
  LODFLOW_CHECK(!terms.empty(), "the program has no floating output to differentiate");
  return append("sum", {{"X", terms}});
}

}  // namespace lodflow
