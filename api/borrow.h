#pragma once

#include "framework/tensor.h"

namespace lodflow {

/// A tensor over row-major memory that belongs to the caller, who must keep it for as long as the
/// tensor or a view of it lives. A run only reads its feeds, and neither its results nor the
/// model's parameters are views of them.
Tensor Borrow(DataType dtype, const Dims& dims, void* memory, Place place);

}  // namespace lodflow
