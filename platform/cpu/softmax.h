// The float32 kernels of softmax and its relatives, along any axis. The operators have their
// formulas, and the kernels for the other types.
#pragma once

#include <cstdint>

#include "platform/device_context.h"

namespace lodflow::simd {

void Softmax(int threads, AxisSplit axis, const float* x, float* y);
void SoftmaxGrad(int threads, AxisSplit axis, const float* y, const float* dy, float* dx);

void LogSoftmax(int threads, AxisSplit axis, const float* x, float* y);
void LogSoftmaxGrad(int threads, AxisSplit axis, const float* y, const float* dy, float* dx);

/// A class for each line, or else a weight for each element.
struct Labels {
  const int64_t* classes;
  const float* weights;
  int64_t ignored;
};

/// Softmax, and each line's cross entropy. That is 0 for a class that is out of range.
void SoftmaxLoss(int threads, AxisSplit axis, const float* x, const Labels& labels, float* y,
                 float* losses);
void SoftmaxLossGrad(int threads, AxisSplit axis, const float* y, const Labels& labels,
                     const float* dloss, float* dx);

}  // namespace lodflow::simd
