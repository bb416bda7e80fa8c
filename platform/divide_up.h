#pragma once

#include <cstdint>

namespace lodflow {

constexpr int64_t DivideUp(int64_t size, int64_t step) { return (size + step - 1) / step; }
constexpr int64_t RoundUp(int64_t size, int64_t step) { return DivideUp(size, step) * step; }

}  // namespace lodflow
