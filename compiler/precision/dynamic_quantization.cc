#include <set>

#include "compiler/precision/dense_layers.h"
#include "compiler/precision/passes.h"
#include "framework/origin.h"
#include "operators/recurrent/engine/narrowing.h"
#include "platform/cpu/narrow_gemm.h"

namespace lodflow {
namespace {

// A smaller layer, such as a classifier's last, would gain no time for the digits that it loses.
bool GainsFromNarrowing(const DenseLayer& layer) {
  return layer.depth >= 64 && layer.depth <= kDeepestInt8Gemm && layer.width >= 64;
}

bool IsRecurrent(const OpDesc& op) {
  static const NameSet kTypes = {"@cell", "gru", "gru_unit",    "lstm",
                                 "lstmp", "rnn", "sequence_rnn"};
  return kTypes.contains(op.type);
}

}  // namespace

void QuantizeDynamically(ProgramDesc& program, DataType type, const NameSet& kept) {
  const ProgramDesc before = program;
  const Values values(before, kept);
  for (int block = 0; block < std::ssize(before.blocks); ++block) {
    if (block > 0 && !values.use_def.RunnerOf(block)) continue;
    const Ops& old_ops = before.blocks[block].ops;
    Ops& ops = program.blocks[block].ops = {};
    std::set<size_t> absorbed;
    for (size_t i = 0; i < old_ops.size(); ++i) {
      if (absorbed.contains(i)) continue;
      OpDesc& op = ops.emplace_back(old_ops[i]);
      if (IsRecurrent(op)) op.SetAttr(recurrent::kOperands, type);
      const std::optional<DenseLayer> layer = values.DenseLayerAt({block, i});
      if (!layer || !GainsFromNarrowing(*layer)) continue;
      if (layer->gelu) absorbed.insert(*layer->gelu);
      op = {"@narrow_fc",
            {{"Input", {layer->input}}, {"W", {layer->weight}}, {"Bias", layer->bias}},
            {{"Out", {layer->output}}},
            {{"transposed", layer->transposed},
             {"operands", Format("{}", type)},
             {"activation", layer->activation},
             {std::string(kStandsFor), op.Where()}}};
    }
  }
}

}  // namespace lodflow
