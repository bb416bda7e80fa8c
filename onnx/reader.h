#pragma once

#include <optional>
#include <string>

#include "framework/io/files.h"
#include "onnx/graph.h"

namespace lodflow::onnx {

/// By the file's name, or else by its first bytes.
bool IsOnnxFile(const Path& path);

/// `file` is where the bytes came from, if anywhere, and so where any external data is. What the
/// model has that lodflow cannot hold, such as a tensor of strings, is left unset and added to
/// `lacks`.
ModelFile ParseModel(std::string bytes, const std::optional<Path>& file, NameSet& lacks);

/// The files that a model's tensors lie in. This reads the whole model.
std::set<Path> ExternalDataOf(const Path& file);

}  // namespace lodflow::onnx
