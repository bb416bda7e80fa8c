#include "framework/attribute.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace lodflow {
namespace {

template <class T>
T Single(const std::vector<T>& values, const Attribute& attribute) {
  LODFLOW_CHECK(values.size() == 1, "expected one value, not {}", attribute);
  return values[0];
}

}  // namespace

Attribute::Attribute(double value)
    : type(static_cast<float>(value) == value ? Type::kFloat : Type::kFloat64), reals{value} {}

Attribute Attribute::Block(int index) {
  Attribute attribute(index);
  attribute.type = Type::kBlock;
  return attribute;
}

bool Attribute::IsList() const {
  using enum Type;
  constexpr Type kLists[] = {kInts,  kFloats,   kStrings, kBooleans, kBlocks,
                             kLongs, kFloat64s, kVars,    kScalars};
  return std::ranges::count(kLists, type) != 0;
}

template <>
std::vector<double> Attribute::As() const {
  LODFLOW_CHECK(type != Type::kVar && type != Type::kVars,
                "it is the value of the variable {}, but lodflow needs a constant here", *this);
  LODFLOW_CHECK(strings.empty(), "expected a number, not {}", *this);
  return reals.empty() ? std::vector<double>(integers.begin(), integers.end()) : reals;
}

template <>
std::vector<int64_t> Attribute::As() const {
  if (!integers.empty()) return integers;
  std::vector<int64_t> whole;
  for (const double real : As<std::vector<double>>()) {
    LODFLOW_CHECK(std::trunc(real) == real && std::abs(real) < 0x1p63,
                  "expected a whole number, not {}", *this);
    whole.push_back(static_cast<int64_t>(real));
  }
  return whole;
}

template <>
std::vector<std::string> Attribute::As() const {
  LODFLOW_CHECK(integers.empty() && reals.empty(), "expected text, not {}", *this);
  LODFLOW_CHECK(type != Type::kVar && type != Type::kVars, "expected text, not a variable");
  return strings;
}

template <>
double Attribute::As() const {
  return Single(As<std::vector<double>>(), *this);
}

template <>
int64_t Attribute::As() const {
  return Single(As<std::vector<int64_t>>(), *this);
}

template <>
std::string Attribute::As() const {
  return Single(As<std::vector<std::string>>(), *this);
}

template <>
bool Attribute::As() const {
  return As<int64_t>() != 0;
}

template <>
int Attribute::As() const {
  const auto value = As<int64_t>();
  LODFLOW_CHECK(std::in_range<int>(value), "{} is out of range", value);
  return static_cast<int>(value);
}

template <>
DataType Attribute::As() const {
  if (type == Type::kString) return ParseDataType(As<std::string>());
  const std::optional<DataType> found = FindDataType(As<int64_t>());
  LODFLOW_CHECK(found, "{} is not the code of a supported element type", *this);
  return *found;
}

std::string ToString(const Attribute& attribute) {
  using enum Attribute::Type;
  const Attribute::Type type = attribute.type;
  std::vector<std::string> items;
  for (const int64_t value : attribute.integers) {
    const bool boolean = type == kBoolean || type == kBooleans;
    items.push_back(boolean ? Format("{}", value != 0) : Format("{}", value));
  }
  for (const double value : attribute.reals) {
    const bool narrow = type == kFloat || type == kFloats;
    items.push_back(narrow ? Format("{}", static_cast<float>(value)) : Format("{}", value));
  }
  for (const std::string& value : attribute.strings) items.push_back(Format("\"{}\"", value));
  return attribute.IsList() ? Format("[{}]", Join(items)) : Join(items);
}

}  // namespace lodflow
