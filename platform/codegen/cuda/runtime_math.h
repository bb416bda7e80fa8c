// The functions of platform/expression.h, for generated kernels. NVRTC has no standard headers.
#pragma once

#include "platform/activation.h"

namespace lodflow::generated {

#define LODFLOW_MATH_FUNCTION(Name, name)       \
  template <class T>                            \
  __device__ T Name(T a) {                      \
    if constexpr (sizeof(T) == sizeof(float)) { \
      return name##f(a);                        \
    } else {                                    \
      return name(a);                           \
    }                                           \
  }
LODFLOW_MATH_FUNCTION(Abs, fabs)
LODFLOW_MATH_FUNCTION(Sqrt, sqrt)
LODFLOW_MATH_FUNCTION(Exp, exp)
LODFLOW_MATH_FUNCTION(Log, log)
LODFLOW_MATH_FUNCTION(Log1p, log1p)
LODFLOW_MATH_FUNCTION(Tanh, tanh)
LODFLOW_MATH_FUNCTION(Erf, erf)
LODFLOW_MATH_FUNCTION(Sin, sin)
LODFLOW_MATH_FUNCTION(Cos, cos)
LODFLOW_MATH_FUNCTION(Atan, atan)
LODFLOW_MATH_FUNCTION(Rint, rint)
LODFLOW_MATH_FUNCTION(Floor, floor)
LODFLOW_MATH_FUNCTION(Ceil, ceil)
LODFLOW_MATH_FUNCTION(Round, round)
#undef LODFLOW_MATH_FUNCTION

template <class T>
__device__ T Sigmoid(T a) {
  return T(1) / (T(1) + Exp(-a));
}

template <class T>
__device__ T Select(bool condition, T yes, T no) {
  return condition ? yes : no;
}

template <class T>
__device__ T Slope(Activation activation, T y) {
  if (activation == Activation::kSigmoid) return y * (T(1) - y);
  if (activation == Activation::kTanh) return T(1) - y * y;
  return activation == Activation::kRelu && !(y > T(0)) ? T(0) : T(1);
}

template <class T>
__device__ T MultiplyNoNan(T a, T b) {
  return a * (a == 0 ? T(0) : b);
}

/// Max and Min give NaN if either is NaN.
template <class T>
__device__ T Max(T a, T b) {
  return a < b || b != b ? b : a;
}
template <class T>
__device__ T Min(T a, T b) {
  return b < a || b != b ? b : a;
}

template <class T>
__device__ T Pow(T a, T b) {
  if constexpr (sizeof(T) == sizeof(float)) {
    return powf(a, b);
  } else {
    return pow(a, b);
  }
}

}  // namespace lodflow::generated
