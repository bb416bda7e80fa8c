// The float32 kernels of the norms. The operators have their formulas, and the kernels for the
// other types.
#pragma once

#include <cstdint>

#include "platform/device_context.h"

namespace lodflow::simd {

/// y = x / √(Σ x² + ε) along an axis. `norms` gets each line's divisor, and may be null.
void Normalize(int threads, AxisSplit axis, const float* x, float epsilon, float* y, float* norms);
void NormalizeGrad(int threads, AxisSplit axis, const float* x, const float* norms, const float* dy,
                   float* dx);

/// y = (Σ |x|^p)^(1/p) along an axis.
void PNorm(int threads, AxisSplit axis, const float* x, float p, float* y);
void PNormGrad(int threads, AxisSplit axis, const float* x, float p, const float* y,
               const float* dy, float* dx);

/// What layer normalization and its gradient both read. `gain` may be null.
struct LayerNormInputs {
  int64_t rows;
  int64_t width;
  const float* x;
  const float* gain;
  float epsilon;
};

/// `offset`, `means` and `variances` may be null.
void LayerNorm(int threads, const LayerNormInputs& in, const float* offset, float* y, float* means,
               float* variances);
/// `dgain` and `doffset` may be null.
void LayerNormGrad(DeviceContext& device, const LayerNormInputs& in, const float* means,
                   const float* variances, const float* dy, float* dx, float* dgain,
                   float* doffset);

}  // namespace lodflow::simd
