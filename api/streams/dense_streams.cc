#include "api/streams/dense_streams.h"

#include <algorithm>

#include "compiler/passes/pruning.h"
#include "framework/analysis/blocks.h"
#include "framework/analysis/inference.h"
#include "framework/analysis/suggestion.h"

namespace lodflow {

DenseStreams::DenseStreams(const ProgramDesc& program, Executor& executor,
                           const StreamOptions& options)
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

bool DenseStreams::IsState(std::string_view input) const {
  return std::ranges::count(states_, input, &State::input) > 0;
}

void DenseStreams::AddState(const ProgramDesc& program, const std::string& output,
                            const std::string& input, const Batch& initial, Place place) {
  const Names inputs = InputsOf(program);
  const auto is_input = [&](const std::string& name) {
    return std::ranges::count(inputs, name) > 0;
  };
  LODFLOW_CHECK(is_input(input) || !is_input(output),
                "the state goes from an output to an input, so '{}' and '{}' must change places",
                output, input);
  LODFLOW_CHECK(is_input(input), "the state has '{}', but the inputs are {}{}", input, Join(inputs),
                Suggestion(input, inputs));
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
    LODFLOW_CHECK(dims.Product() != kUnknown,
                  "the state '{}' is declared as {}, so it needs an initial value, for one stream",
                  input, declared);
    first = LoDTensor(Tensor(var.dtype, dims));
    std::fill_n(first.Allocate(HostAllocator()), first.bytes(), std::byte{});
  }
  State& state = states_.emplace_back(State{input, {}, !initial.contains(input)});
  state.initial.CopyFrom(first, place);
  slots_.push_back({input, Format("the last {}", output), var.dtype, declared});
}

void DenseStreams::CheckState(int slot, const Tensor& result, const Dims& dims) const {
  const StateSlot& declared = slots_[slot];
  const State& state = states_[slot];
  LODFLOW_CHECK(result.dtype() == declared.dtype && MayEqual(dims.AtLeast1D(), declared.dims),
                "the next value of the state '{}' is {} {}, but it is declared as {} {}",
                state.input, result.dtype(), dims, declared.dtype, declared.dims);
  LODFLOW_CHECK(!state.shape_is_guessed || dims.AtLeast1D() == state.initial.dims(),
                "the state '{}' goes from {} to {}. Either a chunk is a batch of several, or the "
                "state grows, and needs an initial value",
                state.input, state.initial.dims(), dims);
}

std::unique_ptr<StreamModel> StreamDense(const ProgramDesc& program, Executor& executor,
                                         const StreamOptions& options) {
  LODFLOW_CHECK(options.window == 0,
                "a window is for a model over sequences, with causal attention");
  return std::make_unique<DenseStreams>(program, executor, options);
}

}  // namespace lodflow
