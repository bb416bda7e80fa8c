// Training on several ranks, against one process that has the whole batch.
#include <csignal>

#include "api/distributed/shards.h"
#include "compiler/distributed/data_parallel.h"
#include "framework/analysis/blocks.h"
#include "framework/analysis/verify.h"
#include "framework/io/json.h"
#include "framework/io/program_io.h"
#include "tests/support/dice.h"
#include "tests/support/gradients.h"
#include "tests/support/launcher.h"
#include "tests/support/process.h"
#include "tests/support/script.h"
#include "tests/support/tensors.h"

namespace lodflow::test {
namespace {

constexpr int kSteps = 50;

// From 1 to 7 sequences, some empty and some far longer than the rest.
Batch BatchOf(int step) {
  Dice dice(step);
  std::vector<std::vector<int64_t>> sequences(dice.Between(1, 7));
  for (auto& ids : sequences) {
    ids.resize(&ids == &sequences.back() ? dice.Between(2, 20) : dice.Between(0, 4));
    for (int64_t& id : ids) id = dice.Between(0, 29);
  }
  const LoDTensor ids = LoDTensor::FromNested(sequences);
  return {{"ids", ids},
          {"per_token", As(kFloat32, Noise({ids.dims()[0], 1}, step))},
          {"h0", As(kFloat32, Noise({ids.NumElements(), 4}, step))}};
}

Batch FirstValues(int seed) {
  const std::map<std::string, Dims> shapes = {
      {"embedding", {30, 4}}, {"w", {4, 4}},    {"gates", {4, 12}},   {"state", {4, 12}},
      {"gain", {4}},          {"average", {4}}, {"large", {70000, 4}}};
  Batch values;
  for (const auto& [name, dims] : shapes) values[name] = As(kFloat32, Noise(dims, ++seed));
  return values;
}

ProgramDesc ProgramOf(const std::string& script) {
  Batch declared = BatchOf(0);
  std::string head;
  for (const auto& [name, tensor] : FirstValues(0)) {
    declared[name] = tensor;
    head += Format("param {}; ", name);
  }
  return Script(head + "x = lookup_table(embedding, ids)\n" + script, declared, kFloat32);
}

struct Training {
  std::string script;
  Optimizer optimizer = {"sgd", 0.05};
  Names fetches = {"loss"};
};

// `errors` has a row for each token.
const std::string kGru = R"(
    projected = mul(x, gates); y = gru(projected, H0=h0, Weight=state)
    off = elementwise_sub(y, per_token); errors = square(off)
)";
const std::string kMean = "; loss = mean(errors)";

std::vector<Training> Trainings() {
  const std::string cell = "hw = mul(h, w); s = sum([hw xt]); next = tanh(s); out = assign(next)";
  const std::string by_sequence = "each = sequence_pool(errors, pooltype=SUM); loss = mean(each)";
  return {
      {kGru + kMean, {"sgd", 0.1}, {"loss", "y", "x@GRAD", "state@GRAD", "embedding@GRAD"}},
      {kGru + by_sequence, {"adam", 0.003, 0.5}},
      {kGru + "loss = reduce_sum(errors, reduce_all=true)", {"momentum", 0.001}},
      {kGru + "loss = assign(errors)", {"adagrad", 0.01}},
      {kGru + "loss = reduce_mean(errors, dim=[0])", {"lazy_adam", 0.003}},
      // A weighted mean, under a root, with a penalty that must count once.
      {kGru + R"(weights = exp(per_token); weighted = elementwise_mul(errors, weights)
                 a = reduce_sum(weighted, reduce_all=true); b = reduce_sum(weights, reduce_all=true)
                 ratio = elementwise_div(a, b); root = sqrt(ratio)
                 penalty = squared_l2_norm(w); loss = sum([root penalty]))"},
      {Rnn(cell) + "errors = square(y)" + kMean},
      // The table's gradient is unset on a rank whose loop takes no step.
      {"order = lod_rank_table(ids); words = lod_tensor_to_array(ids, order)" +
           Rnn(R"(word = read_from_array(X=words, I=t); row = lookup_table(large, word)
              s = sum([h row xt]); next = tanh(s); out = assign(next))") +
           "errors = square(y)" + kMean,
       {"lazy_adam", 0.003}},
      // A table that is also a matrix has a dense gradient, and this one fills a bucket.
      {R"(rows = lookup_table(large, ids); all = square(large); penalty = mean(all)
          both = elementwise_mul(x, rows); errors = square(both); fit = mean(errors)
          loss = sum([fit penalty]))"},
      // These need the whole batch.
      {R"(spread = fill_constant(shape=[4], value=1); stop average
          y, MeanOut=average = batch_norm(x, gain, gain, average, spread, epsilon=0.1)
          off = elementwise_sub(y, per_token); errors = square(off))" +
       kMean},
      {kGru + "loss = reduce_max(errors, dim=[0])"},
  };
}

Model ModelOf(const Training& training, const Options& options) {
  Model model(ProgramOf(training.script), options);
  model.SetParameters(FirstValues(100 * model.rank()));  // Only rank 0's may count.
  return model;
}

void ExpectSame(const Batch& actual, const Batch& expected) {
  for (const auto& [name, tensor] : expected) EXPECT_TENSOR(actual.at(name), tensor, 1e-5) << name;
}

void Train(const Model& model, const Training& training, int begin, int end) {
  const Function step = model.Minimize("loss", training.optimizer, training.fetches);
  for (int i = begin; i < end; ++i) step(BatchOf(i));
}

Batch TrainedAlone(const Training& training, int steps) {
  const Model model = ModelOf(training, {});
  Train(model, training, 0, steps);
  return model.Parameters();
}

class Distributed : public OnEachPlace {
 protected:
  // NCCL wants a GPU for each rank.
  static std::vector<int> Counts() {
    return place().is_host() ? std::vector{1, 2, 4} : std::vector{1};
  }
};
ON_EACH_PLACE(Distributed);

TEST_P(Distributed, RanksTrainAsOneProcess) {
  SKIP_WITHOUT_MPI();
  if (!OnRanks(Counts())) return;
  for (const Training& training : Trainings()) {
    SCOPED_TRACE(training.script);
    const bool optimize = training.optimizer.type != "momentum";
    const Model together =
        ModelOf(training, {.place = place(), .optimize = optimize, .distributed = true});
    const Model alone = ModelOf(training, {.place = place(), .threads = 1});
    const Function step = together.Minimize("loss", training.optimizer, training.fetches);
    const Function expected = alone.Minimize("loss", training.optimizer, training.fetches);
    for (int i = 0; i < kSteps && !HasFailure(); ++i)
      ExpectSame(step(BatchOf(i)), expected(BatchOf(i)));
    ExpectSame(together.Parameters(), alone.Parameters());
    ASSERT_FALSE(HasFailure());
    EXPECT_NE(Difference(together.Parameter("embedding"), FirstValues(0)["embedding"], 1e-3), "");
  }
  const std::string loaded = ReadFile("/proc/self/maps");
  EXPECT_EQ(loaded.find("liblodflow_nccl") != std::string::npos, !place().is_host());
}

TEST_P(Distributed, CollectiveOperators) {
  SKIP_WITHOUT_MPI();
  const int ranks = place().is_host() ? 3 : 1;
  if (!OnRanks({ranks})) return;
  const Batch declared = {{"x", Column("[0]")}, {"s", Nested("[[[0]]]")}};
  const Model model(Script(Format(R"(total = all_reduce(x); last = broadcast(x, root={})
                                     all = all_gather(s); a = mean(all); b = mean(last)
                                     loss = sum([a b]))",
                                  ranks - 1),
                           declared),
                    {.place = place(), .distributed = true});
  const std::array<LoDTensor, 3> parts = {
      Nested("[[[1], [2, 3]]]"), Nested("[[[0]]]").SliceInLevel(0, 0, 0), Nested("[[], [[4]]]")};
  const int rank = model.rank();
  Batch results = model.Differentiate("loss", {"total", "last", "all", "x@GRAD", "s@GRAD"})(
      {{"x", Column(Format("[{}]", rank + 1))}, {"s", parts.at(rank)}});
  EXPECT_TENSOR(results["total"], Column(ranks == 3 ? "[6]" : "[1]"));
  EXPECT_TENSOR(results["last"], Column(Format("[{}]", ranks)));
  EXPECT_TENSOR(results["all"], ranks == 3 ? Nested("[[[1], [2, 3]], [], [[4]]]") : parts[0]);
  EXPECT_TENSOR(results["x@GRAD"], Column(Format("[{}]", rank == ranks - 1 ? ranks : 0)));
  EXPECT_THAT(ToDoubles(results["s@GRAD"]),
              testing::Each(testing::DoubleEq(ranks == 3 ? 0.75 : 1.0 / 3)));
}

TEST(Ranks, ACheckpointOutlivesAKilledRankAndResumesOnMore) {
  SKIP_WITHOUT_MPI();
  const Training training = Trainings()[1];
  if (IsRank()) {
    const Path file = LaunchNote();
    Model model = ModelOf(training, {.distributed = true});
    for (int done = exists(file) ? std::stoi(model.LoadCheckpoint(file)) : 0; done < kSteps;
         ++done) {
      if (model.num_ranks() == 2 && model.rank() == 1 && done == 25) std::raise(SIGKILL);
      Train(model, training, done, done + 1);
      if (done % 10 == 9) model.SaveCheckpoint(file, std::to_string(done + 1));
    }
    return;
  }
  const Scratch scratch;
  Model model = ModelOf(training, {});
  const Outcome killed = LaunchThisTest(2, scratch / "checkpoint");
  EXPECT_NE(killed.status, 0);
  ExpectMentions(killed.out + killed.err, {"rank 1", "signal 9"});
  EXPECT_EQ(model.LoadCheckpoint(scratch / "checkpoint"), "20");
  ExpectSame(model.Parameters(), TrainedAlone(training, 20));

  EXPECT_EQ(LaunchThisTest(4, scratch / "checkpoint").status, 0);
  EXPECT_EQ(model.LoadCheckpoint(scratch / "checkpoint"), "50");
  ExpectSame(model.Parameters(), TrainedAlone(training, kSteps));
}

TEST(Ranks, ThatDoDifferentThingsEndTheJob) {
  SKIP_WITHOUT_MPI();
  if (IsRank()) {
    const Training training = Trainings()[1];
    const Model model = ModelOf(training, {.distributed = true});
    const int rank = model.rank();
    return Train(model, training, LaunchNote() == "other batch" ? rank : 0, 2 + rank);
  }
  for (const auto& [note, cause] :
       {std::pair{"other batch", "rank 1 has another batch"},
        {"more steps", "rank 0 has reached its end, but rank 1 takes"}}) {
    const Outcome outcome = LaunchThisTest(2, note);
    EXPECT_NE(outcome.status, 0);
    ExpectMentions(outcome.out + outcome.err, {cause});
  }
}

TEST(Ranks, DrawTheirOwnMasks) {
  SKIP_WITHOUT_MPI();
  if (!OnRanks({2})) return;
  const Model model = ModelOf({"errors = dropout(x)" + kMean}, {.distributed = true});
  const std::vector<int64_t> ids(20, 1);
  const LoDTensor kept = model.Minimize(
      "loss", {}, {"errors"})({{"ids", LoDTensor::FromNested(std::vector{ids, ids})}})["errors"];
  EXPECT_NE(Difference(kept.SliceInLevel(0, 0, 1), kept.SliceInLevel(0, 1, 2)), "");
}

TEST(Ranks, RunProgram) {
  SKIP_WITHOUT_MPI();
  const Scratch scratch;
  const Training training = {kGru + kMean, {"sgd", 0.1}};
  ModelOf(training, {}).Save(scratch / "first");
  std::string lines;
  for (int step = 0; step < kSteps; ++step) {
    const Batch batch = BatchOf(step);
    lines +=
        ToJson(NamesOf(batch), std::array{batch.at("h0"), batch.at("ids"), batch.at("per_token")}) +
        "\n";
  }
  const auto run = [&](int ranks, int epochs, const std::string& input) {
    return Mpirun(ranks, "run_program",
                  {Format("--program={}", scratch / "first"), Format("--save={}", scratch / "last"),
                   Format("--checkpoint={}", scratch / "state"), Format("--epochs={}", epochs),
                   "--feed=-", "--minimize=loss", "--fetch=loss", "--optimizer=sgd",
                   "--learning_rate=0.1", "--distributed"},
                  input);
  };
  const Outcome first = run(2, 1, lines);
  EXPECT_EQ(first.status, 0) << first.err;
  EXPECT_EQ(std::ranges::count(first.out, '\n'), kSteps);
  Model expected = ModelOf(training, {});
  Train(expected, training, 0, kSteps);
  ExpectSame(Model::Load(scratch / "last").Parameters(), expected.Parameters());

  // Only rank 1 meets the bad id.
  const std::string checkpoint = ReadFile(scratch / "state" / "checkpoint");
  const Outcome bad = run(
      2, 2,
      lines + R"({"ids": [[1], [30]], "per_token": [0, 0], "h0": [[0, 0, 0, 0], [0, 0, 0, 0]]})");
  EXPECT_EQ(bad.status, 1);
  ExpectMentions(bad.err, {"line 51", "rank 1", "lookup_table", "30"});
  EXPECT_EQ(ReadFile(scratch / "state" / "checkpoint"), checkpoint);

  ExpectMentions(run(3, 2, lines).err, {"resuming after epoch 1"});
  Train(expected, training, 0, kSteps);
  ExpectSame(Model::Load(scratch / "last").Parameters(), expected.Parameters());
}

TEST(Ranks, ThatAnotherLauncherHasStartedAreRefused) {
  SKIP_WITHOUT_MPI();
  const Outcome outcome = CommandWith(
      {{"SLURM_STEP_NUM_TASKS", "4"}, {"OMPI_MCA_ess_singleton_isolated", "1"}}, "run_program",
      {"--program=examples/word_language/model.pbtxt", "--minimize=loss", "--distributed"});
  EXPECT_EQ(outcome.status, 1);
  ExpectMentions(outcome.err, {"SLURM_STEP_NUM_TASKS is 4", "--mpi=pmix"});
}

TEST(Shares, HaveAboutEquallyManyTokens) {
  const Batch batch = {{"x", Seqs("[[1], [2], [], [3, 4], [5, 6, 7, 8]]")},
                       {"labels", Column("[1, 2, 3, 4, 5]")},
                       {"weights", Column("[1, 2, 3, 4, 5, 6, 7, 8]")},
                       {"rate", Column("[9]")}};
  const Names cut = {"labels", "weights", "x"};
  Batch second = ShardOf(batch, cut, 1, 2);
  EXPECT_TENSOR(ShardOf(batch, cut, 0, 2)["x"], Seqs("[[1], [2], [], [3, 4]]"));
  EXPECT_TENSOR(second["x"], Seqs("[[5, 6, 7, 8]]"));
  EXPECT_TENSOR(second["labels"], Column("[5]"));
  EXPECT_TENSOR(second["weights"], Column("[5, 6, 7, 8]"));
  EXPECT_TENSOR(second["rate"], Column("[9]"));
  EXPECT_TENSOR(ShardOf(batch, {"labels"}, 1, 2)["labels"], Column("[3, 4, 5]"));
  EXPECT_EQ(ShardOf(batch, cut, 2, 4)["x"].NumElements(), 0);
  EXPECT_ERROR(ShardOf(batch, {"rate", "x"}, 0, 2), "'rate' has 1 rows", "5 sequences of 'x'");
}

ShardedForward Shared(const std::string& script) {
  ProgramDesc program = ProgramOf(script);
  Verify(program);
  MakeNamesUnique(program);
  return ShardForward(program, {"h0", "ids", "per_token"}, "loss", {"loss"}, 2);
}

TEST(ShardForward, RefusesALoopThatMixesSequences) {
  EXPECT_ERROR(
      Shared(Rnn("centre = mean(xt); next = elementwise_sub(h, centre); out = assign(next)") +
             "loss = mean(y)"),
      "(mean)", "'loss' may depend on which sequences a rank has");
  EXPECT_ERROR(Shared(Rnn(kDoubling) + "loss = cast(t, out_dtype=REAL)"), "(while)");
}

TEST(ShardForward, WarnsIfEachRankDoesTheWorkOfAll) {
  EXPECT_EQ(Shared(Rnn(kDoubling) + "loss = reduce_max(y)").warning, "");
  ExpectMentions(Shared("p = softmax(x, axis=0); loss = mul(p, w)").warning,
                 {"(softmax)", "whole batch"});
}

}  // namespace
}  // namespace lodflow::test
