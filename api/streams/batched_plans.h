#pragma once

#include <map>

#include "api/streams/stream_plan.h"

namespace lodflow {

/// The plans of a dense model for each set of shapes of a single call: one for that call, and one
/// for many at once. Any thread may use it.
class BatchedPlans {
 public:
  /// The dims of each feed, and the values of those that decide a branch.
  using Key = PooledVector<int64_t>;

  struct Plans {
    std::unique_ptr<StreamPlan> single;
    /// It takes the calls one after another along axis 0, but a deciding feed only once.
    std::unique_ptr<StreamPlan> batched;
    /// How many calls are worth running at once. It is 1 unless `batched` has passed its check.
    int64_t batch_size = 1;
    /// Those of a single call.
    std::vector<Dims> result_dims;
    /// What Explain says of batching. It is empty until that has been tried.
    std::string verdict;
  };

  /// `program` must outlive this.
  BatchedPlans(const ProgramDesc& program, Executor& executor, Names feeds, Names fetches);

  bool Decides(int feed) const { return decides_[feed]; }
  /// For single calls of any shapes.
  StreamPlan& general() { return general_; }

  /// `feeds_of(i)` gives the feeds of call i. If there are several `calls`, and these shapes have
  /// not been batched yet, this tries that, and compares its results with those of single calls.
  /// Returns the plans, which are null if too many shapes have come, and their batch size.
  std::pair<const Plans*, int64_t> For(
      IsolatedRunner& runner, const Key& key, int64_t calls,
      const std::function<PooledVector<LoDTensor>(int64_t)>& feeds_of);

  std::string Explain() const;

 private:
  CompileRequest RequestFor(std::span<const LoDTensor> feeds) const;
  void TryBatching(IsolatedRunner& runner, std::span<const PooledVector<LoDTensor>> calls,
                   Plans& plans);

  const ProgramDesc& program_;
  Executor& executor_;
  const Names feeds_;
  const Names fetches_;
  std::vector<bool> decides_;
  StreamPlan general_;
  mutable FairSharedMutex mutex_;
  std::map<Key, Plans> plans_;
  bool overflowed_ = false;
};

}  // namespace lodflow
