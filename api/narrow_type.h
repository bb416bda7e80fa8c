#pragma once

#include <optional>

#include "framework/options.h"

namespace lodflow {

/// CompileRequest::narrow_type for a model, as far as its device has instructions for the type.
std::optional<DataType> NarrowTypeFor(const Options& options);

}  // namespace lodflow
