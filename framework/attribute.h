#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "platform/data_type.h"

namespace lodflow {

/// A constant of an operator. Files are loose about which kind of number they store, so any kind
/// reads as any other that can hold the value.
struct Attribute {
  /// As in the file format.
  enum class Type : uint8_t {
    kInt,
    kFloat,
    kString,
    kInts,
    kFloats,
    kStrings,
    kBoolean,
    kBooleans,
    kBlock,
    kLong,
    kBlocks,
    kLongs,
    kFloat64s,
    kVar,
    kVars,
    kFloat64,
    kScalar,
    kScalars,
  };

  Attribute() = default;
  // NOLINTBEGIN(google-explicit-constructor): for writing {"axis", 1}.
  Attribute(bool value) : type(Type::kBoolean), integers{value} {}
  Attribute(int value) : integers{value} {}
  Attribute(int64_t value) : type(Type::kLong), integers{value} {}
  /// FLOAT, which is what Fluid reads, unless that would round the value.
  Attribute(double value);
  Attribute(const char* value) : type(Type::kString), strings{value} {}
  Attribute(std::string value) : type(Type::kString), strings{std::move(value)} {}
  Attribute(DataType value) : integers{ToCode(value)} {}
  Attribute(const std::vector<int>& values)
      : type(Type::kInts), integers(values.begin(), values.end()) {}
  Attribute(std::vector<int64_t> values) : type(Type::kLongs), integers(std::move(values)) {}
  Attribute(std::vector<double> values) : type(Type::kFloat64s), reals(std::move(values)) {}
  Attribute(std::vector<std::string> values) : type(Type::kStrings), strings(std::move(values)) {}
  // NOLINTEND(google-explicit-constructor)
  static Attribute Block(int index);

  /// T is bool, int, int64_t, double, std::string, DataType, or a std::vector of int64_t, double or
  /// std::string.
  template <class T>
  T As() const;

  bool IsList() const;
  bool operator==(const Attribute&) const = default;

  // One of the three lists holds the value or values.
  Type type = Type::kInt;
  std::vector<int64_t> integers;
  std::vector<double> reals;
  std::vector<std::string> strings;
  /// For SCALAR and SCALARS, whose items have types of their own: the attribute as it was stored.
  std::string stored;
};

std::string ToString(const Attribute& attribute);

}  // namespace lodflow
