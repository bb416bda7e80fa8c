// Fluid's tensor streams; docs/formats.md has the layout. A reader takes its bytes off the front of
// `stream`, and checks every size against what is left before it allocates.
#pragma once

#include <string>
#include <string_view>

#include "framework/lod_tensor.h"

namespace lodflow {

Tensor ReadTensor(std::string_view& stream);
LoDTensor ReadLoDTensor(std::string_view& stream);

/// These append to `stream`. The tensor may be on any place.
void WriteTensor(const Tensor& tensor, std::string& stream);
void WriteLoDTensor(const LoDTensor& tensor, std::string& stream);

}  // namespace lodflow
