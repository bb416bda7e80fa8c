#pragma once

#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "framework/runtime/plan.h"
#include "framework/runtime/stopping.h"

namespace lodflow {

/// The variables of one run of a plan, and the interpreter of its instructions. A Frame is reused
/// from run to run, by one thread at a time.
///
/// In a GPU run, tensors may still live on the host: loop counters and conditions do, so that
/// control flow never waits for the device. A kernel runs on the host if all its data is there, and
/// otherwise on the GPU, with copies of its host inputs.
class Frame {
 public:
  explicit Frame(const Plan& plan) : plan_(plan), variables_(plan.variables.size()) {}

  const Plan& plan() const { return plan_; }
  Variable& operator[](int variable) { return variables_[variable]; }

  /// In a CPU run, `device` and `host` are the same.
  void Begin(const Options& options, const StopCondition& should_stop, DeviceContext& device,
             DeviceContext& host, RandomStream random, const Batch& feeds);
  /// Checks a feed and gives it to its variable. Returns the frame's tensor, or null if it is
  /// unused.
  Tensor* Feed(int variable, const LoDTensor& tensor);
  void Run(std::span<const Instruction> instructions);
  /// Lets go of what no instruction after this one needs.
  void Close(const Instruction& instruction);
  /// Checks the plan's updates and finds their memory. `references[v]` says how many references to
  /// variable v's memory may exist if it is to be written in place.
  void PrepareUpdates(const std::vector<int>& references);
  /// Allocates nothing, and changes nothing if a kernel has raised a fault.
  void RunUpdates();
  /// Waits for the device. Throws if a kernel has raised a fault.
  void Wait();
  /// Whether a kernel that can raise a fault has been queued since the last Wait.
  bool may_fault() const { return device_may_fault_; }
  /// Lets go of everything, whether or not the run has failed.
  void End();
  /// Of this run, if the options ask for a profile.
  std::span<const OperatorTime> times() const { return times_; }

  // For Context.

  void Record(int block, StepScopes& steps);
  void Replay(int block, StepScopes& steps);
  /// Replaces a tensor by a copy on `device`, unless it is there.
  void Bring(Tensor& tensor, DeviceContext& device);
  void Download(Tensor& tensor);
  /// Replaces SelectedRows by the tensor that they stand for.
  void MakeDense(Variable& variable);
  std::byte* Scratch(DeviceContext& device, int64_t bytes);
  Fault* FaultOn(DeviceContext& device);
  RandomStream NextRandom() { return random_.Fork(draws_++); }

 private:
  void Execute(const Instruction& instruction);
  void Open(const Instruction& instruction);
  /// The variable, which gets its present value back when the instruction ends.
  Variable& Displace(int variable);
  bool CanRunOnStoredRows(const Instruction& instruction, int variable) const;
  Context ContextOf(const Instruction& instruction);
  void ChooseDevice(const Instruction& instruction, Context& ctx);
  void BringInputs(const std::vector<int>& inputs, DeviceContext& device);
  void Compute(const Instruction& instruction, Context& ctx);
  void CheckForNan(const Instruction& instruction);
  bool HasNan(int v);
  /// Calls `work` for each instruction, inside a GroupedLaunch where the plan has a group.
  template <class Work>
  void InGroups(std::span<const Instruction> instructions, const Work& work);
  void KeepUntilLaunch(const Instruction& instruction);
  template <class Work>
  void Timing(const Instruction& instruction, const Work& work);
  template <class Work>
  void Explaining(const Instruction& instruction, const Work& work);
  [[noreturn]] void Throw(const Fault& fault);

  const Plan& plan_;
  std::vector<Variable> variables_;
  /// Inputs that the current instruction has replaced by copies on its device.
  PooledVector<std::pair<int, Variable>> displaced_;
  PooledVector<Buffer> scratch_;
  /// The input of which the current instruction sees only the stored rows.
  std::optional<SelectedRows> sparse_;

  std::vector<OperatorTime> times_;

  const Options* options_ = nullptr;
  const StopCondition* should_stop_ = nullptr;
  const Batch* feeds_ = nullptr;
  DeviceContext* device_ = nullptr;
  DeviceContext* host_ = nullptr;
  RandomStream random_ = {};
  uint64_t draws_ = 0;
  int64_t steps_left_ = 0;

  Fault host_fault_;
  Buffer device_fault_;
  Buffer device_fault_copy_;
  bool device_may_fault_ = false;
  bool explained_ = false;
  bool in_group_ = false;
};

}  // namespace lodflow
