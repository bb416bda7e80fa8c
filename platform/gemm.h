#pragma once

#include "platform/allocator.h"
#include "platform/device_context.h"

namespace lodflow {

/// A matrix product on the CPU. The bits of a row of the result depend neither on the other rows
/// nor on the number of threads.
void Gemm(const Product& product, Allocator& scratch, int threads);

}  // namespace lodflow
