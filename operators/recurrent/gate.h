// Activations for cells.
#pragma once

#ifdef __CUDACC_RTC__
#include "platform/codegen/cuda/runtime_math.h"
#include "platform/host_device.h"
#else
#include "platform/expression.h"
#endif
#ifdef __CUDACC__
#include "operators/recurrent/engine/cuda/fast_gate.h"
#endif

namespace lodflow::recurrent {

#ifdef __CUDACC_RTC__
using namespace generated;
#else
template <class T>
LODFLOW_DEVICE T Gate(Activation activation, T x) {
  return Activate(activation, x);
}
#endif

}  // namespace lodflow::recurrent
