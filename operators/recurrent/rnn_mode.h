// The attribute `mode`, which chooses among the cells of rnn_cells.h.
#pragma once

#include "framework/operator.h"
#include "operators/recurrent/engine/engine.h"
#include "operators/recurrent/rnn_cells.h"
#include "operators/recurrent/simd_cells.h"

namespace lodflow::recurrent {
inline namespace LODFLOW_TARGET {

template <class Lstm, class Gru, class Simple, SimdFormula kSimdLstm = nullptr,
          SimdFormula kSimdGru = nullptr>
class RnnModeOf {
 public:
  explicit RnnModeOf(Operator& op)
      : mode_(op.Choice("mode", {"LSTM", "GRU", "RNN_TANH", "RNN_RELU"},
                        "An LSTM's gates are input, forget, candidate and output, and a GRU's are "
                        "reset, update and candidate.")) {
    if (mode_ == kLstm) lstm_.emplace(Lstm{}, kSimdLstm);
    if (mode_ == kGru) gru_.emplace(Gru{}, kSimdGru);
    if (mode_ >= kTanh)
      simple_.emplace(Simple{{}, mode_ == kRelu ? Activation::kRelu : Activation::kTanh});
  }

  int gates() const { return mode_ == kLstm ? 4 : (mode_ == kGru ? 3 : 1); }
  int states() const { return RnnStates(gates()); }

  Job NewJob(DataType type, const LoD& lod, bool reverse) const {
    if (lstm_) return lstm_->NewJob(type, lod, reverse);
    return gru_ ? gru_->NewJob(type, lod, reverse) : simple_->NewJob(type, lod, reverse);
  }

 private:
  enum Mode { kLstm, kGru, kTanh, kRelu };

  int mode_;
  std::optional<Compiled<Lstm>> lstm_;
  std::optional<Compiled<Gru>> gru_;
  std::optional<Compiled<Simple>> simple_;
};

using RnnMode = RnnModeOf<LstmRnnCell, GruRnnCell, SimpleRnnCell, SimdLstm, SimdGru>;
using RnnGradientMode = RnnModeOf<LstmRnnGradientCell, GruRnnGradientCell, SimpleRnnGradientCell>;

}  // namespace LODFLOW_TARGET
}  // namespace lodflow::recurrent
