// Fluid's tensor streams; docs/formats.md has the layout. A reader takes its bytes off the front of
// the stream, and checks every size against what is left before it allocates.
#pragma once

#include <string>
#include <string_view>

#include "framework/io/byte_source.h"
#include "framework/io/writing.h"
#include "framework/lod_tensor.h"

namespace lodflow {

LoDTensor ReadLoDTensor(ByteSource& source);
LoDTensor ReadLoDTensor(std::string_view& stream);

/// The tensor may be on any place. From a GPU, it comes a piece at a time.
void WriteLoDTensor(const LoDTensor& tensor, const ByteSink& write);
/// Appends to `stream`.
void WriteLoDTensor(const LoDTensor& tensor, std::string& stream);

}  // namespace lodflow
