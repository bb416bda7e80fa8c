// Loops that cannot become a cell, or only just: the path that each takes, and that its results
// and errors stay those of the plain path.
#include "framework/analysis/blocks.h"
#include "framework/analysis/verify.h"
#include "framework/io/program_io.h"
#include "tests/support/environment.h"
#include "tests/support/gradients.h"
#include "tests/support/plain_path.h"
#include "tests/support/script.h"
#include "tests/support/tensors.h"

namespace lodflow::test {
namespace {

using Way = LoopReport::Path;
using testing::HasSubstr;

constexpr int64_t kWidth = 4;
constexpr std::string_view kElman = R"(
    e = mul(xt, w); r = mul(h, u); a = sum([e r]); next = tanh(a))";

LoDTensor Rows(const LoD::Lists& lengths, uint64_t seed = 0) {
  const LoD lod = LoD::FromLengths(lengths);
  return Noise({lod.NumRows(), kWidth}, seed, lod);
}

// What Rnn() reads, with the weights w and u.
Batch Feeds(const LoD::Lists& lengths, Batch more = {}) {
  more.insert({{"x", Rows(lengths)},
               {"h0", Noise({std::ssize(lengths[0]), kWidth}, 1)},
               {"w", Noise({kWidth, kWidth}, 2)},
               {"u", Noise({kWidth, kWidth}, 3)}});
  return more;
}

std::vector<Batch> UsualBatches() { return {Feeds({{2, 0, 4, 1}}), Feeds({{0, 0}})}; }

LoopProgram Trained(const std::string& script, const std::vector<Batch>& batches = UsualBatches(),
                    const Names& outputs = {"y"}) {
  return {"param w; param u\n" + script, batches, outputs, outputs, RealFeeds(batches[0])};
}

std::string Elman(std::string_view more = "out = assign(next)") {
  return Rnn(Format("{}\n{}", kElman, more));
}

std::string Replaced(std::string text, std::string_view from, std::string_view to) {
  return text.replace(text.rfind(from), from.size(), to);
}

class LoopPaths : public OnEachPlace {
 protected:
  static void ExpectSameResults(const LoopProgram& loop) {
    EXPECT_EQ(DifferenceFromPlainPath(loop, place(), kFloat32), "");
    if (place().is_host()) {
      EXPECT_EQ(DifferenceFromPlainPath(loop, place(), kFloat64), "");
    }
  }

  // Returns the report on the program's only loop.
  static LoopReport Expect(Way way, const LoopProgram& loop) {
    ExpectSameResults(loop);
    const std::vector<LoopReport> reports = ReportsOn(loop);
    EXPECT_EQ(reports.size(), 1);
    EXPECT_EQ(reports.at(0).path, way) << reports[0].obstacle;
    return reports[0];
  }

  static void ExpectSameError(const LoopProgram& loop, const std::string& cause) {
    const auto error = [&](bool optimize) {
      const Batch feeds = WithReal(kFloat32, loop.batches[0]);
      const Model model(Script(loop.script, feeds, kFloat32),
                        {.place = place(), .optimize = optimize});
      return ErrorOf([&] { model.Predict(loop.outputs)(feeds); });
    };
    EXPECT_THAT(error(false), HasSubstr(cause));
    EXPECT_THAT(error(true), HasSubstr(cause));
  }
};
ON_EACH_PLACE(LoopPaths);

TEST_P(LoopPaths, ALoopWithoutStateDisappears) {
  Expect(Way::kWholeBatch, Trained(Rnn("e = mul(xt, w); out = tanh(e); next = assign(h)")));
}

TEST_P(LoopPaths, DropoutMayHaveASeedOfItsOwn) {
  Expect(Way::kCell, Trained(Elman(R"(
      next = dropout(next, dropout_prob=0.3, fix_seed=true, seed=7)
      next = dropout(next, dropout_prob=0.2); out = dropout(next, fix_seed=true))")));
}

TEST_P(LoopPaths, ConditionsRunInACell) {
  Expect(Way::kCell, Trained(Rnn(R"(
      e = mul(xt, w); r = mul(h, u); a = sum([e r]); b = tanh(a)
      rises = greater_than(b, h); early = less_equal(xt, e); late = greater_equal(r, xt)
      either = logical_xor(rises, early); both = logical_and(either, late)
      least = reduce_min(b, dim=[1], keep_dim=true); lowest = equal(b, least)
      stays = logical_or(both, lowest); moves = logical_not(stays)
      chosen = where(X=b, Y=h, Condition=moves); gate = cast(late, out_dtype=REAL)
      gated = elementwise_mul(least, gate); next = sum([chosen gated]); out = assign(next))")));
}

TEST_P(LoopPaths, MatricesOfACellMayBeTransposed) {
  Expect(Way::kCell, Trained(Rnn(R"(
      wide = concat([w u], axis=1); both = concat([xt h], axis=1)
      p = matmul_v2(both, wide, trans_y=true); q = mul(h, w); a = sum([p q]); b = tanh(a)
      c = matmul(b, u, transpose_Y=true); next = tanh(c); out = assign(next))")));
}

TEST_P(LoopPaths, ACellGivesItsLastStates) {
  const std::string script = Replaced(Elman(""), "X=out", "X=next") + R"(
      last = sequence_pool(y, pooltype=LAST); first = sequence_pool(y, pooltype=FIRST)
      padded = sequence_pool(y, pooltype=LAST, pad_value=3))";
  Expect(Way::kCell, Trained(script, UsualBatches(), {"last"}));
  Expect(Way::kCell, Trained(script, UsualBatches(), {"last", "first", "padded"}));
}

TEST_P(LoopPaths, ATimeMajorBatchStaysAsItLies) {
  const auto loop = [](std::string_view after) {
    Batch feeds = Feeds({{3, 3}}, {{"given", Noise({3, 2, kWidth}, 4)}});
    feeds.insert({"outline", feeds.extract("x").mapped()});
    const std::string script = Format(
        R"(x = sequence_from_layout(given, outline, layout=time_major, full=true)
           {}
           fixed = sequence_expand_as(h0, x); gated = elementwise_mul(y, fixed); v = {}(gated)
           z = sequence_to_layout(X=v, Sequences=outline, Like=given, layout=time_major))",
        Elman(), after);
    return LoopProgram{"param w; param u\n" + script, {feeds}, {"z"}, {"z"}, {"given", "h0", "w"}};
  };
  Expect(Way::kCell, loop("tanh"));
  Expect(Way::kCell, loop("sequence_reverse"));
}

TEST_P(LoopPaths, AttentionRunsStepByStep) {
  const std::string script = Replaced(Rnn(R"(
      keys = shrink_rnn_memory(sources, table, t)
      query = mul(h, u); queries = sequence_expand_as(query, keys)
      projected = mul(keys, w); products = elementwise_mul(projected, queries)
      scores = reduce_sum(products, dim=[1], keep_dim=true); shares = sequence_softmax(scores)
      weighted = elementwise_mul(keys, shares); pooled = sequence_pool(weighted, pooltype=SUM)
      e = mul(xt, w); a = sum([e pooled]); next = tanh(a); out = softmax(next))"),
                                      "steps = while", R"(
      sources = reorder_lod_tensor_by_rank(source, table)
      steps = while)");
  const LoopReport report =
      Expect(Way::kStepByStep,
             Trained(script, {Feeds({{2, 0, 4, 1}}, {{"source", Rows({{3, 2, 1, 5}}, 4)}}),
                              Feeds({{1, 3}}, {{"source", Rows({{2, 0}}, 5)}})}));
  EXPECT_GT(report.moved_before, 0);
  EXPECT_GT(report.moved_after, 0);
  EXPECT_THAT(report.obstacle, HasSubstr("(sequence_expand_as)"));
}

TEST_P(LoopPaths, ACustomOperatorRunsStepByStep) {
  const LoopReport report =
      Expect(Way::kStepByStep, Trained(Elman("next = probe_negate(next); out = square(next)")));
  EXPECT_GT(report.moved_before, 0);
  EXPECT_GT(report.moved_after, 0);
  EXPECT_THAT(report.obstacle, HasSubstr("block 1, operator 7 (probe_negate)"));
}

TEST_P(LoopPaths, WorkAcrossTheRowsOfAStepStaysInTheLoop) {
  Expect(Way::kStepByStep, Trained(Rnn(R"(
      mean = reduce_mean(xt, dim=[0], keep_dim=true); e = elementwise_sub(xt, mean)
      r = mul(h, u); a = sum([e r]); next = tanh(a); out = softmax(next, axis=0))")));
}

// Each step of the outer loop reads a sentence of each paragraph, and the inner one its words.
TEST_P(LoopPaths, TheInnerOfTwoLoopsIsACell) {
  const LoopProgram loop = Trained(Rnn(R"(
      words = mul(xt, w)
      i = fill_constant(shape=[1], dtype=3); ranks = lod_rank_table(words)
      longest = max_sequence_len(ranks); going = less_than(i, longest)
      word_steps = lod_tensor_to_array(words, ranks); state = reorder_lod_tensor_by_rank(h, ranks)
      while(going) {
        word = read_from_array(X=word_steps, I=i); old = shrink_rnn_memory(state, ranks, i)
        r = mul(old, u); a = sum([word r]); state = tanh(a)
        state_steps = write_to_array(X=state, I=i); i = increment(i); going = less_than(i, longest)
      }
      out = array_to_lod_tensor(state_steps, ranks); next = sequence_pool(out, pooltype=LAST))"),
                                   {Feeds({{2, 0, 3}, {3, 1, 2, 0, 4}}), Feeds({{1, 1}, {0, 0}})});
  ExpectSameResults(loop);
  std::vector<LoopReport> reports = ReportsOn(loop);
  ASSERT_EQ(reports.size(), 2);
  std::ranges::sort(reports, {}, [](const LoopReport& report) { return report.origin.block; });
  EXPECT_EQ(reports[0].path, Way::kStepByStep);
  EXPECT_GT(reports[0].moved_before, 0);
  EXPECT_THAT(reports[0].obstacle, HasSubstr("whole sequences"));
  EXPECT_EQ(reports[1].path, Way::kCell) << reports[1].obstacle;
}

TEST_P(LoopPaths, StepsMayBeSequences) {
  const std::string script = Rnn(R"(
      e = mul(xt, w); pooled = sequence_pool(e, pooltype=SUM)
      r = mul(h, u); a = sum([pooled r]); next = tanh(a)
      spread = sequence_expand_as(next, xt); out = elementwise_mul(e, spread))");
  const LoopReport report = Expect(
      Way::kStepByStep, Trained(script, {Feeds({{2, 0, 3}, {3, 1, 2, 0, 4}}), Feeds({{0}, {}})}));
  EXPECT_GT(report.moved_before, 0);
}

TEST_P(LoopPaths, TheLowerOfTwoLevelsMakesACell) {
  const std::string script = Replaced(Elman(), "lod_rank_table(x)", "lod_rank_table(x, level=1)");
  Expect(Way::kCell,
         Trained(script, {Feeds({{2, 0, 3}, {3, 1, 2, 0, 4}}, {{"h0", Noise({5, kWidth}, 1)}})}));
}

TEST_P(LoopPaths, AStoredGradientKeepsThePlainPath) {
  const LoopProgram loop = {Rnn("next = elementwise_mul(xt, h); out = assign(next)") + R"(
      y@GRAD = fill_any_like(y, value=1); ys@GRAD = lod_tensor_to_array(y@GRAD, table)
      X@GRAD=[xs@GRAD _] = while_grad(X=[xs t], StepScopes=steps, Out@GRAD=[ys@GRAD], original_output_grad=[ys@GRAD]) {
        var xs@GRAD; var ys@GRAD
        t = increment(t, step=-1); next@GRAD = read_from_array(X=ys@GRAD, I=t, X_W=out)
        X@GRAD=xt@GRAD = elementwise_mul_grad(X=xt, Y=h, Out@GRAD=next@GRAD)
        xs@GRAD = write_to_array(X=xt@GRAD, I=t)
      }
      x@GRAD = array_to_lod_tensor(xs@GRAD, table))",
                            UsualBatches(),
                            {"y", "x@GRAD"}};
  EXPECT_THAT(Expect(Way::kPlain, loop).obstacle, HasSubstr("gradient block"));
}

TEST_P(LoopPaths, AnotherConditionKeepsThePlainPath) {
  const std::string condition = "more = less_than(t, n, force_cpu=true)";
  const std::string two = "two = fill_constant(shape=[1], dtype=3, value=2)\n";
  for (const char* other :
       {"more = less_than(t, two)", "more = less_equal(t, two)",
        "soon = less_than(t, two); more = less_than(t, n); more = logical_and(more, soon)",
        "t = increment(t, step=0); t = increment(t); mem = write_to_array(X=next, I=t)\n"
        "more = less_than(t, two)"}) {
    SCOPED_TRACE(other);
    const std::string script =
        Replaced(Replaced(Elman(), condition, other), "array_to_lod_tensor(ys, table)",
                 "tensor_array_to_tensor(ys)");
    EXPECT_NE(Expect(Way::kPlain, Trained(two + script, {Feeds({{2, 0, 4, 1}})})).obstacle, "");
  }
}

// Each differs from a dynamic RNN in one place, and computes something else.
TEST_P(LoopPaths, NearMissesKeepTheirMeaning) {
  const std::pair<const char*, const char*> changes[] = {
      {"X=xs, I=t", "X=xs, I=zero); xt = shrink_rnn_memory(xt, table, t"},
      {"X=mem, I=t", "X=mem, I=zero"},
      {"mem = write_to_array(X=next, I=t)", "mem = write_to_array(X=m, I=t)"},
      {"t = increment(t)", "ys = write_to_array(X=e, I=t); t = increment(t)"},
      {"t = increment(t)", "out = exp(out); next = scale(next, scale=0.5); t = increment(t)"},
      {"t = increment(t)", "w = scale(w, scale=0.5); t = increment(t)"},
      {"t = increment(t)", "xs = write_to_array(X=next, I=t); t = increment(t)"},
      {"t = increment(t)", "t = increment(t); mem = write_to_array(X=e, I=t)"},
      {"steps = while", "h0 = exp(h0); x = exp(x); ranked = exp(ranked); steps = while"},
      {"steps = while",
       "first = exp(ranked); mem = write_to_array(X=first, I=zero); steps = while"},
      {"steps = while", "first = exp(ranked); xs = write_to_array(X=first, I=zero); steps = while"},
      {"y = array_to_lod",
       "first = exp(ranked); ys = write_to_array(X=first, I=zero); y = array_to_lod"},
      {"y = array_to_lod", "w = exp(w); x = exp(x); y = array_to_lod"},
      {"array_to_lod_tensor(ys", "array_to_lod_tensor(mem"},
      {"array_to_lod_tensor(ys", "array_to_lod_tensor(xs"},
      {"out = assign(next)", "out = assign(m)"},
  };
  for (const auto& [from, to] : changes) {
    SCOPED_TRACE(to);
    const std::string script = "param u\n" + Replaced(Elman(), from, to);
    const Batch feeds = Feeds({{2, 1, 4, 1}});
    ExpectSameResults({script, {feeds}, {"y"}, {"y"}, RealFeeds(feeds)});
  }
}

TEST_P(LoopPaths, WhatTheLoopLeavesBehindCanBeRead) {
  for (const char* after :
       {"z = cast(t, in_dtype=3, out_dtype=REAL)", "z = cast(more, in_dtype=0, out_dtype=REAL)",
        "z = read_from_array(X=mem, I=t)", "z = read_from_array(X=mem, I=n)",
        "z = read_from_array(X=ys, I=zero)", "z = tensor_array_to_tensor(ys)",
        "k = lod_array_length(mem); z = cast(k, in_dtype=3, out_dtype=REAL)",
        "z = scale(next, scale=2)", "z = scale(e, scale=2)"}) {
    SCOPED_TRACE(after);
    ExpectSameResults(Trained(Elman() + after, {Feeds({{2, 0, 4, 1}})}, {"y", "z"}));
  }
  for (const char* fetch : {"t", "more", "n", "zero", "ranked", "next"}) {
    SCOPED_TRACE(fetch);
    LoopProgram loop = Trained("var next\n" + Elman(), {Feeds({{2, 0, 4, 1}})});
    loop.outputs.emplace_back(fetch);
    ExpectSameResults(loop);
  }
}

TEST_P(LoopPaths, AnyVariableCanStopOrShowItsGradient) {
  const std::string script = "var e; var r\nv = tanh(x); v = sequence_reverse(v)\n" +
                             Replaced(Elman(), "to_array(x,", "to_array(v,") +
                             "u2 = sequence_reverse(y); z = sequence_pool(u2, pooltype=FIRST)";
  const std::vector<Batch> batches = {Feeds({{2, 0, 4, 1}})};
  for (const char* name : {"x", "v", "w", "h0", "ranked", "xs", "mem", "ys", "e", "r", "y", "u2"}) {
    SCOPED_TRACE(name);
    ExpectSameResults(Trained(Format("stop {}\n{}", name, script), batches, {"u2", "z"}));
  }
  for (const char* name : {"xt", "m", "h", "a", "next", "out"}) {
    SCOPED_TRACE(name);
    const std::string stopped = Replaced(script, "out = ", Format("stop {}; out = ", name));
    ExpectSameResults(Trained(stopped, batches, {"u2", "z"}));
  }
  for (const char* name : {"v", "ranked", "e", "r", "y", "u2"}) {
    SCOPED_TRACE(name);
    LoopProgram loop = Trained(script, batches, {"u2", "z"});
    loop.differentiated.emplace_back(name);
    ExpectSameResults(loop);
  }
}

TEST_P(LoopPaths, ALoopMayRunManyTimesOrNever) {
  const std::string again = "; x = tanh(y); h0 = sequence_pool(y, pooltype=LAST)\n";
  for (const int times : {0, 1, 3}) {
    SCOPED_TRACE(times);
    const std::string count = Format(R"(
        y = assign(x); k = fill_constant(shape=[1], dtype=3)
        times = fill_constant(shape=[1], dtype=3, value={}); go = less_than(k, times)
    )",
                                     times);
    for (const std::string& block :
         {"while(go) {" + Elman() + again + "k = increment(k); go = less_than(k, times) }",
          "conditional_block(Cond=go, is_scalar_condition=true) {" + Elman() + again + "}"}) {
      const LoopProgram loop = Trained(count + block);
      ExpectSameResults(loop);
      EXPECT_EQ(std::ranges::count(ReportsOn(loop), Way::kCell, &LoopReport::path), 1);
    }
  }
}

TEST_P(LoopPaths, LoopsMayShareATableAndACounter) {
  for (const char* input : {"x", "y"}) {
    const LoopProgram loop = Trained(Elman() + Format(R"(
        t = fill_constant(shape=[1], dtype=3); more = less_than(t, n)
        vs = lod_tensor_to_array({}, table); state = assign(ranked)
        while(more) {{
          vt = read_from_array(X=vs, I=t); old = shrink_rnn_memory(state, table, t)
          p = mul(old, w); q = elementwise_mul(p, vt); state = sigmoid(q)
          zs = write_to_array(X=state, I=t); t = increment(t); more = less_than(t, n)
        }}
        z = array_to_lod_tensor(zs, table))",
                                                      input),
                                     UsualBatches(), {"y", "z"});
    ExpectSameResults(loop);
    EXPECT_EQ(std::ranges::count(ReportsOn(loop), Way::kCell, &LoopReport::path), 2);
  }
}

TEST_P(LoopPaths, ValuesNeedNotBeMatrices) {
  for (
      const char* change : {
          "k = reduce_sum(next, dim=[1]); out = elementwise_mul(next, k, axis=0); next = tanh(out)",
          "out = reduce_sum(next, dim=[1])",
          "k = reduce_max(xt, dim=[1]); next = elementwise_sub(next, k, axis=0); out = exp(k)",
          "k = reduce_mean(next, dim=[1]); out = softmax(k); next = elementwise_add(next, out, "
          "axis=0)",
          "out = reshape2(next, shape=[-1 2 2]); p = softmax(out); next = reshape2(p, shape=[0 4])",
          "p = reshape2(next, shape=[-1 2]); q = softmax(p); out = reshape2(q, shape=[-1 4])",
          "p = reshape2(xt, shape=[-1 2 2]); q = matmul(p, p); out = reshape2(q, shape=[-1 4])",
          "p = slice(w, axes=[0], starts=[0], ends=[1], decrease_axis=[0]); out = matmul(next, p)\n"
          "next = elementwise_mul(next, out, axis=0)",
          "p = greater_than(next, xt); next = where(Condition=p, X=next, Y=h); out = assign(next)",
          "p = greater_than(xt, e); q = cast(p, in_dtype=0, out_dtype=REAL)\n"
          "next = elementwise_mul(next, q); out = assign(next)",
          "out, Mean=k = layer_norm(next); next = elementwise_add(next, k, axis=0)",
          "out, Mask=k = dropout(next); p = cast(k, in_dtype=20, out_dtype=REAL); next = sum([next "
          "p])",
          "p = uniform_random_batch_size_like(h, shape=[-1 4], dtype=REAL); out = dropout(next)\n"
          "next = sum([out p])",
      }) {
    SCOPED_TRACE(change);
    ExpectSameResults(Trained(Elman(change)));
  }
}

// No step sees the static input of an empty sequence, so it may be one that the step cannot take.
TEST_P(LoopPaths, AnEmptySequencesStaticInputIsNeverUsed) {
  for (const char* use : {
           "q = square(st); k = reduce_sum(q, dim=[1], keep_dim=true); size = sqrt(k)\n"
           "p = elementwise_div(st, size); p = mul(p, w)",
           "p = lookup_table(w, id)",
           "q = abs(st); k = log(q); p = elementwise_mul(k, xt)",
       }) {
    SCOPED_TRACE(use);
    const std::string step = Format(R"(
        st = shrink_rnn_memory(means, table, t); id = shrink_rnn_memory(ids, table, t); {}
        r = mul(h, u); a = sum([xt p r]); next = tanh(a); out = assign(next))",
                                    use);
    const std::string script = Replaced(Rnn(step), "steps = while", R"(
        mean = sequence_pool(x); means = reorder_lod_tensor_by_rank(mean, table)
        ids = reorder_lod_tensor_by_rank(kind, table); steps = while)");
    Expect(Way::kCell,
           Trained(script, {Feeds({{2, 0, 4}}, {{"kind", Column("[3, -7, 0]", kInt64)}})}));
  }
}

TEST_P(LoopPaths, AnOutputThatIsNotFetchedNeedsNoFeeds) {
  const std::string script =
      Replaced(Elman(R"(
      out = assign(next); target = read_from_array(X=targets, I=t)
      miss = elementwise_sub(next, target); misses = write_to_array(X=miss, I=t))"),
               "steps = while", "targets = lod_tensor_to_array(label, table); steps = while") +
      "cost = array_to_lod_tensor(misses, table)";
  const Batch labelled = Feeds({{2, 0, 4}}, {{"label", Rows({{2, 0, 4}}, 4)}});
  const LoopProgram loop = Trained(script, {labelled}, {"y", "cost"});
  Expect(Way::kCell, loop);

  const ProgramDesc program = Script(loop.script, labelled);
  const Batch expected = Model(program, {.optimize = false}).Predict({"y"})(labelled);
  const Function predict = Model(program, {.place = place()}).Predict({"y"});
  EXPECT_TENSOR(predict(Feeds({{2, 0, 4}})).at("y"), expected.at("y"));
}

TEST_P(LoopPaths, StepInputsMustHaveOneLoD) {
  const auto with_second_input = [](const std::string& use) {
    return Replaced(Elman("vt = read_from_array(X=vs, I=t)\n" + use), "steps = while",
                    "vs = lod_tensor_to_array(v, table); steps = while");
  };
  // Before the loop, in it, and after it.
  for (const char* use : {"b = sum([xt vt]); next = sum([next b]); out = assign(next)",
                          "next = elementwise_mul(next, vt); out = assign(next)",
                          "out = elementwise_mul(next, vt)"}) {
    for (const LoD::Lists& lengths : {LoD::Lists{{4, 0, 2}}, {{2, 0, 3}}, {{2, 4}}}) {
      SCOPED_TRACE(use);
      ExpectSameError(Trained(with_second_input(use), {Feeds({{2, 0, 4}}, {{"v", Rows(lengths)}})}),
                      "all step inputs must have the same LoD");
    }
  }
}

TEST_P(LoopPaths, AnInitialStateNeedsARowForEachSequence) {
  for (const int64_t rows : {2, 4}) {
    ExpectSameError(Trained(Elman(), {Feeds({{2, 1, 4}}, {{"h0", Noise({rows, kWidth}, 1)}})}),
                    "h0");
  }
}

// The lookup moves before the loop, where it fails although no step would have run it.
TEST_P(LoopPaths, WhatFailsOnlyWhenCompiledRunsOnThePlainPath) {
  const std::string script =
      Rnn("v = lookup_table(w, id); s = elementwise_add(xt, v); next = sum([s h]); "
          "out = assign(next)") +
      "param w; param id";
  Batch feeds = Feeds({{0, 0}}, {{"id", Column("[99]", kInt64)}});
  const Function run = Model(Script(script, feeds), {place()}).Predict({"y"});
  EXPECT_EQ(run(feeds)["y"].lod(), feeds["x"].lod());
  feeds["x"] = Rows({{1, 0}});
  EXPECT_ERROR(run(feeds), "id 99 is outside");
}

TEST(LoopCompiler, LeavesAProgramPlainIfAPassFailsAndSaysSo) {
  ProgramDesc program = Script(Elman(), Feeds({{1}}));
  Verify(program);
  MakeNamesUnique(program);
  const std::string before = SerializeProgram(program);
  const auto fail = [](std::string_view pass, const ProgramDesc& /*changed*/) {
    LODFLOW_CHECK(pass != "sink", "too odd");
  };
  const LoopReport report = CompileLoops(program, {"y"}, {}, fail).at(0);
  EXPECT_EQ(report.path, Way::kPlain);
  EXPECT_THAT(ToString(report), HasSubstr("too odd"));
  EXPECT_TRUE(SerializeProgram(program) == before);
}

}  // namespace
}  // namespace lodflow::test
