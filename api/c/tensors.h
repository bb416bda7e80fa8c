// Between C's tensors and lodflow's.
#pragma once

#include <vector>

#include "api/c/lodflow.h"
#include "framework/lod_tensor.h"

namespace lodflow::c {

/// A checked copy, from HostAllocator().
LoDTensor CopyOf(const lodflow_tensor& tensor);

/// The type and shape alone. `name` must outlive the result.
lodflow_tensor Declaration(const std::string& name, DataType dtype, const Dims& dims,
                           int lod_level);

/// Views of some tensors on the host. Showing others reuses its memory.
class Views {
 public:
  /// The names are copied, and the tensors must last until the next call.
  void Show(std::span<const std::string> names, std::span<const LoDTensor> tensors);
  void Clear() { views_.clear(); }
  std::span<const lodflow_tensor> all() const { return views_; }

 private:
  std::vector<std::string> names_;
  std::vector<std::vector<int64_t>> offsets_;
  std::vector<lodflow_tensor> views_;
};

}  // namespace lodflow::c
