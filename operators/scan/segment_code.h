// The formulas of a scan's last phase as threaded code, which runs all steps of a segment in one
// call. It reads, broadcasts and sums where the tensors lie.
#pragma once

#include <optional>

#include "operators/scan/linear_scan.h"
#include "platform/cpu/threaded_code.h"

namespace lodflow::scan {

/// Whether several of a tile's elements have one place in this view.
inline bool IsSummed(const LinearScan& scan, const View& view) {
  return view.strides[kLanes] == 0 || (view.strides[kInner] == 0 && scan.sizes[kInner] > 1);
}

struct SegmentCode {
  /// Nothing unless the lanes are whole strips that are contiguous or broadcast in each tensor, the
  /// machine has the operations, and the job is not tiny.
  static std::optional<SegmentCode> For(const LinearScan& scan, const ScanJob& job);

  /// It adds to the results that are sums, which must start as zeros.
  simd::ThreadedCode step;
  /// Only for the gradient.
  std::optional<simd::ThreadedCode> advance, speculative_step;
};

}  // namespace lodflow::scan
