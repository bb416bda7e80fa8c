#pragma once

#include <algorithm>

#include "framework/context.h"

namespace lodflow {

/// Checks that an input has a row for each step of a loop over `lod`. It may have lost its own LoD.
inline void ExpectSteps(const Context& ctx, InputSlot x, const LoD& lod) {
  if (ctx.building()) return;
  const auto& in = ctx.Input<LoDTensor>(x);
  LODFLOW_CHECK(in.lod().empty()
                    ? in.dims()[0] == lod.NumRows()
                    : in.lod() == lod || std::ranges::equal(in.lod().last(), lod.last()),
                "{} has the LoD {}, but the rank table was made from {}; all step inputs must "
                "have the same LoD",
                ctx.Name(x), in.lod(), lod);
}

}  // namespace lodflow
