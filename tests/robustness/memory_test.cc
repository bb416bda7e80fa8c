// Running out of memory, staying within it, and sizes far from the usual.
#include <malloc.h>

#include <atomic>
#include <cstdlib>
#include <new>
#include <random>
#include <thread>

#include "platform/cpu/threads.h"
#include "platform/device_context_pool.h"
#include "platform/memory/memory_refusal.h"
#include "tests/support/allocations.h"
#include "tests/support/gradients.h"
#include "tests/support/process.h"
#include "tests/support/script.h"
#include "tests/support/tensors.h"

namespace lodflow::test {
namespace {

bool WantsLargeTests() { return std::getenv("LODFLOW_LARGE_TESTS") != nullptr; }

class Memory : public OnEachPlace {
 protected:
  static Batch Words(const std::vector<int64_t>& lengths) {
    const LoD lod = LoD::FromLengths({lengths});
    std::vector<int64_t> ids(lod.NumRows());
    for (size_t i = 0; i < ids.size(); ++i) ids[i] = static_cast<int64_t>(i * i % 5);
    return {{"words", LoDTensor::FromValues(ids, {lod.NumRows(), 1}, lod)}};
  }

  // An embedding, a GRU and dropout, and then a loop.
  static Model Tagger(int threads = 1) {
    const Batch parameters = {
        {"rows", Noise({5, 6}, 1)}, {"u", Noise({2, 6}, 2)}, {"w", Noise({2, 2}, 3)}};
    Batch declared = Words({1});
    declared.insert(parameters.begin(), parameters.end());
    const std::string script =
        "param rows; param u; param w; e = lookup_table(rows, words); g = gru(e, Weight=u); "
        "x = dropout(g, dropout_prob=0.25); h0 = sequence_pool(x, pooltype=FIRST)" +
        Rnn("p = mul(h, w); s = sum([p xt]); next = tanh(s); out = assign(next)");
    Model model(Script(script, declared), {.place = place(), .threads = threads});
    model.SetParameters(parameters);
    return model;
  }

  // Whether `work` fails if its allocation of that number does. Nothing if it makes fewer.
  template <class Work>
  static std::optional<bool> FailsAt(int64_t allocation, const Work& work) {
    bool failed = true;
    static int64_t left_on_gpu;
    left_on_gpu = allocation;
    if (place().is_host()) {
      allocations.left = allocation;
    } else {
      refuses_memory = [](Place where, int64_t /*bytes*/) {
        return where != Place::Cpu() && (allocations.exhausted = left_on_gpu-- <= 0);
      };
    }
    try {
      work();
      failed = false;
    } catch (const Error& error) {
      EXPECT_THAT(error.what(), testing::HasSubstr("out of memory"));
    } catch (const std::bad_alloc&) {
    }
    allocations.left = -1;
    refuses_memory = nullptr;
    return std::exchange(allocations.exhausted, false) ? std::optional(failed) : std::nullopt;
  }

  static int64_t Held(int64_t Allocator::Stats::*kind) {
    return DeviceContextPool::MemoryOf(Place::Cpu()).*kind +
           DeviceContextPool::MemoryOf(place()).*kind;
  }
};
ON_EACH_PLACE(Memory);

// With exact allocation, each tensor is a call of the system. On a GPU, those of its own and of
// pinned memory fail.
TEST_P(Memory, AStepSurvivesTheFailureOfEachAllocation) {
  if (!InProcessWith({{"LODFLOW_EXACT_ALLOCATION", "1"}})) return;
  const Batch batch = Words({3, 0, 2});
  const Model disturbed = Tagger();
  const Model calm = Tagger();
  const Function step = disturbed.Minimize("y", {.clip_norm = 1}, {"y"});
  const Function calm_step = calm.Minimize("y", {.clip_norm = 1}, {"y"});
  std::vector<LoDTensor> results;
  int64_t failures = 0;
  for (int64_t allocation = 0;; ++allocation) {
    step.Run(batch, results);
    ASSERT_EQ(Difference(results[0], calm_step(batch)["y"], 0), "") << allocation;
    const std::optional<bool> failed = FailsAt(allocation, [&] { step.Run(batch, results); });
    if (!failed) break;
    *failed ? void(++failures) : void(calm_step(batch));
  }
  EXPECT_GT(failures, 30);
}

// A wide pair takes every kernel of the workspace, and its products are cut along k.
TEST_P(Memory, AWideLayerSurvivesTheFailureOfEachAllocationOnAGpu) {
  if (place().is_host()) GTEST_SKIP() << "the CPU has one path for all widths";
  if (!InProcessWith({{"LODFLOW_EXACT_ALLOCATION", "1"}})) return;
  std::vector<int64_t> lengths(20, 2);
  lengths[0] = 12;
  const LoD lod = LoD::FromLengths({lengths});
  const Batch feeds = WithReal(
      kFloat32, {{"x", {lod, Noise({lod.NumRows(), 400}, 1)}}, {"w", Noise({400, 1200}, 2)}});
  const std::string script =
      "p = mul(x, w); q = mul(x, w); u = scale(w, scale=0.02); a = gru(p, Weight=u); "
      "b = gru(q, Weight=u, is_reverse=true); "
      "c = sequence_concat([a b]); d = sequence_pool(c); y = mean(d)";
  const Function run =
      Model(Script(script, feeds, kFloat32), {place()}).Differentiate("y", {"w@GRAD"});
  const LoDTensor expected = run(feeds)["w@GRAD"];
  std::vector<LoDTensor> results;
  int64_t allocation = 0;
  for (; FailsAt(allocation, [&] { run.Run(feeds, results); }); ++allocation) {
    ASSERT_EQ(Difference(run(feeds)["w@GRAD"], expected, 0), "") << allocation;
  }
  EXPECT_GT(allocation, 30);
}

TEST_P(Memory, LoadingAndPreparingSurviveTheFailureOfEachAllocation) {
  if (!InProcessWith({{"LODFLOW_EXACT_ALLOCATION", "1"}})) return;
  const Scratch scratch;
  const Batch feeds = {{"w", Dense("[3]")}};
  Model saved(Script("param w; y = square(w)", feeds));
  saved.SetParameters(feeds);
  saved.Save(scratch / "m");
  const Path path = scratch / "m";
  int64_t allocation = 0;
  for (std::optional<bool> failed = true; failed; ++allocation) {
    Batch results;
    failed = FailsAt(allocation, [&] {
      results = Model::Load(path, {place()}).Minimize("y", {"sgd", 1}, {"w"})();
    });
    ASSERT_TRUE(failed.value_or(false) || ToString(results["w"]) == "[-3]") << allocation;
  }
  EXPECT_GT(allocation, place().is_host() ? 500 : 5);
}

TEST(HelperThreads, HandALackOfMemoryToTheCaller) {
  std::atomic<int> started = 0;
  const auto exhaust = [&](int64_t /*begin*/, int64_t /*end*/) {
    // Each part waits for the other, so one of them is on a helper.
    for (++started; started < 2;) std::this_thread::yield();
    HostAllocator().Allocate(int64_t{1} << 47);
  };
  EXPECT_ERROR(ParallelFor(2, 2, kParallelWork, exhaust), "out of memory");
  ParallelFor(2, 2, kParallelWork, [&](int64_t /*begin*/, int64_t /*end*/) { ++started; });
  EXPECT_EQ(started, 4);
}

TEST_P(Memory, IsFlatOverAHundredThousandBatchesOfChangingShapes) {
  const Function step = Tagger().Minimize("y", {}, {"y"});
  std::vector<LoDTensor> results;
  std::mt19937 random(1);
  const auto memory_after = [&](int batches) {
    for (int i = 0; i < batches; ++i) {
      std::vector<int64_t> lengths(random() % 9);
      for (int64_t& length : lengths) length = static_cast<int64_t>(random() % 4);
      step.Run(Words(lengths), results);
    }
    step.Run(Words({3, 3}), results);
    return std::array{Held(&Allocator::Stats::live_bytes), Held(&Allocator::Stats::reserved_bytes),
                      static_cast<int64_t>(mallinfo2().uordblks)};
  };
  // On a GPU each batch costs some launches, and a checker of memory makes those slow.
  const auto early = memory_after(place().is_host() || WantsLargeTests() ? 1000 : 300);
  const auto late = memory_after(place().is_host() || WantsLargeTests() ? 99'000 : 300);
  EXPECT_EQ(late[0], early[0]);
  EXPECT_LE(late[1], early[1]);
  if (!place().is_host()) return;
  EXPECT_LT(late[2] - early[2], 50'000);  // Less than a byte for each batch.
}

TEST_P(Memory, FollowsTheLargestBatchAndIsGivenBackWithTheModel) {
  if (std::getenv("LODFLOW_EXACT_ALLOCATION") != nullptr) GTEST_SKIP() << "no memory is cached";
  if (!InProcessWith({{"LODFLOW_TEST_ALONE", "1"}})) return;
  constexpr int64_t kWidth = 1024;
  constexpr int64_t kMaxRows = 20'000;
  const auto reserved = [] { return Held(&Allocator::Stats::reserved_bytes); };
  const auto peak_from = [&](int64_t rows) {
    Batch feeds = Words({1});
    feeds["table"] = As(kFloat32, Noise({5, kWidth}, 1));
    const Model model(Script("e = lookup_table(table, words); s = softmax(e); y = mean(s)", feeds),
                      {place()});
    const Function run = model.Predict({"y"});
    for (; rows <= kMaxRows; rows += kMaxRows / 10) {
      feeds["words"] = Words({rows})["words"];
      run(feeds);
    }
    return reserved();
  };
  const int64_t largest_alone = peak_from(kMaxRows);
  EXPECT_GE(largest_alone, kMaxRows * kWidth * 4);
  EXPECT_LT(reserved(), largest_alone / 4);
  EXPECT_LT(peak_from(kMaxRows / 10), largest_alone * 3 / 2);
}

TEST_P(Memory, EightThreadsShareOneModelsWeights) {
  const Function evaluate = Tagger(2).Evaluate({"y"});
  std::vector<std::jthread> threads;
  for (int64_t k = 1; k <= 8; ++k) {
    const Batch batch = Words({k, 0, 9 - k});
    threads.emplace_back([&evaluate, batch, alone = Tagger(2).Evaluate({"y"})(batch)["y"]] {
      for (int i = 0; i < 200; ++i) ASSERT_EQ(Difference(evaluate(batch)["y"], alone, 0), "");
    });
  }
}

constexpr int64_t kMillion = 1'000'000;

// On a GPU, a million steps are several million launches.
int64_t LongestOn(Place place) { return place.is_host() || WantsLargeTests() ? kMillion : 1000; }

// With open gates and no activations, the LSTM's output is the running sum of its candidates.
TEST_P(Memory, AMillionStepsAndAMillionSequences) {
  const std::string script =
      "in = expand(x, expand_times=[1, 4]); w = fill_constant(shape=[1, 4], dtype=6); "
      "y = lstm(in, w, w, use_peepholes=false, gate_activation=identity, "
      "cell_activation=identity, candidate_activation=identity); "
      "last = sequence_pool(y, pooltype=LAST); r = sequence_reverse(y); "
      "first = sequence_pool(r, pooltype=FIRST); p = sequence_softmax(x); total = reduce_sum(p)";
  for (const int64_t length : {LongestOn(place()), int64_t{1}}) {
    const int64_t count = kMillion / length;
    const LoD lod = LoD::FromLengths({std::vector(count, length)});
    const Batch feeds = {
        {"x", LoDTensor::FromValues(std::vector(kMillion, 1.0), {kMillion, 1}, lod)}};
    Batch results = Model(Script(script, feeds), {place()})
                        .Differentiate("last", {"last", "first", "total", "in@GRAD"})(feeds);
    const LoDTensor lengths = FromDoubles(std::vector<double>(count, length), kFloat64, {count, 1});
    EXPECT_TENSOR(results["last"], lengths, 0);
    EXPECT_TENSOR(results["first"], lengths, 0);
    EXPECT_NEAR(ToDoubles(results["total"])[0], count, 1e-6);
    EXPECT_EQ(results["in@GRAD"].data<double>()[0], 1);
  }
}

TEST_P(Memory, ALoopOfAMillionStepsAndOverAMillionSequences) {
  const std::string script =
      Rnn("next = sum([h xt]); out = assign(next)") + "last = sequence_pool(y, pooltype=LAST)";
  for (const int64_t length : {LongestOn(place()), int64_t{1}}) {
    const int64_t count = kMillion / length;
    const std::vector ones(kMillion, 1.0);
    const Batch feeds = {
        {"x", LoDTensor::FromValues(ones, {kMillion, 1},
                                    LoD::FromLengths({std::vector(count, length)}))},
        {"h0", LoDTensor::FromValues(std::vector(count, 0.0), {count, 1})}};
    Batch results = Model(Script(script, feeds), {.place = place(), .optimize = false})
                        .Differentiate("last", {"last", "x@GRAD"})(feeds);
    EXPECT_EQ(results["last"].ToVector<double>(), std::vector<double>(count, length));
    EXPECT_EQ(results["x@GRAD"].ToVector<double>(), ones);
  }
}

// The last row starts at element 2^31, and alone holds 3.
TEST_P(Memory, ATensorOfMoreThanTwoToThe31Elements) {
  if (!WantsLargeTests()) GTEST_SKIP() << "it takes 13 GB; set LODFLOW_LARGE_TESTS";
  constexpr int64_t kWidth = 1024;
  constexpr int64_t kRows = (int64_t{1} << 31) / kWidth + 1;
  LoDTensor bytes({{0, kRows - 1, kRows}}, Tensor(DataType::kUInt8, {kRows, kWidth}));
  auto* data = bytes.mutable_data<uint8_t>(Place::Cpu());
  std::fill_n(std::fill_n(data, bytes.numel() - kWidth, 1), kWidth, 3);
  const Batch feeds = {{"bytes", bytes}, {"ids", Column(Format("[0, {}]", kRows - 1), kInt64)}};
  const std::string script = R"(
      x = cast(bytes, out_dtype=5); ones = fill_constant(shape=[1024, 1], value=1)
      m = sequence_pool(x, pooltype=MAX); pooled = mul(m, ones)
      l = lookup_table(x, ids); looked_up = mul(l, ones)
      p = mul(x, ones); product = gather(p, ids)
      s = reduce_sum(x, dim=[1], keep_dim=true); sums = gather(s, ids)
      two = fill_constant(shape=[1024], value=2); c = greater_than(x, two); g = gather(c, ids)
      f = cast(g, out_dtype=5); compared = mul(f, ones))";
  Batch results = Model(Script(script, feeds), {place()})
                      .Predict({"pooled", "looked_up", "product", "sums", "compared"})(feeds);
  for (const auto& [name, value] : results) {
    EXPECT_EQ(ToString(value), name == "compared" ? "[0, 1024]" : "[1024, 3072]") << name;
  }
}

}  // namespace
}  // namespace lodflow::test
