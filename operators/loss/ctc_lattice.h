// The forward-backward algorithm of CTC, for one sequence. A path moves through the states
//
//   blank, label[0], blank, label[1], ..., blank
//
// and at each step stays, moves on by one, or skips a blank between two different labels. α sums
// over the paths up to a state, and β over those from it on. The workers of a team share the
// states.
#pragma once

#include <cstring>
#include <limits>
#include <numbers>

#include "operators/common/block_team.h"
#include "operators/nn/softmax.h"
#include "platform/fault.h"

namespace lodflow {
inline namespace LODFLOW_TARGET {

/// α and β soon leave the range of a double. They are held as Mitchell's piecewise linear
/// logarithm, in which 2ⁿ × (1 + f) is n + f. That has the range and the accuracy of a true
/// logarithm, but is just the bits of a double read as a number, so a sum needs no exp and no log.
struct Mitchell {
  static constexpr double kZero = -std::numeric_limits<double>::infinity();

  LODFLOW_DEVICE static double Log(double value) {
    int64_t bits = 0;
    memcpy(&bits, &value, sizeof bits);
    return static_cast<double>(bits - kOne) * 0x1p-52;
  }
  /// For a logarithm up to 1,000. It is 0 for one that is far below 0, or NaN.
  LODFLOW_DEVICE static double Exp(double log) {
    const int64_t bits = kOne + static_cast<int64_t>((log > -1023 ? log : -1023) * 0x1p52);
    double value = 0;
    memcpy(&value, &bits, sizeof value);
    return value;
  }
  /// A whole number near a logarithm. Subtracting it divides by a power of two.
  LODFLOW_DEVICE static double Exponent(double log) {
    return Abs(log) < 0x1p51 ? log + 0x1.8p52 - 0x1.8p52 : log;
  }

  static constexpr int64_t kOne = int64_t{1023} << 52;
};

/// mantissa × 2 ^ exponent
struct ScaledNumber {
  LODFLOW_DEVICE static ScaledNumber Of(double log) {
    const double exponent = Mitchell::Exponent(log);
    return {Mitchell::Exp(log - exponent), exponent};
  }
  /// The sum of three numbers, from their logarithms. It is NaN if the first is.
  LODFLOW_DEVICE static ScaledNumber Sum(double a, double b, double c) {
    const double larger = b > a ? b : a;
    const double exponent = Mitchell::Exponent(c > larger ? c : larger);
    return {Mitchell::Exp(a - exponent) + Mitchell::Exp(b - exponent) + Mitchell::Exp(c - exponent),
            exponent};
  }

  LODFLOW_DEVICE ScaledNumber operator*(const ScaledNumber& other) const {
    return {mantissa * other.mantissa, exponent + other.exponent};
  }
  LODFLOW_DEVICE double MitchellLog() const { return exponent + Mitchell::Log(mantissa); }

  double mantissa;
  double exponent;
};

template <class T>
struct CtcLattice {
  BlockTeam team;
  int64_t steps;
  int64_t states;
  int64_t classes;
  int32_t blank;
  const int32_t* label;
  /// These three start at the first step, and the next is `stride` rows on.
  const T* logits;
  const T* softmax;
  const Normalizer<T>* normalizers;
  int64_t stride;

  LODFLOW_DEVICE bool LabelIsValid(const FaultReporter& faults) const {
    bool bad = false;
    for (int64_t k = team.lane; k < states / 2; k += BlockTeam::kSize) {
      if (label[k] >= 0 && label[k] < classes && label[k] != blank) continue;
      faults.Raise(label[k], classes);
      bad = true;
    }
    return team.Count(bad) == 0;
  }

  /// Whether there is a step for each label, and for a blank between equal ones.
  LODFLOW_DEVICE bool LabelFits() const {
    int64_t needed = states / 2;
    for (int64_t first = 1; first < states / 2; first += BlockTeam::kSize) {
      const int64_t k = first + team.lane;
      needed += team.Count(k < states / 2 && label[k] == label[k - 1]);
    }
    return needed <= steps;
  }

  /// Fills `alpha`, and returns the probability of the label. `recent` holds two steps.
  LODFLOW_DEVICE ScaledNumber Forward(double* alpha, double* recent) const {
    ForEachState(nullptr, [&](int64_t t, int64_t s, const ScaledNumber& own, double /*alpha*/) {
      const double* old = recent + (~t & 1) * states;
      const ScaledNumber before =
          t == 0 ? ScaledNumber::Of(s < 2 ? 0 : Mitchell::kZero)
                 : ScaledNumber::Sum(old[s], s > 0 ? old[s - 1] : Mitchell::kZero,
                                     CanSkipTo(s) ? old[s - 2] : Mitchell::kZero);
      alpha[t * states + s] = recent[(t & 1) * states + s] = (before * own).MitchellLog();
    });
    const double* end = alpha + steps * states;
    const auto total =
        ScaledNumber::Sum(end[-1], states > 1 ? end[-2] : Mitchell::kZero, Mitchell::kZero);
    team.Sync();
    return total;
  }

  /// Replaces α by the probability of being in each state.
  LODFLOW_DEVICE void Backward(const ScaledNumber& total, double* alpha, double* recent) const {
    const bool is_nan = total.exponent != total.exponent;
    const ScaledNumber inverse = {is_nan ? total.exponent : 1 / total.mantissa, -total.exponent};
    ForEachState(alpha, [&](int64_t t, int64_t s, const ScaledNumber& own, double own_alpha) {
      const double* next = recent + (~t & 1) * states;
      const ScaledNumber rest =
          t == steps - 1
              ? ScaledNumber::Of(s >= states - 2 ? 0 : Mitchell::kZero)
              : ScaledNumber::Sum(next[s], s + 1 < states ? next[s + 1] : Mitchell::kZero,
                                  CanSkipTo(s + 2) ? next[s + 2] : Mitchell::kZero);
      recent[(t & 1) * states + s] = (rest * own).MitchellLog();
      const ScaledNumber share = ScaledNumber::Of(own_alpha) * rest * inverse;
      // Only the rounding of huge exponents could take this above 8.
      alpha[t * states + s] =
          share.mantissa * Mitchell::Exp(share.exponent > 8 ? 0 : share.exponent);
    });
  }

  LODFLOW_DEVICE bool CanSkipTo(int64_t s) const {
    return (s & 1) != 0 && s > 1 && s < states && label[s >> 1] != label[(s >> 1) - 1];
  }

  /// Calls `visit(t, s, the probability of the state's class, its α)` for each step in turn. With
  /// `alpha`, that is from the last to the first.
  template <class Visit>
  LODFLOW_DEVICE void ForEachState(const double* alpha, const Visit& visit) const {
    struct Read {
      T probability;
      double alpha;
    };
    const auto place = [&](int64_t t, int64_t s) {
      return t * stride * classes + ((s & 1) == 0 ? blank : label[s >> 1]);
    };
    const auto read = [&](int64_t t, int64_t s) {
      return Read{softmax[place(t, s)], alpha != nullptr ? alpha[t * states + s] : 0};
    };
    const auto step_at = [&](int64_t i) { return alpha != nullptr ? steps - 1 - i : i; };
    // A step takes a GPU less time than a read of its memory, so each worker reads a step ahead.
    const int64_t first = Min<int64_t>(team.lane, states - 1);
    Read ahead = read(step_at(0), first);
    for (int64_t i = 0; i < steps; ++i) {
      const int64_t t = step_at(i);
      const Read own = ahead;
      if (kOnGpu && i + 1 < steps) ahead = read(step_at(i + 1), first);
      for (int64_t s = team.lane; s < states; s += BlockTeam::kSize) {
        const auto [probability, log] = kOnGpu && s == first ? own : read(t, s);
        visit(t, s,
              probability > T(1e-30) ? ScaledNumber{probability, 0}
                                     : Tiny(logits[place(t, s)], normalizers[t * stride]),
              log);
      }
      team.Sync();
    }
  }

  /// For a probability that the softmax may have lost, or NaN.
  LODFLOW_DEVICE static ScaledNumber Tiny(double logit, Normalizer<T> normalizer) {
    const double log2 =
        (logit - normalizer.max - Log<double>(normalizer.sum)) * std::numbers::log2e;
    const double exponent = Mitchell::Exponent(log2);
    return {Abs(log2) < 0x1p51 ? std::exp2(log2 - exponent) : 1, exponent};
  }
};

}  // namespace LODFLOW_TARGET
}  // namespace lodflow
