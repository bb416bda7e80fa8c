#include <algorithm>
#include <numeric>

#include "framework/registry.h"
#include "operators/sequence/layout.h"
#include "platform/cpu/threads.h"

namespace lodflow {
namespace {

// Levenshtein's table, one row at a time. `row` has room for one more value than `b`.
int64_t Distance(std::span<const int64_t> a, std::span<const int64_t> b, int64_t* row) {
  std::iota(row, row + b.size() + 1, 0);
  for (const int64_t token : a) {
    int64_t diagonal = row[0]++;
    for (size_t j = 0; j < b.size(); ++j) {
      const int64_t substituted = diagonal + (token == b[j] ? 0 : 1);
      diagonal = row[j + 1];
      row[j + 1] = std::min({substituted, diagonal + 1, row[j] + 1});
    }
  }
  return row[b.size()];
}

struct EditDistance : Operator {
  using Operator::Operator;
  InputSlot hyps = Input("Hyps", "N sequences of integers: one column, or padded.", kHostValue);
  InputSlot refs = Input("Refs", "N sequences to compare them with.", kHostValue);
  InputSlot hyps_length =
      Input("HypsLength", "N lengths, if Hyps is padded.", kOptional | kHostValue);
  InputSlot refs_length =
      Input("RefsLength", "N lengths, if Refs is padded.", kOptional | kHostValue);
  OutputSlot out = Output("Out", "float32 [N, 1]: the distances.");
  OutputSlot sequence_num = Output("SequenceNum", "The int64 scalar N.", kOptional);
  bool normalized = Attr("normalized", false, "Divides by the reference's length.");

  bool RunsOnHost() const override { return true; }

  void InferShape(Context& ctx) const override {
    const SequenceLayout a(ctx, hyps, hyps_length);
    const SequenceLayout b(ctx, refs, refs_length);
    ExpectTokens(ctx, hyps, a);
    ExpectTokens(ctx, refs, b);
    LODFLOW_CHECK(MayEqual(a.count(), b.count()), "{} has {} sequences, but {} has {}",
                  ctx.Name(hyps), a.count(), ctx.Name(refs), b.count());
    for (int64_t i = 0; normalized && !ctx.building() && i < b.count(); ++i) {
      LODFLOW_CHECK(b.OnHost().Length(i) > 0,
                    "sequence {} of {} is empty, so its distance cannot be normalized", i,
                    ctx.Name(refs));
    }
    ctx.SetShape(out, DataType::kFloat32, {a.count(), 1});
    ctx.SetShape(sequence_num, DataType::kInt64, {1});
  }

  void Compute(Context& ctx) const {
    const SequenceLayout hyp_layout(ctx, hyps, hyps_length);
    const SequenceLayout ref_layout(ctx, refs, refs_length);
    const Sequences a = hyp_layout.OnHost();
    const Sequences b = ref_layout.OnHost();
    if (ctx.Wants(sequence_num)) *ctx.Write<int64_t>(sequence_num) = a.count;
    if (!ctx.Wants(out)) return;
    const PooledVector<int64_t> hyp_tokens = ctx.HostValues(hyps);
    const PooledVector<int64_t> ref_tokens = ctx.HostValues(refs);
    PooledVector<int64_t> rows(b.offsets[b.count] + b.count);
    auto* result = ctx.Write<float>(out);
    const int64_t cost = a.offsets[a.count] / (a.count + 1) * b.offsets[b.count] / (b.count + 1);
    ParallelFor(ctx.device().threads, a.count, 4 * cost, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const int64_t distance = Distance(std::span(hyp_tokens).subspan(a.First(i), a.Length(i)),
                                          std::span(ref_tokens).subspan(b.First(i), b.Length(i)),
                                          &rows[b.offsets[i] + i]);
        result[i] = static_cast<float>(distance) / static_cast<float>(normalized ? b.Length(i) : 1);
      }
    });
  }
};

LODFLOW_OPERATOR(edit_distance, EditDistance, NoGradient,
                 "The fewest insertions, deletions and substitutions that turn each hypothesis "
                 "into its reference. Runs on the host.");

}  // namespace
}  // namespace lodflow
