#include "api/streams/batched_plans.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "compiler/analysis/partial_evaluation.h"
#include "compiler/passes/fold_constants.h"

namespace lodflow {
namespace {

// A plan takes as long to make as a thousand calls.
constexpr size_t kMaxShapes = 32;
constexpr int kCheckedCalls = 3;

// On the CPU, a batch is as large as it takes to share the weights, and as small as stays in L2.
int64_t BatchSizeFor(const Options& options, int64_t largest_bytes) {
  if (!options.place.is_host()) return std::max<int64_t>((int64_t{256} << 20) / largest_bytes, 2);
  return std::clamp<int64_t>((256 << 10) / largest_bytes, 6, 96) * options.threads;
}

LoDTensor OnHost(const Tensor& tensor) {
  LoDTensor copy;
  copy.CopyFrom(tensor, Place::Cpu());
  return copy;
}

// Silence, and the zeros of a first state, would hide a mistake. No value changes its sign.
LoDTensor Disturbed(const Tensor& tensor, std::minstd_rand& random) {
  LoDTensor copy = OnHost(tensor);
  VisitType(copy.dtype(), [&]<class T>(T) {
    T* values = copy.mutable_data<T>(Place::Cpu());
    for (int64_t i = 0; IsFloat(copy.dtype()) && i < copy.numel(); ++i) {
      const double old = Convert<double>(values[i]), base = std::isfinite(old) ? old : 0;
      values[i] =
          Convert<T>(base + std::copysign(std::generate_canonical<double, 24>(random) / 2, base));
    }
  });
  return copy;
}

LoDTensor Concatenated(std::span<const LoDTensor> parts) {
  LoDTensor all(
      Tensor(parts[0].dtype(), parts[0].dims().With(0, std::ssize(parts) * parts[0].dims()[0])));
  std::byte* to = all.Allocate(HostAllocator());
  for (const LoDTensor& part : parts) to = std::copy_n(part.raw_data(), part.bytes(), to);
  return all;
}

// Up to rounding. Only finite values show anything.
bool Agree(const std::vector<double>& batched, const std::vector<double>& single,
           double tolerance) {
  double scale = 0;
  for (const double value : single)
    scale = std::isfinite(value) ? std::max(scale, std::abs(value)) : scale;
  return std::ranges::equal(batched, single,
                            [&](double a, double b) {
                              return a == b || std::abs(a - b) <= tolerance * scale ||
                                     (std::isnan(a) && std::isnan(b));
                            }) &&
         std::ranges::any_of(single, [](double value) { return std::isfinite(value); });
}

}  // namespace

BatchedPlans::BatchedPlans(const ProgramDesc& program, Executor& executor, Names feeds,
                           Names fetches)
    : program_(program),
      executor_(executor),
      feeds_(std::move(feeds)),
      fetches_(std::move(fetches)),
      general_(program, executor, feeds_, {{.fetches = fetches_}}) {
  const NameSet deciding = DecidingInputs(program);
  for (const std::string& name : feeds_) decides_.push_back(deciding.contains(name));
}

CompileRequest BatchedPlans::RequestFor(std::span<const LoDTensor> feeds) const {
  CompileRequest request = {{.fetches = fetches_}};
  for (size_t k = 0; k < feeds.size(); ++k) {
    request.fixed_feeds[feeds_[k]] =
        decides_[k] ? OnHost(feeds[k]) : LoDTensor(Tensor(feeds[k].dtype(), feeds[k].dims()));
  }
  return request;
}

std::pair<const BatchedPlans::Plans*, int64_t> BatchedPlans::For(
    IsolatedRunner& runner, const Key& key, int64_t calls,
    const std::function<PooledVector<LoDTensor>(int64_t)>& feeds_of) {
  if (!runner.options().optimize || runner.options().check_nan) return {nullptr, 1};
  const std::lock_guard lock(mutex_);
  auto found = plans_.find(key);
  if (found == plans_.end()) {
    overflowed_ |= plans_.size() == kMaxShapes;
    if (overflowed_) return {nullptr, 1};
    // The general plan has the last word on a failure, and gives the better message.
    const PooledVector<LoDTensor> feeds = feeds_of(0);
    general_.Run(runner, feeds);
    Plans plans;
    try {
      plans.single = std::make_unique<StreamPlan>(program_, executor_, feeds_, RequestFor(feeds));
    } catch (const Error& error) {
      plans.verdict = Format("run one by one: {}", error.what());
    }
    const ForkGuard whole;
    found = plans_.emplace(key, std::move(plans)).first;
  }
  Plans& plans = found->second;
  if (calls > 1 && plans.verdict.empty()) {
    std::vector<PooledVector<LoDTensor>> samples;
    std::minstd_rand random;  // NOLINT(bugprone-random-generator-seed): the check must repeat.
    for (int i = 0; i < kCheckedCalls; ++i) {
      for (LoDTensor& feed : samples.emplace_back(feeds_of(i % calls)))
        feed = Disturbed(feed, random);
    }
    TryBatching(runner, samples, plans);
  }
  return {plans.single != nullptr ? &plans : nullptr, plans.batch_size};
}

void BatchedPlans::TryBatching(IsolatedRunner& runner,
                               std::span<const PooledVector<LoDTensor>> calls, Plans& plans) {
  std::vector<std::vector<double>> expected(fetches_.size());
  std::vector<Dims> dims(fetches_.size());
  for (const PooledVector<LoDTensor>& feeds : calls) {
    const PooledVector<LoDTensor> results = plans.single->Run(runner, feeds);
    for (size_t k = 0; k < results.size(); ++k) {
      std::ranges::copy(ElementsAs<double>(OnHost(results[k])), std::back_inserter(expected[k]));
      dims[k] = results[k].dims().AtLeast1D();
    }
  }
  CompileRequest request = RequestFor(calls[0]);
  PooledVector<LoDTensor> batch;
  Names shapes;
  for (size_t k = 0; k < feeds_.size(); ++k) {
    std::vector<LoDTensor> parts;
    for (const PooledVector<LoDTensor>& feeds : calls) parts.push_back(feeds[k]);
    batch.push_back(decides_[k] ? parts[0] : Concatenated(parts));
    if (!decides_[k]) request.batched_feeds.push_back(feeds_[k]);
  }
  try {
    LODFLOW_CHECK(!request.batched_feeds.empty(), "all its inputs decide branches");
    if (!plans.batched)
      plans.batched = std::make_unique<StreamPlan>(program_, executor_, feeds_, request);
    const PooledVector<LoDTensor> results = plans.batched->Run(runner, batch);
    const bool rounds = OperandsOf(runner.options()) <= OperandType::kTf32;
    for (size_t k = 0; k < results.size(); ++k) {
      const bool coarse = rounds || SizeOf(results[k].dtype()) == 2;
      LODFLOW_CHECK(
          Agree(ElementsAs<double>(OnHost(results[k])), expected[k], coarse ? 3e-2 : 1e-3),
          "in a trial, a batch did not give the '{}' of single calls", fetches_[k]);
    }
  } catch (const Error& error) {
    plans.verdict = Format("run one by one: {}", error.what());
    return;
  }
  const Batching& batching = plans.batched->batching();
  plans.result_dims = std::move(dims);
  plans.batch_size = BatchSizeFor(runner.options(), batching.largest_bytes);
  plans.verdict =
      Format("run in batches of up to {}, which have agreed with single calls", plans.batch_size);
  for (const std::string& op : batching.in_loops)
    plans.verdict += Format("\n  {} runs once for each stream", op);
}

std::string BatchedPlans::Explain() const {
  if (!executor_.options().optimize || executor_.options().check_nan)
    return "\nCalls run one by one, on the plain path.";
  const std::lock_guard lock(mutex_);
  std::string text;
  for (const auto& [key, plans] : plans_) {
    Names shapes;
    for (size_t k = 0, at = 0; k < feeds_.size(); ++k) {
      const std::span<const int64_t> dims(key.data() + at + 1, key[at]);
      at += 1 + dims.size();
      shapes.push_back(decides_[k] ? Format("{} = {}", feeds_[k], key[at++])
                                   : Format("{} [{}]", feeds_[k], Join(dims)));
    }
    text += Format("\nCalls with {} {}", Join(shapes),
                   plans.verdict.empty() ? "have only come alone" : plans.verdict);
  }
  if (overflowed_) text += Format("\nCalls of any but these {} shapes run one by one", kMaxShapes);
  return text;
}

}  // namespace lodflow
