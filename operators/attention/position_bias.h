#pragma once

#include <cstdint>

#include "platform/host_device.h"

namespace lodflow {

/// A term of attention's scores for each head and each distance from a query to its key, from
/// -`farthest` to `farthest`. Greater distances share the outermost.
template <class T>
struct PositionBias {
  LODFLOW_HOST_DEVICE int64_t Columns() const { return 2 * farthest + 1; }
  LODFLOW_HOST_DEVICE int64_t ColumnOf(int64_t distance) const {
    return farthest + (distance < -farthest  ? -farthest
                       : distance > farthest ? farthest
                                             : distance);
  }
  LODFLOW_HOST_DEVICE T& operator[](int64_t distance) const { return values[ColumnOf(distance)]; }
  LODFLOW_HOST_DEVICE PositionBias Row(int64_t row) const {
    return {values != nullptr ? values + row * Columns() : nullptr, farthest};
  }

  T* values = nullptr;  ///< Null if there is none.
  int64_t farthest = 0;
};

}  // namespace lodflow
