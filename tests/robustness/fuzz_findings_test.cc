// What the targets of tests/fuzz have found, each with the others of its kind.
#include "tests/support/both_paths.h"
#include "tests/support/gradients.h"
#include "tests/support/script.h"

namespace lodflow::test {
namespace {

class FuzzFinding : public OnEachPlace {
 protected:
  static LoDTensor Y(const std::string& script, const Batch& feeds = {}) {
    return Model(Script(script, feeds), {.place = place()}).Predict({"y"})(feeds)["y"];
  }

  static void ExpectBothPathsGive(const ProgramDesc& program, const Batch& feeds,
                                  const LoDTensor& y) {
    for (const bool optimize : {false, true}) {
      const Model model(program, {.place = place(), .optimize = optimize});
      EXPECT_TENSOR(model.Predict({"y"})(feeds)["y"], y) << "optimize is " << optimize;
    }
  }
};
ON_EACH_PLACE(FuzzFinding);

TEST_P(FuzzFinding, AConstantMustFitAnIntegerType) {
  const Batch feeds = {{"x", Dense("[1]", kInt32)}, {"nan", Dense("[NaN]")}};
  EXPECT_ERROR(Y("y = increment(x, step=3e9)", feeds), "3000000000 does not fit in int32");
  EXPECT_ERROR(Y("y = pad(x, paddings=[1 0], pad_value=-3e9)", feeds), "does not fit in int32");
  EXPECT_ERROR(Y("y = scale(x, scale=1e19)", feeds), "does not fit in int32");
  EXPECT_ERROR(Y("y = scale(x, bias=2147483648)", feeds), "does not fit in int32");
  EXPECT_ERROR(Y("y = scale(x, ScaleTensor=nan)", feeds), "nan does not fit in int32");
  EXPECT_ERROR(
      Y("y = sequence_pool(x, pooltype=LAST, pad_value=3e9)", {{"x", Seqs("[[]]", kInt32)}}),
      "does not fit in int32");
  EXPECT_ERROR(Y("y = assign_value(shape=[1], dtype=21, int32_values=[300])"),
               "300 does not fit in int8");
  EXPECT_TENSOR(Y("y = scale(x, scale=-2147483648.5, bias=2147483647.5)", feeds),
                Dense("[-1]", kInt32));
}

TEST_P(FuzzFinding, ACastBeyondAnIntegerTypeGivesItsLowestValue) {
  for (const DataType real : {DataType::kBFloat16, kFloat32, kFloat64}) {
    const Batch feeds = {{"x", Dense("[NaN, Infinity, -1e30, -2.5]", real)}};
    EXPECT_TENSOR(Y("y = cast(x, out_dtype=2)", feeds),
                  Dense("[-2147483648, -2147483648, -2147483648, -2]", kInt32));
    EXPECT_TENSOR(
        Y("y = cast(x, out_dtype=3)", feeds),
        Dense(Format("[{0}, {0}, {0}, -2]", std::numeric_limits<int64_t>::min()), kInt64));
    EXPECT_TENSOR(Y("y = cast(x, out_dtype=20)", feeds), Dense("[0, 0, 0, 254]", DataType::kUInt8));
  }
}

TEST_P(FuzzFinding, AnEmptyTensorHasNoAxisBeyondAllMemory) {
  EXPECT_ERROR(Noise({0, int64_t{1} << 55}, 0), "is empty, but", "LODFLOW_MAX_MEMORY_BYTES");
  EXPECT_ERROR(Y("x = fill_constant(shape=[0 1e16]); y = softmax(x, axis=0)"), "is empty, but");
  EXPECT_ERROR(Y("v = reshape(x, shape=[0 1e16]); y = softmax(v, axis=0)", {{"x", Column("[]")}}),
               "is empty, but");
  EXPECT_EQ(Y("y = fill_constant(shape=[0 1e6])").dims(), Dims({0, 1000000}));
}

TEST_P(FuzzFinding, TheGradientOfAReplacedInputHasTheInputsShape) {
  const Batch feeds = {{"a", Dense("[5]")},
                       {"b", Column("[7, 8]")},
                       {"x", Dense("[1, 2, 3]")},
                       {"mask", Dense("[1]", kInt64)}};
  const Model model(Script("[a b] = select_output(x, mask); y = elementwise_mul(a, b)", feeds),
                    {.place = place()});
  Batch gradients = model.Differentiate("y", {"a@GRAD", "b@GRAD"})(feeds);
  EXPECT_TENSOR(gradients["a@GRAD"], Dense("[6]"));
  EXPECT_TENSOR(gradients["b@GRAD"], Column("[0, 0]"));

  const Model overwriting(Script("param b; b = scale(x); y = sum([b x])", feeds),
                          {.place = place()});
  EXPECT_TENSOR(overwriting.Differentiate("y", {"b@GRAD"})(feeds)["b@GRAD"], Column("[0, 0]"));
}

TEST_P(FuzzFinding, WhatRegroupsTheRowsOfAStepStaysInTheLoop) {
  const Batch feeds = {{"x", Seqs("[[[[1, 3], [5, 9]], [[2, 6], [0, 0]]]]")},
                       {"h0", Column("[0]")}};
  const auto step = [&](const std::string& statement) {
    return Script(Rnn(statement + "; next = assign(h)"), feeds);
  };
  ExpectBothPathsGive(step("Y=normal, Mean=out = layer_norm(xt, begin_norm_axis=2)"), feeds,
                      LoDTensor::FromValues<double>({2, 4}, {2}, {{0, 2}}));
  ExpectBothPathsGive(step("out = slice(xt, axes=[1], starts=[1], ends=[2], decrease_axis=[0])"),
                      feeds, Seqs("[[[5, 9], [0, 0]]]"));
}

TEST_P(FuzzFinding, ABlockThatNothingRunsMayHoldAnything) {
  const Batch feeds = {{"x", Dense("[2]")}};
  for (const int sub_block : {1, 99, -1}) {
    ProgramDesc program = Script("y = square(x)", feeds);
    program.blocks.emplace_back().ops = {
        {"while", {}, {}, {{"sub_block", Attribute::Block(sub_block)}}},
        {"while_grad", {}, {}, {{"sub_block", Attribute::Block(sub_block)}}},
        {"elementwise_add", {{"X", {"x"}}}}};
    ExpectBothPathsGive(program, feeds, Dense("[4]"));
    ExpectBothPathsAgree(program, feeds, {"x"}, place(), 0);
  }
}

TEST_P(FuzzFinding, AProgramOfFluidsStaysOneWhenItsLoopIsCompiled) {
  const Batch feeds = {{"x", Seqs("[[1, 2]]")}, {"h0", Column("[0]")}};
  ProgramDesc program = Script(Rnn(kDoubling), feeds);
  program.blocks[0].FindVar("h0")->lod_level = 1;
  // The compiler drops this operator.
  std::ranges::find(program.blocks[0].ops, "less_than", &OpDesc::type)->SetAttr("op_role", 0);
  ExpectBothPathsGive(program, feeds, Seqs("[[1, 4]]"));
}

TEST_P(FuzzFinding, AProgramOfFluidsStaysOneWhenItsOperatorsAreMerged) {
  const Batch feeds = {{"x", Column("[2]")}, {"w", Column("[3]")}, {"b", Dense("[3]")}};
  for (const char* script :
       {"p = mul(x, w); q = mul(x, x, op_role=0); y = sum([p q x x x])",
        "p = mul(w, w); q = elementwise_add(p, b, op_role=0); y = sum([q x x])",
        "p = square(x, op_role=0); y = square(p)"}) {
    ProgramDesc program = Script(script, feeds);
    program.blocks[0].FindVar("x")->lod_level = 1;
    ExpectBothPathsGive(program, feeds, Column("[16]"));
  }
}

TEST_P(FuzzFinding, AStepMayLeaveOutAnInputThatMayBeUnset) {
  const Batch feeds = {{"x", Seqs("[[1, 2]]")}, {"h0", Column("[0]")}};
  ProgramDesc program = Script(Rnn(R"(e = exp(xt); e@GRAD = read_from_array(X=xs, I=t);
    d = tanh_grad(Out=e, Out@GRAD=e@GRAD); out = elementwise_add(xt, d); next = assign(h))"),
                               feeds);
  std::ranges::find(program.blocks[1].ops, Names{"e@GRAD"}, &OpDesc::Writes)
      ->SetInput("X", {std::string(kEmptyName)});
  ExpectBothPathsGive(program, feeds, Seqs("[[1, 2]]"));
}

TEST_P(FuzzFinding, AnOptionalInputWithTheEmptyNameIsAbsent) {
  const Batch feeds = {{"x", Seqs("[[1, 2]]")}, {"h0", Column("[0]")}};
  const Names scripts = {"y = scale(x, ScaleTensor=_, scale=1)",
                         "y = concat(x, AxisTensor=_, axis=1)", "y = assign(x); y = assign(X=_)",
                         Rnn("out = scale(xt, ScaleTensor=_); next = assign(h)"),
                         Rnn(R"(e = exp(xt); e@GRAD = assign(X=_);
    d = tanh_grad(Out=e, Out@GRAD=e@GRAD); out = elementwise_add(xt, d); next = assign(h))")};
  for (const std::string& script : scripts) {
    SCOPED_TRACE(script);
    ExpectBothPathsGive(Script(script, feeds), feeds, Seqs("[[1, 2]]"));
  }
}

TEST_P(FuzzFinding, AnUnsetGradientIsZeroInACompiledLoop) {
  const Batch feeds = {{"x", Seqs("[[1, 2]]")}, {"h0", Column("[0]")}};
  ProgramDesc program = Script(Rnn(R"(e = exp(xt); e@GRAD = unset();
    d = tanh_grad(Out=e, Out@GRAD=e@GRAD); out = elementwise_add(xt, d); next = assign(h))"),
                               feeds);
  ExpectBothPathsGive(program, feeds, Seqs("[[1, 2]]"));
}

TEST_P(FuzzFinding, AStepThatReadsItsOwnVariableTooEarlyStaysPlain) {
  const Batch feeds = {{"x", Seqs("[[1, 2]]")}, {"h0", Column("[0]")}};
  ExpectBothPathsGive(Script(Rnn(R"(e = exp(xt); d = tanh_grad(Out=e, Out@GRAD=e@GRAD)
    e@GRAD = fill_any_like(e, value=1); out = elementwise_add(xt, d); next = assign(h))"),
                             feeds),
                      feeds, Seqs("[[1, 2]]"));
  for (const char* cycle : {"i = increment(i)", "i = assign(i)", "j = assign(i); i = assign(j)"}) {
    ProgramDesc program =
        Script(Rnn(Format("{}; out = read_from_array(X=xs, I=i); next = assign(h)", cycle)), feeds);
    program.blocks[1].AddVar({.name = "i", .kind = VarDesc::Kind::kTensor, .dtype = kInt64});
    for (const bool optimize : {false, true}) {
      EXPECT_ERROR(Model(program, {.place = place(), .optimize = optimize}).Predict({"y"})(feeds),
                   "'i'");
    }
  }
}

TEST_P(FuzzFinding, InferenceForeseesTheLoDOfAStepsValue) {
  const Batch feeds = {
      {"x", Seqs("[[1, 2]]")},
      {"h0", Column("[0]")},
      {"none", Column("[]")},
      {"nested", LoDTensor::FromValues<double>({3, -4}, {2, 1}, {{0, 2}, {0, 1, 2}})}};
  const auto loop = [&](const char* copy) {
    return Script(Rnn(Format(R"(all = lod_tensor_to_array(nested, table)
      words = read_from_array(X=all, I=t); copy = {}; out = relu(copy); next = assign(h))",
                             copy)),
                  feeds);
  };
  ExpectBothPathsGive(loop("sum([none words])"), feeds, Seqs("[[3, 0]]"));
  ExpectBothPathsGive(loop("get_tensor_from_selected_rows(words)"), feeds,
                      LoDTensor::FromValues<double>({3, 0}, {2, 1}, {{0, 2}, {0, 1, 2}}));
}

TEST_P(FuzzFinding, AWrittenEntryNeedNotBeLikeItsAbstractValue) {
  const Batch feeds = {
      {"x", Seqs("[[[1, 2], [3, 4]]]")}, {"h0", Dense("[[5, 6]]")}, {"like", Dense("[0, 0, 0]")}};
  const char* step = R"(entry = read_from_array(X=xs, I=t, X_W=like); next = assign(entry)
    out = reduce_sum(entry, dim=[1], keep_dim=true))";
  ExpectBothPathsGive(Script(Rnn(step), feeds), feeds, Seqs("[[3, 7]]"));
}

TEST_P(FuzzFinding, ACompiledLoopMayReplaceAFeedOfAnotherShape) {
  const Batch feeds = {{"x", Seqs("[[1, 2]]")},
                       {"h0", Column("[0]")},
                       {"y", Dense("[7]")},
                       {"yes", Dense("[true]", DataType::kBool)}};
  const std::string script = Format(R"(old = exp(y)
    conditional_block(Cond=yes, is_scalar_condition=true) {{ {} }}
    z = elementwise_min(y, old))",
                                    Rnn(kDoubling));
  const Model model(Script(script, feeds), {.place = place()});
  EXPECT_TENSOR(model.Predict({"z"})(feeds)["z"], Seqs("[[1, 4]]"));
}

TEST_P(FuzzFinding, AStepMayBroadcastARowThatChanges) {
  const Batch feeds = {
      {"x", Seqs("[[1, 2], [3]]")}, {"h0", Column("[0, 0]")}, {"s", Column("[1]")}};
  const char* step = "s = scale(s, scale=2); out = elementwise_mul(xt, s); next = assign(h)";
  ExpectBothPathsGive(Script(Rnn(step), feeds), feeds, Seqs("[[2, 8], [6]]"));
}

TEST_P(FuzzFinding, AStepMayDropOutOfWhatHasRowsOfItsOwn) {
  const Batch feeds = {
      {"x", Seqs("[[1, 2], [3]]")}, {"h0", Column("[0, 0]")}, {"w", Column("[1, 2, 3]")}};
  const char* step = R"(v = square(w); some = dropout(v, fix_seed=true, seed=1)
    total = reduce_sum(some, reduce_all=true); out = elementwise_mul(xt, total); next = assign(h))";
  ExpectBothPathsAgree(Script(Rnn(step), feeds), feeds, {"x", "w"}, place(), 0);
}

TEST_P(FuzzFinding, AFrozenBatchNormLeavesAStepsStatisticsAlone) {
  const Batch feeds = {{"x", Seqs("[[1, 2]]")}, {"h0", Column("[0]")}, {"one", Dense("[1]")}};
  const std::string step = R"(mean = scale(one, scale=3)
    normal, mean = batch_norm(xt, one, one, mean, one, epsilon=0, is_test=true)
    out = elementwise_mul(normal, mean); next = assign(h))";
  ExpectBothPathsGive(Script(Rnn(step), feeds), feeds, Seqs("[[-3, 0]]"));
}

TEST_P(FuzzFinding, ALookupThatReplacesTheAxisOfRowsStaysInTheLoop) {
  const Batch feeds = {{"x", LoDTensor::FromValues<int64_t>({1}, {1}, {{0, 1}})},
                       {"h0", Column("[0]")},
                       {"w", Dense("[[1, 2], [3, 4]]")}};
  const char* step = R"(row = lookup_table(W=w, Ids=xt); total = reduce_sum(row, reduce_all=true)
    out = elementwise_add(h, total); next = assign(out))";
  ExpectBothPathsGive(Script(Rnn(step), feeds), feeds, Seqs("[[7]]"));
}

TEST_P(FuzzFinding, AVariableHoldsOneKindOfValue) {
  const Batch feeds = {{"x", Seqs("[[1, 2]]")}, {"h0", Column("[0]")}};
  const auto expect_error = [&](const std::string& script, const char* name) {
    EXPECT_ERROR(Y(script, feeds), name, "a variable holds one kind of value");
  };
  expect_error(Rnn("steps = sum([h xt]); next = exp(steps); out = exp(next)"), "'steps'");
  expect_error(Rnn(kDoubling) + "steps = exp(y)", "'steps'");
  expect_error(Rnn("next = exp(h); out = exp(next); h = assign(table)"), "'h'");
  expect_error(Rnn("next = exp(h); out = exp(next); h = assign(xs)"), "'h'");
}

TEST_P(FuzzFinding, WhatALoopReadsMayTakeSeveralTypesOrRanks) {
  const Batch feeds = {{"x", Seqs("[[1, 2]]")}, {"h0", Column("[0]")}, {"w", Dense("[3]")}};
  const auto expect = [&](const std::string& script, const char* y) {
    SCOPED_TRACE(script);
    ExpectBothPathsGive(Script(script, feeds), feeds, Seqs(y));
  };
  expect(Rnn("next = sum([h xt]); out = assign(m)") + "t = scale(y); y = scale(t)", "[[0, 1]]");
  expect(Rnn("out = elementwise_mul(xt, w); next = sum([h out])") +
             "w = reshape(y, shape=[-1 1 1]); y = reshape(w, shape=[-1 1]); y = lod_reset(y, x)",
         "[[3, 6]]");
  expect(Rnn(R"(e = relu(xt); e@GRAD = read_from_array(X=xs, I=t)
    out = relu_grad(Out=e, Out@GRAD=e@GRAD); e@GRAD = reshape(e@GRAD, shape=[-1 1 1])
    next = assign(h))"),
         "[[1, 2]]");
}

TEST_P(FuzzFinding, AStateMayChangeItsWidth) {
  const Batch feeds = {{"x", Seqs("[[[1, 2], [3, 4]]]")}, {"h0", Dense("[[10, 20]]")}};
  const char* step = "out = elementwise_add(xt, h); next = reduce_sum(h, dim=[1], keep_dim=true)";
  ExpectBothPathsGive(Script(Rnn(step), feeds), feeds, Seqs("[[[11, 22], [33, 34]]]"));
}

TEST_P(FuzzFinding, TwoBlocksMayKeepTheirStepsInOneVariable) {
  const Batch feeds = {{"x", Dense("[2]")}, {"zero", Dense("[0]")}};
  const std::string branch = "steps = conditional_block(Cond=yes, is_scalar_condition=true)";
  for (const char* form : {"{0} {{ y = square(y) }}; {0} {{ y = square(y) }}",
                           "{0} {{ y = square(y); {0} {{ y = square(y) }} }}"}) {
    const Model model(
        Script("y = assign(x); yes = less_than(zero, x); " + Format(form, branch), feeds),
        {.place = place()});
    EXPECT_TENSOR(model.Differentiate("y", {"x@GRAD"})(feeds)["x@GRAD"], Dense("[32]")) << form;
  }
}

}  // namespace
}  // namespace lodflow::test
