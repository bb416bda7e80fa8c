#include "framework/analysis/verify.h"

#include "framework/analysis/blocks.h"
#include "framework/io/program_io.h"
#include "tests/support/environment.h"
#include "tests/support/script.h"
#include "tests/support/tensors.h"

namespace lodflow::test {
namespace {

using testing::ElementsAre;

ProgramDesc Unverified(const std::string& script) {
  return Script(
      script,
      {{"x", Seqs("[[[1, 2]]]")}, {"h0", Dense("[[1, 2]]")}, {"yes", Dense("[true]", kBool)}});
}

ProgramDesc Verified(ProgramDesc program) {
  Verify(program);
  return program;
}

ProgramDesc Verified(const std::string& script) { return Verified(Unverified(script)); }

TEST(Verify, ListsAllUnknownOperators) {
  EXPECT_ERROR(Verified("Out=y = warp(X=x); while(yes) { Out=z = blend(X=x) }"), "blend, warp");
}

TEST(Verify, FindsMistakesInSlotsAndAttributes) {
  EXPECT_ERROR(Verified("y = mul(x)"), "block 0, operator 0 (mul)", "input Y is missing");
  EXPECT_ERROR(Verified("tanh(x)"), "output Out is missing");
  EXPECT_ERROR(Verified("y = tanh([x x])"), "takes one variable, not 2");
  EXPECT_ERROR(Verified("y = scale(x, BiasTensor=x)"), "there is no input BiasTensor");
  EXPECT_ERROR(Verified("y = sum(X=x, X=x)"), "input X is given twice");
  EXPECT_ERROR(Verified("y = fill_constant()"), "attribute shape is missing");
  EXPECT_ERROR(Verified("y = softmax(x, axis=0.5)"), "attribute axis", "whole number");
  EXPECT_ERROR(Verified("y = sequence_pool(x, pooltype=MEDIAN)"), "'MEDIAN'", "AVERAGE, SUM");
  EXPECT_ERROR(Verified("y = tanh(typo)"), "'typo'", "no earlier operator writes");
}

TEST(Verify, ToleratesWhatFluidAdds) {
  const ProgramDesc program =
      Verified("y = scale(x, ScaleTensor=[], use_mkldnn=false, bias_after_scale=1)");
  EXPECT_EQ(program.blocks[0].FindVar("y")->lod_level, 1);
}

TEST(Verify, TakesFluidsLoDLevelsAsHints) {
  const Batch plain = {{"x", Column("[1, 2, 3]")}};
  const std::string script = "e = scale(x, scale=2{}); y = sequence_pool(e, pooltype=SUM)";
  EXPECT_ERROR(Verified(Script(Format(script, ""), plain)), "sequence_pool", "no LoD");
  const Function run = Model(Script(Format(script, ", op_role=0"), plain)).Predict({"y"});
  EXPECT_TENSOR(run({{"x", Seqs("[[1], [2, 3]]")}})["y"], Column("[2, 10]"));
  EXPECT_ERROR(run(plain), "sequence_pool", "no LoD");

  // This holds even if a pass replaces all of Fluid's operators.
  Batch feeds = {*plain.begin(), {"w", Dense("[[2]]")}, {"b", Dense("[1]")}};
  const Model layer(Script(
      "p = mul(x, w, op_role=0); y = elementwise_add(p, b, op_role=0); param w; param b", feeds));
  feeds["x"] = Seqs("[[1], [2, 3]]");
  EXPECT_TENSOR(layer.Predict({"y"})(feeds)["y"], Seqs("[[3], [5, 7]]"));
}

TEST(Verify, FindsShapesThatCannotFit) {
  EXPECT_ERROR(Verified("w = fill_constant(shape=[3, 4], dtype=6); y = mul(x, w)"),
               "operator 1 (mul)", "2 columns but Y has 3 rows",
               "X 'x' is float64 [-1, 2], lod_level 1");
  EXPECT_ERROR(Verified("w = fill_constant(shape=[3], dtype=6); y = elementwise_add(x, w)"),
               "do not broadcast");
  EXPECT_ERROR(Verified("[a b] = split(x, axis=1, sections=[1, 2])"), "do not add up to 2");
  EXPECT_ERROR(Verified("y = fill_constant(shape=[-1, 2])"), "negative size");
  EXPECT_ERROR(
      Verified("y = fill_constant(shape=[2000000000, 2000000000, 2000000000]); z = exp(y)"),
      "block 0, operator 0 (fill_constant)", "too large");
  EXPECT_ERROR(Verified("while(x) { y = tanh(x) }"), "must be bool");
}

TEST(Verify, RefusesBlocksThatAreNoTree) {
  for (const auto& [block, message] :
       std::map<int, std::string>{{0, "already in use"}, {5, "there is no block 5"}}) {
    ProgramDesc program = Unverified("while(yes) { yes = logical_not(yes) }");
    program.blocks[0].ops[0].SetAttr("sub_block", Attribute::Block(block));
    EXPECT_THAT(ErrorOf([&] { Verify(program); }), testing::HasSubstr(message));
  }
}

TEST(Verify, RefusesBlocksThatRunEachOther) {
  ProgramDesc program =
      Unverified("while(yes) { while(yes) { while(yes) { yes = assign(yes) } } }");
  program.blocks[2].ops[0].SetAttr("sub_block", Attribute::Block(1));
  program.file = "net.pbtxt";
  EXPECT_ERROR(Model{program}, "net.pbtxt: block 2, operator 0 (while): block 1 is already in use");
}

TEST(Verify, NamesTheFileBlockOperatorVariableAndRule) {
  ProgramDesc program = Unverified("while(yes) { a = exp(x); b = sum([a later]); later = exp(b) }");
  program.file = "net.pbtxt";
  EXPECT_ERROR(Model{program},
               "net.pbtxt: block 1, operator 1 (sum): input X reads 'later', which no earlier "
               "operator writes");
}

TEST(Verify, IgnoresWhatAnUnusedBlockClaims) {
  ProgramDesc program = Unverified("_ = while(yes) { yes = logical_not(yes) }");
  BlockDesc& unused = program.blocks.emplace_back();
  unused.parent = 2;
  unused.forward = 99;
  unused.AddVar({"z"});
  EXPECT_EQ(ToString(Model(program).Predict({"yes"})({{"yes", Dense("[true]", kBool)}})["yes"]),
            "[false]");
}

TEST(Verify, GivesFetchesAHolderAndAColumn) {
  ProgramDesc program = Unverified("");
  for (const char* name : {"x", "h0"}) program.blocks[0].ops.push_back({"fetch", {{"X", {name}}}});
  Verify(program);
  EXPECT_THAT(program.Fetches(), ElementsAre("x", "h0"));
  EXPECT_EQ(program.blocks[0].ops[1].FindAttr("col")->As<int>(), 1);
  EXPECT_EQ(program.blocks[0].FindVar("fetch")->kind, VarDesc::Kind::kFetchList);
  program.blocks[0].ops[0].SetAttr("col", 2);
  EXPECT_THAT(program.Fetches(), ElementsAre("h0", "x"));
}

TEST(Verify, FillsInWhatAPersonLeavesOut) {
  ProgramDesc written = Unverified(Rnn(kDoubling));
  written.blocks[0].ops[8].outputs.clear();
  const ProgramDesc program = ParseProgram(SerializeProgram(Verified(written)));
  const OpDesc& loop = program.blocks[0].ops[8];
  EXPECT_THAT(loop.Input("X"), ElementsAre("mem", "n", "t", "table", "xs"));
  EXPECT_THAT(loop.Output("Out"), ElementsAre("mem", "more", "t", "ys"));
  EXPECT_EQ(program.blocks[0].FindVar(loop.Output("StepScopes").at(0))->kind,
            VarDesc::Kind::kStepScopes);
  EXPECT_EQ(program.blocks[1].parent, 0);
  EXPECT_EQ(OwnerOf(program, 1, "h"), 1);
  EXPECT_EQ(OwnerOf(program, 1, "ys"), 0);
  EXPECT_EQ(program.blocks[0].FindVar("ys")->kind, VarDesc::Kind::kArray);
  EXPECT_EQ(program.blocks[0].FindVar("y")->dims, Dims({-1, 2}));
}

TEST(Verify, DoesNotTrustTheDeclarationsOfResults) {
  const Batch feeds = {{"x", Dense("[[1, 5]]")}};
  ProgramDesc program = Script("v, i = top_k(x); y = scale(i, bias=1)", feeds);
  for (const char* name : {"i", "y"})
    program.blocks[0].AddVar({name, VarDesc::Kind::kTensor, kFloat32, {7}, 2});
  EXPECT_TENSOR(Model(program).Predict({"y"})(feeds)["y"], Column("[2]", kInt64));
}

}  // namespace
}  // namespace lodflow::test
