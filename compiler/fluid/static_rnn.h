#pragma once

#include "framework/program.h"

namespace lodflow {

/// Turns each `recurrent` of a verified program into a `while` over arrays, and each
/// `recurrent_grad` into its `while_grad`:
///
///   xs = unstack_to_arrays(x); carried = initial; t = 0
///   while (t < steps) { x = xs[t]; ex_state = carried; ...; ys[t] = y; carried = state; ++t }
///   y = stack(ys)
///
/// Inside the block, `x` and `y` are the block's own variables, which hide the outer ones.
void LowerStaticRnns(ProgramDesc& program);

}  // namespace lodflow
