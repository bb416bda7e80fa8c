// Operators that hold rows of a stream back, until they can be used. See compiler/streaming/.
#include <algorithm>
#include <array>

#include "operators/common/internal.h"
#include "operators/common/row_copies.h"
#include "operators/sequence/layout.h"

namespace lodflow {
namespace {

// Some rows of a stream, which lie at `first` in a tensor's memory.
struct Piece {
  const std::byte* data;
  int64_t first;
  int64_t count;
};

Piece PieceOf(Context& ctx, InputSlot slot, int64_t stream) {
  const Sequences sequences = SequencesOf(ctx.LoDOf(slot));
  return {ctx.ReadBytes(slot), sequences.First(stream), sequences.Length(stream)};
}

// Appends `rows` of the pieces, as if those were joined.
void AppendRows(std::span<const Piece> pieces, Range rows, std::byte* to, RowCopies& copies) {
  for (const Piece& piece : pieces) {
    const int64_t begin = std::clamp<int64_t>(rows.begin, 0, piece.count);
    const int64_t end = std::clamp(rows.end, begin, piece.count);
    copies.Append(to, piece.data, {piece.first + begin, piece.first + end});
    rows = {rows.begin - piece.count, rows.end - piece.count};
  }
}

// Gives an output the rows of `like`, in sequences of the lengths `length(stream)`.
template <class Length>
void SetSequences(Context& ctx, OutputSlot out, InputSlot like, const Length& length) {
  LoDBuilder lengths(1);
  for (int64_t i = 0; i < ctx.LoDOf(like).NumElements(); ++i) lengths.AddLength(0, length(i));
  const LoD lod = lengths.Build();
  ctx.SetShape(out, ctx.TypeOf(like), ctx.DimsOf(like).With(0, ctx.AtRunTime(lod.NumRows())));
  ctx.SetLoD(out, lod);
}

// With before = 2 and span = 3, for a stream that gets [a, b] and then [c]:
//
//   Out  [0, 0, a, b]   Next [a, b]          Out  [a, b, c]   Next [b, c]
struct SlideWindow : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "The chunks of N streams.");
  InputSlot kept = Input("Kept", "Next, as the last call left it.");
  InputSlot seen = Input("Seen", "[N, 1]: the rows before these chunks.", kHostValue);
  InputSlot ended = Input("Ended", "Whether the streams end with these chunks.", kHostValue);
  InputSlot padding =
      Input("Padding", "The rows before a stream, then those after it; else zeros.", kOptional);
  OutputSlot out = Output("Out", "The rows under the windows that the chunks complete.");
  OutputSlot next = Output("Next", "The rows from the start of the next window on.");
  int64_t before = RequiredAttr<int64_t>("before", "The rows of padding before a stream.");
  int64_t after = RequiredAttr<int64_t>("after", "Those after it.");
  int64_t span = RequiredAttr<int64_t>("span", "The rows under a window.");
  int64_t stride = RequiredAttr<int64_t>("stride", "The rows from one window to the next.");

  // The ranges count from the first kept row, or if there is none from the first new one.
  struct Step {
    int64_t padded_before, padded_after;
    Range out, next;
  };

  int64_t Windows(int64_t rows) const { return rows >= span ? (rows - span) / stride + 1 : 0; }

  Step StepOf(Context& ctx, int64_t stream) const {
    const int64_t earlier = ctx.Read<int64_t>(seen)[stream];
    const int64_t chunk = SequencesOf(ctx.LoDOf(x)).Length(stream);
    Step step = {earlier == 0 && chunk > 0 ? before : 0,
                 *ctx.Read<bool>(ended) && earlier + chunk > 0 ? after : 0};
    const int64_t old_end = earlier > 0 ? before + earlier : 0;
    const int64_t new_end = old_end + step.padded_before + chunk + step.padded_after;
    const int64_t old_start = Windows(old_end) * stride, new_start = Windows(new_end) * stride;
    const int64_t origin = std::min(old_start, old_end);
    LODFLOW_CHECK(SequencesOf(ctx.LoDOf(kept)).Length(stream) == old_end - origin,
                  "a stream has not kept the rows that its position needs");
    const int64_t used = new_start > old_start ? new_start - stride + span : old_start;
    step.out = {old_start - origin, used - origin};
    step.next = {new_start - origin, std::max(new_start, new_end) - origin};
    return step;
  }

  void InferShape(Context& ctx) const override {
    ctx.ExpectShape(kept, ctx.TypeOf(x), ctx.DimsOf(x).With(0, kUnknown));
    if (ctx.Has(padding))
      ctx.ExpectShape(padding, ctx.TypeOf(x), ctx.DimsOf(x).With(0, before + after));
    SetSequences(ctx, out, x, [&](int64_t i) { return StepOf(ctx, i).out.size(); });
    SetSequences(ctx, next, x, [&](int64_t i) { return StepOf(ctx, i).next.size(); });
  }

  void Compute(Context& ctx) const {
    const std::byte* outside = ctx.Has(padding) ? ctx.ReadBytes(padding) : nullptr;
    std::byte* windows = ctx.WriteBytes(out);
    std::byte* rest = ctx.WriteBytes(next);
    RowCopies to_windows(ctx.Input<Tensor>(x).row_bytes()), to_rest = to_windows;
    for (int64_t i = 0; i < ctx.LoDOf(x).NumElements(); ++i) {
      const Step step = StepOf(ctx, i);
      const std::array pieces = {PieceOf(ctx, kept, i), Piece{outside, 0, step.padded_before},
                                 PieceOf(ctx, x, i), Piece{outside, before, step.padded_after}};
      if (windows != nullptr) AppendRows(pieces, step.out, windows, to_windows);
      AppendRows(pieces, step.next, rest, to_rest);
    }
    to_windows.Run(ctx.device());
    to_rest.Run(ctx.device());
  }
};
LODFLOW_INTERNAL_OPERATOR(slide_window, SlideWindow, NotDifferentiable,
                          "Pads each stream, and keeps the rows that later windows need.");

struct TrimRows : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "A batch of sequences.");
  OutputSlot out = Output("Out", "What is left of each.");
  int64_t front = Attr("front", int64_t{0}, "The rows to drop at the start.");
  int64_t back = Attr("back", int64_t{0}, "Those at the end.");
  int64_t most = Attr("most", INT64_MAX, "Beyond so many, more are dropped at the start.");

  Range RowsOf(Context& ctx, int64_t stream) const {
    const Sequences sequences = SequencesOf(ctx.LoDOf(x));
    const int64_t left = std::clamp<int64_t>(sequences.Length(stream) - front - back, 0, most);
    const int64_t end = sequences.First(stream + 1) - back;
    return left > 0 ? Range{end - left, end} : Range{};
  }

  void InferShape(Context& ctx) const override {
    SetSequences(ctx, out, x, [&](int64_t i) { return RowsOf(ctx, i).size(); });
  }

  void Compute(Context& ctx) const {
    std::byte* result = ctx.WriteBytes(out);
    RowCopies copies(ctx.Input<Tensor>(x).row_bytes());
    for (int64_t i = 0; i < ctx.LoDOf(x).NumElements(); ++i)
      copies.Append(result, ctx.ReadBytes(x), RowsOf(ctx, i));
    copies.Run(ctx.device());
  }
};
LODFLOW_INTERNAL_OPERATOR(trim_rows, TrimRows, NotDifferentiable,
                          "Drops rows from the ends of each sequence.");

//   X  [a, b, c] and [p]     gives     Out  [a] and [p]     Next  [b, c] and []
struct AlignRows : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "Chunks of N streams, whose rows are to be paired.", kList);
  InputSlot kept = Input("Kept", "Next, as the last call left it. Without it, none may wait.",
                         kList | kOptional);
  InputSlot ended = Input("Ended", "Whether the streams end with these chunks.", kHostValue);
  OutputSlot out = Output("Out", "The rows that all of X have reached.", kList);
  OutputSlot next = Output("Next", "The others, which wait.", kList | kOptional);

  int64_t Available(Context& ctx, int k, int64_t stream) const {
    const int64_t waiting = kept.size > 0 ? SequencesOf(ctx.LoDOf(kept[k])).Length(stream) : 0;
    return waiting + SequencesOf(ctx.LoDOf(x[k])).Length(stream);
  }

  int64_t Paired(Context& ctx, int64_t stream) const {
    int64_t fewest = Available(ctx, 0, stream);
    for (int k = 1; k < x.size; ++k) {
      const int64_t rows = Available(ctx, k, stream);
      LODFLOW_CHECK(rows == fewest || (kept.size > 0 && !*ctx.Read<bool>(ended)),
                    "its inputs do not line up: for the key at position {}, one has {} rows and "
                    "another {}",
                    stream, fewest, rows);
      fewest = std::min(fewest, rows);
    }
    return fewest;
  }

  void InferShape(Context& ctx) const override {
    SetSequences(ctx, out[0], x[0], [&](int64_t i) { return Paired(ctx, i); });
    const LoD lod = ctx.Output<LoDTensor>(out[0])->lod();
    for (int k = 1; k < x.size; ++k) {
      ctx.SetShape(out[k], ctx.TypeOf(x[k]),
                   ctx.DimsOf(x[k]).With(0, ctx.AtRunTime(lod.NumRows())));
      ctx.SetLoD(out[k], lod);
    }
    for (int k = 0; k < kept.size; ++k) {
      ctx.ExpectShape(kept[k], ctx.TypeOf(x[k]), ctx.DimsOf(x[k]).With(0, kUnknown));
      SetSequences(ctx, next[k], x[k],
                   [&](int64_t i) { return Available(ctx, k, i) - SequencesOf(lod).Length(i); });
    }
  }

  void Compute(Context& ctx) const {
    const Sequences paired = SequencesOf(ctx.Output<LoDTensor>(out[0])->lod());
    for (int k = 0; k < x.size; ++k) {
      std::byte* rest = kept.size > 0 ? ctx.WriteBytes(next[k]) : nullptr;
      if (rest == nullptr || ctx.DimsOf(kept[k])[0] + ctx.Output<Tensor>(next[k])->dims()[0] == 0) {
        ctx.Share(ctx.Input<Tensor>(x[k]), out[k]);
        continue;
      }
      std::byte* result = ctx.WriteBytes(out[k]);
      RowCopies to_result(ctx.Input<Tensor>(x[k]).row_bytes()), to_rest = to_result;
      for (int64_t i = 0; i < paired.count; ++i) {
        const std::array pieces = {PieceOf(ctx, kept[k], i), PieceOf(ctx, x[k], i)};
        AppendRows(pieces, {0, paired.Length(i)}, result, to_result);
        AppendRows(pieces, {paired.Length(i), Available(ctx, k, i)}, rest, to_rest);
      }
      to_result.Run(ctx.device());
      to_rest.Run(ctx.device());
    }
  }
};
LODFLOW_INTERNAL_OPERATOR(align_rows, AlignRows, NotDifferentiable,
                          "Delays the rows that are ahead of those that they are paired with.");

}  // namespace
}  // namespace lodflow
