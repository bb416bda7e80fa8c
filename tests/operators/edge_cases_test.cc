// Small inputs on which runtimes for sequences tend to go wrong. The cases are numbered.
#include <thread>

#include "framework/io/json.h"
#include "framework/io/program_io.h"
#include "platform/device_context_pool.h"
#include "tests/support/environment.h"
#include "tests/support/gradients.h"
#include "tests/support/script.h"
#include "tests/support/tensors.h"

namespace lodflow::test {
namespace {

class EdgeCase : public OnEachPlace {
 protected:
  static Model Load(const std::string& script, const Batch& feeds) {
    return Model(Script(script, WithReal(kFloat32, feeds), kFloat32), {.place = place()});
  }

  // Twice, on one executor. With a `loss`, gradients may be expected too.
  static void Expect(const std::string& script, const Batch& feeds, const Batch& expected,
                     const std::string& loss = "") {
    const Model model = Load(script, feeds);
    const Function run =
        loss.empty() ? model.Run(NamesOf(expected)) : model.Differentiate(loss, NamesOf(expected));
    for (int again = 0; again < 2; ++again) {
      Batch results = run(WithReal(kFloat32, feeds));
      for (const auto& [name, value] : WithReal(kFloat32, expected))
        EXPECT_TENSOR(results[name], value) << name;
    }
  }

  static LoDTensor GruWeight() { return Dense("[[0.5, -0.5, 1]]"); }

  static std::string Doubling() {
    return "h0 = fill_constant_batch_size_like(x, shape=[-1, 1])" + Rnn(kDoubling);
  }
};
ON_EACH_PLACE(EdgeCase);

TEST_P(EdgeCase, Ec01PoolingABatchWithEmptyMembers) {
  const Batch feeds = {{"x", Seqs("[[], [-4, -1, -7], [], [2, 6]]")},
                       {"dy", Column("[5, 6, 7, 8]")}};
  const std::map<std::string, std::string> pooled = {{"SUM", "[9, -12, 9, 8]"},
                                                     {"AVERAGE", "[9, -4, 9, 4]"},
                                                     {"SQRT", "[9, -6.928203, 9, 5.656854]"},
                                                     {"MAX", "[9, -1, 9, 6]"},
                                                     {"FIRST", "[9, -4, 9, 2]"},
                                                     {"LAST", "[9, -7, 9, 6]"}};
  for (const auto& [type, y] : pooled) {
    Expect(Format("y = sequence_pool(x, pooltype={}, pad_value=9)", type), feeds,
           {{"y", Column(y)}});
  }
  Expect("y = sequence_pool(x, pad_value=9); loss = elementwise_mul(y, dy)", feeds,
         {{"x@GRAD", Seqs("[[], [2, 2, 2], [], [4, 4]]")}}, "loss");
}

TEST_P(EdgeCase, Ec02DynamicRnnWithAnEmptySequenceInTheMiddle) {
  const LoDTensor x = Seqs("[[1, 2], [], [3, 4, 5]]");
  EXPECT_TRUE(std::ranges::equal(RankTable(x.lod(), 0).items(),
                                 std::vector<RankTable::Item>{{2, 3}, {0, 2}, {1, 0}}));
  Expect(Doubling() + "steps_in, sizes = tensor_array_to_tensor(xs)", {{"x", x}},
         {{"y", Seqs("[[1, 4], [], [3, 10, 25]]")},
          {"steps_in", Column("[3, 1, 4, 2, 5]")},
          {"sizes", Dense("[2, 2, 1]", kInt32)}});
}

TEST_P(EdgeCase, Ec03EverySequenceIsEmpty) {
  const LoDTensor empty = Seqs("[[], []]");
  Expect(Doubling(), {{"x", empty}}, {{"y", empty}, {"t", Dense("[0]", kInt64)}, {"x@GRAD", empty}},
         "y");
  Expect("rows = lookup_table(table, ids); y = gru(rows, Weight=w)",
         {{"table", Noise({5, 3}, 1)}, {"ids", Seqs("[[], []]", kInt64)}, {"w", GruWeight()}},
         {{"rows", Noise({0, 3}, 0, empty.lod())}, {"y", empty}});
}

TEST_P(EdgeCase, Ec04ConcatOnAxisZeroAgainstSequenceConcat) {
  Expect("c = concat([a b]); p = sequence_pool(c, pooltype=SUM); s = sequence_concat([a b])",
         {{"a", Seqs("[[1], [2, 3]]")}, {"b", Seqs("[[4, 5, 6], [7]]")}},
         {{"c", Seqs("[[1], [2, 3], [4, 5, 6], [7]]")},
          {"p", Column("[1, 5, 15, 7]")},
          {"s", Seqs("[[1, 4, 5, 6], [2, 3, 7]]")}});
}

TEST_P(EdgeCase, Ec05ASequenceOperatorAfterADynamicRnn) {
  const Batch feeds = {{"x", Seqs("[[3], [1, 1, 2]]")}, {"pad", Dense("[-1]")}};
  EXPECT_EQ(Load(Doubling(), feeds).program().blocks[0].FindVar("y")->lod_level, 1);
  Expect(Doubling() + "padded, lengths = sequence_pad(y, pad)", feeds,
         {{"y", Seqs("[[3], [1, 3, 8]]")},
          {"padded", Dense("[[[3], [-1], [-1]], [[1], [3], [8]]]")},
          {"lengths", Dense("[1, 3]", kInt64)}});
}

TEST_P(EdgeCase, Ec06SequenceConcatOfTwoLevelInputs) {
  Expect("y = sequence_concat([a b])",
         {{"a", Nested("[[[1], [2, 3]], [[4]]]")}, {"b", Nested("[[[5, 6]], [[7], [8, 9]]]")}},
         {{"y", Nested("[[[1], [2, 3], [5, 6]], [[4], [7], [8, 9]]]")}});
}

TEST_P(EdgeCase, Ec07InitialMemoryFollowsTheRankTableAndTiesStayInOrder) {
  Expect(Rnn(kDoubling),
         {{"x", Seqs("[[1], [2, 3, 4], [5, 6], [7, 8]]")}, {"h0", Column("[10, 20, 30, 40]")}},
         {{"ranked", Column("[20, 30, 40, 10]")},
          {"y", Seqs("[[21], [42, 87, 178], [65, 136], [87, 182]]")}});
}

TEST_P(EdgeCase, Ec08ShrinkingAMemoryThatHasLoD) {
  const std::string script = "table = lod_rank_table(by); y = shrink_rnn_memory(x, table, i)";
  Batch feeds = {{"by", Seqs("[[0, 0, 0], [0, 0], [0]]")}, {"x", Seqs("[[1, 2], [3], [4, 5, 6]]")}};
  int step = 0;
  for (const char* y : {"[[1, 2], [3], [4, 5, 6]]", "[[1, 2], [3]]", "[[1, 2]]"}) {
    feeds["i"] = Dense(Format("[{}]", step++), kInt64);
    Expect(script, feeds, {{"y", Seqs(y)}});
  }
  feeds["i"] = Dense("[1]", kInt64);
  feeds["dy"] = Column("[7, 8, 9]");
  Expect(script + "; loss = elementwise_mul(y, dy)", feeds,
         {{"x@GRAD", Seqs("[[7, 8], [9], [0, 0, 0]]")}}, "loss");
}

TEST_P(EdgeCase, Ec09ReversedGruWithUnequalLengths) {
  Expect("y = gru(x, Weight=w, is_reverse=true)",
         {{"x", Seqs("[[[1, 0, 2]], [[0, 1, -1], [-1, 0, 1], [2, -1, 0.5]]]")}, {"w", GruWeight()}},
         {{"y", Seqs("[[0.704761], [-0.085969, 0.537970, 0.407031]]")}});
}

TEST_P(EdgeCase, Ec10TheTwoGruFormulasWithH0) {
  Expect("y = gru(x, Weight=w, H0=h0); z = gru(x, Weight=w, H0=h0, origin_mode=true)",
         {{"x", Seqs("[[[1, 0, 1]], [[2, 1, -1], [-1, 0, 2]]]")},
          {"w", GruWeight()},
          {"h0", Column("[0.5, -1]")}},
         {{"y", Seqs("[[0.763763], [-0.957973, -0.615552]]")},
          {"z", Seqs("[[0.575569], [-0.990623, 0.539032]]")}});
}

TEST_P(EdgeCase, Ec11AWhileThatOverwritesItsOwnInput) {
  const std::string script = R"(i = fill_constant(shape=[1], dtype=3); more = less_than(i, n)
      while(more) { x = elementwise_mul(x, w); i = increment(i); more = less_than(i, n) })";
  Expect(script, {{"x", Dense("[5]")}, {"w", Dense("[2]")}, {"n", Dense("[3]", kInt64)}},
         {{"x", Dense("[40]")}, {"x@GRAD", Dense("[8]")}, {"w@GRAD", Dense("[60]")}}, "x");
  Expect(script, {{"x", Dense("[5]")}, {"w", Dense("[2]")}, {"n", Dense("[0]", kInt64)}},
         {{"x", Dense("[5]")}, {"x@GRAD", Dense("[1]")}, {"w@GRAD", Dense("[0]")}}, "x");
}

TEST_P(EdgeCase, Ec12TheLastMemoryUpdateDoesNotReachTheLoss) {
  Expect(Rnn("out = elementwise_mul(xt, h); p = elementwise_mul(h, w); next = sum([p xt])"),
         {{"x", Seqs("[[1, 2, 3], [4]]")}, {"h0", Column("[1, 1]")}, {"w", Dense("[2]")}},
         {{"y", Seqs("[[1, 6, 24], [4]]")},
          {"x@GRAD", Seqs("[[9, 6, 8], [1]]")},
          {"w@GRAD", Dense("[17]")}},
         "y");
}

TEST_P(EdgeCase, Ec13SequenceExpandGradientWithARepeatCountOfZero) {
  Expect("y = sequence_expand(x, by, ref_level=0); loss = elementwise_mul(y, dy)",
         {{"x", Seqs("[[1, 2], [3], [4]]")},
          {"by", Seqs("[[0, 0], [], [0, 0, 0]]")},
          {"dy", Column("[1, 2, 3, 4, 5, 6, 7]")}},
         {{"y", Seqs("[[1, 2], [1, 2], [4], [4], [4]]")}, {"x@GRAD", Seqs("[[4, 6], [0], [18]]")}},
         "loss");
}

TEST_P(EdgeCase, Ec14SequenceConcatWithAFrozenInputAndARepeatedOne) {
  const std::string script =
      "param a; param b; stop b; y = sequence_concat([a b a]); loss = elementwise_mul(y, dy)";
  const Batch feeds = {{"a", Seqs("[[1], [], [2, 3]]")},
                       {"b", Seqs("[[7, 8], [9], []]")},
                       {"dy", Column("[1, 2, 3, 4, 5, 6, 7, 8, 9]")}};
  Expect(
      script, feeds,
      {{"y", Seqs("[[1, 7, 8, 1], [9], [2, 3, 2, 3]]")}, {"a@GRAD", Seqs("[[5], [], [14, 16]]")}},
      "loss");
  Batch trained =
      Load(script, feeds).Minimize("loss", {"sgd", 1}, {"a", "b"})(WithReal(kFloat32, feeds));
  EXPECT_EQ(ToString(trained["a"]), "[[-4], [], [-12, -13]]");
  EXPECT_EQ(ToString(trained["b"]), "[[7, 8], [9], []]");
}

TEST_P(EdgeCase, Ec15SequenceSoftmaxOnLargeValues) {
  Expect("y = sequence_softmax(x)", {{"x", Seqs("[[500, 501, 502], [0, 1]]")}},
         {{"y", Seqs("[[0.090031, 0.244728, 0.665241], [0.268941, 0.731059]]")}});
}

TEST_P(EdgeCase, Ec16ABatchOfOne) {
  Expect("y, n = sequence_pad(x, zero)",
         {{"x", Seqs("[[[1, 2], [3, 4], [5, 6]]]")}, {"zero", Dense("[0]")}},
         {{"y", Dense("[[[1, 2], [3, 4], [5, 6]]]")}, {"n", Dense("[3]", kInt64)}});
}

TEST_P(EdgeCase, Ec17SequenceConvStaysInsideEachSequence) {
  const auto expect = [](std::string_view x, std::string_view y) {
    Expect("y = sequence_conv(x, w, contextLength=3, contextStart=-1)",
           {{"x", Seqs(x)}, {"w", Column("[100, 10, 1]")}}, {{"y", Seqs(y)}});
  };
  expect("[[1, 2], [3], [4, 5, 6]]", "[[12, 120], [30], [45, 456, 560]]");
  expect("[[1, 2]]", "[[12, 120]]");
  expect("[[3]]", "[[30]]");
  expect("[[4, 5, 6]]", "[[45, 456, 560]]");
}

TEST_P(EdgeCase, Ec18AShortRunAfterALongOne) {
  const Function run = Load(Doubling() + "length = lod_array_length(ys)", {{"x", Seqs("[[1]]")}})
                           .Predict({"y", "length"});
  Batch results = run({{"x", Seqs("[[1, 1, 1, 1]]", kFloat32)}});
  EXPECT_EQ(ToString(results["y"]) + ToString(results["length"]), "[[1, 3, 7, 15]][4]");
  results = run({{"x", Seqs("[[5], [1, 2]]", kFloat32)}});
  EXPECT_EQ(ToString(results["y"]) + ToString(results["length"]), "[[5], [1, 4]][2]");
}

// Variables and saved steps are in the pooled host memory too.
TEST_P(EdgeCase, Ec19MemoryStaysFlat) {
  const Batch feeds = {{"x", Seqs("[[2, 0, 1], [6]]", kFloat32)}};
  const Function run = Load(Doubling(), feeds).Predict({"y"});
  const auto memory_after = [&](int runs) {
    for (int i = 0; i < runs && !HasFailure(); ++i)
      EXPECT_EQ(ToString(run(feeds)["y"]), "[[2, 4, 9], [6]]");
    std::vector<int64_t> bytes;
    for (const Place where :
         {Place::Cpu(), place(), place().is_host() ? place() : Place::Pinned()}) {
      bytes.push_back(DeviceContextPool::MemoryOf(where).live_bytes);
      bytes.push_back(DeviceContextPool::MemoryOf(where).reserved_bytes);
    }
    return bytes;
  };
  const std::vector<int64_t> early = memory_after(1000);
  EXPECT_THAT(memory_after(19000), testing::Pointwise(testing::Le(), early));
}

TEST_P(EdgeCase, Ec20ThreadsWithDifferentLengths) {
  const Function run =
      Load(Doubling() + "last = sequence_pool(y, pooltype=LAST)", {{"x", Seqs("[[1]]")}})
          .Predict({"last"});
  std::vector<std::jthread> threads;
  for (int k = 1; k <= 8; ++k) {
    threads.emplace_back([&run, k] {
      const Batch feeds = {
          {"x", LoDTensor::FromValues(std::vector<float>(k + 1, 1), {k + 1, 1}, {{0, k, k + 1}})}};
      for (int i = 0; i < 1000; ++i)
        ASSERT_EQ(ToString(run(feeds)["last"]), Format("[{}, 1]", (1 << k) - 1));
    });
  }
}

TEST_P(EdgeCase, Ec21MalformedLoD) {
  const auto feed = [](std::string_view lod) {
    ParseBatch(
        Format(R"({{"x": {{"shape": [6, 1], "lod": {}, "data": [1, 2, 3, 4, 5, 6]}}}})", lod),
        Script("", {{"x", Seqs("[[1]]")}}).blocks[0]);
  };
  EXPECT_ERROR(feed("[[2, 1, 3]]"), "'x'", "level 0 does not start at 0", "[[0, 2, 3, 6]]");
  EXPECT_ERROR(feed("[[0, 4, 2, 6]]"), "level 0 falls from 4 to 2");
  EXPECT_ERROR(feed("[[0, 2, 5]]"), "level 0 ends at 5 but there are 6 rows");
}

TEST_P(EdgeCase, Ec22ASequenceOperatorOnAPlainTensor) {
  const Batch plain = {{"words", Column("[1, 2, 3]", kFloat32)}};
  for (const std::string type : {"sequence_pool", "sequence_softmax", "sequence_concat"}) {
    const std::string script = "y = " + type + "(words)";
    EXPECT_ERROR(Load(script, plain), type, "input X", "'words'", "has no LoD");
    EXPECT_ERROR(Load(script, {{"words", Seqs("[[1]]")}}).Predict({"y"})(plain), type, "input X",
                 "'words'", "has no LoD");
  }
}

TEST_P(EdgeCase, Ec23AnIdOutsideTheEmbeddingTable) {
  Batch feeds = {{"w", Dense("[[1, 2], [3, 4], [5, 6], [7, 8]]", kFloat32)},
                 {"ids", Column("[1, 4]", kInt64)}};
  const Function run = Load("y = lookup_table(w, ids)", feeds).Predict({"y"});
  EXPECT_ERROR(run(feeds), "lookup_table", "id 4", "height is 4");
  feeds["ids"] = Column("[3, 0]", kInt64);
  EXPECT_EQ(ToString(run(feeds)["y"]), "[[7, 8], [1, 2]]");
}

TEST_P(EdgeCase, Ec24AProgramOlderThanSomeAttributes) {
  const auto run_saved = [](std::string_view script, const Batch& values) {
    const Batch feeds = WithReal(kFloat32, values);
    const std::string saved = SerializeProgram(Script(script, feeds));
    return Model(ParseProgram(saved), {.place = place()}).Predict({"y"})(feeds)["y"];
  };
  EXPECT_TENSOR(run_saved("y = sequence_pool(x, pooltype=SUM)", {{"x", Seqs("[[4, 5], []]")}}),
                Column("[9, 0]", kFloat32));
  EXPECT_TENSOR(run_saved("y = gru(x, Weight=w)",
                          {{"x", Seqs("[[[1, 0, 1], [-1, 1, 2]]]")}, {"w", GruWeight()}}),
                Seqs("[[0.556770, 0.696109]]", kFloat32));
}

}  // namespace
}  // namespace lodflow::test
