// The formulas of a scan's last phase as threaded code, which runs all steps of a segment in one
// call. It reads, broadcasts and sums where the tensors lie.
#pragma once

#include <optional>

#include "operators/scan/linear_scan.h"
#include "platform/cpu/threaded_code.h"

namespace lodflow::scan {

struct SegmentCode {
  /// Nothing unless the lanes are whole strips that are contiguous or broadcast in each tensor, the
  /// machine has the operations, and the job is not tiny.
  static std::optional<SegmentCode> For(const LinearScan& scan, const ScanJob& job);

  /// For the first place on the inner axis, and for the others, which add to the sums over it.
  simd::ThreadedCode first, later;
  /// Only for the gradient.
  std::optional<simd::ThreadedCode> advance;
};

}  // namespace lodflow::scan
