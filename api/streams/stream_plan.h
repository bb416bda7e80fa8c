#pragma once

#include "compiler/pipeline.h"
#include "framework/runtime/isolated_runner.h"

namespace lodflow {

/// A program that is compiled for runners, with its feeds and fetches in a given order.
class StreamPlan {
 public:
  /// The model's options complete the request. `program` must outlive the plan.
  StreamPlan(const ProgramDesc& program, Executor& executor, Names feeds, CompileRequest request);

  const Batching& batching() const { return batching_; }

  /// As a Function does, it repeats a failure of a compiled loop on the plain path.
  PooledVector<LoDTensor> Run(IsolatedRunner& runner, std::span<const LoDTensor> feeds);

 private:
  std::shared_ptr<PreparedProgram> Prepare(LoopForm loops, Batching* batching = nullptr) const;
  void RunPlain(IsolatedRunner& runner, std::span<const LoDTensor> feeds,
                std::span<LoDTensor> results, RandomStream random);

  const ProgramDesc& program_;
  Executor& executor_;
  const Names feeds_;
  const CompileRequest request_;
  Batching batching_;
  bool has_compiled_loops_;
  std::shared_ptr<PreparedProgram> plan_;
  FairSharedMutex mutex_;  // Guards the plain plan, which is made when it is first needed.
  std::shared_ptr<PreparedProgram> plain_;
  std::atomic<bool> warned_ = false;
  std::atomic<uint64_t> runs_ = 0;
};

}  // namespace lodflow
