// The passes that lower the precision of a program. The `kept` variables stay float32.
#pragma once

#include "framework/program.h"

namespace lodflow {

/// For the CPU: dense and recurrent layers round their operands to `type`, int8 or bfloat16.
void QuantizeDynamically(ProgramDesc& program, DataType type, const NameSet& kept);

/// For a GPU: inside a transformer's blocks, values are stored in `type`, which is float16 or
/// bfloat16. The residual stream stays float32.
void UseMixedPrecision(ProgramDesc& program, DataType type, const NameSet& kept,
                       bool differentiated);

/// Makes one operator of each long chain of what that has emitted, which can then be a CUDA graph.
void GroupIntoCudaGraphs(ProgramDesc& program, DataType type, const NameSet& kept);

/// After backward, for a GPU: lets a gru save its gates in 16 bits, and a dense layer its input, if
/// only their gradients read those.
void RoundSavedValues(ProgramDesc& program, const NameSet& kept);

}  // namespace lodflow
