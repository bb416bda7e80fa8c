// The kernels behind the GPU's DeviceContext, whose methods of the same names describe them.
#pragma once

#include <span>

#include "platform/device_context.h"

namespace lodflow::cuda {

/// Returns any host memory that must last until the copies are done.
Buffer CopyRanges(DeviceContext& device, std::span<const CopyRange> ranges);
void CopyStrided(DeviceContext& device, const StridedCopy& copy);
void Fill(DeviceContext& device, DataType type, void* to, int64_t count, const void* element);
void Add(DeviceContext& device, DataType type, const void* a, const void* b, void* out,
         int64_t count);
void SumAxis(DeviceContext& device, DataType type, const void* in, AxisSplit axis, double scale,
             void* out);
/// MergeRows, or without `merged_ids` AddRows.
void ScatterRows(DeviceContext& device, const RowScatter& scatter, int64_t* merged_ids, void* out);
/// Does a product that would take less time than a call of cuBLAS. Returns whether it is one.
bool MultiplyIfSmall(DeviceContext& device, const Product& product);
/// Applies the bias and the activation of a product to its result.
void FinishProduct(DeviceContext& device, const Product& product);

}  // namespace lodflow::cuda
