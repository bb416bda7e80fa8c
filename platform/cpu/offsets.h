#pragma once

#include <cstdint>
#include <span>

namespace lodflow::simd {

/// The longest step from an offset to the next, or 0 if there is none. It is -1 if an offset is
/// negative, or less than the one before.
int64_t LongestStep(std::span<const int64_t> offsets);

}  // namespace lodflow::simd
