// Attributes that an input may override, as ScaleTensor does `scale`. Such an input is read on the
// host, and its value is not known while the program is built.
#pragma once

#include <optional>
#include <type_traits>
#include <vector>

#include "framework/context.h"

namespace lodflow {

/// One int64_t or double. It is plain data, so a formula may hold it.
template <class T>
struct Overridable {
  /// With no `fallback`, either the attribute or the input is required.
  Overridable(Operator& op, std::string_view name, std::optional<T> fallback, std::string_view doc,
              std::string_view slot)
      : input(op.OverridingInput(slot, Format("One number, which overrides `{}`.", name), name,
                                 false)),
        value(fallback || input.size > 0 ? op.Attr(name, fallback.value_or(0), doc)
                                         : op.RequiredAttr<T>(name, doc)) {}

  bool overridden() const { return input.size > 0; }
  bool IsKnown(const Context& ctx) const { return !ctx.building() || !ctx.Has(input); }

  /// kUnknown unless IsKnown.
  T Get(const Context& ctx) const {
    if (!ctx.Has(input)) return value;
    std::is_integral_v<T> ? ctx.ExpectIndex(input) : ctx.ExpectScalar(input);
    return ctx.building() ? kUnknown : ctx.HostValue<T>(input);
  }

  /// For a copy that a kernel takes: sets `value`, and returns whether the input gave it.
  bool Resolve(const Context& ctx) {
    value = Get(ctx);
    return ctx.Has(input);
  }

  InputSlot input;
  T value;
};

using Integers = PooledVector<int64_t>;

/// A list of integers, which may also come as one tensor or as a tensor for each.
class OverridableList {
 public:
  /// An operator leaves out the slots that it lacks.
  struct Slots {
    std::string_view whole;
    std::string_view each;
    bool each_wins = false;
  };

  /// If `required`, the attribute must be there unless an input is.
  OverridableList(Operator& op, std::string_view name, std::string_view doc, Slots slots,
                  bool required = false);

  bool overridden() const { return whole_.size > 0 || each_.size > 0; }
  bool IsKnown(const Context& ctx) const { return !ctx.building() || !overridden(); }
  const std::vector<int64_t>& attribute() const { return attribute_; }

  /// Unless IsKnown, only the length is right, and each value is kUnknown.
  Integers Get(const Context& ctx) const;

 private:
  InputSlot whole_;
  InputSlot each_;
  bool each_wins_;
  std::vector<int64_t> attribute_;
};

/// A shape of which only the rank is known.
Dims UnknownDims(int64_t rank);

}  // namespace lodflow
