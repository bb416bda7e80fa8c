// Streams of a dense model that names its state, as ONNX models do. The chunks are cut into single
// calls. Each round takes the next call of every stream, and batches those of equal shapes.
#include <algorithm>
#include <numeric>

#include "api/streams/batched_plans.h"
#include "api/streams/framing.h"
#include "api/streams/stream_model.h"
#include "compiler/passes/pruning.h"
#include "framework/analysis/blocks.h"
#include "framework/analysis/inference.h"
#include "framework/analysis/suggestion.h"

namespace lodflow {
namespace {

using FirstAxis = Framing::FirstAxis;

// One stream's part of a larger tensor.
struct Item {
  Buffer memory;
  const std::byte* data = nullptr;
  Dims dims;
};

Item ItemOf(const Tensor& tensor) {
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

class DenseStreams : public StreamModel {
 public:
  DenseStreams(const ProgramDesc& program, Executor& executor, const StreamOptions& options)
      : StreamModel(program, options) {
    LODFLOW_CHECK(!options.state.empty(),
                  "it takes no sequences, so its state must be named, from an output ({}) to an "
                  "input ({}). Without any, each chunk would start afresh",
                  Join(program.Fetches()), Join(InputsOf(program)));
    Names fetched = fetches_, state_inputs;
    for (const auto& [output, input] : options.state) {
      AddState(program, output, input, options.initial, executor.options().place);
      LODFLOW_CHECK(std::ranges::count(state_inputs, input) == 0, "two outputs feed '{}'", input);
      fetched.push_back(output);
      state_inputs.push_back(input);
    }
    for (const auto& [name, value] : options.initial)
      LODFLOW_CHECK(IsState(name), "'{}' has an initial value, but is no input of the state", name);
    program_ = EvalProgram(program, {}, fetched);
    ShapeInference inference(program_);
    inference.InferBlock(0);
    for (const std::string& name : fetches_) {
      const Variable& value = inference.Overall(0, name);
      LODFLOW_CHECK(value.Holds<Tensor>(), "cannot fetch '{}': it is {}", name, value.TypeName());
      declared_outputs_.push_back(value.Get<Tensor>());
    }
    last_output_dims_.resize(fetches_.size());
    Names feeds = InputsOf(program);
    const Names needed = InputsOf(program_);
    std::erase_if(feeds, [&](const auto& name) {
      return IsState(name) || std::ranges::count(needed, name) == 0;
    });
    LODFLOW_CHECK(!feeds.empty(), "it has no input but its state");
    for (const std::string& name : feeds) inputs_.push_back(*program_.blocks[0].FindVar(name));
    feeds.insert(feeds.end(), state_inputs.begin(), state_inputs.end());
    plans_.emplace(program_, executor, feeds, fetched);
    for (size_t slot = 0; slot < states_.size(); ++slot) {
      if (!plans_->Decides(static_cast<int>(inputs_.size() + slot))) continue;
      slots_[slot].on_host = true;
      states_[slot].initial.CopyFrom(states_[slot].initial, Place::Cpu());
    }
  }

  bool IsState(std::string_view input) const override {
    return std::ranges::count(states_, input, &State::input) > 0;
  }
  std::string ExplainBatching() const override { return plans_->Explain(); }

  PooledVector<LoDTensor> Run(StreamCall& call) override { return Rounds(*this, call).Run(); }

 private:
  struct State {
    std::string input;
    Tensor initial;
    bool shape_is_guessed;
  };

  void AddState(const ProgramDesc& program, const std::string& output, const std::string& input,
                const Batch& initial, Place place) {
    const Names inputs = InputsOf(program);
    const auto is_input = [&](const std::string& name) {
      return std::ranges::count(inputs, name) > 0;
    };
    LODFLOW_CHECK(is_input(input) || !is_input(output),
                  "the state goes from an output to an input, so '{}' and '{}' must change places",
                  output, input);
    LODFLOW_CHECK(is_input(input), "the state has '{}', but the inputs are {}{}", input,
                  Join(inputs), Suggestion(input, inputs));
    LODFLOW_CHECK(program.blocks[0].FindVar(output), "the state has '{}', but the outputs are {}{}",
                  output, Join(program.Fetches()), Suggestion(output, program.Fetches()));
    const VarDesc& var = *program.blocks[0].FindVar(input);
    const Dims declared = var.dims.AtLeast1D();
    LoDTensor first;
    if (const auto given = initial.find(input); given != initial.end()) {
      first = given->second;
      first.Resize(first.dims().AtLeast1D());
      Within(Format("the initial value of '{}'", input),
             [&] { CheckAgainstDeclaration(first, var); });
    } else {
      // The batch axis is the one that the file leaves open.
      const int64_t* open = std::ranges::find(declared, kUnknown);
      const Dims dims = open != declared.end()
                            ? declared.With(static_cast<int>(open - declared.begin()), 1)
                            : declared;
      LODFLOW_CHECK(
          dims.Product() != kUnknown,
          "the state '{}' is declared as {}, so it needs an initial value, for one stream", input,
          declared);
      first = LoDTensor(Tensor(var.dtype, dims));
      std::fill_n(first.Allocate(HostAllocator()), first.bytes(), std::byte{});
    }
    State& state = states_.emplace_back(State{input, {}, !initial.contains(input)});
    state.initial.CopyFrom(first, place);
    slots_.push_back({input, Format("the last {}", output), var.dtype, declared});
  }

  // The work of one call of the streams.
  class Rounds {
   public:
    Rounds(DenseStreams& model, StreamCall& call)
        : model_(model),
          call_(call),
          slots_(std::ssize(model.slots_)),
          fetches_(std::ssize(model.fetches_)) {
      const bool has_inputs =
          std::ranges::any_of(call.inputs, [](const Tensor& x) { return x.dims().is_set(); });
      first_calls_.assign(call.size() + 1, 0);
      if (call.closing && !has_inputs) return;
      for (int k = 0; k < std::ssize(call.inputs); ++k) TakeInput(k);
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
      outputs_.resize(first_calls_.back() * fetches_);
      PooledVector<int64_t> streams(call_.size());
      std::iota(streams.begin(), streams.end(), 0);
      for (; std::erase_if(streams, [&](int64_t i) { return CallsOf(i) <= round_; }),
             !streams.empty();
           ++round_)
        RunRound(streams);
      for (int64_t i = 0; i < call_.size(); ++i) {
        for (int slot = 0; slot < slots_ && CallsOf(i) > 0; ++slot) {
          const Item& item = current_[i * slots_ + slot];
          call_.Stage(i, slot, model_.slots_[slot].dtype, item.dims, item.memory, item.data);
        }
      }
      PooledVector<LoDTensor> results;
      for (int k = 0; k < fetches_; ++k) results.push_back(Collect(k));
      return results;
    }

   private:
    void TakeInput(int k) {
      const VarDesc& var = model_.inputs_[k];
      LoDTensor& given = given_.emplace_back(call_.inputs[k]);
      LODFLOW_CHECK(given.dims().is_set(),
                    "the call needs the input '{}'; if that is state, name it as such", var.name);
      given.raw_data();
      const bool for_all = given.NumLevels() == 0 && given.numel() == 1 && var.dims.Product() == 1;
      if (!for_all) call_.ExpectOneForEachKey(var, given);
      if (model_.plans_->Decides(k)) call_.runner.Bring(given, call_.runner.host());
    }

    void Frame(FirstAxis first_axis) {
      framings_.clear();
      for (size_t k = 0; k < given_.size(); ++k)
        framings_.emplace_back(model_.inputs_[k], given_[k], first_axis);
      const auto paced = std::ranges::find(framings_, false, &Framing::IsConstant);
      const auto size_of = [](const Framing& x) { return x.given().numel(); };
      leader_ =
          (paced != framings_.end() ? paced : std::ranges::max_element(framings_, {}, size_of)) -
          framings_.begin();
      for (int64_t i = 0; i < call_.size(); ++i) {
        const int64_t calls = framings_[leader_].CallsOf(i);
        for (size_t k = 0; k < framings_.size(); ++k) {
          LODFLOW_CHECK(framings_[k].CallsOf(i) == calls || framings_[k].IsConstant(),
                        "for the stream '{}', input '{}' has {} frames and input '{}' has {}",
                        call_.keys[i], model_.inputs_[leader_].name, calls, model_.inputs_[k].name,
                        framings_[k].CallsOf(i));
        }
        first_calls_[i + 1] = first_calls_[i] + calls;
      }
    }

    // An open first axis is time if a single stream's state goes with several entries on it.
    void FrameAll() {
      if (const FirstAxis known = model_.first_axis_; known != FirstAxis::kNotKnown)
        return Frame(known);
      const auto is_open = [&](size_t k) {
        const Dims& declared = model_.inputs_[k].dims;
        return declared[0] == kUnknown &&
               given_[k].dims().rank() + (declared.rank() > 2 ? 1 : 0) >= declared.rank();
      };
      bool matters = false;
      for (size_t k = 0; k < given_.size(); ++k) matters |= is_open(k) && given_[k].numel() > 0;
      if (!matters) return Frame(FirstAxis::kBatch);
      try {
        Frame(FirstAxis::kTime);
        if (first_calls_.back() == 0) return;
        PooledVector<LoDTensor> feeds = FeedsOfFirstCall();
        for (size_t k = 0; k < given_.size(); ++k) {
          if (!is_open(k) || feeds[k].dims()[0] > 1) continue;
          feeds[k] = LoDTensor(Tensor(feeds[k].dtype(), feeds[k].dims().With(0, 2)));
          call_.runner.host().Zero(feeds[k].Allocate(HostAllocator()), feeds[k].bytes());
        }
        const PooledVector<LoDTensor> results = model_.plans_->general().Run(call_.runner, feeds);
        for (int slot = 0; slot < slots_; ++slot)
          CheckState(slot, results[fetches_ + slot], results[fetches_ + slot].dims());
        model_.first_axis_ = FirstAxis::kTime;
      } catch (const Error&) {
        Frame(FirstAxis::kBatch);
        if (first_calls_.back() == 0) return;
        model_.plans_->general().Run(call_.runner, FeedsOfFirstCall());
        model_.first_axis_ = FirstAxis::kBatch;
      }
    }

    PooledVector<LoDTensor> FeedsOfFirstCall() const {
      const int64_t stream = std::ranges::upper_bound(first_calls_, 0) - first_calls_.begin() - 1;
      return FeedsOf({&stream, 1});
    }
    int64_t CallsOf(int64_t stream) const {
      return first_calls_[stream + 1] - first_calls_[stream];
    }

    // A feed of this round's call: an input, or after those a state.
    std::pair<const std::byte*, Dims> FeedOf(int64_t stream, int64_t k) const {
      if (k >= std::ssize(given_)) {
        const Item& item = current_[stream * slots_ + k - std::ssize(given_)];
        return {item.data, item.dims};
      }
      return {given_[k].raw_data() + framings_[k].BytesOf(stream, round_).begin,
              framings_[k].DimsOf(stream)};
    }
    int64_t CountFeeds() const { return std::ssize(given_) + slots_; }
    DataType TypeOf(int64_t k) const {
      return k < std::ssize(given_) ? given_[k].dtype()
                                    : model_.slots_[k - std::ssize(given_)].dtype;
    }
    DeviceContext& HolderOf(int64_t k) const {
      if (k < std::ssize(given_)) return call_.runner.HolderOf(given_[k]);
      return model_.slots_[k - std::ssize(given_)].on_host ? call_.runner.host()
                                                           : call_.runner.device();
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
        bool in_order = k < std::ssize(given_);
        for (int64_t i = 0; i < count; ++i) {
          copies.push_back({nullptr, FeedOf(streams[i], k).first, bytes});
          in_order &= copies[i].from == first + i * bytes;
        }
        Tensor& feed = feeds.emplace_back(Tensor(TypeOf(k), dims.With(0, count * dims[0])));
        if (in_order) {
          const int64_t begin = (first - given_[k].raw_data()) / size;
          feed =
              given_[k].Reshape({kUnknown}).Slice(begin, begin + feed.numel()).Resize(feed.dims());
          continue;
        }
        std::byte* to = feed.Allocate(HolderOf(k).allocator());
        for (int64_t i = 0; i < count; ++i) copies[i].to = to + i * bytes;
        if (bytes > 0) HolderOf(k).CopyRanges(copies);
      }
      return feeds;
    }

    void RunRound(std::span<const int64_t> streams) {
      std::map<BatchedPlans::Key, PooledVector<int64_t>, std::less<>,
               Pooled<std::pair<const BatchedPlans::Key, PooledVector<int64_t>>>>
          groups;
      auto group = groups.end();
      for (const int64_t stream : streams) {
        Describe(stream, key_);
        if (group == groups.end() || group->first != key_) group = groups.try_emplace(key_).first;
        group->second.push_back(stream);
      }
      for (const auto& [key, members] : groups) RunGroup(key, members);
    }

    void RunGroup(const BatchedPlans::Key& key, std::span<const int64_t> streams) {
      const int64_t count = std::ssize(streams);
      const auto [plans, most] = model_.plans_->For(
          call_.runner, key, count,
          [this, &streams](int64_t i) { return FeedsOf(streams.subspan(i, 1)); });
      const int64_t batches = (count + most - 1) / most;
      for (int64_t b = 0; b < batches; ++b) {
        const int64_t begin = count * b / batches, size = count * (b + 1) / batches - begin;
        StreamPlan& plan = plans == nullptr ? model_.plans_->general()
                                            : *(size > 1 ? plans->batched : plans->single);
        PooledVector<LoDTensor> results =
            plan.Run(call_.runner, FeedsOf(streams.subspan(begin, size)));
        for (int k = 0; k < std::ssize(results); ++k)
          Distribute(k, results[k],
                     size > 1 ? plans->result_dims[k] : results[k].dims().AtLeast1D(),
                     streams.subspan(begin, size));
      }
    }

    void CheckState(int slot, const Tensor& result, const Dims& dims) const {
      const StateSlot& declared = model_.slots_[slot];
      const State& state = model_.states_[slot];
      LODFLOW_CHECK(result.dtype() == declared.dtype && MayEqual(dims.AtLeast1D(), declared.dims),
                    "the next value of the state '{}' is {} {}, but it is declared as {} {}",
                    state.input, result.dtype(), dims, declared.dtype, declared.dims);
      LODFLOW_CHECK(
          !state.shape_is_guessed || dims.AtLeast1D() == state.initial.dims(),
          "the state '{}' goes from {} to {}. Either a chunk is a batch of several, or the "
          "state grows, and needs an initial value",
          state.input, state.initial.dims(), dims);
    }

    // Gives each stream its part of a result, which is an output, or after those a state.
    void Distribute(int k, Tensor& result, const Dims& dims, std::span<const int64_t> streams) {
      const bool is_state = k >= fetches_;
      if (is_state) CheckState(k - fetches_, result, dims);
      call_.runner.Bring(
          result, is_state ? HolderOf(std::ssize(given_) + k - fetches_) : call_.runner.device());
      Item item = {
          result.buffer(), result.raw_data(),
          is_state ? dims : framings_[leader_].AsChunk(dims, model_.declared_outputs_[k].dims())};
      const int64_t bytes = dims.Product() * SizeOf(result.dtype());
      for (const int64_t i : streams) {
        (is_state ? current_[i * slots_ + k - fetches_]
                  : outputs_[(first_calls_[i] + round_) * fetches_ + k]) = item;
        item.data += bytes;
      }
    }

    // A call with no frames gives the rows of the last call that had some, so that they join.
    Dims OutputDims(int k) const {
      const std::lock_guard lock(model_.mutex_);
      Dims& last = model_.last_output_dims_[k];
      if (!outputs_.empty()) last = outputs_[k].dims;
      if (last.is_set()) return last;
      const Dims declared = model_.declared_outputs_[k].dims().AtLeast1D();
      return framings_.empty() ? declared : framings_[leader_].AsChunk(declared, declared);
    }

    // The outputs of each stream's calls, one after another.
    LoDTensor Collect(int k) const {
      const Tensor& declared = model_.declared_outputs_[k];
      Dims dims = OutputDims(k);
      for (int axis = 0; axis < dims.rank(); ++axis) dims[axis] = std::max<int64_t>(dims[axis], 0);
      LoDBuilder lengths(1);
      for (int64_t i = 0; i < call_.size(); ++i) {
        int64_t rows = 0;
        for (int64_t c = first_calls_[i]; c < first_calls_[i + 1]; ++c) {
          const Dims& own = outputs_[c * fetches_ + k].dims;
          LODFLOW_CHECK(
              own.With(0, dims[0]) == dims,
              "output '{}' is {} for one chunk and {} for another, so they make no sequences; "
              "give such chunks calls of their own",
              model_.fetches_[k], dims, own);
          rows += own[0];
        }
        lengths.AddLength(0, rows);
      }
      const LoD lod = lengths.Build();
      LoDTensor all(lod, Tensor(declared.dtype(), dims.With(0, lod.NumRows())));
      std::byte* to = all.Allocate(call_.runner.device().allocator());
      PooledVector<CopyRange> copies;
      const int64_t row_bytes = all.row_bytes();
      for (int64_t c = 0; c < first_calls_.back(); ++c) {
        const Item& item = outputs_[c * fetches_ + k];
        const int64_t bytes = item.dims[0] * row_bytes;
        if (!copies.empty() && copies.back().from + copies.back().bytes == item.data) {
          copies.back().bytes += bytes;
        } else if (bytes > 0) {
          copies.push_back({to, item.data, bytes});
        }
        to += bytes;
      }
      call_.runner.device().CopyRanges(copies);
      return all;
    }

    DenseStreams& model_;
    StreamCall& call_;
    const int64_t slots_;
    const int64_t fetches_;
    PooledVector<LoDTensor> given_;
    PooledVector<Framing> framings_;
    int64_t leader_ = 0;                 // The input that says how many calls a stream has.
    PooledVector<int64_t> first_calls_;  // For each stream, the calls of those before it.
    PooledVector<Item> current_;         // [stream, slot]
    PooledVector<Item> outputs_;         // [call, fetch]
    BatchedPlans::Key key_;
    int64_t round_ = 0;
  };

  ProgramDesc program_;
  std::vector<State> states_;
  std::vector<Tensor> declared_outputs_;
  Mutex mutex_;
  std::vector<Dims> last_output_dims_;
  std::optional<BatchedPlans> plans_;
  std::atomic<FirstAxis> first_axis_ = FirstAxis::kNotKnown;
};

}  // namespace

std::unique_ptr<StreamModel> StreamDense(const ProgramDesc& program, Executor& executor,
                                         const StreamOptions& options) {
  LODFLOW_CHECK(options.window == 0,
                "a window is for a model over sequences, with causal attention");
  return std::make_unique<DenseStreams>(program, executor, options);
}

}  // namespace lodflow
