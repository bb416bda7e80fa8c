// The recurrent layers that have PyTorch's formulas and weights, which always fit ONNX's.
#include <utility>

#include "onnx/export/cells.h"
#include "onnx/export/families.h"
#include "onnx/export/ragged.h"

namespace lodflow::onnx::exporting {
namespace {

Cell TorchCell(const std::string& mode, const Value& input_weight, const Value& weight) {
  const int64_t width = weight.dims[1];
  LODFLOW_CHECK(width != kUnknown, "with weights of any width");
  Cell cell = {"RNN", width, {0}};
  if (mode == "LSTM") cell = {"LSTM", width, {0, 3, 1, 2}};
  if (mode == "GRU") cell = {"GRU", width, {1, 0, 2}, false, {{"linear_before_reset", 1}}};
  if (mode == "RNN_RELU") cell.attributes["activations"] = Names{"Relu"};
  cell.input_weight = input_weight.name;
  cell.weight = weight.name;
  return cell;
}

// Runs cells one after another. Each state has an entry for each cell on its first axis.
class TorchStack {
 public:
  TorchStack(Emitter& g, Wire lengths, DataType dtype, Names firsts)
      : g_(g),
        lengths_(std::move(lengths)),
        dtype_(dtype),
        firsts_(std::move(firsts)),
        lasts_(firsts_.size()) {}

  Wire Run(Cell cell, WireView x) {
    const Wire index = g_.Index(std::ssize(lasts_[0]));
    for (const Wire& first : firsts_)
      cell.firsts.push_back(first.empty() ? "" : g_.Gather(first, index));
    const CellResults results = RunCell(g_, cell, x, lengths_, dtype_);
    for (size_t i = 0; i < lasts_.size(); ++i)
      lasts_[i].push_back(g_.Unsqueeze(results.lasts[i], {0}));
    return results.output;
  }

  Names Lasts() const {
    Names stacked;
    for (const Names& state : lasts_) stacked.push_back(g_.Concat(state, 0));
    return stacked;
  }

 private:
  Emitter& g_;
  Wire lengths_;
  DataType dtype_;
  Names firsts_;
  std::vector<Names> lasts_;
};

void SequenceRnn(Emitter& g, Call& op) {
  LODFLOW_CHECK(!op.Flag("time_major"), "with time_major");
  const Value& x = op.Ragged("Input");
  const std::string mode = op.Text("mode");
  const std::vector<Value> input_weights = op.All("InputWeight"), weights = op.All("Weight");
  const std::vector<Value> input_biases = op.All("InputBias"), biases = op.All("Bias");
  Names firsts = {op.IfAny("H0")};
  if (mode == "LSTM") firsts.push_back(op.IfAny("C0"));
  TorchStack stack(g, x.sequences.lengths, x.dtype, firsts);
  Names outputs;
  for (size_t way = 0; way < weights.size(); ++way) {
    Cell cell = TorchCell(mode, input_weights[way], weights[way]);
    cell.reverse = op.Flag("is_reverse") != (way == 1);
    if (!input_biases.empty() || !biases.empty()) {
      const Wire zeros = g("Expand", {g.Number(x.dtype, 0), g.Size(weights[way], 0)});
      cell.input_bias = input_biases.empty() ? zeros : input_biases[way].name;
      cell.bias = biases.empty() ? zeros : biases[way].name;
    }
    outputs.push_back(stack.Run(cell, x));
  }
  op.Set(g.Concat(outputs, 1));
  const Names lasts = stack.Lasts();
  op.Set("LastH", lasts[0]);
  if (mode == "LSTM") op.Set("LastC", lasts[1]);
}

void PaddedRnn(Emitter& g, Call& op) {
  op.Ignore({"dropout_prob", "is_test"});
  const Value& padded = op.In("Input");
  const Wire steps = g.Size(padded, 0);
  const Wire lengths = op.Has("SequenceLength") ? AsVector(g, op.In("SequenceLength"))
                                                : g("Expand", {steps, g.Size(padded, 1)});
  const std::vector<Value> weights = op.All("WeightList");
  const size_t ways = op.Flag("is_bidirec") ? 2 : 1, cells = op.Int("num_layers") * ways;
  Names firsts;
  for (const Value& state : op.All("PreState")) firsts.push_back(state.name);
  TorchStack stack(g, lengths, padded.dtype, firsts);
  Wire x = UnpadTimeMajor(g, padded, lengths);
  Names outputs;
  for (size_t i = 0; i < cells; ++i) {
    Cell cell = TorchCell(op.Text("mode"), weights[2 * i], weights[2 * i + 1]);
    cell.reverse = i % ways == 1;
    if (weights.size() > 2 * cells) {
      cell.input_bias = weights[2 * (cells + i)].name;
      cell.bias = weights[2 * (cells + i) + 1].name;
    }
    outputs.push_back(stack.Run(cell, x));
    if (outputs.size() == ways) x = g.Concat(std::exchange(outputs, {}), 1);
  }
  op.Set(PadTimeMajor(g, x, lengths, steps));
  op.SetAll("State", stack.Lasts());
}

constexpr Translation kTorchLayers[] = {
    {"rnn", PaddedRnn},
    {"sequence_rnn", SequenceRnn},
};

}  // namespace

Translations TorchLayers() { return kTorchLayers; }

}  // namespace lodflow::onnx::exporting
