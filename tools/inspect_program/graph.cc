#include "tools/inspect_program/graph.h"

#include <algorithm>
#include <map>

#include "framework/analysis/blocks.h"
#include "framework/analysis/inference.h"
#include "framework/analysis/verify.h"
#include "framework/io/json.h"
#include "framework/registry.h"

namespace lodflow {
namespace {

// A quoted label. DOT escapes quotes, backslashes and line feeds as JSON does, but also expands
// HTML's entities.
std::string Label(const Names& lines) {
  Names shown;
  for (const std::string& line : lines) {
    std::string& text = shown.emplace_back();
    for (const char c : line) {
      if (c == '&') {
        text += "&amp;";
      } else if (static_cast<unsigned char>(c) < ' ') {
        text += Format("\\x{:02x}", int{c});
      } else {
        text += c;
      }
    }
  }
  return ToJson(Join(shown, "\n"));
}

class Painter {
 public:
  explicit Painter(const ProgramDesc& program)
      : program_(program), inference_(program), nodes_(program.blocks.size()) {}

  std::string Paint() {
    if (UnknownOperators(program_).empty()) inference_.InferBlock(0);
    ForEachOp(program_, 0, [&](int block, const OpDesc& op) { AddOperator(block, op); });
    return Format(
        "digraph program {{\nnode [fontname=Helvetica];\n"
        "edge [fontname=Helvetica, fontsize=10];\n{}{}}}\n",
        Block(0), edges_);
  }

 private:
  static std::string IdOf(const OpDesc& op) {
    return Format("op_{}_{}", op.origin.block, op.origin.index);
  }

  void AddOperator(int block, const OpDesc& op) {
    if (op.IsFeedOrFetch()) return;
    const bool known = FindOperator(op.type) != nullptr;
    nodes_[block] += Format("{} [label={}, shape=box, style=filled, fillcolor={}];\n", IdOf(op),
                            Label({op.type}), known ? "gray90" : "tomato");
    const Schema schema = known ? Instantiate(op)->schema() : Schema();
    for (const bool output : {false, true}) {
      for (const Slot& slot : output ? op.outputs : op.inputs) {
        const Schema::SlotSpec* spec = schema.FindSlot(slot.name, output);
        if (spec != nullptr && spec->Is(kSummary | kSteps)) continue;
        for (const std::string& name : slot.arguments) {
          if (name == kEmptyName) continue;
          const std::string variable = VariableId(block, name);
          edges_ += Format("{} -> {} [label={}];\n", output ? IdOf(op) : variable,
                           output ? variable : IdOf(op), Label({slot.name}));
        }
      }
    }
  }

  std::string VariableId(int block, const std::string& name) {
    const int owner = std::max(OwnerOf(program_, block, name), 0);
    const auto [id, fresh] = ids_.try_emplace({owner, name}, Format("var_{}", ids_.size()));
    if (!fresh) return id->second;
    Names lines = {name};
    if (const Variable& value = inference_.Overall(block, name); value.IsSet()) {
      lines.push_back(Describe(value));
    }
    nodes_[owner] += Format("{} [label={}, style=filled, fillcolor={}];\n", id->second,
                            Label(lines), ColorOf(owner, name));
    return id->second;
  }

  const char* ColorOf(int owner, const std::string& name) const {
    const VarDesc* var = program_.blocks[owner].FindVar(name);
    if (var != nullptr && var->persistable) return "khaki";
    if (std::ranges::count(inputs_, name) != 0) return "lightblue";
    return std::ranges::count(fetches_, name) != 0 ? "palegreen" : "white";
  }

  // The operator that runs a block is drawn inside the block's frame.
  std::string Block(int block) const {
    std::string text = nodes_[block];
    for (const OpDesc& op : program_.blocks[block].ops) {
      if (const std::optional<int> sub = op.SubBlock()) {
        text += Format("subgraph cluster_{0} {{\nlabel=\"block {0}\";\n{1};\n{2}}}\n", *sub,
                       IdOf(op), Block(*sub));
      }
    }
    return text;
  }

  const ProgramDesc& program_;
  const Names inputs_ = InputsOf(program_);
  const Names fetches_ = program_.Fetches();
  ShapeInference inference_;
  std::map<std::pair<int, std::string>, std::string> ids_;
  Names nodes_;  // For each block.
  std::string edges_;
};

}  // namespace

std::string Graph(const ProgramDesc& program) { return Painter(program).Paint(); }

}  // namespace lodflow
