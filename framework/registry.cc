#include "framework/registry.h"

#include <filesystem>
#include <map>
#include <mutex>

#include "framework/analysis/suggestion.h"
#include "platform/support/library.h"

namespace lodflow {
namespace {

constexpr std::string_view kBuiltInPrefix = "lodflow::";
constexpr std::string_view kPluginPrefix = "plugin::";

struct Registry {
  using Operators = std::map<std::string, OpInfo, std::less<>>;

  // An entry with no type has only its CUDA kernels so far.
  static const OpInfo* Find(const Operators& operators, std::string_view type) {
    const auto found = operators.find(type);
    return found != operators.end() && !found->second.type.empty() ? &found->second : nullptr;
  }

  OpInfo& EntryFor(std::string_view type, bool is_built_in) {
    return (is_built_in ? built_in : custom)[std::string(type)];
  }

  Mutex mutex;
  Operators built_in;
  Operators custom;
  // Registration runs before main or inside dlopen, where it cannot throw.
  NameSet duplicates;
};

Registry& TheRegistry() {
  static Registry registry;
  return registry;
}

std::string QualifiedIfShared(std::string_view prefix, std::string_view name) {
  Registry& registry = TheRegistry();
  const std::lock_guard lock(registry.mutex);
  const bool shared =
      Registry::Find(registry.custom, name) && Registry::Find(registry.built_in, name);
  return std::string(shared ? prefix : "").append(name);
}

// An argument in a slot that we do not know would be ignored, which could change the result.
void CheckSlotsAreKnown(const std::vector<Slot>& slots, const Schema& schema, bool is_output) {
  const char* side = is_output ? "output" : "input";
  NameSet seen;
  for (const Slot& slot : slots) {
    LODFLOW_CHECK(seen.insert(slot.name).second,
                  "{} {} is given twice; list all its variables in one `arguments`", side,
                  slot.name);
    if (slot.arguments.empty() || schema.FindSlot(slot.name, is_output) != nullptr) continue;
    Names known;
    for (const auto& spec : schema.slots) {
      if (spec.is_output == is_output) known.push_back(spec.name);
    }
    Fail("there is no {} {}; the {}s are {}", side, slot.name, side, Join(known));
  }
}

// Fluid may hand a gradient operator any slot of the forward one, needed or not.
std::vector<Slot> WithoutSpareInputs(const OpDesc& desc, const Schema& schema) {
  constexpr std::string_view kSuffix = "_grad";
  std::vector<Slot> inputs = desc.inputs;
  std::string_view type = desc.type;
  if (!type.ends_with(kSuffix)) return inputs;
  type.remove_suffix(kSuffix.size());
  // A plug-in may replace a gradient operator and not the forward one.
  const OpInfo* forward = FindOperator(type.starts_with(kPluginPrefix) ? Unqualified(type) : type);
  if (forward == nullptr) return inputs;
  const Schema forward_schema = forward->schema();
  std::erase_if(inputs, [&](const Slot& slot) {
    const std::string name = ForwardName(slot.name).value_or(slot.name);
    return !schema.FindSlot(slot.name, false) &&
           (forward_schema.FindSlot(name, false) || forward_schema.FindSlot(name, true));
  });
  return inputs;
}

}  // namespace

bool detail::Register(OpInfo info) {
  Registry& registry = TheRegistry();
  const std::lock_guard lock(registry.mutex);
  OpInfo& entry = registry.EntryFor(info.type, info.built_in);
  if (!entry.type.empty()) return registry.duplicates.insert(info.type).second;
  // In a plug-in, the CUDA kernels may have come first.
  info.cuda = entry.cuda;
  entry = std::move(info);
  return true;
}

bool detail::RegisterKernels(std::string_view type, bool built_in, bool cuda,
                             const Implementation& implementation) {
  Registry& registry = TheRegistry();
  const std::lock_guard lock(registry.mutex);
  if (registry.duplicates.contains(type)) return false;
  OpInfo& entry = registry.EntryFor(type, built_in);
  if (cuda && entry.cuda.create != nullptr) return false;
  (cuda ? entry.cuda : entry.cpu) = implementation;
  if (!cuda) entry.has_kernel = true;
  return true;
}

const OpInfo* FindOperator(std::string_view type) {
  Registry& registry = TheRegistry();
  const std::lock_guard lock(registry.mutex);
  const std::string_view name = Unqualified(type);
  if (type.starts_with(kBuiltInPrefix)) return Registry::Find(registry.built_in, name);
  const OpInfo* custom = Registry::Find(registry.custom, name);
  return custom != nullptr ? custom : Registry::Find(registry.built_in, type);
}

std::string BuiltInType(std::string_view name) { return QualifiedIfShared(kBuiltInPrefix, name); }

std::string UserType(std::string_view name) { return QualifiedIfShared(kPluginPrefix, name); }

std::string_view Unqualified(std::string_view type) {
  for (const std::string_view prefix : {kBuiltInPrefix, kPluginPrefix}) {
    if (type.starts_with(prefix)) return type.substr(prefix.size());
  }
  return type;
}

bool IsBuiltIn(std::string_view type) {
  const OpInfo* info = FindOperator(type);
  return info != nullptr && info->built_in;
}

const OpInfo& OperatorInfo(std::string_view type) {
  const OpInfo* info = FindOperator(type);
  LODFLOW_CHECK(info != nullptr, "there is no operator '{}'{}", type,
                Suggestion(type, OperatorTypes()));
  return *info;
}

Names OperatorTypes() {
  Registry& registry = TheRegistry();
  const std::lock_guard lock(registry.mutex);
  NameSet types;
  for (const Registry::Operators* operators : {&registry.built_in, &registry.custom}) {
    for (const auto& [type, info] : *operators) {
      if (!info.type.empty() && !IsInternal(type)) types.insert(type);
    }
  }
  return {types.begin(), types.end()};
}

std::unique_ptr<Operator> Instantiate(const OpDesc& desc) {
  try {
    std::unique_ptr<Operator> op = OperatorInfo(desc.type).cpu.create(&desc);
    CheckSlotsAreKnown(WithoutSpareInputs(desc, op->schema()), op->schema(), false);
    CheckSlotsAreKnown(desc.outputs, op->schema(), true);
    return op;
  } catch (const Error& error) {
    Fail("{}: {}", desc.Where(), error.what());
  }
}

void LoadPlugin(const std::string& path) {
  LoadLibrary(std::filesystem::absolute(path));
  Registry& registry = TheRegistry();
  const std::lock_guard lock(registry.mutex);
  const NameSet duplicates = std::exchange(registry.duplicates, {});
  LODFLOW_CHECK(duplicates.empty(), "{} defines operators that exist already: {}", path,
                Join(duplicates));
}

}  // namespace lodflow
