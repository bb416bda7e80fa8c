// Fluid's GRU, which resets the state before the candidate's GEMM, and its gradient.
#pragma once

#include "operators/recurrent/engine/cell.h"
#include "operators/recurrent/gate.h"

namespace lodflow::recurrent {

struct GruOptions {
  Activation gate;
  Activation candidate;
  bool origin_mode;

  LODFLOW_HOST_DEVICE bool Special() const {
    return gate == Activation::kSigmoid && candidate == Activation::kTanh;
  }
  LODFLOW_DEVICE GruOptions Specialized() const {
    return {Activation::kSigmoid, Activation::kTanh, origin_mode};
  }
};

// Each stage loads the inputs of its sums, and has their biases as constants. Stage 0 stores the
// update and reset gates, r * h and the old h. Stage 1 stores the candidate and the new h.
struct GruCell : GruOptions {
  static constexpr CellSource kSource = {"operators/recurrent/gru_cell.h", "GruCell"};
  enum State { kH, kUpdate, kStates };
  static constexpr int kStages = 2;
  static constexpr bool kSquare = true;
  static constexpr Stage Shape(int stage) {
    if (stage == 0) return {.operands = 1, .sums = 2, .loads = 2, .constants = 2, .stores = 4};
    return {.operands = 1, .sums = 1, .loads = 1, .constants = 1, .stores = 2};
  }

  template <int kStage, class T>
  LODFLOW_DEVICE void Run(const Unit<T>& u) const {
    const auto input = [&](int k) { return u.loads[k] + u.constants[k] + u.sums[k]; };
    const T h = u.state[kH];
    if constexpr (kStage == 0) {
      u.stores[0] = u.state[kUpdate] = Gate(gate, input(0));
      u.stores[1] = Gate(gate, input(1));
      u.stores[2] = u.next[0] = u.stores[1] * h;
      u.stores[3] = h;
    } else {
      const T c = u.stores[0] = Gate(candidate, input(0));
      const T update = u.state[kUpdate];
      const T rest = T(1) - update;
      u.stores[1] = u.next[0] = u.state[kH] =
          origin_mode ? update * h + rest * c : rest * h + update * c;
    }
  }
};

// Stage 0 loads the update gate, the candidate, the old h, and the gradients of the first two and
// of the new h. It stores the gradients of their inputs. Stage 1 loads the reset gate, the old h,
// and the gradients of that gate and of r * h, and stores the gradient of the gate's input.
struct GruGradientCell : GruOptions {
  static constexpr CellSource kSource = {"operators/recurrent/gru_cell.h", "GruGradientCell", true};
  enum State { kDh, kDupdate, kStates };
  static constexpr int kStages = 2;
  static constexpr bool kSquare = true;
  static constexpr Stage Shape(int stage) {
    if (stage == 0) return {.operands = 2, .sums = 1, .loads = 6, .stores = 2};
    return {.operands = 1, .sums = 1, .loads = 4, .stores = 1};
  }

  template <int kStage, class T>
  LODFLOW_DEVICE void Run(const Unit<T>& u) const {
    if constexpr (kStage == 0) {
      const T update = u.loads[0], c = u.loads[1], old = u.loads[2];
      const T taken = origin_mode ? T(1) - update : update;
      const T dh = u.state[kDh] + u.loads[5] + u.sums[0];
      u.stores[0] = u.state[kDupdate] =
          (dh * (origin_mode ? old - c : c - old) + u.loads[3]) * Slope(gate, update);
      u.stores[1] = u.next[0] = (dh * taken + u.loads[4]) * Slope(candidate, c);
      u.state[kDh] = dh * (T(1) - taken);
    } else {
      const T reset = u.loads[0], old = u.loads[1];
      const T dproduct = u.sums[0] + u.loads[3];
      u.next[0] = u.state[kDupdate];
      u.stores[0] = u.next[1] = (dproduct * old + u.loads[2]) * Slope(gate, reset);
      u.state[kDh] = u.state[kDh] + dproduct * reset;
    }
  }
};

}  // namespace lodflow::recurrent
