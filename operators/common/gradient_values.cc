#include "operators/common/gradient_values.h"

#include <array>

namespace lodflow {

LoDTensor Completed(Context& ctx, const LoDTensor* gradient, const LoDTensor& like) {
  if (ctx.building()) return like;
  Tensor head;
  if (gradient != nullptr && gradient->numel() > 0 && like.numel() > 0) {
    LODFLOW_CHECK(gradient->dtype() == like.dtype() && gradient->dims()[0] <= like.dims()[0] &&
                      gradient->dims() == like.dims().With(0, gradient->dims()[0]),
                  "a gradient of {} does not fit a variable of {}", Describe(*gradient),
                  Describe(like));
    if (gradient->numel() == like.numel()) return {like.lod(), *gradient};
    head = ctx.OnDevice(*gradient);
  }
  Tensor whole(like.dtype(), like.dims());
  std::byte* to = whole.Allocate(ctx.device().allocator());
  const std::array<CopyRange, 2> parts = {
      CopyRange{to, head.has_memory() ? head.raw_data() : nullptr, head.bytes()},
      CopyRange{to + head.bytes(), nullptr, whole.bytes() - head.bytes()}};
  ctx.device().CopyRanges(parts);
  return {like.lod(), std::move(whole)};
}

void Accumulate(Context& ctx, LoDTensor& total, const LoDTensor& term) {
  if (!total.has_memory() || (total.numel() == 0 && term.numel() > 0)) {
    total = term;
    return;
  }
  if (term.numel() == 0) return;
  LODFLOW_CHECK(term.dtype() == total.dtype() && term.dims() == total.dims(), "cannot add {} to {}",
                Describe(term), Describe(total));
  const bool own = total.buffer().use_count() == 1 && total.place() == ctx.place();
  const Tensor a = ctx.OnDevice(total);
  const Tensor b = ctx.OnDevice(term);
  if (own) {
    total.buffer().Invalidate();
  } else {
    total.DropMemory();
  }
  ctx.device().Add(a.dtype(), a.raw_data(), b.raw_data(), total.Allocate(ctx.device().allocator()),
                   a.numel());
}

}  // namespace lodflow
