#pragma once

#include <initializer_list>

#include "framework/context.h"

namespace lodflow {

/// Context::ExpectAligned, for any number of inputs and lists. It skips what has no LoD.
inline void ExpectAllAligned(const Context& ctx, std::initializer_list<InputSlot> slots) {
  // The deepest LoD so far has the levels of all the others.
  InputSlot deepest;
  int levels = 0;
  for (const InputSlot slot : slots) {
    for (int i = 0; i < slot.size; ++i) {
      if (!ctx.Has(slot[i]) || !ctx.Find(slot[i])->Holds<LoDTensor>()) continue;
      ctx.ExpectAligned(slot[i], deepest);
      const int own = ctx.Input<LoDTensor>(slot[i]).NumLevels();
      if (own <= levels) continue;
      deepest = slot[i];
      levels = own;
    }
  }
}

}  // namespace lodflow
