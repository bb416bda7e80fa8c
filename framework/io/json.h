// Batches as JSON; docs/run_program.md has the two forms of a tensor.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "framework/lod_tensor.h"
#include "framework/program.h"

namespace lodflow {

/// Reads an object from names to tensors, taking what it leaves out from `block`'s declarations.
/// If the text has a line feed, an error names its line.
Batch ParseBatch(std::string_view json, const BlockDesc& block);

/// {"key": "ann", "x": [[1, 2], [3, 4]], "close": true}
struct StreamLine {
  std::string key;
  std::string key_as_json;
  bool close = false;
  /// Each as one sequence, but for the inputs that do not come in chunks.
  Batch chunks;
};
/// The chunks of a `dense` model are taken in the shapes that they have. If only a chunk is bad,
/// `line` still gets its key.
void ParseStreamLine(std::string_view json, const BlockDesc& block, bool dense, StreamLine& line);

/// One line, without its end. The tensors are on the host.
std::string ToJson(const Names& names, std::span<const LoDTensor> tensors);

/// A quoted string.
std::string ToJson(std::string_view text);

}  // namespace lodflow
