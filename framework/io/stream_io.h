// The saved state of a live stream; docs/formats.md has the layout.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "framework/tensor.h"

namespace lodflow {

/// `layout` has a line that describes each tensor. Those may be on any place, or have no memory.
std::string SerializeStream(std::string_view layout, std::span<const Tensor> state);

/// Throws unless the bytes are whole, and were saved with this layout.
std::vector<Tensor> ParseStream(std::string_view bytes, std::string_view layout, size_t tensors);

}  // namespace lodflow
