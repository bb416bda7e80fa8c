// Each round takes the next single call of every stream, and batches those of equal shapes.
#include <algorithm>
#include <numeric>

#include "api/streams/call_outputs.h"
#include "api/streams/dense_streams.h"
#include "api/streams/framed_inputs.h"

namespace lodflow {
namespace {

using FirstAxis = Framing::FirstAxis;

StreamItem ItemOf(const Tensor& tensor) {
  return {tensor.buffer(), tensor.raw_data(), tensor.dims().AtLeast1D()};
}

// The integer that decides a branch.
int64_t ValueAt(DataType type, const std::byte* data) {
  int64_t value = 0;
  VisitType(type, [&]<class T>(T) {
    if constexpr (std::is_integral_v<T>)
      value = Convert<int64_t>(*reinterpret_cast<const T*>(data));
  });
  return value;
}

}  // namespace

// The work of one call of the streams.
class DenseStreams::Rounds {
 public:
  Rounds(DenseStreams& model, StreamCall& call)
      : model_(model),
        call_(call),
        inputs_(model.inputs_, call),
        slots_(std::ssize(model.slots_)),
        fetches_(std::ssize(model.fetches_)) {
    const bool has_inputs =
        std::ranges::any_of(call.inputs, [](const Tensor& x) { return x.dims().is_set(); });
    if (call.closing && !has_inputs) return;
    for (int k = 0; k < std::ssize(call.inputs); ++k) inputs_.TakeNext(model.plans_->Decides(k));
    current_.reserve(call.size() * slots_);
    for (int64_t i = 0; i < call.size(); ++i) {
      for (int slot = 0; slot < slots_; ++slot) {
        const Tensor& kept = call.StateOf(i, slot);
        current_.push_back(ItemOf(kept.has_memory() ? kept : model.states_[slot].initial));
      }
    }
    FrameAll();
  }

  PooledVector<LoDTensor> Run() {
    CallOutputs outputs(inputs_.first_calls(), fetches_);
    PooledVector<int64_t> streams(call_.size());
    std::iota(streams.begin(), streams.end(), 0);
    for (; std::erase_if(streams, [&](int64_t i) { return inputs_.CallsOf(i) <= round_; }),
           !streams.empty();
         ++round_)
      RunRound(streams, outputs);
    for (int64_t i = 0; i < call_.size(); ++i) {
      for (int slot = 0; slot < slots_ && inputs_.CallsOf(i) > 0; ++slot) {
        const StreamItem& item = current_[i * slots_ + slot];
        call_.Stage(i, slot, model_.slots_[slot].dtype, item.dims, item.memory, item.data);
      }
    }
    PooledVector<LoDTensor> results;
    for (int k = 0; k < fetches_; ++k) {
      results.push_back(outputs.Collect(k, model_.fetches_[k], model_.declared_outputs_[k].dtype(),
                                        OutputDims(k, outputs.FirstDims(k)),
                                        call_.runner.device()));
    }
    return results;
  }

 private:
  // An open first axis is time if a single stream's state goes with several entries on it.
  void FrameAll() {
    if (const FirstAxis known = model_.first_axis_; known != FirstAxis::kNotKnown)
      return inputs_.Frame(known);
    bool matters = false;
    for (int64_t k = 0; k < inputs_.size(); ++k)
      matters |= inputs_.IsOpen(k) && inputs_.given(k).numel() > 0;
    if (!matters) return inputs_.Frame(FirstAxis::kBatch);
    try {
      inputs_.Frame(FirstAxis::kTime);
      if (inputs_.CountCalls() == 0) return;
      PooledVector<LoDTensor> feeds = FeedsOfFirstCall();
      for (int64_t k = 0; k < inputs_.size(); ++k) {
        if (!inputs_.IsOpen(k) || feeds[k].dims()[0] > 1) continue;
        feeds[k] = LoDTensor(Tensor(feeds[k].dtype(), feeds[k].dims().With(0, 2)));
        call_.runner.host().Zero(feeds[k].Allocate(HostAllocator()), feeds[k].bytes());
      }
      const PooledVector<LoDTensor> results = model_.plans_->general().Run(call_.runner, feeds);
      for (int slot = 0; slot < slots_; ++slot)
        model_.CheckState(slot, results[fetches_ + slot], results[fetches_ + slot].dims());
      model_.first_axis_ = FirstAxis::kTime;
    } catch (const Error&) {
      inputs_.Frame(FirstAxis::kBatch);
      if (inputs_.CountCalls() == 0) return;
      model_.plans_->general().Run(call_.runner, FeedsOfFirstCall());
      model_.first_axis_ = FirstAxis::kBatch;
    }
  }

  PooledVector<LoDTensor> FeedsOfFirstCall() const {
    const std::span<const int64_t> firsts = inputs_.first_calls();
    const int64_t stream = std::ranges::upper_bound(firsts, 0) - firsts.begin() - 1;
    return FeedsOf({&stream, 1});
  }

  // A feed of this round's call: an input, or after those a state.
  std::pair<const std::byte*, Dims> FeedOf(int64_t stream, int64_t k) const {
    if (k >= inputs_.size()) {
      const StreamItem& item = current_[stream * slots_ + k - inputs_.size()];
      return {item.data, item.dims};
    }
    return {inputs_.given(k).raw_data() + inputs_.framing(k).BytesOf(stream, round_).begin,
            inputs_.framing(k).DimsOf(stream)};
  }
  int64_t CountFeeds() const { return inputs_.size() + slots_; }
  DataType TypeOf(int64_t k) const {
    return k < inputs_.size() ? inputs_.given(k).dtype() : model_.slots_[k - inputs_.size()].dtype;
  }
  DeviceContext& HolderOf(int64_t k) const {
    if (k < inputs_.size()) return call_.runner.HolderOf(inputs_.given(k));
    return model_.slots_[k - inputs_.size()].on_host ? call_.runner.host() : call_.runner.device();
  }

  void Describe(int64_t stream, BatchedPlans::Key& key) const {
    key.clear();
    for (int k = 0; k < CountFeeds(); ++k) {
      const auto [data, dims] = FeedOf(stream, k);
      key.push_back(dims.rank());
      key.insert(key.end(), dims.begin(), dims.end());
      if (model_.plans_->Decides(k)) key.push_back(ValueAt(TypeOf(k), data));
    }
  }

  PooledVector<LoDTensor> FeedsOf(std::span<const int64_t> streams) const {
    PooledVector<LoDTensor> feeds;
    PooledVector<CopyRange> copies;
    feeds.reserve(CountFeeds());
    copies.reserve(streams.size());
    for (int k = 0; k < CountFeeds(); ++k) {
      const int64_t count = model_.plans_->Decides(k) ? 1 : std::ssize(streams);
      const auto [first, dims] = FeedOf(streams[0], k);
      const int64_t size = SizeOf(TypeOf(k)), bytes = dims.Product() * size;
      copies.clear();
      bool in_order = k < inputs_.size();
      for (int64_t i = 0; i < count; ++i) {
        copies.push_back({nullptr, FeedOf(streams[i], k).first, bytes});
        in_order &= copies[i].from == first + i * bytes;
      }
      Tensor& feed = feeds.emplace_back(Tensor(TypeOf(k), dims.With(0, count * dims[0])));
      if (in_order) {
        const int64_t begin = (first - inputs_.given(k).raw_data()) / size;
        feed = inputs_.given(k)
                   .Reshape({kUnknown})
                   .Slice(begin, begin + feed.numel())
                   .Resize(feed.dims());
        continue;
      }
      std::byte* to = feed.Allocate(HolderOf(k).allocator());
      for (int64_t i = 0; i < count; ++i) copies[i].to = to + i * bytes;
      if (bytes > 0) HolderOf(k).CopyRanges(copies);
    }
    return feeds;
  }

  void RunRound(std::span<const int64_t> streams, CallOutputs& outputs) {
    std::map<BatchedPlans::Key, PooledVector<int64_t>, std::less<>,
             Pooled<std::pair<const BatchedPlans::Key, PooledVector<int64_t>>>>
        groups;
    auto group = groups.end();
    for (const int64_t stream : streams) {
      Describe(stream, key_);
      if (group == groups.end() || group->first != key_) group = groups.try_emplace(key_).first;
      group->second.push_back(stream);
    }
    for (const auto& [key, members] : groups) RunGroup(key, members, outputs);
  }

  void RunGroup(const BatchedPlans::Key& key, std::span<const int64_t> streams,
                CallOutputs& outputs) {
    const int64_t count = std::ssize(streams);
    const auto [plans, most] =
        model_.plans_->For(call_.runner, key, count,
                           [this, &streams](int64_t i) { return FeedsOf(streams.subspan(i, 1)); });
    const int64_t batches = (count + most - 1) / most;
    for (int64_t b = 0; b < batches; ++b) {
      const int64_t begin = count * b / batches, size = count * (b + 1) / batches - begin;
      StreamPlan& plan = plans == nullptr ? model_.plans_->general()
                                          : *(size > 1 ? plans->batched : plans->single);
      PooledVector<LoDTensor> results =
          plan.Run(call_.runner, FeedsOf(streams.subspan(begin, size)));
      for (int k = 0; k < std::ssize(results); ++k)
        Distribute(k, results[k], size > 1 ? plans->result_dims[k] : results[k].dims().AtLeast1D(),
                   streams.subspan(begin, size), outputs);
    }
  }

  // Gives each stream its part of a result, which is an output, or after those a state.
  void Distribute(int k, Tensor& result, const Dims& dims, std::span<const int64_t> streams,
                  CallOutputs& outputs) {
    const bool is_state = k >= fetches_;
    if (is_state) model_.CheckState(k - fetches_, result, dims);
    call_.runner.Bring(result,
                       is_state ? HolderOf(inputs_.size() + k - fetches_) : call_.runner.device());
    StreamItem item = {result.buffer(), result.raw_data(),
                       is_state ? dims : inputs_.AsChunk(dims, model_.declared_outputs_[k].dims())};
    const int64_t bytes = dims.Product() * SizeOf(result.dtype());
    for (const int64_t i : streams) {
      (is_state ? current_[i * slots_ + k - fetches_] : outputs.At(i, round_, k)) = item;
      item.data += bytes;
    }
  }

  // A call with no frames gives the rows of the last call that had some, so that they join.
  Dims OutputDims(int k, const Dims& first) const {
    const std::lock_guard lock(model_.mutex_);
    Dims& last = model_.last_output_dims_[k];
    if (first.is_set()) last = first;
    if (last.is_set()) return last;
    const Dims declared = model_.declared_outputs_[k].dims().AtLeast1D();
    return inputs_.AsChunk(declared, declared);
  }

  DenseStreams& model_;
  StreamCall& call_;
  FramedInputs inputs_;
  const int64_t slots_;
  const int64_t fetches_;
  PooledVector<StreamItem> current_;  // [stream, slot]
  BatchedPlans::Key key_;
  int64_t round_ = 0;
};

PooledVector<LoDTensor> DenseStreams::Run(StreamCall& call) { return Rounds(*this, call).Run(); }

}  // namespace lodflow
