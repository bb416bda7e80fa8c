// The cells of cuDNN, which are also those of PyTorch and Paddle 2, and their gradients.
//
// For each of its gates, a cell loads x · Wᵀ and has two biases as constants: first all those of
// the input, then all those of the state. It stores the new h, and then the chunks that its
// gradient loads: the gates, one more value in a gated cell, and last the old h.
#pragma once

#include "operators/recurrent/engine/cell.h"
#include "operators/recurrent/gate.h"

namespace lodflow::recurrent {

inline constexpr int kRnnH = 0;
inline constexpr int kRnnC = 1;

constexpr int RnnStates(int gates) { return gates == 4 ? 2 : 1; }
constexpr int RnnSavedChunks(int gates) { return gates == 1 ? 2 : gates + 2; }
/// A gradient cell stores that of each gate's input. A GRU's candidate has another for its state.
constexpr int RnnGradientChunks(int gates) { return gates == 3 ? 4 : gates; }

template <int kGates>
struct RnnCell {
  static constexpr int kStates = RnnStates(kGates);
  static constexpr int kStages = 1;
  static constexpr bool kSquare = true;
  static constexpr bool kTakesStepRows = true;
  static constexpr int kSaved = RnnSavedChunks(kGates);
  static constexpr Stage Shape(int /*stage*/) {
    return {.operands = 1,
            .sums = kGates,
            .loads = kGates,
            .constants = 2 * kGates,
            .stores = 1 + kSaved};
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
    return u.stores[1 + gate] = Gate(activation, FromInput(u, gate) + FromState(u, gate));
  }
  template <class T>
  LODFLOW_DEVICE static void SetH(const Unit<T>& u, const T& h) {
    u.stores[kSaved] = u.state[kRnnH];
    u.stores[0] = u.next[0] = u.state[kRnnH] = h;
  }
};

// It loads the gradient of the output, and then the saved chunks. Its states are the gradients of
// the forward ones. That of h leaves out what passes through the matrix.
template <int kGates>
struct RnnGradientCell {
  static constexpr int kStates = RnnStates(kGates);
  static constexpr int kStages = 1;
  static constexpr bool kSquare = true;
  static constexpr bool kTakesStepRows = true;
  static constexpr Stage Shape(int /*stage*/) {
    // Only a GRU needs the old h.
    return {.operands = kGates,
            .sums = 1,
            .loads = RnnSavedChunks(kGates) + (kGates == 3 ? 1 : 0),
            .stores = RnnGradientChunks(kGates)};
  }

  template <class T>
  LODFLOW_DEVICE static T TakeDh(const Unit<T>& u) {
    const T dh = u.sums[0] + (u.loads[0] + u.state[kRnnH]);
    u.state[kRnnH] = T(0);
    return dh;
  }
};

struct SimpleRnnCell : RnnCell<1> {
  static constexpr CellSource kSource = {"operators/recurrent/rnn_cells.h", "SimpleRnnCell"};
  Activation activation;

  template <int kStage, class T>
  LODFLOW_DEVICE void Run(const Unit<T>& u) const {
    SetH(u, GateOf(u, 0, activation));
  }
};

struct SimpleRnnGradientCell : RnnGradientCell<1> {
  static constexpr CellSource kSource = {"operators/recurrent/rnn_cells.h", "SimpleRnnGradientCell",
                                         true};
  Activation activation;

  template <int kStage, class T>
  LODFLOW_DEVICE void Run(const Unit<T>& u) const {
    u.stores[0] = u.next[0] = TakeDh(u) * Slope(activation, u.loads[1]);
  }
};

// Unlike Fluid's, it resets the state after the candidate's GEMM.
struct GruRnnCell : RnnCell<3> {
  static constexpr CellSource kSource = {"operators/recurrent/rnn_cells.h", "GruRnnCell"};
  template <int kStage, class T>
  LODFLOW_DEVICE void Run(const Unit<T>& u) const {
    const T reset = GateOf(u, 0, Activation::kSigmoid);
    const T update = GateOf(u, 1, Activation::kSigmoid);
    const T recalled = u.stores[4] = FromState(u, 2);
    const T candidate = u.stores[3] = Gate(Activation::kTanh, FromInput(u, 2) + reset * recalled);
    SetH(u, candidate + update * (u.state[kRnnH] - candidate));
  }
};

struct GruRnnGradientCell : RnnGradientCell<3> {
  static constexpr CellSource kSource = {"operators/recurrent/rnn_cells.h", "GruRnnGradientCell",
                                         true};
  template <int kStage, class T>
  LODFLOW_DEVICE void Run(const Unit<T>& u) const {
    const T reset = u.loads[1], update = u.loads[2], candidate = u.loads[3];
    const T recalled = u.loads[4], old = u.loads[5];
    const T dh = TakeDh(u);
    const T da = u.stores[2] = dh * ((T(1) - update) * Slope(Activation::kTanh, candidate));
    u.stores[0] = u.next[0] = da * (recalled * Slope(Activation::kSigmoid, reset));
    u.stores[1] = u.next[1] = dh * ((old - candidate) * Slope(Activation::kSigmoid, update));
    u.stores[3] = u.next[2] = da * reset;
    u.state[kRnnH] = dh * update;
  }
};

struct LstmRnnCell : RnnCell<4> {
  static constexpr CellSource kSource = {"operators/recurrent/rnn_cells.h", "LstmRnnCell"};
  template <int kStage, class T>
  LODFLOW_DEVICE void Run(const Unit<T>& u) const {
    const T i = GateOf(u, 0, Activation::kSigmoid);
    const T f = GateOf(u, 1, Activation::kSigmoid);
    const T g = GateOf(u, 2, Activation::kTanh);
    const T o = GateOf(u, 3, Activation::kSigmoid);
    const T old = u.stores[5] = u.state[kRnnC];
    const T c = u.state[kRnnC] = f * old + i * g;
    SetH(u, o * Gate(Activation::kTanh, c));
  }
};

struct LstmRnnGradientCell : RnnGradientCell<4> {
  static constexpr CellSource kSource = {"operators/recurrent/rnn_cells.h", "LstmRnnGradientCell",
                                         true};
  template <int kStage, class T>
  LODFLOW_DEVICE void Run(const Unit<T>& u) const {
    const T i = u.loads[1], f = u.loads[2], g = u.loads[3], o = u.loads[4], old = u.loads[5];
    const T squashed = Gate(Activation::kTanh, f * old + i * g);
    const T dh = TakeDh(u);
    const T dc = u.state[kRnnC] + dh * (o * Slope(Activation::kTanh, squashed));
    u.stores[0] = u.next[0] = dc * (g * Slope(Activation::kSigmoid, i));
    u.stores[1] = u.next[1] = dc * (old * Slope(Activation::kSigmoid, f));
    u.stores[2] = u.next[2] = dc * (i * Slope(Activation::kTanh, g));
    u.stores[3] = u.next[3] = dh * (squashed * Slope(Activation::kSigmoid, o));
    u.state[kRnnC] = dc * f;
  }
};

}  // namespace lodflow::recurrent
