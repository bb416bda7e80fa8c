#pragma once

#include "framework/lod_tensor.h"

namespace lodflow::test {

/// The largest difference between a float32 tensor and a float64 one, over the largest finite
/// magnitude in either. It is infinite if only one of two elements is finite.
double RelativeError(const LoDTensor& rounded, const LoDTensor& exact);

}  // namespace lodflow::test
