#include "api/streams.h"

#include <algorithm>

#include "api/streams/stream_table.h"
#include "framework/analysis/blocks.h"
#include "framework/analysis/suggestion.h"
#include "framework/io/stream_io.h"

namespace lodflow {

struct Streams::Shared {
  // What a thread needs while it works on some streams.
  class Turn {
   public:
    Turn(Shared& shared, Keys keys, StreamTable::Purpose purpose)
        : lease_(shared.TakeRunner()), here_(*lease_), claim_(shared.table, keys, purpose) {}

    IsolatedRunner& runner() const { return *lease_; }
    StreamTable::Claim& claim() { return claim_; }

   private:
    std::unique_ptr<IsolatedRunner, std::function<void(IsolatedRunner*)>> lease_;
    IsolatedRunner::OnThisThread here_;
    StreamTable::Claim claim_;
  };

  Shared(std::shared_ptr<Executor> executor, const ProgramDesc& program,
         const StreamOptions& options)
      : executor(std::move(executor)),
        all_inputs(InputsOf(program)),
        model(MakeStreamModel(program, *this->executor, options)),
        table(options.max_streams, std::ssize(model->slots())) {}

  std::unique_ptr<IsolatedRunner, std::function<void(IsolatedRunner*)>> TakeRunner() {
    const auto give_back = [this](IsolatedRunner* runner) {
      const std::lock_guard lock(mutex);
      idle.push_back(runner);
    };
    if (const std::lock_guard lock(mutex); !idle.empty()) {
      IsolatedRunner* runner = idle.back();
      idle.pop_back();
      return {runner, give_back};
    }
    auto runner = std::make_unique<IsolatedRunner>(*executor);
    const std::lock_guard lock(mutex);
    idle.reserve(runners.size() + 1);
    return {runners.emplace_back(std::move(runner)).get(), give_back};
  }

  // What a saved stream must have been made for. Owners are left out, since their names change
  // with any operator before them.
  std::string Layout() const {
    Names lines;
    for (const StateSlot& slot : model->slots())
      lines.push_back(Format("{}, {} {}", slot.role, slot.dtype, slot.dims));
    return Join(lines, "\n");
  }

  const std::shared_ptr<Executor> executor;
  const Names all_inputs;
  const std::unique_ptr<StreamModel> model;
  Mutex mutex;
  std::vector<std::unique_ptr<IsolatedRunner>> runners;
  std::vector<IsolatedRunner*> idle;
  StreamTable table;
};

Streams::Streams(const Model& model, const StreamOptions& options) {
  LODFLOW_CHECK(options.max_streams > 0, "max_streams is {}, but must be positive",
                options.max_streams);
  LODFLOW_CHECK(options.window >= 0, "window is {}, but cannot be negative", options.window);
  shared_ = Within("cannot stream this model", [&] {
    model.Run(options.fetches);  // This checks their names.
    return std::make_shared<Shared>(model.executor_, model.program(), options);
  });
}

const std::vector<VarDesc>& Streams::inputs() const { return shared_->model->inputs(); }
const Names& Streams::fetches() const { return shared_->model->fetches(); }

int Streams::FindInput(std::string_view name) const {
  const auto found = std::ranges::find(inputs(), name, &VarDesc::name);
  if (found != inputs().end()) return static_cast<int>(found - inputs().begin());
  LODFLOW_CHECK(!shared_->model->IsState(name),
                "'{}' is state, which each stream keeps for itself, so a call does not take it",
                name);
  if (std::ranges::count(shared_->all_inputs, name) > 0) return -1;
  Names names;
  for (const VarDesc& input : inputs()) names.push_back(input.name);
  Fail("there is no input '{}'; the inputs are {}{}", name, Join(names),
       Suggestion(std::string(name), names));
}

void Streams::Call(Keys keys, std::span<const LoDTensor> inputs, std::vector<LoDTensor>& results,
                   bool closing) const {
  const size_t wanted = this->inputs().size();
  LODFLOW_CHECK(inputs.size() == wanted, "the call has {} inputs, but takes {}", inputs.size(),
                wanted);
  const bool has_chunks = std::ranges::any_of(inputs, &LoDTensor::NumLevels);
  Shared::Turn turn(*shared_, keys, {.may_open = !closing || has_chunks});
  turn.runner().Begin();
  StreamCall call(turn.runner(), keys, turn.claim().states(), inputs, closing);
  PooledVector<LoDTensor> own = shared_->model->Run(call);
  for (LoDTensor& result : own) call.HandOver(result);
  results.resize(own.size());
  call.Commit();
  closing ? turn.claim().Close() : turn.claim().Keep();
  std::ranges::move(own, results.begin());
}

void Streams::Run(Keys keys, std::span<const LoDTensor> inputs,
                  std::vector<LoDTensor>& results) const {
  Call(keys, inputs, results, false);
}

void Streams::Close(Keys keys, std::span<const LoDTensor> inputs,
                    std::vector<LoDTensor>& results) const {
  Call(keys, inputs, results, true);
}

Batch Streams::Call(const Names& keys, const Batch& feeds, bool closing) const {
  std::vector<LoDTensor> given(inputs().size()), results;
  for (const auto& [name, tensor] : feeds) {
    if (const int position = FindInput(name); position >= 0) given[position] = tensor;
  }
  Call(std::vector<std::string_view>(keys.begin(), keys.end()), given, results, closing);
  Batch named;
  for (size_t i = 0; i < results.size(); ++i) named[fetches()[i]] = std::move(results[i]);
  return named;
}

Batch Streams::operator()(const Names& keys, const Batch& feeds) const {
  return Call(keys, feeds, false);
}

Batch Streams::Close(const Names& keys, const Batch& feeds) const {
  return Call(keys, feeds, true);
}

void Streams::Reset(Keys keys) const {
  Shared::Turn turn(*shared_, keys, {.overwrites = true});
  for (StreamState* state : turn.claim().states()) {
    for (size_t k = 0; k < state->size(); ++k) {
      if (!shared_->model->slots()[k].is_input) (*state)[k] = {};
    }
  }
}

std::string Streams::Save(std::string_view key) const {
  Shared::Turn turn(*shared_, {&key, 1}, {});
  return SerializeStream(shared_->Layout(), *turn.claim().states()[0]);
}

void Streams::Restore(std::string_view key, std::string_view saved) const {
  const std::vector<StateSlot>& slots = shared_->model->slots();
  const std::vector<Tensor> tensors = Within("cannot restore the stream", [&] {
    std::vector<Tensor> parsed = ParseStream(saved, shared_->Layout(), slots.size());
    for (size_t k = 0; k < slots.size(); ++k) {
      LODFLOW_CHECK(!parsed[k].has_memory() || (parsed[k].dtype() == slots[k].dtype &&
                                                MayEqual(parsed[k].dims(), slots[k].dims)),
                    "it has {} {} for '{}'", parsed[k].dtype(), parsed[k].dims(), slots[k].owner);
    }
    return parsed;
  });
  Shared::Turn turn(*shared_, {&key, 1}, {.may_open = true, .overwrites = true});
  StreamState state(tensors.begin(), tensors.end());
  for (size_t k = 0; k < slots.size(); ++k) {
    DeviceContext& holder = slots[k].on_host ? turn.runner().host() : turn.runner().device();
    if (state[k].has_memory()) state[k].MoveTo(holder.place(), holder);
  }
  turn.runner().device().Wait();
  turn.claim().states()[0]->swap(state);
  turn.claim().Keep();
}

Names Streams::keys() const { return shared_->table.Keys(); }
int64_t Streams::size() const { return shared_->table.size(); }
bool Streams::contains(std::string_view key) const { return shared_->table.Contains(key); }

std::string Streams::Explain() const {
  std::string text =
      shared_->model->slots().empty() ? "A stream keeps nothing." : "A stream keeps:";
  for (const StateSlot& slot : shared_->model->slots())
    text += Format("\n  {}: {}, {} {}", slot.owner, slot.role, slot.dtype, slot.dims);
  return text + shared_->model->ExplainBatching();
}

}  // namespace lodflow
