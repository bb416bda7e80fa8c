// Makes one operator of those that only rearrange small tensors of known shapes:
//
//   a = slice(x, ...)
//   b = pad(a, ...)            =>      c = @copy(x, blocks=...)
//   c = transpose(b, ...)              y = relu(c)
//   y = relu(c)
//
// The pass numbers the elements of x, and runs those operators on the numbers. That tells where
// each element of c comes from, whatever the operators are. A value is written only where an
// operator of another kind reads it, and is a view if it is one run of its source.
#pragma once

#include "framework/program.h"

namespace lodflow {

/// For a program with no gradients, which runs on the CPU or is to be `batched`. Only fused copies
/// can be batched, so larger tensors then count as small.
void FuseCopies(ProgramDesc& program, const NameSet& kept, bool batched = false);

}  // namespace lodflow
