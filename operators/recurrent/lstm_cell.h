// The LSTM, with or without a projection of its output, and its gradient. The gates are in Fluid's
// order: candidate, input, forget, output.
#pragma once

#include "operators/recurrent/engine/cell.h"
#include "operators/recurrent/gate.h"

namespace lodflow::recurrent {

struct LstmOptions {
  Activation gate;
  Activation candidate;
  Activation cell;
  Activation projection;
  bool peepholes;
  /// Only with a projection. 0 is no limit.
  double cell_limit;
  double projection_limit;

  LODFLOW_HOST_DEVICE bool Special() const {
    return gate == Activation::kSigmoid && candidate == Activation::kTanh &&
           cell == Activation::kTanh;
  }
  LODFLOW_DEVICE LstmOptions Specialized() const {
    return {Activation::kSigmoid, Activation::kTanh, Activation::kTanh, projection, peepholes,
            cell_limit,           projection_limit};
  }

  template <class T>
  LODFLOW_DEVICE static T Clipped(T x, double limit) {
    return limit > 0 ? Min(Max(x, T(-limit)), T(limit)) : x;
  }
  /// The gradient that passes the clipping of x.
  template <class T>
  LODFLOW_DEVICE static T Passed(T gradient, T x, double limit) {
    return limit > 0 ? Select(Abs(x) < T(limit), gradient, T(0)) : gradient;
  }
};

// Stage 0 loads the four inputs, and has the four biases and the three peepholes as constants. It
// stores the four gates, the old c, the old h (with a projection, the new), c and h.
// Stage 1 stores the old projection, the new one before it is clipped, and after.
template <bool kProjects>
struct LstmCell : LstmOptions {
  static constexpr CellSource kSource = {"operators/recurrent/lstm_cell.h", "LstmCell<false>"};
  enum State { kC, kOutput, kStates };
  static constexpr int kStages = kProjects ? 2 : 1;
  static constexpr bool kSquare = !kProjects;
  static constexpr Stage Shape(int stage) {
    if (stage == 1) return {.operands = 1, .sums = 1, .stores = 3};
    return {.operands = 1, .sums = 4, .loads = 4, .constants = 7, .stores = 8};
  }

  template <int kStage, class T>
  LODFLOW_DEVICE void Run(const Unit<T>& u) const {
    if constexpr (kStage == 0) {
      Gates(u);
    } else {
      Project(u);
    }
  }

  template <class T>
  LODFLOW_DEVICE void Gates(const Unit<T>& u) const {
    const auto input = [&](int k) { return u.loads[k] + u.constants[k] + u.sums[k]; };
    const auto gated = [&](int k, T c) {
      return Gate(gate, peepholes ? input(k) + u.constants[k + 3] * c : input(k));
    };
    const T old = u.stores[4] = u.state[kC];
    const T g = u.stores[0] = Gate(candidate, input(0));
    const T i = u.stores[1] = gated(1, old);
    const T f = u.stores[2] = gated(2, old);
    const T c = u.stores[6] = u.state[kC] = Clipped(f * old + i * g, kProjects ? cell_limit : 0);
    const T o = u.stores[3] = gated(3, c);
    const T h = u.stores[7] = u.next[0] = o * Gate(cell, c);
    u.stores[5] = kProjects ? h : u.state[kOutput];
    if (!kProjects) u.state[kOutput] = h;
  }

  template <class T>
  LODFLOW_DEVICE void Project(const Unit<T>& u) const {
    u.stores[0] = u.state[kOutput];
    u.stores[1] = Gate(projection, u.sums[0]);
    u.stores[2] = u.next[0] = u.state[kOutput] = Clipped(u.stores[1], projection_limit);
  }
};

// With a projection, the first stage loads it (before clipping) and its gradient, and stores the
// gradient of its GEMM's sums. The last stage loads the four gates, the old c, and the gradients of
// c and h, and has the peepholes as constants. It stores the gradients of the inputs and the
// peepholes.
template <bool kProjects>
struct LstmGradientCell : LstmOptions {
  static constexpr CellSource kSource = {"operators/recurrent/lstm_cell.h",
                                         "LstmGradientCell<false>", true};
  enum State { kDc, kStates };
  static constexpr int kStages = kProjects ? 2 : 1;
  static constexpr bool kSquare = !kProjects;
  static constexpr Stage Shape(int stage) {
    if (stage + 1 < kStages) return {.operands = 4, .sums = 1, .loads = 2, .stores = 1};
    return {.operands = kProjects ? 1 : 4, .sums = 1, .loads = 7, .constants = 3, .stores = 7};
  }

  template <int kStage, class T>
  LODFLOW_DEVICE void Run(const Unit<T>& u) const {
    if constexpr (kStage + 1 == kStages) {
      Gates(u);
    } else {
      Project(u);
    }
  }

  template <class T>
  LODFLOW_DEVICE void Project(const Unit<T>& u) const {
    const T r = u.loads[0];
    u.stores[0] = u.next[0] =
        Passed(u.sums[0] + u.loads[1], r, projection_limit) * Slope(projection, r);
  }

  template <class T>
  LODFLOW_DEVICE void Gates(const Unit<T>& u) const {
    const auto peeped = [&](T dc, int k, T da) {
      return peepholes ? dc + u.constants[k] * da : dc;
    };
    const double limit = kProjects ? cell_limit : 0;
    const T g = u.loads[0], i = u.loads[1], f = u.loads[2], o = u.loads[3], old = u.loads[4];
    const T unclipped = f * old + i * g;
    const T c = Clipped(unclipped, limit);
    const T squashed = Gate(cell, c);

    const T dh = u.sums[0] + u.loads[6];
    const T da_o = dh * (squashed * Slope(gate, o));
    const T dc =
        Passed(peeped(u.state[kDc] + u.loads[5] + dh * (o * Slope(cell, squashed)), 2, da_o),
               unclipped, limit);
    const T da_i = dc * (g * Slope(gate, i));
    const T da_f = dc * (old * Slope(gate, f));
    u.stores[0] = u.next[0] = dc * (i * Slope(candidate, g));
    u.stores[1] = u.next[1] = da_i;
    u.stores[2] = u.next[2] = da_f;
    u.stores[3] = u.next[3] = da_o;
    u.stores[4] = peepholes ? da_i * old : old;
    u.stores[5] = peepholes ? da_f * old : old;
    u.stores[6] = peepholes ? da_o * c : old;
    u.state[kDc] = peeped(peeped(dc * f, 0, da_i), 1, da_f);
  }
};

}  // namespace lodflow::recurrent
