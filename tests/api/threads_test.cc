// Eight threads on one model, at sizes that wake the helper threads. `make sanitize-threads` runs
// these under ThreadSanitizer.
#include <atomic>
#include <chrono>
#include <latch>
#include <thread>

#include "api/streams.h"
#include "platform/cpu/threads.h"
#include "tests/support/environment.h"
#include "tests/support/published_cells.h"
#include "tests/support/script.h"
#include "tests/support/tensors.h"

namespace lodflow::test {
namespace {

constexpr int kThreads = 8;

// Calls `work(k)` on each of them, all at once.
void OnEachThread(const std::function<void(int)>& work) {
  std::latch ready(kThreads);
  std::vector<std::jthread> threads(kThreads);
  for (int k = 0; k < kThreads; ++k) {
    threads[k] = std::jthread([&, k] {
      ready.arrive_and_wait();
      work(k);
    });
  }
}

struct Network {
  std::string script;
  std::string output;
  Batch parameters;
  Batch feeds;
};

const Lengths kLengths = {9, 0, 14, 3, 11, 7, 1, 12};

// Two directions that become a pair, a fused product, attention and a sparse gradient.
Network BuiltInLayers() {
  const LoD lod = LoD::FromLengths({kLengths});
  std::vector<double> ids(lod.NumRows());
  for (size_t i = 0; i < ids.size(); ++i) ids[i] = static_cast<double>(i * i % 20);
  return {R"(param rows; param u; param v; param b; param w
             e = lookup_table(rows, words, is_sparse=true)
             ahead = lstm(e, u, b, use_peepholes=false)
             back = lstm(e, v, b, use_peepholes=false, is_reverse=true)
             both = concat([ahead back], axis=1); p = mul(both, w); t = tanh(p)
             a = sequence_attention(t, t, t); y = sequence_pool(a, pooltype=SUM))",
          "y",
          {{"rows", Noise({20, 256}, 1)},
           {"u", Noise({64, 256}, 2)},
           {"v", Noise({64, 256}, 3)},
           {"b", Noise({1, 256}, 4)},
           {"w", Noise({128, 64}, 5)}},
          {{"words", FromDoubles(ids, kInt64, {lod.NumRows(), 1}, lod)}}};
}

Network Loop() {
  const LoopProgram loop =
      PublishedCell("lstm_with_one_norm", 48, {}, LoopWriter::Start::kGiven, {kLengths});
  Network network = {loop.script, loop.outputs[0], {}, loop.batches[0]};
  for (const VarDesc& var : Script(loop.script, network.feeds).Parameters()) {
    network.parameters.insert(network.feeds.extract(var.name));
  }
  return network;
}

struct Trial {
  std::string name;
  Network (*network)();
  Options options;
};
void PrintTo(const Trial& trial, std::ostream* out) { *out << trial.name; }

std::vector<Trial> Trials() {
  std::vector<Trial> trials;
  for (const Place place : {Place::Cpu(), Place::Cuda()}) {
    const std::string where = place.is_host() ? "cpu" : "cuda";
    const Options options = {.place = place, .threads = 2};
    trials.push_back({"layers_" + where, BuiltInLayers, options});
    trials.push_back({"compiled_loop_" + where, Loop, options});
    trials.push_back({"plain_loop_" + where, Loop, options});
    trials.back().options.optimize = false;
  }
  return trials;
}

// While the helpers serve another thread, a caller does a kernel's parts as one.
constexpr double kTolerance = 1e-9;

class SharedModel : public testing::TestWithParam<Trial> {
 protected:
  void SetUp() override { SKIP_WITHOUT(GetParam().options.place); }

  Model NewModel() const {
    Batch declared = network_.feeds;
    declared.insert(network_.parameters.begin(), network_.parameters.end());
    Model model(Script(network_.script, declared), GetParam().options);
    model.SetParameters(network_.parameters);
    return model;
  }

  Function Predict(const Model& model) const { return model.Predict({network_.output}); }
  Function Train(const Model& model) const {
    return model.Minimize(network_.output, {"adam", 0.01}, {network_.output});
  }
  LoDTensor Run(const Function& function) const { return function(network_.feeds).begin()->second; }

  // The output before the first step of training, and after each.
  std::vector<LoDTensor> History(int steps) const {
    const Model model = NewModel();
    const Function train = Train(model);
    std::vector<LoDTensor> history(steps + 1);
    std::ranges::generate(history, [&] { return Run(train); });
    return history;
  }

  const Network network_ = GetParam().network();
};
INSTANTIATE_TEST_SUITE_P(, SharedModel, testing::ValuesIn(Trials()),
                         testing::PrintToStringParamName());

// They race to make the plans, and to pack the weights and their transposes.
TEST_P(SharedModel, GivesEachThreadALoneThreadsResultsFromItsFirstRun) {
  const auto gradient = [&](const Model& model) {
    return model.Differentiate(network_.output, {GradientName(network_.parameters.begin()->first)});
  };
  const std::array expected = {Run(Predict(NewModel())), Run(gradient(NewModel()))};
  const Model model = NewModel();
  const std::array shared = {Predict(model), gradient(model)};
  OnEachThread([&](int k) {
    EXPECT_TENSOR(Run(shared[k % 2]), expected[k % 2], kTolerance);
    EXPECT_TENSOR(Run(k < kThreads / 2 ? Predict(model) : gradient(model)),
                  expected[k < kThreads / 2 ? 0 : 1], kTolerance);
  });
}

// Each step overwrites weights that the readers have packed.
TEST_P(SharedModel, ShowsReadersOnlyWholeStepsInOrder) {
  constexpr int kSteps = 4;
  const std::vector<LoDTensor> history = History(kSteps);
  ASSERT_NE(Difference(history[0], history[1], kTolerance), "");
  const Model model = NewModel();
  const Function predict = Predict(model);
  const Function train = Train(model);
  std::atomic<int> trainers = 2;
  OnEachThread([&](int k) {
    if (k < 2) {
      for (int step = 0; step < kSteps / 2; ++step) Run(train);
      --trainers;
      return;
    }
    auto seen = history.begin();
    for (bool last = false; !last;) {
      last = trainers == 0;
      const LoDTensor output = Run(predict);
      seen = std::find_if(seen, history.end(), [&](const LoDTensor& expected) {
        return Difference(output, expected, kTolerance).empty();
      });
      ASSERT_LT(seen - history.begin(), std::ssize(history));
    }
    EXPECT_EQ(seen - history.begin(), kSteps);
  });
}

TEST_P(SharedModel, IsSavedAndSetWhileItRuns) {
  const Scratch scratch;
  Model model = NewModel();
  const LoDTensor expected = Run(Predict(NewModel()));
  Function idle_step = model.Minimize(network_.output, {"sgd", 0}, {network_.output});
  OnEachThread([&](int k) {
    const Path path = scratch / std::to_string(k);
    switch (k % 4) {
      case 0:
        model.SaveCheckpoint(path);
        model.LoadCheckpoint(path);
        break;
      case 1:
        model.Save(path);
        model.LoadParameters(path);
        break;
      case 2:
        idle_step.SetLearningRate(0);
        EXPECT_TENSOR(Run(idle_step), expected, kTolerance);
        break;
      default:
        model.SetParameters(model.Parameters());
    }
    EXPECT_TENSOR(Run(Predict(model)), expected, kTolerance);
  });
}

// Each run lingers until a later one has begun, if one can, so the readers always overlap.
TEST(Readers, DoNotKeepAWriterWaiting) {
  const Batch one = {{"w", Dense("[1]")}};
  std::atomic<int> runs = 0;
  const auto linger = [&] {
    const int mine = ++runs;
    for (int nap = 0; nap == 0 || (nap < 100 && runs == mine); ++nap) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    return false;
  };
  Model model(Script("param w; y = square(w)", one), {.should_stop = linger});
  model.SetParameters(one);
  const Function predict = model.Predict({"y"});
  OnEachThread([&](int k) {
    if (k == 0) {
      while (runs < 2 * kThreads) std::this_thread::yield();
      return model.SetParameters({{"w", Dense("[3]")}});
    }
    constexpr int kPatience = 5000;
    int tries = 0;
    while (tries < kPatience && ToString(predict()["y"]) != "[9]") ++tries;
    EXPECT_LT(tries, kPatience);
  });
}

// Each part of the later job waits for the other, so it ends only if a worker comes to help.
TEST(ThreadPool, HelpsAJobThatOpenedWhileAllWorkersWereBusy) {
  const auto until = [](const auto& ready) {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(60);
    while (!ready() && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
    return ready();
  };
  // No other test asks for more threads, so the first job takes every worker.
  const int parts = std::max<int>(2 * kThreads, std::thread::hardware_concurrency()) + 1;
  std::atomic<int> first = 0;
  std::atomic<int> later = 0;
  std::thread other([&] {
    ParallelFor(parts, parts, kParallelWork, [&](int64_t /*begin*/, int64_t /*end*/) {
      ++first;
      until([&] { return later > 0; });
    });
  });
  EXPECT_TRUE(until([&] { return first == parts; }));
  ParallelFor(2, 2, kParallelWork, [&](int64_t begin, int64_t end) {
    ++later;
    EXPECT_EQ(end - begin, 1);
    EXPECT_TRUE(until([&] { return later == 2; }));
  });
  other.join();
}

TEST(ThreadPool, GivesEachOfManyCallersTheSameParts) {
  OnEachThread([](int k) {
    const int parts = 2 + k % 3;
    for (int round = 0; round < 500; ++round) {
      std::vector<int64_t> ends(12);
      ParallelFor(parts, 12, kParallelWork,
                  [&](int64_t begin, int64_t end) { ends[begin] += end; });
      for (int i = 0; i < 12; ++i) ASSERT_EQ(ends[i], i % (12 / parts) == 0 ? i + 12 / parts : 0);
    }
  });
}

// Each thread has a stream of its own, and all take turns at another.
TEST(StreamsOnThreads, LoseNoChunk) {
  const Batch one = {{"x", Seqs("[[1], [1]]")}};
  const Streams streams(Model(Script("y = sequence_pool(x, pooltype=SUM)", one)),
                        {.fetches = {"y"}});
  constexpr int kCalls = 200;
  OnEachThread([&](int k) {
    const std::string own = std::to_string(k);
    for (int call = 1; call <= kCalls; ++call) {
      EXPECT_EQ(streams({own, "all"}, one)["y"].data<double>()[0], call);
      streams.Restore(own + " copy", streams.Save(own));
    }
  });
  EXPECT_EQ(streams.size(), 2 * kThreads + 1);
  EXPECT_EQ(streams.Close({"all"})["y"].data<double>()[0], kThreads * kCalls);
}

TEST(StreamsOnThreads, ShareTheirBatchedPlans) {
  const Batch declared = {{"x", Dense("[[1, 2]]")}, {"s", Dense("[[0, 0]]")}};
  const Streams streams(Model(Script("y = elementwise_add(x, s); next = assign(y)", declared)),
                        {.fetches = {"y"}, .state = {{"next", "s"}}});
  OnEachThread([&](int k) {
    const Names keys = {Format("a{}", k), Format("b{}", k)};
    for (int call = 1; call <= 50; ++call)
      EXPECT_EQ(streams(keys, {{"x", Dense("[[1, 1], [2, 2]]")}})["y"].data<double>()[3], 2 * call);
  });
  ExpectMentions(streams.Explain(), {"in batches"});
}

}  // namespace
}  // namespace lodflow::test
