#pragma once

#include <cstdint>

#include "platform/host_device.h"

namespace lodflow {

/// Counter-based random numbers: number i depends only on the key and on i, so any thread of any
/// device draws the same values. It is the SplitMix64 generator, entered at step i.
struct RandomStream {
  uint64_t key;

  LODFLOW_HOST_DEVICE uint64_t Bits(uint64_t i) const {
    uint64_t z = key + (i + 1) * 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
  }

  /// In [0, 1).
  LODFLOW_HOST_DEVICE double Uniform(uint64_t i) const {
    return static_cast<double>(Bits(i) >> 11) * 0x1p-53;
  }

  /// An unrelated stream for each i.
  LODFLOW_HOST_DEVICE RandomStream Fork(uint64_t i) const { return {Bits(i)}; }
};

}  // namespace lodflow
