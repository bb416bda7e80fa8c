// The attribute `mode`, which chooses among the cells of rnn_cells.h.
#pragma once

#include "framework/operator.h"
#include "operators/recurrent/engine/engine.h"
#include "operators/recurrent/rnn_cells.h"

namespace lodflow::recurrent {
inline namespace LODFLOW_TARGET {

template <class Lstm, class Gru, class Simple>
class RnnModeOf {
 public:
  explicit RnnModeOf(Operator& op)
      : mode_(op.Choice("mode", {"LSTM", "GRU", "RNN_TANH", "RNN_RELU"},
                        "An LSTM's gates are input, forget, candidate and output, and a GRU's are "
                        "reset, update and candidate.")) {}

  int gates() const { return mode_ == kLstm ? 4 : (mode_ == kGru ? 3 : 1); }
  int states() const { return RnnStates(gates()); }

  Job NewJob(DataType type, const LoD& lod, bool reverse) const {
    if (mode_ == kLstm) return lstm_.NewJob(type, lod, reverse);
    return mode_ == kGru ? gru_.NewJob(type, lod, reverse) : simple_.NewJob(type, lod, reverse);
  }

 private:
  enum Mode { kLstm, kGru, kTanh, kRelu };

  int mode_;
  Compiled<Lstm> lstm_{Lstm{}};
  Compiled<Gru> gru_{Gru{}};
  Compiled<Simple> simple_{Simple{{}, mode_ == kRelu ? Activation::kRelu : Activation::kTanh}};
};

using RnnMode = RnnModeOf<LstmRnnCell, GruRnnCell, SimpleRnnCell>;
using RnnGradientMode = RnnModeOf<LstmRnnGradientCell, GruRnnGradientCell, SimpleRnnGradientCell>;

}  // namespace LODFLOW_TARGET
}  // namespace lodflow::recurrent
