// Tensors of many axes, which nested brackets would make hard to read.
#pragma once

#include <string_view>
#include <vector>

#include "tests/support/tensors.h"

namespace lodflow::test {

/// A flat list, in row-major order.
inline LoDTensor Shaped(const Dims& dims, std::string_view list, DataType dtype = kFloat64) {
  return FromDoubles(ToDoubles(Dense(list)), dtype, dims);
}

/// Element i is (37 i mod 101 - 50) / 8: up to 101 different values, which float32 holds exactly.
inline LoDTensor Scrambled(const Dims& dims) {
  std::vector<double> values(dims.Product());
  for (size_t i = 0; i < values.size(); ++i)
    values[i] = static_cast<double>(i * 37 % 101) / 8 - 6.25;
  return FromDoubles(values, kFloat64, dims);
}

}  // namespace lodflow::test
