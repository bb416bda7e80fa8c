#pragma once

#include <memory>
#include <vector>

#include "framework/goal.h"
#include "framework/runtime/executor.h"

namespace lodflow {

/// One way to run a model: what to fetch, and what to differentiate or minimize. It prepares a plan
/// for each set of feed names that it meets. Copies share their plans, and any thread may call it.
class Function {
 public:
  const Names& fetches() const;

  /// Sets `results` to a tensor for each fetch, on the host unless Options says otherwise. Once it
  /// has seen its largest batch, lodflow's own code calls no system allocator. Feeds may be on any
  /// place, if the work that makes them is done.
  void Run(const Batch& feeds, std::vector<LoDTensor>& results,
           const RunOptions& options = {}) const;
  /// Queues the work of Run and returns, unless an operator needs a value from the GPU on the host.
  /// The run ends with Execution::Wait. Until then the feeds' memory must not be written.
  Execution Start(const Batch& feeds, const RunOptions& options = {}) const;
  /// As Run, for a function from Model::Split. Feeds in external memory must not be written while
  /// the backward part may still run.
  Pullback Forward(const Batch& feeds, std::vector<LoDTensor>& results,
                   const RunOptions& options = {}) const;

  /// For a function from Minimize: takes one step from several micro-batches, as if they were one
  /// batch, in the memory of the largest. The loss comes as one number for all, and other fetches
  /// are those of the last. docs/training.md says which losses allow that.
  void Accumulate(std::span<const Batch> batches, std::vector<LoDTensor>& results) const;

  Batch operator()(const Batch& feeds = {}) const;

  /// For a function from Minimize. A new rate holds from the next step on, for its copies too.
  double learning_rate() const;
  void SetLearningRate(double rate);

 private:
  friend class Model;
  struct Shared;

  Function(std::shared_ptr<const ProgramDesc> program, std::shared_ptr<Executor> executor,
           Goal goal);

  /// A run that involves no other rank.
  Pullback RunAlone(const Batch& feeds, std::vector<LoDTensor>& results,
                    const RunOptions& options) const;

  std::shared_ptr<Shared> shared_;
};

}  // namespace lodflow
