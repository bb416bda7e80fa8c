// Program slicing, from a program that trains to one that only infers. To fetch y:
//
//   d = dropout(x)
//   y = mul(d, w)                =>      d = dropout(x, is_test=true)
//   loss = mean(y)                       y = mul(d, w)
//   w = sgd(w, w@GRAD, rate)
#pragma once

#include "framework/program.h"

namespace lodflow {

/// The program with `is_test` set on each operator that has that attribute.
ProgramDesc InEvalMode(ProgramDesc program);

/// The forward operators that lead from `feeds`, or from any input, to `fetches`, with `is_test`
/// set. Block 0 keeps all its declarations.
ProgramDesc EvalProgram(ProgramDesc program, const Names& feeds, const Names& fetches);

/// An EvalProgram that stands alone: it has feed and fetch operators, and declares nothing unused.
/// No `feeds` means the inputs that it needs.
ProgramDesc InferenceProgram(const ProgramDesc& program, Names feeds, const Names& fetches);

}  // namespace lodflow
