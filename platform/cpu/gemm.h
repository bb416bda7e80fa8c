#pragma once

#include "platform/device_context.h"
#include "platform/memory/allocator.h"

namespace lodflow {

/// A GEMM of float32 or float64 on the CPU. The bits of a row of the result depend neither on the
/// other rows nor on the number of threads.
void Gemm(const Product& gemm, Allocator& scratch, int threads);

/// The GEMM's `b`, packed. It is kept in that slot of `weights`, where Buffer::Derived allows.
Buffer PackedWeights(const Product& gemm, int slot, Allocator& scratch, int threads);
/// A single GEMM, with what PackedWeights gave.
void Gemm(const Product& gemm, const Buffer& packed, Allocator& scratch, int threads);

}  // namespace lodflow
