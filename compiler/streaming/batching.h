// Automatic batching, as JAX's vmap does it: a program for one example of fixed shapes becomes one
// for any number of examples. A variable then holds one example after another along axis 0.
//
//   x: [1, 1, 257]                         x: [-1, 1, 257]
//   y = matmul(x, w)             =>        y = matmul(x, w)
//   z = @copy(y)                           z = @batched_copy(y)
//
// No rule lets one example see another. An operator that has no rule runs in a loop, once for each.
#pragma once

#include "framework/program.h"

namespace lodflow {

struct Batching {
  /// The operators that run once for each example.
  Names in_loops;
  /// The bytes of the largest variable, for one example.
  int64_t largest_bytes = 0;
};

/// `batched` are the feeds that have an example each; all fetches will. Throws if a shape is not
/// known or the program branches or loops on such a value.
Batching BatchExamples(ProgramDesc& program, const Names& batched, const Names& fetches);

}  // namespace lodflow
