#include "tools/inspect_program/listing.h"

#include <algorithm>

#include "framework/analysis/blocks.h"
#include "framework/analysis/inference.h"
#include "framework/analysis/verify.h"
#include "framework/registry.h"

namespace lodflow {
namespace {

// Attributes at their default, and those that the operator ignores, are left out.
bool Matters(const OpDesc& op, const std::string& name, const Attribute& value) {
  if (name == "sub_block" || name.starts_with("op_")) return false;
  if (name == "code" && IsInternal(op.type)) return false;
  const OpInfo* info = FindOperator(op.type);
  if (info == nullptr) return true;
  const Schema schema = info->schema();
  const auto spec = std::ranges::find(schema.attrs, name, &Schema::AttrSpec::name);
  return spec != schema.attrs.end() &&
         (!spec->fallback || ToString(*spec->fallback) != ToString(value));
}

std::string CallText(const OpDesc& op) {
  const OpInfo* info = FindOperator(op.type);
  const Schema schema = info != nullptr ? Instantiate(op)->schema() : Schema();
  Names parts;
  for (const Slot& slot : op.inputs) {
    const Schema::SlotSpec* spec = schema.FindSlot(slot.name, false);
    if (slot.arguments.empty() || (spec != nullptr && spec->Is(kSummary))) continue;
    parts.push_back(
        Format(slot.arguments.size() == 1 ? "{}={}" : "{}=[{}]", slot.name, Join(slot.arguments)));
  }
  for (const auto& [name, value] : op.attrs) {
    if (Matters(op, name, value)) parts.push_back(Format("{}={}", name, value));
  }
  return Format("{}({})", op.type, Join(parts));
}

class Lister {
 public:
  explicit Lister(const ProgramDesc& program) : program_(program), inference_(program) {}

  std::string List() {
    const NameSet unknown = UnknownOperators(program_);
    if (unknown.empty()) inference_.InferBlock(0);
    Section("inputs", InputsOf(program_));
    Section("parameters", program_.ParameterNames());
    Section("fetches", program_.Fetches());
    if (!unknown.empty()) text_ += Format("unknown operators\n  {}\n", Join(unknown));
    text_ += "block 0\n";
    Block(0, "  ");
    return text_;
  }

 private:
  std::string Typed(int block, const std::string& name) {
    const Variable& value = inference_.Overall(block, name);
    return value.IsSet() ? Format("{}: {}", name, Describe(value)) : name;
  }

  void Section(std::string_view title, const Names& names) {
    if (!names.empty()) text_ += Format("{}\n", title);
    for (const std::string& name : names) text_ += Format("  {}\n", Typed(0, name));
  }

  void Block(int block, const std::string& indent) {
    for (const OpDesc& op : program_.blocks[block].ops) {
      if (op.IsFeedOrFetch()) continue;
      text_ += Format("{}{:>3}  {}", indent, op.origin.index, CallText(op));
      if (const std::optional<int> sub = op.SubBlock()) {
        text_ += Format(", block {}\n", *sub);
        Block(*sub, indent + "     ");
        continue;
      }
      Names results;
      for (const std::string& name : op.Writes()) results.push_back(Typed(block, name));
      text_ += Format(" -> {}\n", Join(results, "; "));
    }
  }

  const ProgramDesc& program_;
  ShapeInference inference_;
  std::string text_;
};

}  // namespace

std::string Listing(const ProgramDesc& program) { return Lister(program).List(); }

std::string OperatorListing(const ProgramDesc& program, int block, const std::string& indent) {
  std::string text;
  for (const OpDesc& op : program.blocks[block].ops) {
    const std::string results = op.Writes().empty() ? "" : Join(op.Writes()) + " = ";
    text += Format("{}{}{}\n", indent, results, CallText(op));
    if (const std::optional<int> sub = op.SubBlock())
      text += OperatorListing(program, *sub, indent + "    ");
  }
  return text;
}

}  // namespace lodflow
