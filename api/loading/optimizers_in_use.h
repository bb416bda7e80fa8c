// Keeps a checkpoint of one optimizer from being resumed by another, which would start afresh.
#pragma once

#include <map>
#include <string>

#include "framework/lod_tensor.h"
#include "framework/optimizer.h"
#include "framework/program.h"
#include "platform/support/fork.h"

namespace lodflow {

/// The types of the optimizers that a model has been given. Any thread may use it.
class OptimizersInUse {
 public:
  /// Throws if this is the first, and a checkpoint that was loaded before it is another's.
  void Add(const Optimizer& optimizer);
  /// The last of a type that was added, or else one with the defaults.
  Optimizer LastOf(const std::string& type) const;

  /// Adds a marker for each to the tensors of a checkpoint, since `sgd` keeps nothing else there.
  void Mark(Batch& tensors) const;
  /// Removes the markers, and returns the types that they or any optimizer's state show.
  static Names Unmark(Batch& tensors);

  /// Throws if both the model and the checkpoint have optimizers, and none in common.
  void CheckCanResume(const Names& stored) const;
  void Resume(Names stored);

 private:
  mutable Mutex mutex_;
  Names types_;
  std::map<std::string, Optimizer> last_;
  Names resumed_;
};

}  // namespace lodflow
