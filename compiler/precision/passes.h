// The passes that lower the precision of a program that is not differentiated. The `kept` variables
// stay float32.
#pragma once

#include "framework/program.h"

namespace lodflow {

/// For the CPU: dense layers round their operands to `type`, which is int8 or bfloat16.
void NarrowDenseLayers(ProgramDesc& program, DataType type, const NameSet& kept);

/// For a GPU: inside a transformer's blocks, values are stored in `type`, which is float16 or
/// bfloat16. The residual stream stays float32.
void HalveTransformers(ProgramDesc& program, DataType type, const NameSet& kept);

/// Makes one operator of each long chain of what that has emitted, which can then be a CUDA graph.
void StackHalfOperators(ProgramDesc& program, DataType type, const NameSet& kept);

}  // namespace lodflow
