// Horizontal fusion. Two independent operators of one type become one, a *pair*, which runs both at
// once. What depends on the first moves behind the pair:
//
//   p = gru(x, u)                v = relu(x)
//   e = exp(p)           =>      p, q = gru_pair(x, u, v, w)
//   v = relu(x)                  e = exp(p)
//   q = gru(v, w)
#pragma once

#include "framework/program.h"

namespace lodflow {

/// Joins two operators of block 0 that do not depend on each other into one `<type>_pair`, where
/// that exists. This is how the two directions of a recurrent layer run side by side. The second
/// one's slots and attributes get the suffix "@2". Names must be unique.
void PairOperators(ProgramDesc& program, const Names& fetches);

/// Does the same for two adjacent GEMMs of one input, such as the input projections of such a
/// layer. On a GPU, small ones can then be one launch.
void PairGemms(ProgramDesc& program, const Names& fetches);

}  // namespace lodflow
