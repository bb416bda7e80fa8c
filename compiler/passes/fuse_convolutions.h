// Applies an elementwise function of a convolution's result while that is still in the cache:
//
//   a = conv2d(x, w)
//   y = relu(a)            =>      y = @fused_conv2d(x, w, code=...)
//
// It follows the fusion of elementwise operators, so the function may be a group of them.
#pragma once

#include "framework/program.h"

namespace lodflow {

/// For a program that runs on the CPU, with no gradients.
void FuseConvolutions(ProgramDesc& program, const NameSet& kept);

}  // namespace lodflow
