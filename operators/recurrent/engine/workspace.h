// What the paths that run one step at a time share.
#pragma once

#include "operators/recurrent/engine/job.h"

namespace lodflow::recurrent {

using Sequences = PooledVector<Sequence>;

/// The sequences of the last level that are not empty, longest first. In that order, those that
/// are still running at any step are the first few.
Sequences SortedSequences(const Job& job);

/// The states and operands of some jobs of one cell and size. Each job in turn has a row for each
/// of `sequences`.
class Workspace {
 public:
  /// Fills in the first states and operands.
  Workspace(DeviceContext& device, std::span<const Job> jobs, std::span<const Sequence> sequences);
  /// Hands out the last ones.
  void Finish() const;

  /// A row holds each state in a chunk of `units()` columns.
  std::byte* State(int64_t row) const { return memory_.data() + row * row_bytes_; }
  std::byte* Operand(int stage, int64_t row) const { return State(row) + operands_[stage]; }
  /// The elements from one row to the next.
  int64_t pitch() const { return row_bytes_ / SizeOf(job_.type); }
  int64_t units() const { return units_; }
  /// The columns of the widest GEMM.
  int64_t sums_width() const { return sums_width_; }

  /// The GEMM of a stage for some rows, which are of one job.
  Product GemmOf(int stage, Range rows, void* sums) const;
  /// False if the stage has no GEMM, or one that is known to be zero.
  bool Multiplies(int stage, int64_t step) const {
    return job_.code->stages[stage].op == CrossUnitOp::kGemm &&
           (stage > 0 || step > 0 || has_first_operand_);
  }

 private:
  void Exchange(bool inwards) const;

  DeviceContext& device_;
  std::span<const Job> jobs_;
  const Job& job_;  // The first.
  bool has_first_operand_;
  std::span<const Sequence> sequences_;
  int64_t units_ = 0;
  int64_t sums_width_ = 0;
  std::array<int64_t, kMaxStages> operands_ = {};
  int64_t row_bytes_ = 0;
  Buffer memory_;
};

}  // namespace lodflow::recurrent
