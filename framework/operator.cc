#include "framework/operator.h"
#include "framework/analysis/suggestion.h"

#include <algorithm>

namespace lodflow {
namespace {

// "; is 'dtyep' meant for it?", if the operator was given something of nearly that name.
template <class Given, class NameOf>
std::string Misspelling(std::string_view name, const Given& given, NameOf name_of) {
  Names names;
  std::ranges::transform(given, std::back_inserter(names), name_of);
  const std::string nearest = NearestName(name, names);
  return nearest.empty() ? "" : Format("; is '{}' meant for it?", nearest);
}

// The passes make many operators. Only the one with no OpDesc is asked for its documentation.
std::string DocFor(const OpDesc* desc, std::string_view doc) {
  return std::string(desc == nullptr ? doc : "");
}

constexpr size_t kUsualCount = 6;  // Of slots, and of arguments.

}  // namespace

const Schema::SlotSpec* Schema::FindSlot(std::string_view name, bool is_output) const {
  const auto found = std::ranges::find_if(slots, [&](const SlotSpec& slot) {
    return slot.name == name && slot.is_output == is_output;
  });
  return found != slots.end() ? &*found : nullptr;
}

InputSlot Operator::Input(std::string_view name, std::string_view doc, unsigned flags) {
  const Schema::SlotSpec& slot = DeclareSlot(name, doc, false, flags);
  return {slot.first, slot.size};
}

OutputSlot Operator::Output(std::string_view name, std::string_view doc, unsigned flags) {
  const Schema::SlotSpec& slot = DeclareSlot(name, doc, true, flags);
  return {slot.first, slot.size};
}

InputSlot Operator::OverridingInput(std::string_view name, std::string_view doc,
                                    std::string_view attribute, bool is_list, unsigned flags) {
  const InputSlot input = Input(name, doc, flags | kOptional | kHostValue);
  schema_.slots.back().overrides = attribute;
  schema_.slots.back().overrides_list = is_list;
  return input;
}

OutputSlot Operator::StateOutput(std::string_view name, std::string_view doc, InputSlot input,
                                 unsigned flags) {
  const OutputSlot output = Output(name, doc, flags);
  schema_.slots.back().state_of = input.first;
  return output;
}

OutputSlot Operator::InPlaceOutput(std::string_view name, std::string_view doc, InputSlot input,
                                   unsigned flags) {
  const OutputSlot output = StateOutput(name, doc, input, flags);
  schema_.slots.back().in_place_of = input.first;
  return output;
}

int Operator::Choice(std::string_view name, std::initializer_list<std::string_view> choices,
                     std::string_view doc) {
  const std::string value =
      Attr(name, std::string(*choices.begin()),
           desc_ == nullptr ? Format("{} One of {}.", doc, Join(choices)) : "");
  const auto* found = std::ranges::find(choices, value);
  LODFLOW_CHECK(found != choices.end(), "attribute {} is '{}'; it must be one of {}", name, value,
                Join(choices));
  return static_cast<int>(found - choices.begin());
}

const Schema::SlotSpec& Operator::DeclareSlot(std::string_view name, std::string_view doc,
                                              bool is_output, unsigned flags) {
  const int first = static_cast<int>(arguments_.size());
  schema_.slots.reserve(kUsualCount);
  arguments_.reserve(kUsualCount);
  Schema::SlotSpec slot = {std::string(name), DocFor(desc_, doc), is_output, flags, first, 0};
  if (desc_ != nullptr && !slot.Is(kSummary)) {
    const char* side = is_output ? "output" : "input";
    const Names& names = is_output ? desc_->Output(name) : desc_->Input(name);
    LODFLOW_CHECK(slot.Is(kOptional) || !names.empty(), "{} {} is missing{}", side, name,
                  Misspelling(name, is_output ? desc_->outputs : desc_->inputs, &Slot::name));
    LODFLOW_CHECK(slot.Is(kList) || names.size() <= 1, "{} {} takes one variable, not {}", side,
                  name, names.size());
    for (const std::string& argument : names) {
      const bool empty = argument == kEmptyName;
      const bool tolerated =
          slot.Is(kMayBeUnset | kUnsetIsZero) || (slot.Is(kOptional) && !slot.Is(kList));
      LODFLOW_CHECK(
          !argument.empty() && (!empty || tolerated || (is_output && slot.Is(kOptional | kList))),
          "{} {} names no variable", side, name);
      arguments_.push_back({empty ? "" : argument, static_cast<int>(schema_.slots.size())});
    }
    slot.size = static_cast<int>(names.size());
  }
  return schema_.slots.emplace_back(std::move(slot));
}

const Attribute* Operator::DeclareAttr(std::string_view name, std::string_view doc,
                                       std::optional<Attribute> fallback) {
  const Attribute* found = desc_ != nullptr ? desc_->FindAttr(name) : nullptr;
  LODFLOW_CHECK(desc_ == nullptr || found != nullptr || fallback, "attribute {} is missing{}", name,
                Misspelling(name, desc_->attrs, &OpDesc::Attributes::value_type::first));
  schema_.attrs.push_back({std::string(name), DocFor(desc_, doc), std::move(fallback)});
  return found;
}

}  // namespace lodflow
