#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <type_traits>

#include "platform/error.h"
#include "platform/float16.h"

namespace lodflow {

enum class DataType : uint8_t {
  kBool,
  kUInt8,
  kInt8,
  kInt32,
  kInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
};
inline constexpr int kNumDataTypes = 9;

/// The C++ type of each DataType, in the same order.
#define LODFLOW_ALL_TYPES \
  bool, uint8_t, int8_t, int32_t, int64_t, ::lodflow::float16, ::lodflow::bfloat16, float, double
/// The types that a GEMM takes.
#define LODFLOW_FLOAT_TYPES ::lodflow::float16, ::lodflow::bfloat16, float, double
/// The types that elementwise arithmetic takes.
#define LODFLOW_NUMBER_TYPES int32_t, int64_t, float, double

namespace detail {

template <class T, class First, class... Rest>
constexpr int IndexOf() {
  if constexpr (std::is_same_v<T, First>) {
    return 0;
  } else {
    return 1 + IndexOf<T, Rest...>();
  }
}

template <class... Ts>
inline constexpr uint8_t kSizes[] = {sizeof(Ts)...};

}  // namespace detail

template <class T>
inline constexpr auto kTypeOf = static_cast<DataType>(detail::IndexOf<T, LODFLOW_ALL_TYPES>());

inline int64_t SizeOf(DataType type) {
  return detail::kSizes<LODFLOW_ALL_TYPES>[static_cast<int>(type)];
}
inline bool IsFloat(DataType type) { return type >= DataType::kFloat16; }

/// NumPy's name for the type, and back.
std::string_view ToString(DataType type);
DataType ParseDataType(std::string_view name);

/// The number that stands for the type in program files and `dtype` attributes, and back.
int ToCode(DataType type);
std::optional<DataType> FindDataType(int64_t code);

/// Calls `visit(T{})` for the T among `Ts` that `type` names.
template <class... Ts, class Visit>
void VisitAmong(DataType type, const Visit& visit) {
  const bool found = ((type == kTypeOf<Ts> && (visit(Ts{}), true)) || ...);
  LODFLOW_CHECK(found, "cannot compute in {}; cast it to float32 first", type);
}

template <class Visit>
void VisitType(DataType type, const Visit& visit) {
  VisitAmong<LODFLOW_ALL_TYPES>(type, visit);
}

/// static_cast, for any two element types.
template <class To, class From>
LODFLOW_HOST_DEVICE To Convert(From value) {
  return static_cast<To>(value);  // NOLINT(bugprone-signed-char-misuse)
}

}  // namespace lodflow
