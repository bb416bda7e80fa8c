#pragma once

#include "framework/lod.h"

namespace lodflow {

/// One level of `count` sequences.
inline LoD EqualLengths(int64_t count, int64_t length) {
  LoDBuilder lod(1);
  for (int64_t i = 0; i < count; ++i) lod.AddLength(0, length);
  return lod.Build();
}

}  // namespace lodflow
