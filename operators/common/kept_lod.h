#pragma once

#include "framework/context.h"
#include "framework/program.h"

namespace lodflow {

/// For an operator that drops the LoD in Fluid, even if the rows stay. A program of Fluid's may
/// rely on that, since `sequence_expand`, for one, treats rows and sequences differently. Any other
/// program keeps the LoD.
class KeptLoD {
 public:
  explicit KeptLoD(const OpDesc* desc) : kept_(desc == nullptr || !desc->IsFluids()) {}

  void Share(Context& ctx, InputSlot from, OutputSlot to) const {
    if (kept_) ctx.ShareLoD(from, to);
  }

 private:
  bool kept_;
};

}  // namespace lodflow
