// Constant folding, for feeds of fixed shapes. With x of the shape [2, 6]:
//
//   s = shape(x)
//   n = slice(s, starts=[0], ends=[1])
//   t = concat(n, [-1, 3])                     =>      y = reshape(x, shape=[2, -1, 3])
//   y = reshape(x, Shape=t)
//
// A branch whose condition is constant is inlined or dropped. The bodies of other branches and of
// loops stay as they are. Parameters are no constants, since they may change.
#pragma once

#include "framework/lod_tensor.h"
#include "framework/program.h"

namespace lodflow {

/// A tensor of `feeds` gives the feed's shape, and also its values if it has memory.
void FoldConstants(ProgramDesc& program, const Batch& feeds, const NameSet& kept);

/// The inputs of one integer that decide, with nothing but shapes and constants, whether a branch
/// of block 0 runs.
NameSet DecidingInputs(const ProgramDesc& program);

}  // namespace lodflow
