#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace lodflow {

/// Where memory lives and work runs. Pinned memory is host memory that a GPU can copy unaided.
struct Place {
  enum class Kind : uint8_t { kCpu, kPinned, kCuda };

  static constexpr Place Cpu() { return {Kind::kCpu, 0}; }
  static constexpr Place Pinned() { return {Kind::kPinned, 0}; }
  static constexpr Place Cuda(int device = 0) { return {Kind::kCuda, device}; }

  /// Reads "cpu", "cuda" or "cuda:N".
  static Place Parse(std::string_view text);

  bool is_host() const { return kind != Kind::kCuda; }
  bool operator==(const Place&) const = default;

  Kind kind = Kind::kCpu;
  int device = 0;
};

std::string ToString(Place place);

}  // namespace lodflow
