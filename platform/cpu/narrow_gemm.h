// A GEMM of float32 matrices whose operands are first rounded to int8 or bfloat16.
//
// int8 is dynamic quantization. Each column of b gets a scale, and each row of a gets a scale and a
// zero point from its own range. So there is nothing to calibrate, and a row of the result depends
// on no other. A row or a column that is not finite gives NaNs.
#pragma once

#include "platform/cpu/dot_kernels.h"
#include "platform/device_context.h"

namespace lodflow {

/// Up to this k, the sums of int8 cannot overflow.
inline constexpr int64_t kDeepestInt8Gemm = 1 << 16;

/// For a single GEMM that does not transpose `a` or accumulate. With `gelu`, that is applied last.
void NarrowGemm(const DotKernel& kernel, const Product& gemm, bool gelu, Allocator& scratch,
                int threads);

/// The GEMM's `b`, rounded and packed. It is kept in that slot of `weights`, where Buffer::Derived
/// allows.
Buffer NarrowWeights(const DotKernel& kernel, const Product& gemm, int slot, Allocator& scratch,
                     int threads);
/// With what NarrowWeights gave.
void NarrowGemm(const DotKernel& kernel, const Product& gemm, const Buffer& packed,
                Allocator& scratch, int threads);

}  // namespace lodflow
