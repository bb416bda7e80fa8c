// The cells of Paddle 2's `rnn`, which are cuDNN's. For each of its gates, a cell loads x · Wᵀ and
// has two biases as constants: first all those of the input, then all those of the state. It stores
// the new h.
#pragma once

#include "operators/recurrent/engine/cell.h"
#include "operators/recurrent/gate.h"

namespace lodflow::recurrent {

template <int kGateCount, int kStateCount>
struct RnnCell {
  static constexpr int kH = 0;
  static constexpr int kC = 1;
  static constexpr int kGates = kGateCount;
  static constexpr int kStates = kStateCount;
  static constexpr int kStages = 1;
  static constexpr bool kSquare = true;
  static constexpr Stage Shape(int /*stage*/) {
    return {.operands = 1, .sums = kGates, .loads = kGates, .constants = 2 * kGates, .stores = 1};
  }

  template <class T>
  LODFLOW_DEVICE static T FromInput(const Unit<T>& u, int gate) {
    return u.loads[gate] + u.constants[gate];
  }
  template <class T>
  LODFLOW_DEVICE static T FromState(const Unit<T>& u, int gate) {
    return u.sums[gate] + u.constants[kGates + gate];
  }
  template <class T>
  LODFLOW_DEVICE static T GateOf(const Unit<T>& u, int gate, Activation activation) {
    return Gate(activation, FromInput(u, gate) + FromState(u, gate));
  }
};

struct SimpleRnnCell : RnnCell<1, 1> {
  Activation activation;

  template <int kStage, class T>
  LODFLOW_DEVICE void Run(const Unit<T>& u) const {
    u.stores[0] = u.next[0] = u.state[kH] = GateOf(u, 0, activation);
  }
};

// Unlike Fluid's, it resets the state after the candidate's GEMM.
struct GruRnnCell : RnnCell<3, 1> {
  template <int kStage, class T>
  LODFLOW_DEVICE void Run(const Unit<T>& u) const {
    const T reset = GateOf(u, 0, Activation::kSigmoid);
    const T update = GateOf(u, 1, Activation::kSigmoid);
    const T candidate = Gate(Activation::kTanh, FromInput(u, 2) + reset * FromState(u, 2));
    u.stores[0] = u.next[0] = u.state[kH] = candidate + update * (u.state[kH] - candidate);
  }
};

struct LstmRnnCell : RnnCell<4, 2> {
  template <int kStage, class T>
  LODFLOW_DEVICE void Run(const Unit<T>& u) const {
    const T i = GateOf(u, 0, Activation::kSigmoid);
    const T f = GateOf(u, 1, Activation::kSigmoid);
    const T g = GateOf(u, 2, Activation::kTanh);
    const T o = GateOf(u, 3, Activation::kSigmoid);
    const T c = u.state[kC] = f * u.state[kC] + i * g;
    u.stores[0] = u.next[0] = u.state[kH] = o * Gate(Activation::kTanh, c);
  }
};

}  // namespace lodflow::recurrent
