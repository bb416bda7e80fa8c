// Little-endian fields. A reader takes its bytes off the front of `stream`.
#pragma once

#include <bit>
#include <cstring>
#include <string>
#include <string_view>

#include "platform/error.h"

namespace lodflow {

static_assert(std::endian::native == std::endian::little);

inline void CheckEnoughAreLeft(uint64_t bytes, uint64_t left) {
  LODFLOW_CHECK(bytes <= left, "it is cut short: {} more bytes are needed, and {} are left",
                std::to_string(bytes), left);
}

inline std::string_view Take(std::string_view& stream, uint64_t bytes) {
  CheckEnoughAreLeft(bytes, stream.size());
  const std::string_view taken = stream.substr(0, bytes);
  stream.remove_prefix(bytes);
  return taken;
}

template <class T>
T Take(std::string_view& stream) {
  T value;
  std::memcpy(&value, Take(stream, sizeof value).data(), sizeof value);
  return value;
}

inline void Put(const void* data, size_t bytes, std::string& stream) {
  stream.append(static_cast<const char*>(data), bytes);
}

template <class T>
void Put(T value, std::string& stream) {
  Put(&value, sizeof value, stream);
}

}  // namespace lodflow
