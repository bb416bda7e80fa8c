// Branch-free sigmoid and tanh on the GPU's special function units.
#pragma once

#include "platform/activation.h"

namespace lodflow::recurrent {

// A step waits for these, so they have no branch and use the hardware's exp2 and reciprocal. Near
// 0, where their error would be much of a tanh, its series takes over.
__device__ inline float Gate(Activation activation, float x) {
  const bool tanh = activation == Activation::kTanh;
  float power;
  float sigmoid;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * (tanh ? -2.88539008F : -1.44269504F)));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(sigmoid) : "f"(1 + power));
  const float z = x * x;
  const float series =
      x + x * z * (-1.F / 3 + z * (2.F / 15 + z * (-17.F / 315 + z * (62.F / 2835))));
  const float smooth = tanh ? (z < 0.09F ? series : 2 * sigmoid - 1) : sigmoid;
  const float straight = activation == Activation::kRelu && x < 0 ? 0 : x;
  return tanh || activation == Activation::kSigmoid ? smooth : straight;
}

}  // namespace lodflow::recurrent
