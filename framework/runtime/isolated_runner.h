#pragma once

#include <map>
#include <span>

#include "framework/runtime/executor.h"
#include "platform/cpu/subnormals.h"
#include "platform/memory/local_allocator.h"

namespace lodflow {

/// Runs read-only plans of one model, for one thread at a time, on contexts and frames that it
/// keeps for itself. On one thread of the CPU, a warm run takes no lock that is not the runner's
/// own.
///
/// Even a weight's packed copy is behind a lock, so the runner packs the weights again for itself.
class IsolatedRunner {
 public:
  /// While it lives, the calling thread works on the runner's device, in the runner's memory.
  class OnThisThread {
   public:
    explicit OnThisThread(IsolatedRunner& runner)
        : memory_(&runner.host_->allocator()), running_(runner.device()), guard_(runner.device()) {}

   private:
    LocalHostAllocator memory_;
    DeviceContextPool::Running running_;
    DeviceGuard guard_;
    FlushSubnormals flush_;
  };

  explicit IsolatedRunner(const Executor& executor);

  const Options& options() const { return executor_.options(); }
  DeviceContext& host() const { return *host_; }
  DeviceContext& device() const { return gpu_ ? *gpu_ : *host_; }
  /// The context that can work on a tensor where it is.
  DeviceContext& HolderOf(const Tensor& tensor) const {
    return tensor.place().is_host() ? host() : device();
  }

  /// The runs up to the next Begin see the parameters as they are now.
  void Begin();
  /// `feeds` and `results` are in the plan's order. Results may be on either place, may be views of
  /// feeds or parameters, and may still be queued. The plan must live as long as the runner.
  void Run(const PreparedProgram& program, std::span<const LoDTensor> feeds,
           std::span<LoDTensor> results, RandomStream random = {});
  /// Replaces a tensor by a copy on `context`, unless it is there.
  void Bring(Tensor& tensor, DeviceContext& context) const;

 private:
  struct Bound {
    explicit Bound(const Plan& plan) : frame(plan) {}

    Frame frame;
    std::vector<std::pair<int, LoDTensor>> parameters;
  };

  Bound& BoundTo(const PreparedProgram& program);
  void ViewParameters();

  const Executor& executor_;
  DeviceContextPool::Lease host_;
  DeviceContextPool::Lease gpu_;
  uint64_t version_ = 0;
  Batch parameters_;
  std::map<const PreparedProgram*, Bound> bound_;
};

}  // namespace lodflow
