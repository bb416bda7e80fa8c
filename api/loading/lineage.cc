#include "api/loading/lineage.h"

#include <algorithm>

namespace lodflow {
namespace {

// An operator that runs a block only sums up the operators inside.
bool IsInGraph(const OpDesc& op) {
  const auto is_gradient = [](const std::string& name) { return ForwardName(name).has_value(); };
  return !op.IsFeedOrFetch() && op.FindAttr("sub_block") == nullptr &&
         std::ranges::none_of(op.Reads(), is_gradient);
}

const Lineage::Operators& Find(const std::map<std::string, Lineage::Operators>& operators,
                               const std::string& name) {
  static const Lineage::Operators kNone;
  const auto found = operators.find(name);
  return found != operators.end() ? found->second : kNone;
}

bool HasAttributesOf(const OpDesc& op, const OpDesc& other) {
  return std::ranges::all_of(other.attrs, [&](const auto& entry) {
    const auto& [name, value] = entry;
    const Attribute* own = op.FindAttr(name);
    return name == "is_test" || (own != nullptr && own->integers == value.integers &&
                                 own->reals == value.reals && own->strings == value.strings);
  });
}

bool AreAlike(const OpDesc& a, const OpDesc& b) {
  return a.type == b.type && std::ranges::is_permutation(a.Reads(), b.Reads()) &&
         HasAttributesOf(a, b) && HasAttributesOf(b, a);
}

}  // namespace

Lineage::Lineage(const ProgramDesc& program) {
  for (const BlockDesc& block : program.blocks) {
    for (const OpDesc& op : block.ops) {
      if (!IsInGraph(op)) continue;
      for (const std::string& name : op.Reads()) {
        readers_[name].push_back(&op);
        if (!writers_.contains(name)) needed_.insert(name);
      }
      for (const std::string& name : op.Writes()) writers_[name].push_back(&op);
    }
  }
  for (const VarDesc& parameter : program.Parameters()) writers_.erase(parameter.name);
}

const Lineage::Operators& Lineage::Readers(const std::string& name) const {
  return Find(readers_, name);
}

const Lineage::Operators& Lineage::Writers(const std::string& name) const {
  return Find(writers_, name);
}

NameSet Lineage::Sources(Names names) const {
  NameSet sources;
  while (!names.empty()) {
    const auto [name, is_new] = sources.insert(std::move(names.back()));
    names.pop_back();
    if (!is_new) continue;
    for (const OpDesc* op : Writers(*name)) std::ranges::move(op->Reads(), back_inserter(names));
  }
  return sources;
}

bool HasVariableOf(const ProgramDesc& program, const ProgramDesc& source, const std::string& name) {
  const Lineage ours(program);
  const Lineage theirs(source);
  return std::ranges::all_of(ours.Sources({name}), [&](const std::string& variable) {
    const VarDesc* own = program.FindVar(variable);
    const VarDesc* original = source.FindVar(variable);
    if (own == nullptr || original == nullptr || own->persistable != original->persistable)
      return false;
    if (ours.Writers(variable).empty() && theirs.Writers(variable).empty())
      return original->kind != VarDesc::Kind::kTensor ||
             (own->dtype == original->dtype && own->dims == original->dims);
    return std::ranges::all_of(ours.Writers(variable), [&](const OpDesc* op) {
      const auto is_alike = [&](const OpDesc* other) { return AreAlike(*op, *other); };
      return std::ranges::any_of(theirs.Writers(variable), is_alike);
    });
  });
}

}  // namespace lodflow
