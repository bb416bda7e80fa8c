#include "framework/runtime/frame.h"

#include <algorithm>
#include <cmath>

#include "framework/analysis/inference.h"
#include "platform/device_context_pool.h"
#include "platform/grouped_launch.h"
#include "platform/support/limits.h"

namespace lodflow {
namespace {

bool IsOn(const Tensor& tensor, const DeviceContext& device) {
  if (!tensor.has_memory()) return true;
  return device.place().is_host() ? tensor.place().is_host() : tensor.place() == device.place();
}

template <class Visit>
void ForEachTensor(Variable& variable, const Visit& visit) {
  if (variable.Holds<Tensor>()) {
    visit(*variable.GetMutable<Tensor>());
  } else if (variable.Holds<TensorArray>()) {
    for (Tensor& entry : variable.GetMutable<TensorArray>()->entries) visit(entry);
  } else if (variable.Holds<SelectedRows>()) {
    visit(variable.GetMutable<SelectedRows>()->ids);
    visit(variable.GetMutable<SelectedRows>()->values);
  }
}

std::string FirstReader(const Plan& plan, int variable) {
  for (const Instruction& instruction : plan.blocks[0].instructions) {
    const auto found = std::ranges::find(instruction.arguments, variable);
    if (found == instruction.arguments.end()) continue;
    const int argument = static_cast<int>(found - instruction.arguments.begin());
    return Format(", input {} of {}", instruction.op->SlotOf(argument).name,
                  instruction.desc.Where());
  }
  return "";
}

void Move(Variable& from, Variable& to) {
  to = std::move(from);
  from.Clear();  // NOLINT(bugprone-use-after-move)
}

}  // namespace

void Frame::Begin(const Options& options, const StopCondition& should_stop, DeviceContext& device,
                  DeviceContext& host, RandomStream random, const Batch& feeds) {
  options_ = &options;
  should_stop_ = &should_stop;
  feeds_ = &feeds;
  device_ = &device;
  host_ = &host;
  random_ = random;
  draws_ = 0;
  steps_left_ = MaxLoopSteps().value;
  host_fault_ = {};
  explained_ = in_group_ = false;
  times_.clear();
}

Tensor* Frame::Feed(int variable, const LoDTensor& tensor) {
  const Plan::Var& var = plan_.variables[variable];
  try {
    CheckAgainstDeclaration(tensor, var.desc, plan_.any_lod);
  } catch (const Error& error) {
    Fail("feed '{}'{}: {}", var.desc.name, FirstReader(plan_, variable), error.what());
  }
  if (!var.read && !var.desc.persistable) return nullptr;
  variables_[variable].Set(tensor);
  Tensor* rows = variables_[variable].GetMutable<Tensor>();
  if (rows->dims().is_scalar() && var.desc.dims.rank() == 1) rows->Resize({1});
  // A lone integer is most likely a count or an index, which control flow wants on the host.
  const bool for_control = !var.is_data || (tensor.numel() == 1 && !IsFloat(tensor.dtype()));
  if (!for_control || device_ == host_) Bring(*rows, *device_);
  return rows;
}

template <class Work>
void Frame::Timing(const Instruction& instruction, const Work& work) {
  if (!options_->profile) return work();
  const auto start = std::chrono::steady_clock::now();
  work();
  device_->Wait();
  times_.push_back({&instruction.desc, start, std::chrono::steady_clock::now()});
}

template <class Work>
void Frame::InGroups(std::span<const Instruction> instructions, const Work& work) {
  for (auto next = instructions.begin(); next != instructions.end();) {
    if (next->group == 1 || options_->profile || options_->check_nan) {
      work(*next++);
      continue;
    }
    in_group_ = true;
    GroupedLaunch(*device_, [&, end = next + next->group] {
      while (next != end) work(*next++);
    });
    in_group_ = false;
    scratch_.clear();
  }
}

void Frame::KeepUntilLaunch(const Instruction& instruction) {
  for (const int v : instruction.data_inputs)
    ForEachTensor(variables_[v],
                  [&](const Tensor& tensor) { scratch_.push_back(tensor.buffer()); });
}

void Frame::Run(std::span<const Instruction> instructions) {
  InGroups(instructions, [&](const Instruction& instruction) {
    if (*should_stop_ && (*should_stop_)()) throw Interrupted();
    Timing(instruction, [&] { Execute(instruction); });
  });
}

void Frame::Record(int block, StepScopes& steps) {
  LODFLOW_CHECK(steps_left_-- > 0, "the run's loops take more steps than {}", MaxLoopSteps());
  Run(plan_.blocks[block].instructions);
  steps.block = block;
  ++steps.steps;
  for (const int v : plan_.blocks[block].saved) Move(variables_[v], steps.saved.emplace_back());
}

void Frame::Replay(int block, StepScopes& steps) {
  const int forward = plan_.blocks[block].forward;
  LODFLOW_CHECK(steps.steps == 0 || steps.block == forward,
                "the steps are those of block {}, not of block {}", steps.block, forward);
  const std::vector<int>& saved = plan_.blocks[forward].saved;
  for (; steps.steps > 0; --steps.steps) {
    const auto first = steps.saved.end() - std::ssize(saved);
    for (int i = 0; i < std::ssize(saved); ++i) variables_[saved[i]] = std::move(first[i]);
    steps.saved.erase(first, steps.saved.end());
    Run(plan_.blocks[block].instructions);
  }
}

// Only the innermost instruction of nested blocks adds to the message.
template <class Work>
void Frame::Explaining(const Instruction& instruction, const Work& work) {
  try {
    work();
  } catch (const Error& error) {
    if (std::exchange(explained_, true)) throw;
    std::vector<std::pair<std::string, std::string>> inputs;
    for (int i = 0; i < std::ssize(instruction.arguments); ++i) {
      if (instruction.arguments[i] < 0 || instruction.op->SlotOf(i).is_output) continue;
      inputs.emplace_back(
          Format("{} '{}'", instruction.op->SlotOf(i).name, instruction.op->arguments()[i].name),
          Describe(variables_[instruction.arguments[i]]));
    }
    throw Error(Explain(error.what(), instruction.desc, inputs));
  }
}

void Frame::Execute(const Instruction& instruction) {
  Explaining(instruction, [&] {
    Open(instruction);
    Context ctx = ContextOf(instruction);
    if (!instruction.info->has_kernel) return instruction.op->Run(ctx);
    if (device_ != host_) BringInputs(instruction.host_inputs, *host_);
    instruction.op->InferShape(ctx);
    if (device_ != host_) ChooseDevice(instruction, ctx);
    Compute(instruction, ctx);
  });
  if (host_fault_.raised != 0) Throw(host_fault_);
  if (options_->check_nan) Explaining(instruction, [&] { CheckForNan(instruction); });
  if (sparse_) {
    Variable& result = variables_[instruction.outputs[0]];
    sparse_->values = result.Get<Tensor>();
    result.Set(*std::exchange(sparse_, std::nullopt));
  }
  in_group_ ? KeepUntilLaunch(instruction) : scratch_.clear();
  for (; !displaced_.empty(); displaced_.pop_back()) {
    variables_[displaced_.back().first] = std::move(displaced_.back().second);
  }
  Close(instruction);
}

void Frame::Open(const Instruction& instruction) {
  for (const int v : instruction.required) {
    if (variables_[v].IsSet()) continue;
    const Plan::Var& var = plan_.variables[v];
    LODFLOW_CHECK(var.initial.IsSet(),
                  "'{}' has no value: it was not {}, and nothing has written it", var.desc.name,
                  var.desc.persistable ? "loaded" : "fed");
    variables_[v] = plan_.EmptyArray(v, *feeds_);
  }
  for (const int v : instruction.dense_inputs) {
    if (!variables_[v].Holds<SelectedRows>()) continue;
    if (!CanRunOnStoredRows(instruction, v)) {
      MakeDense(Displace(v));
      continue;
    }
    sparse_ = variables_[v].Get<SelectedRows>();
    Displace(v).Set(sparse_->values);
  }
  for (const int v : instruction.scalars) {
    if (IsScalar(variables_[v])) Displace(v).GetMutable<Tensor>()->Resize({1});
  }
  for (const int v : instruction.outputs) variables_[v].Clear();
}

Variable& Frame::Displace(int variable) {
  displaced_.emplace_back(variable, variables_[variable]);
  return variables_[variable];
}

bool Frame::CanRunOnStoredRows(const Instruction& instruction, int variable) const {
  const auto is_scalar = [&](int v) {
    return variables_[v].Holds<Tensor>() && variables_[v].Get<Tensor>().numel() == 1;
  };
  return instruction.op->KeepsZeroRows() && instruction.outputs.size() == 1 &&
         variable == instruction.arguments[0] &&
         std::all_of(instruction.dense_inputs.begin() + 1, instruction.dense_inputs.end(),
                     is_scalar);
}

void Frame::MakeDense(Variable& variable) {
  if (!variable.Holds<SelectedRows>()) return;
  ForEachTensor(variable, [&](Tensor& tensor) { Bring(tensor, *device_); });
  variable.Set(variable.Get<SelectedRows>().ToDense(*device_));
}

std::byte* Frame::Scratch(DeviceContext& device, int64_t bytes) {
  return scratch_.emplace_back(device.allocator().Allocate(bytes)).data();
}

Context Frame::ContextOf(const Instruction& instruction) {
  Context ctx(*instruction.op, instruction.arguments.data(), variables_.data());
  ctx.frame_ = this;
  ctx.instruction_ = &instruction;
  ctx.device_ = device_;
  return ctx;
}

void Frame::ChooseDevice(const Instruction& instruction, Context& ctx) {
  bool any_on_host = false;
  bool any_on_device = false;
  for (const int v : instruction.data_inputs) {
    ForEachTensor(variables_[v], [&](const Tensor& tensor) {
      if (tensor.has_memory()) (tensor.place().is_host() ? any_on_host : any_on_device) = true;
    });
  }
  const bool on_host = instruction.op->RunsOnHost() || (any_on_host && !any_on_device);
  if (on_host) ctx.device_ = host_;
  if (on_host ? any_on_device : any_on_host) BringInputs(instruction.data_inputs, *ctx.device_);
}

void Frame::BringInputs(const std::vector<int>& inputs, DeviceContext& device) {
  for (const int v : inputs) {
    bool there = true;
    ForEachTensor(variables_[v], [&](const Tensor& tensor) { there &= IsOn(tensor, device); });
    if (!there) ForEachTensor(Displace(v), [&](Tensor& tensor) { Bring(tensor, device); });
  }
}

void Frame::Compute(const Instruction& instruction, Context& ctx) {
  if (instruction.info->portable_kernel != nullptr)
    return instruction.info->portable_kernel(*instruction.op, ctx);
  const bool cuda = ctx.device_ != host_;
  const DataType type = variables_[instruction.typed_by].Get<Tensor>().dtype();
  const Kernel kernel =
      (cuda ? instruction.info->cuda : instruction.info->cpu).kernels[static_cast<int>(type)];
  LODFLOW_CHECK(kernel != nullptr, "there is no kernel for {}; cast it first", type);
  kernel(cuda ? *instruction.cuda_op : *instruction.op, ctx);
}

void Frame::Close(const Instruction& instruction) {
  for (const Instruction::Move& move : instruction.moves)
    Move(variables_[move.from], variables_[move.to]);
  for (const int v : instruction.release) variables_[v].Clear();
  for (const int v : instruction.keep_shape) {
    if (variables_[v].Holds<Tensor>()) variables_[v].GetMutable<Tensor>()->DropMemory();
  }
}

void Frame::CheckForNan(const Instruction& instruction) {
  const auto first_with_nan = [&](bool outputs) {
    for (int i = 0; i < std::ssize(instruction.arguments); ++i) {
      const Schema::SlotSpec& slot = instruction.op->SlotOf(i);
      if (instruction.arguments[i] < 0 || slot.is_output != outputs) continue;
      if (!HasNan(instruction.arguments[i])) continue;
      return Format("{} ('{}')", slot.name, instruction.op->arguments()[i].name);
    }
    return std::string();
  };
  const std::string output = first_with_nan(true);
  if (output.empty()) return;
  const std::string input = first_with_nan(false);
  Fail("output {} has a NaN, {}", output,
       input.empty() ? "the first of the run" : Format("and so has input {}", input));
}

// What an array holds is checked when it is read: looking at all of it in every step of a loop
// would take quadratic time.
bool Frame::HasNan(int v) {
  if (!variables_[v].Holds<Tensor>() && !variables_[v].Holds<SelectedRows>()) return false;
  Variable variable = variables_[v];
  bool found = false;
  ForEachTensor(variable, [&](Tensor& tensor) {
    if (!tensor.has_memory() || !IsFloat(tensor.dtype())) return;
    Bring(tensor, *host_);
    VisitType(tensor.dtype(), [&]<class T>(T) {
      found |= std::any_of(tensor.data<T>(), tensor.data<T>() + tensor.numel(),
                           [](T value) { return std::isnan(Convert<double>(value)); });
    });
  });
  return found;
}

void Frame::PrepareUpdates(const std::vector<int>& references) {
  if (options_->profile) times_.reserve(times_.size() + plan_.updates.size());
  for (const Instruction& instruction : plan_.updates) {
    Explaining(instruction, [&] {
      Open(instruction);
      Context ctx = ContextOf(instruction);
      instruction.op->InferShape(ctx);
      BringInputs(instruction.data_inputs, *device_);
      displaced_.clear();
      for (const Instruction::Move& move : instruction.moves) {
        const auto& old = variables_[move.to].Get<Tensor>();
        Tensor& updated = *variables_[move.from].GetMutable<Tensor>();
        if (old.buffer().use_count() <= references[move.to] && !old.buffer().is_immutable()) {
          updated.ShareData(old);
        } else {
          updated.Allocate(device_->allocator());
        }
      }
      FaultOn(*device_);
    });
  }
}

void Frame::RunUpdates() {
  InGroups(plan_.updates, [&](const Instruction& instruction) {
    Context ctx = ContextOf(instruction);
    for (const Instruction::Move& move : instruction.moves)
      variables_[move.from].Get<Tensor>().buffer().Invalidate();
    Timing(instruction, [&] { Explaining(instruction, [&] { Compute(instruction, ctx); }); });
    Close(instruction);
  });
}

void Frame::Bring(Tensor& tensor, DeviceContext& device) {
  if (IsOn(tensor, device)) return;
  if (!device.place().is_host()) return tensor.MoveTo(device.place(), device);
  Download(tensor);
}

void Frame::Download(Tensor& tensor) {
  if (device_ == host_) return tensor.CopyFrom(Tensor(std::exchange(tensor, {})), Place::Cpu());
  tensor.MoveTo(Place::Pinned(), *device_);
  Wait();
}

Fault* Frame::FaultOn(DeviceContext& device) {
  if (&device == host_) return &host_fault_;
  if (!device_fault_) {
    const Fault none;
    device_fault_copy_ = DeviceContextPool::AllocatorOf(Place::Pinned()).Allocate(sizeof none);
    Buffer word = device.allocator().Allocate(sizeof none);
    device.Copy(word.data(), device.place(), &none, Place::Cpu(), sizeof none);
    device_fault_ = std::move(word);
  }
  device_may_fault_ = true;
  return device_fault_.data<Fault>();
}

void Frame::Wait() {
  if (device_may_fault_) {
    device_->Copy(device_fault_copy_.data(), Place::Pinned(), device_fault_.data(),
                  device_->place(), sizeof(Fault));
  }
  device_->Wait();
  if (device_may_fault_ && device_fault_copy_.data<Fault>()->raised != 0) {
    Throw(*device_fault_copy_.data<Fault>());
  }
  device_may_fault_ = false;
}

void Frame::Throw(const Fault& fault) {
  explained_ = true;
  const Instruction& instruction = *static_cast<const Instruction*>(fault.site);
  Fail("{}: {} (reading {})", instruction.desc.Where(),
       Format(fault.format, fault.value, fault.bound), Join(instruction.desc.Reads()));
}

void Frame::End() {
  // A run that failed or was dropped may have left a fault in the word.
  if (std::exchange(device_may_fault_, false)) device_fault_ = {};
  displaced_.clear();
  scratch_.clear();
  sparse_.reset();
  for (Variable& variable : variables_) variable.Clear();
}

}  // namespace lodflow
