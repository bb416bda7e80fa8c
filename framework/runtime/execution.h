// A run as an object that its caller can hold:
//
//   Execution run = function.Start(feeds, {.stream = stream});  // Queues the work.
//   ...
//   run.Wait(results);                                          // Waits for it, and commits.
#pragma once

#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "framework/options.h"
#include "framework/runtime/prepared_program.h"
#include "platform/device_context_pool.h"

namespace lodflow {

/// What a model's runs may convert the operands of float32 GEMMs to.
OperandType OperandsOf(const Options& model);

/// The backward part of one run of a split program, with the values that the forward part saved.
/// It keeps those until it is destroyed. It can run any number of times, on any thread, and later
/// changes of the model do not reach it.
class Pullback {
 public:
  /// `cotangents` has the gradient of each result of the forward part, in that result's shape. That
  /// of a result which is not floating is ignored. Sets `gradients`, one for each wanted variable.
  void Run(std::span<const LoDTensor> cotangents, std::vector<LoDTensor>& gradients,
           const RunOptions& options = {}) const&;
  /// The last run, which may free or overwrite the saved values as it goes.
  void Run(std::span<const LoDTensor> cotangents, std::vector<LoDTensor>& gradients,
           const RunOptions& options = {}) &&;

  /// Hands over the saved tensors that are on the run's place, for a caller that stores them
  /// itself. The pullback can then run only as the copy that WithTensors makes.
  std::vector<Tensor> TakeTensors();
  /// `tensors` have the values of those that were taken, in any memory.
  Pullback WithTensors(std::vector<Tensor> tensors) const;

 private:
  friend class Execution;

  std::shared_ptr<PreparedProgram> program_;
  /// That of the context whose memory holds the saved values.
  void* stream_ = nullptr;
  /// Each variable that was live at the @suspend, with its position in the frame.
  PooledVector<std::pair<int, Variable>> saved_;
  /// The positions in `saved_` of the tensors that were taken.
  PooledVector<int> taken_;
  /// The types, shapes and LoDs of the results.
  PooledVector<LoDTensor> results_;
  /// Only for a plan that works out the width of an empty array from the feeds.
  Batch feeds_;
};

/// One run, from its feeds to its commit. Until Wait, it has changed nothing, and if it is
/// destroyed first it never will. It holds no lock, so the model can be used meanwhile.
class Execution {
 public:
  Execution(Execution&&) = default;
  /// Waits for work that is still queued.
  ~Execution();

  /// Waits for the device, commits what the run changes, and sets `results` to a tensor for each
  /// fetch. It throws, and changes nothing, if a kernel has raised a fault, or if this run changes
  /// the model and something else has changed it since Start. It can be called once.
  /// For a split program, it returns the backward part.
  Pullback Wait(std::vector<LoDTensor>& results);

 private:
  friend class Executor;
  friend class Pullback;
  class OnThisThread;

  Execution(std::shared_ptr<PreparedProgram> program, const RunOptions& options);

  /// Queues all but the optimizers, or the forward part of a split program.
  void Start(const Batch& feeds, const RunOptions& options, RandomStream random);
  /// Keeps the memory that queued work reads from being reused or updated in place.
  void Retain(const Batch& feeds);
  Pullback Commit(std::vector<LoDTensor>& results);
  void Resume(Pullback& pullback, std::span<const LoDTensor> cotangents,
              std::vector<LoDTensor>& gradients, const RunOptions& options);
  void KeepWhileQueued(const Buffer& buffer);
  /// Waits for the device, unless the caller and the run allow otherwise.
  void Finish(std::span<const LoDTensor> results);
  void End();

  void BindParameters();
  void Feed(const Batch& feeds);
  Pullback Suspend(PooledVector<Variable>& outputs);
  void PrepareToKeep(const PreparedProgram::Binding& binding);
  bool IsOnlyFetched(const Buffer& buffer);
  void PrepareResult(const Variable& value, const VarDesc& desc, LoDTensor& result);
  void CopyResult(const Variable& value, LoDTensor& result);

  const Plan& plan() const { return program_->plan; }
  Frame& frame() const { return workspace_->frame; }
  DeviceContext& device() const { return gpu_ ? *gpu_ : *host_; }

  std::shared_ptr<PreparedProgram> program_;
  DeviceContextPool::Lease host_;
  DeviceContextPool::Lease gpu_;
  /// Null once the run has ended.
  std::unique_ptr<PreparedProgram::Workspace> workspace_;
  PooledVector<Buffer> retained_;
  /// The parameters that the run changes, which it lets go of in order to update them in place.
  PooledVector<Buffer> retained_until_commit_;
  Batch feeds_;  ///< For a Pullback.
  /// The RunOptions' own, at a fixed address.
  std::unique_ptr<const std::function<Buffer(int64_t)>> allocate_;
  bool results_on_device_;
  bool waits_;
  bool draws_;
  bool changes_model_;
  bool work_is_queued_ = false;
  /// That of the model when the run started.
  uint64_t version_ = 0;
};

}  // namespace lodflow
