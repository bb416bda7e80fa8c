// Batches as NumPy's .npz archives: `x` holds the rows, and `x.lod0`, `x.lod1` the offsets.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "framework/io/files.h"
#include "framework/lod_tensor.h"
#include "framework/program.h"

namespace lodflow {

/// Arrays are converted to the types that `block` declares.
Batch ParseNpz(std::string_view archive, const BlockDesc& block);

/// Joins the results of any number of batches into those of one.
class NpzWriter {
 public:
  explicit NpzWriter(Names names) : names_(std::move(names)), results_(names_.size()) {}

  /// The tensors are on the host, in the order of the names.
  void Add(std::span<const LoDTensor> tensors);
  void Write(const Path& path) const;

 private:
  Names names_;
  std::vector<std::vector<LoDTensor>> results_;
};

}  // namespace lodflow
