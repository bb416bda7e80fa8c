// Every failure is a lodflow::Error, and a check costs one line:
//
//   LODFLOW_CHECK(x.dims() == y.dims(), "cannot add {} to {}", x.dims(), y.dims());
//
// Messages use fmt's syntax. Any value with a ToString overload can be an argument.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <variant>

namespace lodflow {

class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

namespace detail {

// fmt's own headers stay out of this one: they are slow to compile, and nvcc rejects some versions.
using FormatArgument = std::variant<bool, int64_t, float, double, std::string>;
std::string FormatList(std::string_view format, std::initializer_list<FormatArgument> arguments);

template <class T>
FormatArgument Printable(const T& value) {
  if constexpr (std::is_same_v<T, bool> || std::is_floating_point_v<T>) {
    return value;
  } else if constexpr (std::is_integral_v<T>) {
    return static_cast<int64_t>(value);
  } else if constexpr (std::is_constructible_v<std::string, const T&>) {
    return std::string(value);
  } else {
    return std::string(ToString(value));
  }
}

}  // namespace detail

template <class... Args>
std::string Format(std::string_view format, const Args&... arguments) {
  return detail::FormatList(format, {detail::Printable(arguments)...});
}

/// The items, printed and separated.
template <class Range>
std::string Join(const Range& items, std::string_view separator = ", ") {
  std::string text;
  std::string_view before;
  for (const auto& item : items) {
    text += Format("{}{}", before, item);
    before = separator;
  }
  return text;
}

template <class... Args>
[[noreturn, gnu::cold, gnu::noinline]] void Fail(std::string_view format,
                                                 const Args&... arguments) {
  throw Error(Format(format, arguments...));
}

/// Calls `work`, and puts `where`, if any, in front of the message of any Error it throws.
template <class Work>
decltype(auto) Within(std::string_view where, const Work& work) {
  try {
    return work();
  } catch (const Error& error) {
    if (where.empty()) throw;
    Fail("{}: {}", where, error.what());
  }
}

/// Reports something that is legal but probably a mistake, on standard error.
void Warn(const std::string& message);

}  // namespace lodflow

/// The arguments of the message are evaluated only on failure.
#define LODFLOW_CHECK(condition, ...) \
  (__builtin_expect(static_cast<bool>(condition), 1) ? void() : ::lodflow::Fail(__VA_ARGS__))
