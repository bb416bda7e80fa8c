#pragma once

#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "framework/runtime/frame.h"

namespace lodflow {

class Executor;

/// A plan that is bound to one model's parameters, with a pool of what its runs need.
class PreparedProgram {
 public:
  /// A persistable variable of the plan, and where the model keeps it.
  struct Binding {
    int variable;
    Variable* kept;
    bool changed;
  };

  /// What a run needs for itself.
  struct Workspace {
    explicit Workspace(const Plan& plan) : frame(plan), references(plan.variables.size()) {}

    Frame frame;
    /// See Frame::PrepareUpdates.
    std::vector<int> references;
    std::unique_ptr<Workspace> next;
  };

  PreparedProgram(Executor& executor, Plan plan) : executor(executor), plan(std::move(plan)) {}

  std::unique_ptr<Workspace> Take() {
    const std::lock_guard lock(mutex_);
    if (idle_ == nullptr) return std::make_unique<Workspace>(plan);
    return std::exchange(idle_, std::move(idle_->next));
  }

  void GiveBack(std::unique_ptr<Workspace> workspace) {
    const std::lock_guard lock(mutex_);
    workspace->next = std::move(idle_);
    idle_ = std::move(workspace);
  }

  /// Whether a run with these options advances the model's random state.
  bool Draws(const RunOptions& options) const { return plan.random && !options.seed; }
  bool ChangesModel(const RunOptions& options) const { return writes || Draws(options); }

  Executor& executor;
  const Plan plan;
  std::vector<Binding> bindings;
  /// Whether any binding is changed.
  bool writes = false;

 private:
  Mutex mutex_;
  std::unique_ptr<Workspace> idle_;
};

}  // namespace lodflow
