#include "onnx/export/call.h"

#include <algorithm>

#include "framework/paddle2.h"
#include "onnx/export/ragged.h"
#include "onnx/export/translator.h"

namespace lodflow::onnx::exporting {
namespace {

// A file may store a default as another kind of number, and a real one in float32.
bool IsSameValue(const Attribute& a, const Attribute& b) {
  const auto numbers = [](const Attribute& attribute) {
    std::vector<double> all(attribute.integers.begin(), attribute.integers.end());
    for (const double real : attribute.reals) all.push_back(static_cast<float>(real));
    return all;
  };
  return a.strings == b.strings && numbers(a) == numbers(b);
}

}  // namespace

Call::Call(Translator& translator, int block, const OpDesc& desc, std::string_view counterpart)
    : translator_(translator),
      block_(block),
      desc_(desc),
      counterpart_(counterpart),
      instance_(Instantiate(desc)) {
  for (int i = 0; i < std::ssize(instance_->arguments()); ++i) {
    const std::string& name = instance_->arguments()[i].name;
    const Schema::SlotSpec& slot = instance_->SlotOf(i);
    if (!slot.is_output && !name.empty()) inputs_[slot.name].push_back(translator.Find(name));
  }
}

const Value& Call::In(std::string_view slot) {
  LODFLOW_CHECK(Has(slot), "without the input {}", slot);
  asked_.emplace(slot);
  return inputs_.find(slot)->second[0];
}

std::vector<Value> Call::All(std::string_view slot) {
  asked_.emplace(slot);
  return Has(slot) ? inputs_.find(slot)->second : std::vector<Value>();
}

const Value& Call::Ragged(std::string_view slot) {
  LODFLOW_CHECK(In(slot).has_sequences(), "on '{}', which is not declared as sequences",
                desc_.Input(slot)[0]);
  return In(slot);
}

bool Call::MeansScalar(std::string_view slot) {
  return std::ranges::count(Texts(kScalarInputs), slot) > 0 && MayEqual(In(slot).dims, {1});
}

Wire Call::IfAny(std::string_view slot) { return Has(slot) ? In(slot).name : ""; }

bool Call::Flag(std::string_view name) { return AttrOf<bool>(desc_, *asked_.emplace(name).first); }

int64_t Call::Int(std::string_view name) {
  return AttrOf<int64_t>(desc_, *asked_.emplace(name).first);
}

double Call::Real(std::string_view name) {
  return AttrOf<double>(desc_, *asked_.emplace(name).first);
}

std::string Call::Text(std::string_view name) {
  return AttrOf<std::string>(desc_, *asked_.emplace(name).first);
}

Integers Call::Ints(std::string_view name) {
  return AttrOf<Integers>(desc_, *asked_.emplace(name).first);
}

Names Call::Texts(std::string_view name) {
  return AttrOf<Names>(desc_, *asked_.emplace(name).first);
}

const Schema::SlotSpec* Call::OverrideOf(std::string_view name) const {
  for (const Schema::SlotSpec& slot : instance_->schema().slots) {
    if (slot.overrides == name && Has(slot.name)) return &slot;
  }
  return nullptr;
}

Wire Call::Number(std::string_view name, DataType dtype) {
  Emitter& g = translator_.emitter();
  const Schema::SlotSpec* slot = OverrideOf(name);
  if (slot == nullptr) return g.Number(dtype, Real(name));
  Ignore({name});
  return g.Cast(g("Squeeze", {In(slot->name)}), dtype);
}

Wire Call::List(std::string_view name) {
  Emitter& g = translator_.emitter();
  const Schema::SlotSpec* slot = OverrideOf(name);
  if (slot == nullptr) return g.List(Ints(name));
  Ignore({name});
  Names parts;
  for (const Value& part : All(slot->name)) parts.push_back(AsVector(g, part));
  return g.Concat(parts, 0);
}

void Call::Ignore(std::initializer_list<std::string_view> names) {
  for (const std::string_view name : names) asked_.emplace(name);
}

bool Call::Wants(std::string_view slot) const {
  return std::ranges::any_of(desc_.Output(slot),
                             [&](const std::string& name) { return translator_.IsRead(name); });
}

Value Call::Result(std::string_view slot) const {
  return translator_.Describe(block_, desc_.Output(slot).at(0));
}

Sequences Call::FirstSequences() const {
  for (const Schema::SlotSpec& slot : instance_->schema().slots) {
    if (slot.is_output || !Has(slot.name)) continue;
    for (const Value& input : inputs_.at(slot.name)) {
      if (input.has_sequences()) return input.sequences;
    }
  }
  return {};
}

void Call::Set(std::string_view slot, WireView value, const Sequences& sequences) {
  SetAll(slot, {Wire(value)}, sequences);
}

void Call::SetAll(std::string_view slot, const Names& values, const Sequences& sequences) {
  set_.emplace(slot);
  const Names& names = desc_.Output(slot);
  for (size_t i = 0; i < names.size(); ++i) {
    if (names[i] == kEmptyName) continue;
    translator_.Define(block_, names[i], values.at(i),
                       sequences.lengths.empty() ? FirstSequences() : sequences);
  }
}

void Call::SetAtLeast1D(std::string_view slot, WireView value) {
  if (!Wants(slot)) return;
  Set(slot, Result(slot).dims == Dims{1} ? translator_.emitter().Reshape(value, {1}) : value);
}

void Call::CheckNothingIsLeft() const {
  Names left;
  for (const Schema::SlotSpec& slot : instance_->schema().slots) {
    if (slot.is_output && Wants(slot.name) && !set_.contains(slot.name))
      left.push_back("the output " + slot.name);
    if (!slot.is_output && Has(slot.name) && !asked_.contains(slot.name))
      left.push_back("the input " + slot.name);
  }
  for (const Schema::AttrSpec& attr : instance_->schema().attrs) {
    const Attribute* given = desc_.FindAttr(attr.name);
    if (given == nullptr || asked_.contains(attr.name)) continue;
    if (!attr.fallback || !IsSameValue(*given, *attr.fallback))
      left.push_back(Format("{} = {}", attr.name, *given));
  }
  LODFLOW_CHECK(left.empty(), "with {}", Join(left, " and "));
}

}  // namespace lodflow::onnx::exporting
