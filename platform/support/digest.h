#pragma once

#include <string>
#include <string_view>

#include "platform/error.h"

namespace lodflow {

/// The 64-bit FNV-1a hash, as 16 hexadecimal digits. It shows damage, but not forgery.
inline std::string Digest(std::string_view bytes) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const unsigned char byte : bytes) hash = (hash ^ byte) * 0x100000001b3;
  return Format("{:08x}{:08x}", hash >> 32, hash & 0xffffffff);
}

}  // namespace lodflow
