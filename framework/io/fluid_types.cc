#include "framework/io/fluid_types.h"

#include <algorithm>
#include <utility>

#include "framework/registry.h"

namespace lodflow {
namespace {

using enum Attribute::Type;

bool AllFitInt(const std::vector<int64_t>& values) {
  return std::ranges::all_of(values, [](int64_t value) { return std::in_range<int>(value); });
}

// Fluid widens an INT or INTS where it wants 64 bits, but narrows nothing.
Attribute Converted(const Attribute& value, Attribute::Type like) {
  if (value.type == like && (like == kLong || like == kLongs)) return value;
  Attribute result;
  switch (like) {
    case kBoolean:
      return value.As<bool>();
    case kInt:
    case kLong:
      result = value.As<int64_t>();
      result.type = AllFitInt(result.integers) ? kInt : kLong;
      return result;
    case kInts:
    case kLongs:
      result = value.As<std::vector<int64_t>>();
      result.type = AllFitInt(result.integers) ? kInts : kLongs;
      return result;
    case kFloat:
    case kFloat64:
      result = value.As<double>();
      result.type = kFloat;
      return result;
    case kFloats:
    case kFloat64s:
      result = value.As<std::vector<double>>();
      result.type = kFloats;
      return result;
    case kStrings:
      return value.As<Names>();
    default:
      return value;
  }
}

}  // namespace

OpDesc::Attributes InFluidsTypes(const OpDesc& op) {
  OpDesc::Attributes attrs = op.attrs;
  const OpInfo* info = FindOperator(op.type);
  if (info == nullptr || attrs.empty() || op.IsFluids()) return attrs;
  const Schema schema = info->schema();
  for (auto& [name, value] : attrs) {
    const auto spec = std::ranges::find(schema.attrs, name, &Schema::AttrSpec::name);
    if (spec == schema.attrs.end()) continue;
    try {
      if (value.type == kString && name.ends_with("dtype")) value = value.As<DataType>();
      value = Converted(value, spec->fallback.value_or(value).type);
    } catch (const Error&) {
      // The program was never verified. Whoever loads it is told what is wrong with the value.
    }
  }
  return attrs;
}

}  // namespace lodflow
