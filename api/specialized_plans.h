#pragma once

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "framework/runtime/executor.h"

namespace lodflow {

/// A function's plans for feeds of fixed shapes. Making one takes as long as many calls, so only
/// the first shapes, and those that keep coming, get one. The caller has a general plan for the
/// rest.
class SpecializedPlans {
 public:
  /// It is given the feeds' shapes, and the values of those that decide a branch.
  using Prepare = std::function<std::shared_ptr<PreparedProgram>(const Batch& fixed)>;

  SpecializedPlans(std::shared_ptr<const ProgramDesc> program, Prepare prepare);

  /// Null if the general plan is to run. Not thread-safe. A plan lives as long as this does.
  PreparedProgram* For(const Batch& feeds);

 private:
  using Key = PooledVector<int64_t>;

  bool Describe(const Batch& feeds, Key& key) const;
  std::shared_ptr<PreparedProgram> TryToPrepare(const Batch& feeds) const;

  std::shared_ptr<const ProgramDesc> program_;
  Prepare prepare_;
  NameSet deciding_;
  Names names_;  // Of the first feeds.
  std::map<Key, std::shared_ptr<PreparedProgram>> plans_;
  std::map<Key, int> calls_;  // For the shapes that have no plan yet.
};

}  // namespace lodflow
