// What each pass of the loop compiler leaves. published_cells_test.cc, random_steps_test.cc and
// loop_paths_test.cc compare their results with the plain path's.
#include "compiler/loops/loops.h"
#include "compiler/loops/scan.h"
#include "framework/analysis/blocks.h"
#include "framework/analysis/dead_code.h"
#include "framework/analysis/verify.h"
#include "framework/io/program_io.h"
#include "operators/recurrent/engine/cell_source.h"
#include "operators/recurrent/engine/generated_cell.h"
#include "tests/support/environment.h"
#include "tests/support/script.h"
#include "tests/support/tensors.h"

namespace lodflow::test {
namespace {

ProgramDesc ProgramOf(const std::string& script) {
  ProgramDesc program =
      Script(script + "; param w; param u; param v; param b", {{"x", Noise({3, 4}, 0, {{0, 1, 3}})},
                                                               {"s", Noise({3, 4}, 0, {{0, 1, 3}})},
                                                               {"h0", Noise({2, 4}, 0)},
                                                               {"w", Noise({4, 4}, 0)},
                                                               {"u", Noise({4, 8}, 0)},
                                                               {"v", Noise({8, 4}, 0)},
                                                               {"b", Noise({4}, 0)}});
  Verify(program);
  MakeNamesUnique(program);
  return program;
}

// The types of the operators, with each block in braces, less those that every scan has.
std::string Outline(const ProgramDesc& program, int block = 0) {
  Names types;
  for (const OpDesc& op : program.blocks[block].ops) {
    if (NameSet{"lod_rank_table", "reorder_lod_tensor_by_rank", "@yield"}.contains(op.type)) {
      continue;
    }
    const std::optional<int> sub = op.SubBlock();
    types.push_back(sub ? Format("{} {{{}}}", op.type, Outline(program, *sub)) : op.type);
  }
  return Join(types, " ");
}

ProgramDesc After(std::string_view pass, const std::string& script, const NameSet& kept = {"y"},
                  CellOptions cells = {}) {
  ProgramDesc program = ProgramOf(script);
  ProgramDesc last;
  CompileLoops(
      program, kept, {},
      [&](std::string_view name, const ProgramDesc& changed) {
        if (name == pass) last = changed;
      },
      cells);
  return last;
}

const OpDesc& Only(const ProgramDesc& program, std::string_view type) {
  return *std::ranges::find(program.blocks[0].ops, type, &OpDesc::type);
}

Scan OnlyScan(ProgramDesc program) { return Scan::Open(program, Only(program, "@scan")); }

const std::string kElman =
    "p = mul(h, w); q = elementwise_add(p, xt); next = tanh(q); out = assign(next)";

TEST(RemoveDeadOperators, LooksIntoLoops) {
  ProgramDesc program =
      ProgramOf(Rnn("e = exp(xt); next = tanh(h); out = relu(h)") + "; z = log(x)");
  RemoveDeadOperators(program, {"y"});
  EXPECT_THAT(Outline(program),
              testing::Not(testing::ContainsRegex("exp|log|lod_tensor_to_array")));
  EXPECT_THAT(Outline(program), testing::HasSubstr("shrink_rnn_memory tanh relu"));
  RemoveDeadOperators(program, {"n"});
  EXPECT_EQ(Outline(program), "max_sequence_len");
  EXPECT_EQ(program.blocks.size(), 1);
}

TEST(RaiseLoops, LeavesOnlyTheStep) {
  const ProgramDesc program = After("raise", Rnn(kElman));
  EXPECT_EQ(Outline(program), "@scan {mul elementwise_add tanh assign}");
  const Scan scan = OnlyScan(program);
  ASSERT_EQ(scan.inputs.size() * scan.states.size() * scan.outputs.size(), 1);
  EXPECT_EQ(Names({scan.inputs[0].outer, scan.states[0].initial, scan.states[0].old,
                   scan.states[0].next, scan.outputs[0].outer}),
            Names({"x", "ranked", "h", "next", "y"}));
}

TEST(RaiseLoops, MakesTheResultsOfTheStepRealUses) {
  ProgramDesc program = After("raise", Rnn("next = tanh(h); out = exp(h)"));
  EXPECT_EQ(program.blocks[1].ops.back().Reads(), Names({"next", "out"}));
  RemoveDeadOperators(program, {"y"});
  EXPECT_EQ(Outline(program), "@scan {tanh exp}");
  RemoveDeadOperators(program, {"table"});
  EXPECT_EQ(program.blocks.size(), 1);
}

TEST(RaiseLoops, FollowsDataAndNotOrder) {
  EXPECT_EQ(Outline(After("raise", R"(
      table = lod_rank_table(x); xs = lod_tensor_to_array(x, table); n = lod_array_length(xs)
      state = reorder_lod_tensor_by_rank(h0, table)
      i = fill_constant(shape=[1], dtype=3); go = greater_than(n, i)
      while(go) {
        now = assign(i); i = scale(i, bias=1); go = greater_than(n, i)
        state = shrink_rnn_memory(state, table, now); a = read_from_array(X=xs, I=now)
        a = elementwise_mul(a, state); state = tanh(a); ys = write_to_array(X=state, I=now)
      }
      y = array_to_lod_tensor(ys, table))")),
            "@scan {elementwise_mul tanh}");
}

TEST(RaiseLoops, KeepsWhatItDoesNotKnowInTheStep) {
  EXPECT_THAT(Outline(After("raise", Rnn(kElman) + "; z = read_from_array(X=mem, I=t)", {"z"})),
              testing::EndsWith("@scan {mul elementwise_add tanh increment write_to_array} "
                                "max_sequence_len read_from_array"));
}

TEST(FoldReversals, CancelsThemOnBothSides) {
  const std::string loop = "x = sequence_reverse(s)" + Rnn(kElman);
  const ProgramDesc program = After("reverse", loop + "; z = sequence_reverse(y)", {"z"});
  EXPECT_EQ(Outline(program), "@scan {mul elementwise_add tanh assign} assign");
  EXPECT_TRUE(OnlyScan(program).reverse);

  const ProgramDesc last = After("reverse", loop + "; z = sequence_pool(y, pooltype=LAST)", {"z"});
  EXPECT_EQ(Outline(last), "@scan {mul elementwise_add tanh assign} sequence_pool");
  EXPECT_EQ(*Only(last, "sequence_pool").FindAttr("pooltype"), Attribute("FIRST"));
}

TEST(DrawMasksAhead, MovesAllDrawsOrNone) {
  const std::string step = "next = dropout(h); out = dropout(next, is_test=true)";
  EXPECT_EQ(Outline(After("masks", Rnn(step))), "@step_masks @scan {elementwise_mul scale}");
  EXPECT_EQ(Outline(After("masks", Rnn("r = uniform_random(shape=[4], dtype=REAL); d = dropout(h);"
                                       "next = elementwise_add(d, r); out = assign(next)"))),
            "@scan {uniform_random dropout elementwise_add assign}");
}

TEST(HoistFromScans, MovesInvariantsAndRowWiseWork) {
  EXPECT_EQ(Outline(After("hoist", Rnn("k = exp(w); p = mul(xt, k); q = mul(h, k);"
                                       "next = elementwise_add(p, q); out = assign(next)"))),
            "exp mul @as_steps @scan {mul elementwise_add assign}");
}

TEST(HoistBiases, MovesThemOnlyFromALoopThatStays) {
  const std::string biased =
      "p = mul(xt, w); q = elementwise_add(p, b); next = sum([q k]); out = assign(next)";
  EXPECT_THAT(Outline(After("lower", Rnn("k = tanh(h);" + biased))),
              testing::StartsWith("mul @as_steps @cell"));
  EXPECT_THAT(Outline(After("lower", Rnn("k = cumsum(h);" + biased))),
              testing::StartsWith("mul @as_steps elementwise_add"));
}

TEST(HoistFromScans, LeavesWorkAcrossRows) {
  for (const std::string op :
       {"softmax(xt, axis=0)", "reduce_mean(xt, dim=[0], keep_dim=true)", "mean(xt)"}) {
    const std::string step = "p = " + op + "; next = elementwise_add(h, p); out = assign(next)";
    EXPECT_THAT(Outline(After("hoist", Rnn(step))), testing::StartsWith("@scan {")) << op;
  }
}

TEST(SplitProducts, LetsTheInputsShareMove) {
  const std::string loop = Rnn("c = concat([xt h], axis=1); next = mul(c, v); out = assign(next)");
  EXPECT_EQ(Outline(After("products", loop)), "split @scan {mul mul elementwise_add assign}");
  EXPECT_EQ(Outline(After("hoist", loop)),
            "split mul @as_steps @scan {mul elementwise_add assign}");
}

TEST(SinkFromScans, MovesWhatNoStateNeeds) {
  EXPECT_EQ(Outline(After(
                "sink", Rnn("next = elementwise_max(h, xt); p = mul(next, u); out = softmax(p)"))),
            "@scan {elementwise_max} mul softmax @as_steps");
  EXPECT_EQ(Outline(After("sink", Rnn("next = assign(h); out = exp(xt)"))),
            "exp @as_steps @as_steps");
}

recurrent::GeneratedCell CellOf(const std::string& step, CellOptions options = {}) {
  const ProgramDesc program = After("cells", Rnn(step), {"y"}, options);
  return recurrent::DecodeCell(Only(program, "@cell").FindAttr("code")->integers);
}

// "-" has no work across units, "2x1" is a GEMM, and "+" sums rows.
std::string StagesOf(const recurrent::GeneratedCell::Direction& direction) {
  Names stages;
  for (const recurrent::Stage& stage : direction.code.stages) {
    stages.push_back(stage.op == recurrent::CrossUnitOp::kGemm
                         ? Format("{}x{}", stage.operands, stage.sums)
                         : (stage.Reduces() ? "+" : "-"));
  }
  return Join(stages, " ");
}

TEST(CompileCells, NeedsNoOtherOperatorForWholeBlocks) {
  EXPECT_EQ(Outline(After("cells", Rnn(kElman))), "@cell assign @as_steps");
}

TEST(CompileCells, MergesProductsOfOneOperand) {
  const auto cell = CellOf(
      "p = mul(h, u); [a c] = split(p, num=2, axis=1); q = mul(h, w);"
      "r = elementwise_mul(a, c); next = sum([r q xt]); out = assign(next)");
  EXPECT_EQ(cell.units, 4);
  EXPECT_EQ(StagesOf(cell.forward), "- 1x3");
  EXPECT_EQ(StagesOf(cell.backward), "- 3x1");
}

TEST(CompileCells, LetsReductionsShareStages) {
  const auto cell = CellOf(
      "p = mul(h, w); m = layer_norm(p); k = layer_norm(h);"
      "next = sum([m k xt]); out = assign(next)");
  EXPECT_EQ(StagesOf(cell.forward), "- 1x1 + +");
  EXPECT_EQ(StagesOf(cell.backward), "- + 1x1");
}

TEST(CompileCells, SavesNoValueTwice) {
  const auto cell = CellOf(kElman);
  EXPECT_EQ(cell.saved + cell.recycled, 2);  // The old state, and the tanh.
  EXPECT_EQ(cell.terms, 0);                  // The input's gradient serves the matrix too.
}

TEST(CompileCells, KeepsGatesApartFromOtherSavedValuesFor16Bits) {
  const std::string step =
      "p = mul(h, w); a = sum([p xt]); g = sigmoid(a); next = elementwise_mul(g, h);"
      "out = assign(next)";
  EXPECT_EQ(CellOf(step).saved, 2);
  EXPECT_EQ(CellOf(step).recycled, 0);
  const auto cell = CellOf(step, {.narrow_gates = true});
  using enum recurrent::GeneratedCell::Part;
  EXPECT_EQ(cell.saved, 1);
  EXPECT_EQ(cell.recycled, 1);
  EXPECT_FALSE(cell.IsGate(cell.At(kSaved, 0, 0)));
  EXPECT_TRUE(cell.IsGate(cell.At(kRecycled, 0, 0)));
}

TEST(LowerScans, GivesAWhileWithLessInIt) {
  EXPECT_THAT(
      Outline(
          After("lower", Rnn("p = mul(xt, w); q = cumsum(h); next = sum([p q]); out = exp(next)"))),
      testing::AllOf(
          testing::StartsWith("mul"), testing::EndsWith("exp @as_steps"),
          testing::HasSubstr("while {read_from_array shrink_rnn_memory cumsum sum assign "
                             "write_to_array increment less_than}")));
}

TEST(CompileLoops, StandsBackForTheCheckForNan) {
  const Batch feeds = {{"x", Seqs("[[1, -9]]")}, {"h0", Dense("[[0]]")}};
  const Model model(
      Script(Rnn("a = elementwise_add(h, xt); next = sqrt(a); out = assign(next)"), feeds),
      {.check_nan = true});
  EXPECT_ERROR(model.Predict({"y"})(feeds), "(sqrt)", "NaN");
}

TEST(CellSources, HaveNoTextOfTheProgram) {
  ProgramDesc program =
      ProgramOf(Rnn("needle = mul(h, w); next = tanh(needle); out = assign(next)"));
  const std::string name = "needle\"); asm(\"trap;\"); /*";
  program.blocks[1].AddVar({name});
  EditEachOp(program, 0, [&](int /*block*/, OpDesc& op) {
    op.RenameInputs("needle", name);
    op.RenameOutputs("needle", name);
    op.SetAttr("note", name);
  });
  ASSERT_EQ(CompileLoops(program, {"y"})[0].path, LoopReport::Path::kCell);
  const auto cell = recurrent::DecodeCell(Only(program, "@cell").FindAttr("code")->integers);
  const auto sources =
      recurrent::SourcesOf(cell.forward.code, cell.units, Precision::Of(kFloat32), 90);
  EXPECT_EQ(sources.size(), 2U);  // The step kernel and the cluster kernel.
  for (const auto& [key, text] : sources) {
    EXPECT_THAT(text, testing::HasSubstr("Tanh("));
    EXPECT_THAT(text, testing::Not(testing::HasSubstr("needle")));
  }
}

TEST(Explain, PrintsThePassesThatTheManualShows) {
  const Batch feeds = {{"text", As(kFloat32, Noise({1, 8}, 0, {{0, 1}}))},
                       {"h0", As(kFloat32, Noise({1, 4}, 0))},
                       {"w", As(kFloat32, Noise({12, 4}, 0))},
                       {"v", As(kFloat32, Noise({4, 2}, 0))}};
  const std::string step =
      "d = dropout(xt); both = concat([d h], axis=1); p = mul(both, w); next = tanh(p); out = "
      "mul(next, v)";
  const Scratch scratch;
  WriteProgram(Script("param w; param v; x = sequence_reverse(text)" + Rnn(step) +
                          "scores = sequence_reverse(y)",
                      feeds),
               scratch / "model.pbtxt");
  const Outcome outcome = Command("inspect_program", {scratch / "model.pbtxt", "--passes"});
  EXPECT_THAT(outcome.out, testing::HasSubstr("runs as a cell"));
  EXPECT_THAT(ReadFile("docs/loops.md"), testing::HasSubstr(outcome.out));
}

}  // namespace
}  // namespace lodflow::test
