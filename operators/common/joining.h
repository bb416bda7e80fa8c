// Tensors side by side along an axis: what concat, split and their relatives share.
#pragma once

#include <span>

#include "framework/lod_tensor.h"

namespace lodflow {

/// The shape of `joined` with `part` added on `axis`. Throws if they differ on another axis.
Dims JoinedDims(const Dims& joined, const Dims& part, int axis);

/// Fills `whole` from `parts`. Both are seen as matrices of `rows` rows: the product of the sizes
/// before the axis.
void JoinParts(DeviceContext& device, std::span<const Tensor* const> parts, int64_t rows,
               Tensor& whole);

/// The reverse. `shapes` has the shape of each part, and `parts` null for one that is unwanted.
void SplitParts(DeviceContext& device, const Tensor& whole, int64_t rows,
                std::span<const Tensor* const> shapes, std::span<Tensor* const> parts);

}  // namespace lodflow
