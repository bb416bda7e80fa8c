// The float32 kernels of batch normalization. The operator has their formulas, and the kernels for
// the other types.
#pragma once

#include "platform/device_context.h"

namespace lodflow::simd {

/// A tensor, and some numbers for each of its channels.
struct BatchNormInputs {
  AxisSplit channels;
  const float* x;
  const float* means;
  const float* factors;  ///< 1 / √(variance + ε)
  const float* gain;
};

void ChannelMoments(DeviceContext& device, AxisSplit channels, const float* x, float* means,
                    float* variances);
void BatchNorm(int threads, const BatchNormInputs& in, const float* offset, float* y);
/// `share` is one over the size of a channel, or 0 if the statistics are frozen. `dx` may be null.
void BatchNormGrad(DeviceContext& device, const BatchNormInputs& in, float share, const float* dy,
                   float* dx, float* dgain, float* doffset);

}  // namespace lodflow::simd
