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

/// One line, without its end. The tensors are on the host.
std::string ToJson(const Names& names, std::span<const LoDTensor> tensors);

/// A quoted string.
std::string ToJson(std::string_view text);

}  // namespace lodflow
