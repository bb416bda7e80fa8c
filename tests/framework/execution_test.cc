// Runs that their caller holds, splits or gives options of their own.
#include <bit>
#include <cmath>
#include <optional>
#include <set>
#include <thread>

#include "platform/device_context_pool.h"
#include "tests/support/environment.h"
#include "tests/support/script.h"
#include "tests/support/tensors.h"

namespace lodflow::test {
namespace {

using Tensors = std::vector<LoDTensor>;

class HeldRun : public OnEachPlace {
 protected:
  // loss = (w[ids])², with w = [1, 2].
  static Model Lookup() {
    const Batch parameters = {{"w", Column("[1, 2]")}};
    Model model(Script("param w; rows = lookup_table(w, ids); loss = square(rows)",
                       {{"w", parameters.at("w")}, {"ids", Ids("[0]").at("ids")}}),
                {.place = place()});
    model.SetParameters(parameters);
    return model;
  }
  static Batch Ids(std::string_view ids) { return {{"ids", Column(ids, kInt64)}}; }
  static Function Step(const Model& model) {
    return model.Minimize("loss", {"sgd", 0.25}, {"loss"});
  }

  Tensors results;
};
ON_EACH_PLACE(HeldRun);

TEST_P(HeldRun, CommitsOnlyWhenItIsWaitedFor) {
  const Model model = Lookup();
  Step(model).Start(Ids("[0]"));
  EXPECT_TENSOR(model.Parameter("w"), Column("[1, 2]"));

  Execution run = Step(model).Start(Ids("[1]"));  // It outlives its function and its feeds.
  EXPECT_TENSOR(model.Parameter("w"), Column("[1, 2]"));
  std::thread([&] { run.Wait(results); }).join();
  EXPECT_TENSOR(results.at(0), Column("[4]"));
  EXPECT_TENSOR(model.Parameter("w"), Column("[1, 1]"));
  EXPECT_ERROR(run.Wait(results), "ended already");
}

TEST_P(HeldRun, ReadsTheParametersThatItStartedWith) {
  const Model model = Lookup();
  Execution run = model.Run({"loss", "w"}).Start(Ids("[1]"));
  Step(model)(Ids("[1]"));
  run.Wait(results);
  EXPECT_TENSOR(results.at(0), Column("[4]"));
  EXPECT_TENSOR(results.at(1), Column("[1, 2]"));
}

TEST_P(HeldRun, DoesNotUndoALaterChange) {
  Model model = Lookup();
  const Function step = Step(model);
  Execution first = step.Start(Ids("[0]"));
  Execution second = step.Start(Ids("[1]"));
  second.Wait(results);
  EXPECT_ERROR(first.Wait(results), "the model has changed since this run started");
  EXPECT_TENSOR(model.Parameter("w"), Column("[1, 1]"));

  Execution third = step.Start(Ids("[0]"));
  model.SetParameters({{"w", Column("[5, 6]")}});
  EXPECT_ERROR(third.Wait(results), "the model has changed");
  EXPECT_TENSOR(model.Parameter("w"), Column("[5, 6]"));
}

TEST_P(HeldRun, LeavesNoFaultToTheNextRun) {
  const Model model = Lookup();
  const Function step = Step(model);
  EXPECT_ERROR(step.Start(Ids("[0, 7]")).Wait(results), "id 7");
  if (!place().is_host()) step.Start(Ids("[0, 7]"));
  EXPECT_TENSOR(model.Parameter("w"), Column("[1, 2]"));
  EXPECT_TENSOR(step(Ids("[1]")).at("loss"), Column("[4]"));
}

TEST_P(HeldRun, HasOptionsOfItsOwn) {
  const Function run = Lookup().Run({"loss"});
  EXPECT_THROW(run.Run(Ids("[0]"), results, {.should_stop = [] { return true; }}), Interrupted);
  run.Run(Ids("[0, 1]"), results, {.results_on_device = true});
  EXPECT_EQ(results[0].place(), place());
  run.Run(Ids("[0, 1]"), results);
  EXPECT_TRUE(results[0].place().is_host());
  EXPECT_ERROR(run.Start(Ids("[0]"), {.stream = std::bit_cast<void*>(uintptr_t{2})}),
               "cudaStreamPerThread");
}

TEST_P(HeldRun, ASeedOfItsOwnLeavesTheModelsAlone) {
  const auto noise = [] {
    return Model(Script("y = uniform_random(shape=[4], dtype=6)", {}), {.place = place()})
        .Run({"y"});
  };
  const Function run = noise();
  const auto draw = [&](uint64_t seed) {
    run.Run({}, results, {.seed = seed});
    return ToString(results[0]);
  };
  EXPECT_EQ(draw(7), draw(7));
  EXPECT_NE(draw(7), draw(8));
  EXPECT_TENSOR(run().at("y"), noise()().at("y"), 0);
}

TEST(CallersStream, GetsAContextOfItsOwn) {
  SKIP_WITHOUT(Place::Cuda());
  // The tests do not link CUDA's runtime, so they take streams from other contexts.
  std::vector<DeviceContextPool::Lease> owners;
  std::set<DeviceContext*> contexts;
  const Batch feeds = {{"x", Dense("[[1, 2], [3, 4]]")}};
  const Function square = Model(Script("y = mul(x, x)", feeds), {Place::Cuda()}).Run({"y"});
  for (int i = 0; i < 50; ++i) {
    void* stream =
        i == 0 ? nullptr : owners.emplace_back(DeviceContextPool::Acquire(Place::Cuda()))->stream();
    Tensors results;
    square.Run(feeds, results, {.stream = stream});
    EXPECT_TENSOR(results[0], Dense("[[7, 10], [15, 22]]"));
    const DeviceContextPool::Lease lease = DeviceContextPool::Acquire(Place::Cuda(), stream);
    EXPECT_EQ(lease->stream(), stream);
    contexts.insert(lease.get());
  }
  EXPECT_EQ(contexts.size(), 40);
  EXPECT_FALSE(DeviceContextPool::Acquire(Place::Cuda())->has_callers_stream());
}

class SplitRun : public HeldRun {};
ON_EACH_PLACE(SplitRun);

TEST_P(SplitRun, GivesTheGradientsOfOneRun) {
  const LoD lod = LoD::FromLengths({{3, 0, 5}});
  const Batch feeds = {
      {"x", Noise({8, 4}, 1, lod)}, {"h0", Noise({3, 4}, 2)}, {"w", Noise({4, 4}, 3)}};
  Batch with_cotangent = feeds;
  const LoDTensor cotangent = with_cotangent["dy"] = Noise({8, 4}, 4, lod);
  const std::string script =
      "param w\n" + Rnn("p = mul(h, w); s = sum([p xt]); next = tanh(s); out = assign(next)");
  // The plain path saves StepScopes, and the compiled one what its cell needs.
  for (const bool optimize : {false, true}) {
    const Options options = {.place = place(), .optimize = optimize};
    const Batch expected =
        Model(Script(script + "\nloss = elementwise_mul(y, dy)", with_cotangent), options)
            .Differentiate("loss", {"y", "x@GRAD", "w@GRAD"})(with_cotangent);
    const Function split = Model(Script(script, feeds), options).Split({"y"}, {"x", "w"});
    const Pullback pullback = split.Forward(feeds, results);
    EXPECT_TENSOR(results.at(0), expected.at("y"), 1e-12);

    Batch other = feeds;
    other["w"] = Noise({4, 4}, 5);
    split(other);
    for (int pass = 0; pass < 2; ++pass) {
      pullback.Run({&cotangent, 1}, results);
      EXPECT_TENSOR(results.at(0), expected.at("x@GRAD"), 1e-12);
      EXPECT_TENSOR(results.at(1), expected.at("w@GRAD"), 1e-12);
    }
  }
}

TEST_P(SplitRun, RunsEachForwardOperatorOnce) {
  const Batch feeds = {{"x", FromDoubles(std::vector(64, 1.0), kFloat64, {64})}};
  Names ran;
  const auto note = [&](std::span<const OperatorTime> times) {
    for (const OperatorTime& time : times) ran.push_back(time.op->type);
  };
  const Model model(Script("y = dropout(x, dropout_prob=0.5)", feeds),
                    {.place = place(), .profile = note});
  const Pullback pullback = model.Split({"y"}, {"x"}).Forward(feeds, results);
  EXPECT_EQ(ran, Names{"dropout"});
  const LoDTensor kept = results.at(0);
  pullback.Run({&feeds.at("x"), 1}, results);
  EXPECT_TENSOR(results.at(0), kept, 0);
}

TEST_P(SplitRun, IsSafeFromWritesToItsFeedsAndResults) {
  Batch feeds = {{"x", Dense("[2]")}};
  const Model model(Script("y = exp(x); z = elementwise_mul(x, y)", feeds), {.place = place()});
  const Pullback pullback = model.Split({"y", "z"}, {"x"}).Forward(feeds, results);
  *feeds["x"].mutable_data<double>(Place::Cpu()) = 0;
  *results[0].mutable_data<double>(results[0].place()) = 0;
  pullback.Run(Tensors{Dense("[1]"), Dense("[1]")}, results);
  EXPECT_NEAR(ToDoubles(results.at(0))[0], 4 * std::exp(2), 1e-12);
}

TEST_P(SplitRun, TakesResultsThatHaveNoGradient) {
  const Batch feeds = {{"x", Dense("[[1, 3]]")}, {"unused", Dense("[5]")}};
  const Model model(Script("y = square(x); best = arg_max(x, axis=1)", feeds), {.place = place()});
  const Tensors cotangents = {{}, Dense("[[1, 10]]")};
  model.Split({"best", "y"}, {"unused", "x"}).Forward(feeds, results).Run(cotangents, results);
  EXPECT_TENSOR(results.at(0), Dense("[0]"));
  EXPECT_TENSOR(results.at(1), Dense("[[2, 60]]"));
  model.Split({"best"}, {"x"}).Forward(feeds, results).Run({cotangents.data(), 1}, results);
  EXPECT_TENSOR(results.at(0), Dense("[[0, 0]]"));
}

TEST_P(SplitRun, TakesAMissingCotangentForZero) {
  const Batch feeds = {{"x", Dense("[3]")}};
  const Model model(Script("y = square(x); z = scale(y, scale=10)", feeds), {.place = place()});
  const Pullback pullback = model.Split({"y", "z"}, {"x"}).Forward(feeds, results);
  for (const auto& [cotangents, expected] :
       {std::pair{Tensors{Dense("[1]"), {}}, "[6]"}, std::pair{Tensors{{}, Dense("[1]")}, "[60]"},
        std::pair{Tensors{{}, {}}, "[0]"}}) {
    pullback.Run(cotangents, results);
    EXPECT_TENSOR(results.at(0), Dense(expected));
  }
}

TEST_P(SplitRun, LetsItsCallerStoreTheSavedTensors) {
  const Batch feeds = {{"x", Dense("[3]")}};
  const Model model(Script("y = square(x)", feeds), {.place = place()});
  Pullback pullback = model.Split({"y"}, {"x"}).Forward(feeds, results);
  const std::vector<Tensor> saved = pullback.TakeTensors();
  ASSERT_EQ(saved.size(), 1);
  EXPECT_TENSOR(LoDTensor(saved[0]), Dense("[3]"));
  const Tensors one = {Dense("[1]")};
  EXPECT_ERROR(pullback.Run(one, results), "tensors were taken");
  EXPECT_ERROR(pullback.WithTensors({}), "1 tensors were taken from the pullback, not 0");
  EXPECT_ERROR(pullback.WithTensors(std::vector<Tensor>{Dense("[1, 2]")}), "was float64 [1]");

  Tensor other;
  other.CopyFrom(Dense("[5]"), place());
  pullback.WithTensors({other}).Run(one, results);
  EXPECT_TENSOR(results.at(0), Dense("[10]"));
}

TEST_P(SplitRun, TakesItsMemoryFromItsCaller) {
  const Batch feeds = {{"x", Dense("[3]")}};
  const Model model(Script("y = square(x); z = exp(y)", feeds), {.place = place()});
  const Function split = model.Split({"z"}, {"x"});
  Allocator& pool = DeviceContextPool::AllocatorOf(place());
  int live = 0;
  const auto allocate = [&](int64_t bytes) {
    const Buffer memory = pool.Allocate(bytes);
    ++live;
    return Buffer::External(memory.data(), bytes, place(), [memory, &live] { --live; });
  };
  split.Forward(feeds, results, {.results_on_device = true, .allocate = allocate});
  EXPECT_TRUE(results.at(0).buffer().is_external());
  EXPECT_EQ(live, 1);

  EXPECT_ERROR(split.Forward(feeds, results, {.allocate = [](int64_t) { return Buffer(); }}),
               "the caller's allocator did not give");
  split.Forward(feeds, results, {.results_on_device = true});
  EXPECT_FALSE(results.at(0).buffer().is_external());
  EXPECT_EQ(live, 0);
}

TEST_P(SplitRun, ThatMayNotWaitStillReportsABadIndex) {
  const RunOptions queued = {.stream = nullptr, .results_on_device = true, .wait = false};
  const Function split = Lookup().Split({"loss"}, {"w"});
  EXPECT_ERROR(split.Forward(Ids("[2]"), results, queued), "lookup_table");
}

TEST_P(SplitRun, CommitsOnlyFiniteStateWithItsForwardPart) {
  const Batch parameters = {
      {"g", Dense("[1]")}, {"b", Dense("[0]")}, {"m", Dense("[0]")}, {"v", Dense("[1]")}};
  Batch declared = parameters;
  declared["x"] = Column("[1, 3]");
  Model model(Script("param g; param b; param m; param v\n"
                     "y = batch_norm(X=x, Scale=g, Bias=b, Mean=m, Variance=v, momentum=0.5)",
                     declared),
              {.place = place()});
  model.SetParameters(parameters);
  const Function split = model.Split({"y"}, {"g"});
  split.Forward({{"x", Column("[1, 3]")}}, results);
  EXPECT_TENSOR(model.Parameter("m"), Dense("[1]"));
  EXPECT_ERROR(split.Forward({{"x", Column("[1, NaN]")}}, results), "not finite");
  EXPECT_TENSOR(model.Parameter("m"), Dense("[1]"));
}

TEST_P(SplitRun, RefusesWhatDoesNotFit) {
  const Model model = Lookup();
  const Pullback pullback = model.Split({"loss"}, {"w"}).Forward(Ids("[0, 1]"), results);
  EXPECT_ERROR(pullback.Run({}, results), "1 results cannot have 0 cotangents");
  EXPECT_ERROR(pullback.Run(Tensors{Column("[1]")}, results), "'loss' is float64 [2, 1]");
  EXPECT_ERROR(model.Split({"loss", "loss"}, {"w"}), "'loss' is fetched twice");
  EXPECT_ERROR(Step(model).Forward(Ids("[0]"), results), "Forward is for one from Split");
  EXPECT_ERROR(model.Split({"loss"}, {"v"}), "cannot compute the gradient of 'v'");
  EXPECT_ERROR(model.Run({"loss"}).Forward(Ids("[0]"), results).Run({}, results), "split function");
}

TEST(ExternalBuffer, CallsItsDeleterAfterTheLastView) {
  std::vector<float> values = {1, 2, 3, 4};
  int deleted = 0;
  std::optional<Tensor> tensor = Tensor(
      kFloat32, {2, 2}, Buffer::External(values.data(), 16, Place::Cpu(), [&] { ++deleted; }));
  std::optional<Tensor> row = tensor->Slice(1, 2);
  tensor.reset();
  EXPECT_EQ(row->data<float>(), &values[2]);
  EXPECT_EQ(deleted, 0);
  row.reset();
  EXPECT_EQ(deleted, 1);
  EXPECT_TRUE(Tensor(kFloat32, {0, 2}, Buffer::External(nullptr, 0, Place::Cpu())).has_memory());
  EXPECT_ERROR(Tensor(kFloat32, {5}, Buffer::External(values.data(), 16, Place::Cpu())),
               "needs 20 bytes");
}

TEST(ExternalBuffer, KeepsAPackedCopyOnlyIfItIsImmutable) {
  const float value = 1;
  const auto pack = [] { return HostAllocator().Allocate(4); };
  EXPECT_FALSE(Buffer::External(&value, 4, Place::Cpu()).Derived(0, {}, pack));
  const Buffer immutable = Buffer::External(&value, 4, Place::Cpu(), {}, true);
  const Buffer packed = immutable.Derived(0, {}, pack);
  EXPECT_TRUE(packed);
  EXPECT_EQ(immutable.Derived(0, {}, pack), packed);
  EXPECT_NE(Tensor(kFloat32, {1}, immutable).mutable_data<float>(Place::Cpu()), &value);
}

}  // namespace
}  // namespace lodflow::test
