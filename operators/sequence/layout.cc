#include "operators/sequence/layout.h"

#include <algorithm>

#include "platform/cpu/offsets.h"

namespace lodflow {

int64_t LongestSequence(const LoD& lod) { return simd::LongestStep(lod.last()); }

SequenceLayout::SequenceLayout(Context& ctx, InputSlot data, InputSlot lengths, bool time_major)
    : padded_(ctx.Has(lengths)) {
  if (!padded_) {
    lod_ = ctx.LoDOf(data);
    count_ = ctx.AtRunTime(SequencesOf(lod_).count);
    return;
  }
  const Dims& dims = ctx.DimsOf(data);
  LODFLOW_CHECK(dims.rank() >= 2, "{} is padded, so it needs an axis of sequences and one of steps",
                ctx.Name(data));
  count_ = dims[time_major ? 1 : 0];
  pitch_ = dims[time_major ? 0 : 1];
  ExpectOneForEach(ctx, lengths, count_);
  LoDBuilder lod(1);
  if (!ctx.building()) {
    for (const int64_t length : ctx.HostValues(lengths)) {
      LODFLOW_CHECK(length >= 0 && length <= pitch_, "{} holds the length {}, but {} has {} steps",
                    ctx.Name(lengths), length, ctx.Name(data), pitch_);
      lod.AddLength(0, length);
    }
  }
  lod_ = lod.Build();
}

void ExpectColumn(Context& ctx, InputSlot slot) {
  const Dims& dims = ctx.DimsOf(slot);
  LODFLOW_CHECK(MayEqual(dims.Product(1, dims.rank()), 1),
                "{} has the shape {}, but must have one column", ctx.Name(slot), dims);
}

void ExpectIntegers(Context& ctx, InputSlot slot) {
  const DataType type = ctx.TypeOf(slot);
  LODFLOW_CHECK(type == DataType::kInt32 || type == DataType::kInt64,
                "{} is {}, but must be int32 or int64", ctx.Name(slot), type);
}

void ExpectOneForEach(Context& ctx, InputSlot slot, int64_t count) {
  ExpectIntegers(ctx, slot);
  const int64_t values = ctx.DimsOf(slot).Product();
  LODFLOW_CHECK(MayEqual(values, count), "{} has {} values, but there are {} sequences",
                ctx.Name(slot), values, count);
}

void ExpectTokens(Context& ctx, InputSlot slot, const SequenceLayout& layout) {
  ExpectIntegers(ctx, slot);
  const Dims& dims = ctx.DimsOf(slot);
  LODFLOW_CHECK(MayEqual(dims.Product(layout.padded() ? 2 : 1, dims.rank()), 1),
                "{} has the shape {}, but must have one value for each step", ctx.Name(slot), dims);
}

void ExpectSameLengths(Context& ctx, InputSlot slot, InputSlot like) {
  ctx.ExpectAligned(slot, like);
  LODFLOW_CHECK(std::ranges::equal(ctx.LoDOf(slot).last(), ctx.LoDOf(like).last()),
                "{} has the LoD {}, but {} has {}", ctx.Name(slot), ctx.LoDOf(slot), ctx.Name(like),
                ctx.LoDOf(like));
}

}  // namespace lodflow
