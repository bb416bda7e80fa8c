#pragma once

#include <map>
#include <memory>
#include <span>
#include <vector>

#include "framework/lod_tensor.h"
#include "operators/low_precision/half_step.h"
#include "platform/support/fork.h"

namespace lodflow {

/// A chain of the operators of half_operators.cu, from one float32 batch to another.
///
/// The kernels of a small batch take less time than their launches, so they go as one CUDA graph.
/// A graph has fixed sizes and addresses. It therefore works in memory of its own, on a few more
/// rows and sequences than there are: the rows are never read back, and the sequences are empty.
struct HalfStack {
  struct Graphs;

  /// Only on a GPU. Any thread may call it.
  void Run(DeviceContext& device, const LoDTensor& x, std::span<const Tensor* const> parameters,
           std::byte* result) const;

  DataType type;
  std::vector<HalfStep> steps;
  /// The first slot is the input's, and the last the result's.
  std::vector<int64_t> row_bytes;

  mutable Mutex mutex;
  mutable std::map<const DeviceContext*, std::shared_ptr<Graphs>> graphs;
};

}  // namespace lodflow
