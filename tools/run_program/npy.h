// One array in NumPy's .npy format.
#pragma once

#include <string>
#include <string_view>

#include "framework/tensor.h"

namespace lodflow {

/// Takes any byte order, axis order and type of number. Throws if a value does not fit `dtype`.
Tensor ParseNpy(std::string_view bytes, DataType dtype);

/// The tensor is on the host. NumPy has no bfloat16, so that becomes float32.
std::string ToNpy(const Tensor& tensor);

}  // namespace lodflow
