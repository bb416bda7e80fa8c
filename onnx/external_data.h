#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>

#include "framework/io/files.h"
#include "framework/tensor.h"

namespace lodflow::onnx {

/// The files beside a model that hold its large tensors.
class ExternalData {
 public:
  /// `model` is the model's own file. Without one, there can be no external data.
  explicit ExternalData(std::optional<Path> model) : model_(std::move(model)) {}

  /// Fills a tensor that has its shape. `keys` are ONNX's: location, offset, length and checksum.
  void Read(const std::map<std::string, std::string>& keys, Tensor& tensor);
  /// Those that have been read.
  std::set<Path> files() const;

 private:
  Path Resolve(const std::string& location) const;

  std::optional<Path> model_;
  std::map<Path, int64_t> taken_;  // Bytes, from each file.
};

}  // namespace lodflow::onnx
