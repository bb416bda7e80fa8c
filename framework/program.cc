#include "framework/program.h"

#include <algorithm>
#include <map>

#include "framework/origin.h"

namespace lodflow {
namespace {

constexpr std::string_view kGradientSuffix = "@GRAD";

const Names& Find(const std::vector<Slot>& slots, std::string_view name) {
  static const Names kNone;
  const auto found = std::ranges::find(slots, name, &Slot::name);
  return found != slots.end() ? found->arguments : kNone;
}

void Set(std::vector<Slot>& slots, std::string_view name, Names arguments) {
  auto found = std::ranges::find(slots, name, &Slot::name);
  if (found == slots.end()) found = slots.insert(found, {std::string(name), {}});
  found->arguments = std::move(arguments);
}

Names Arguments(const std::vector<Slot>& slots) {
  Names names;
  for (const Slot& slot : slots) {
    std::ranges::remove_copy(slot.arguments, std::back_inserter(names), kEmptyName);
  }
  return names;
}

Names ByColumn(const BlockDesc& block, std::string_view type) {
  std::multimap<int, std::string> columns;
  for (const OpDesc& op : block.ops) {
    if (op.type != type) continue;
    Within(op.Where(), [&] {
      const Attribute* column = op.FindAttr("col");
      const Names& names = type == "feed" ? op.Output("Out") : op.Input("X");
      LODFLOW_CHECK(names.size() == 1, "{} must name one variable", type == "feed" ? "Out" : "X");
      columns.emplace(column != nullptr ? column->As<int>() : 0, names[0]);
    });
  }
  Names names;
  for (const auto& [column, name] : columns) names.push_back(name);
  return names;
}

}  // namespace

std::string GradientName(std::string_view name) { return Format("{}{}", name, kGradientSuffix); }

std::optional<std::string> ForwardName(std::string_view name) {
  const size_t at = name.rfind(kGradientSuffix);
  if (at == std::string_view::npos) return std::nullopt;
  return std::string(name.substr(0, at));
}

const Names& OpDesc::Input(std::string_view slot) const { return Find(inputs, slot); }
const Names& OpDesc::Output(std::string_view slot) const { return Find(outputs, slot); }

void OpDesc::SetInput(std::string_view slot, Names arguments) {
  Set(inputs, slot, std::move(arguments));
}
void OpDesc::SetOutput(std::string_view slot, Names arguments) {
  Set(outputs, slot, std::move(arguments));
}

Names OpDesc::Reads() const { return Arguments(inputs); }
Names OpDesc::Writes() const { return Arguments(outputs); }

void OpDesc::RenameInputs(const std::string& from, const std::string& to) {
  for (Slot& slot : inputs) std::ranges::replace(slot.arguments, from, to);
}
void OpDesc::RenameOutputs(const std::string& from, const std::string& to) {
  for (Slot& slot : outputs) std::ranges::replace(slot.arguments, from, to);
}

const Attribute* OpDesc::FindAttr(std::string_view name) const {
  const auto found = std::ranges::find(attrs, name, &Attributes::value_type::first);
  return found != attrs.end() ? &found->second : nullptr;
}

void OpDesc::SetAttr(std::string_view name, Attribute value) {
  std::erase_if(attrs, [&](const auto& attr) { return attr.first == name; });
  attrs.emplace_back(name, std::move(value));
}

std::optional<int> OpDesc::SubBlock() const {
  const Attribute* block = FindAttr("sub_block");
  return block != nullptr ? std::optional(block->As<int>()) : std::nullopt;
}

std::string OpDesc::Where() const {
  if (const Attribute* merged = FindAttr(kStandsFor); merged && merged->strings.size() == 1) {
    return Format("{}{}", type.ends_with("_grad") ? "the gradient of " : "", merged->strings[0]);
  }
  if (origin.block < 0) return Format("operator {}", type);
  return Format("block {}, operator {} ({})", origin.block, origin.index, type);
}

const VarDesc* BlockDesc::FindVar(const std::string& name) const {
  const auto found = positions_.find(name);
  return found != positions_.end() ? &vars_[found->second] : nullptr;
}

VarDesc* BlockDesc::FindVar(const std::string& name) {
  return const_cast<VarDesc*>(std::as_const(*this).FindVar(name));
}

VarDesc& BlockDesc::AddVar(VarDesc var) {
  LODFLOW_CHECK(!var.name.empty(), "a variable has no name");
  const bool fresh = positions_.emplace(var.name, vars_.size()).second;
  LODFLOW_CHECK(fresh, "'{}' is declared twice", var.name);
  return vars_.emplace_back(std::move(var));
}

std::deque<VarDesc> BlockDesc::TakeVars() {
  positions_.clear();
  return std::exchange(vars_, {});
}

Names ProgramDesc::Feeds() const { return ByColumn(blocks[0], "feed"); }
Names ProgramDesc::Fetches() const { return ByColumn(blocks[0], "fetch"); }

bool ProgramDesc::IsFluids() const {
  return was_fluids || std::ranges::any_of(blocks[0].ops, &OpDesc::IsFluids);
}

std::vector<VarDesc> ProgramDesc::Parameters() const {
  std::map<std::string, VarDesc> by_name;
  for (const BlockDesc& block : blocks) {
    for (const VarDesc& var : block.vars()) {
      if (var.IsParameter()) by_name.emplace(var.name, var);
    }
  }
  std::vector<VarDesc> sorted;
  sorted.reserve(by_name.size());
  for (auto& [name, var] : by_name) sorted.push_back(std::move(var));
  return sorted;
}

Names ProgramDesc::ParameterNames() const {
  Names names;
  for (const VarDesc& var : Parameters()) names.push_back(var.name);
  return names;
}

const VarDesc* ProgramDesc::FindVar(const std::string& name) const {
  for (const BlockDesc& block : blocks) {
    if (const VarDesc* var = block.FindVar(name)) return var;
  }
  return nullptr;
}

}  // namespace lodflow
