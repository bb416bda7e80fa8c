#pragma once

#include <cstdint>

#include "platform/host_device.h"

namespace lodflow {

/// How the window of a convolution or a pool moves along one axis.
struct Slide {
  int64_t size;    ///< Of the axis.
  int64_t kernel;  ///< The cells in the window.
  int64_t stride;
  int64_t dilation;
  int64_t padding;  ///< Before the first cell.
  int64_t stops;    ///< The size of the result.

  /// Where the window starts at a stop. That may be outside the axis.
  LODFLOW_HOST_DEVICE int64_t Start(int64_t stop) const { return stop * stride - padding; }
  /// From the window's first cell to its last.
  LODFLOW_HOST_DEVICE int64_t Span() const { return (kernel - 1) * dilation; }

  /// The first stop at which the window starts at `cell` or later. It may lie past the last.
  LODFLOW_HOST_DEVICE int64_t FirstFrom(int64_t cell) const {
    return cell + padding > 0 ? (cell + padding + stride - 1) / stride : 0;
  }
};

}  // namespace lodflow
