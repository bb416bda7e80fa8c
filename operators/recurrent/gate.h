// Activations for cells.
#pragma once

#include "platform/expression.h"

#ifdef __CUDACC__
#include "operators/recurrent/engine/cuda/fast_gate.h"
#endif

namespace lodflow::recurrent {

template <class T>
LODFLOW_DEVICE T Gate(Activation activation, T x) {
  return Activate(activation, x);
}

}  // namespace lodflow::recurrent
