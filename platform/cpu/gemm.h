#pragma once

#include "platform/device_context.h"
#include "platform/memory/allocator.h"

namespace lodflow {

/// A matrix product on the CPU. The bits of a row of the result depend neither on the other rows
/// nor on the number of threads.
void Gemm(const Product& product, Allocator& scratch, int threads);

/// The product's `b`, packed. It is kept in that slot of `weights`, where Buffer::Derived allows.
Buffer PackedWeights(const Product& product, int slot, Allocator& scratch, int threads);
/// A single product, with what PackedWeights gave.
void Gemm(const Product& product, const Buffer& packed, Allocator& scratch, int threads);

}  // namespace lodflow
