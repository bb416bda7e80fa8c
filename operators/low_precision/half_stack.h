#pragma once

#include <map>
#include <memory>
#include <span>
#include <vector>

#include "framework/lod_tensor.h"
#include "operators/low_precision/half_step.h"
#include "platform/cuda/kernel_chain.h"
#include "platform/support/fork.h"

namespace lodflow {

/// A chain of 16-bit operators, with one float32 batch as its result.
///
/// The kernels of a small batch take less time than their launches, so they go as one CUDA graph.
/// A graph has fixed sizes and addresses. It therefore works in memory of its own, on a few more
/// rows and sequences than there are: the rows are never read back, and the sequences are empty.
struct HalfStack {
  using Tensors = std::span<const Tensor* const>;
  struct Graphs;

  /// Only on a GPU. Any thread may call it.
  void Run(cuda::KernelChain& chain, const LoD& lod, Tensors inputs, Tensors parameters,
           std::byte* result) const;

  DataType type;
  std::vector<HalfStep> steps;
  /// The first slots are the inputs', with 0 for one that is no batch. The last is the result's.
  std::vector<int64_t> row_bytes;

  mutable Mutex mutex;
  mutable std::map<const DeviceContext*, std::shared_ptr<Graphs>> graphs;
};

}  // namespace lodflow
