// The loops that the compiler raises to scans (compiler/loops/scan.h), and their rank tables.
#include "framework/analysis/blocks.h"
#include "onnx/export/families.h"
#include "onnx/export/ragged.h"
#include "onnx/export/stepping.h"
#include "onnx/export/translator.h"

namespace lodflow::onnx::exporting {
namespace {

void RankSequences(Emitter& g, Call& op) { op.Set(Ranking(g, op.Ragged().sequences.lengths)); }

void LongestInTable(Emitter& g, Call& op) {
  op.Set(Longest(g, op.In("RankTable").sequences.lengths));
}

void ReorderByRank(Emitter& g, Call& op) {
  const Value ranked = TakeItems(g, op.In(), op.In("RankTable"));
  op.Set("Out", ranked, ranked.sequences);
}

// The scan itself reads what is yielded.
void Yield(Emitter& /*g*/, Call& op) { op.Ignore({"Next", "Output"}); }

void ScanSequences(Emitter& g, Call& op) {
  op.Ignore({"Like"});
  Translator& translator = op.translator();
  const int block = op.desc().SubBlock().value();
  const NameSet written = AccessOfBlock(translator.program(), block).writes;
  LODFLOW_CHECK(written.empty(), "whose step writes the outer variables {}", Join(written));
  const Sequences sequences = op.In("RankTable").sequences;
  const Names input_names = op.Texts("x"), static_names = op.Texts("static");
  const Names state_names = op.Texts("old");
  const std::string counter = op.Text("counter");
  const std::vector<Value> statics = op.All("Static");
  Names inputs;
  for (const Value& input : op.All("X")) inputs.push_back(input.name);
  std::vector<Emitter::State> states;
  for (const Value& first : op.All("Initial")) {
    LODFLOW_CHECK(!first.has_sequences(), "with a state that has a LoD");
    states.push_back({first.name, first.dtype});
  }

  const auto step = [&](const Step& now) {
    for (size_t i = 0; i < inputs.size(); ++i)
      translator.Define(block, input_names[i], now.inputs[i]);
    for (size_t i = 0; i < states.size(); ++i)
      translator.Define(block, state_names[i], now.states[i]);
    for (size_t i = 0; i < statics.size(); ++i) {
      const Value items = TakeItems(g, statics[i], now.sequences);
      translator.Define(block, static_names[i], items, items.sequences);
    }
    if (!counter.empty()) {
      const DataType dtype = translator.Describe(block, counter).dtype;
      translator.Define(block, counter, g.Cast(g.Unsqueeze(now.number, {0}), dtype));
    }
    translator.TranslateBlock(block);
    const OpDesc& yield = translator.program().blocks[block].ops.back();
    Names results;
    for (const char* slot : {"Next", "Output"}) {
      for (const std::string& name : yield.Input(slot)) {
        if (translator.Find(name).has_sequences()) translator.Refuse("a step that gives sequences");
        results.push_back(translator.Find(name).name);
      }
    }
    return results;
  };
  op.SetAll("Out", StepThrough(g, sequences.lengths, inputs, states, step), sequences);
}

constexpr Translation kScans[] = {
    {"@scan", ScanSequences},
    {"@yield", Yield},
    {"lod_rank_table", RankSequences},
    {"max_sequence_len", LongestInTable},
    {"reorder_lod_tensor_by_rank", ReorderByRank},
};

}  // namespace

Translations Scans() { return kScans; }

}  // namespace lodflow::onnx::exporting
