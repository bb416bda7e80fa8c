// Between a batch with a LoD and the layouts that other libraries give it. For [[a, b], [c]]:
//
//   rows          [a, b, c]
//   batch_major   [[a, b], [c, 0]]
//   time_major    [[a, c], [b, 0]]
//   interleaved   [a, c, b]          as in PyTorch's PackedSequence; the longest sequence is first
#include <algorithm>
#include <bit>

#include "framework/registry.h"
#include "operators/sequence/positions.h"

namespace lodflow {
namespace {

enum class Foreign : uint8_t { kRows, kBatchMajor, kTimeMajor, kInterleaved };

// Where a layout has each step of each sequence.
struct ForeignRows {
  LODFLOW_DEVICE int64_t At(const Position& p) const {
    const int64_t step = p.row - p.begin;
    if (layout == Foreign::kBatchMajor) return p.sequence * steps + step;
    if (layout == Foreign::kTimeMajor) return step * sequences.count + p.sequence;
    // Before this step come `step` rows of each sequence that still runs, and all of the others.
    int64_t running = p.sequence + 1;
    for (int64_t high = sequences.count; running < high;) {
      const int64_t middle = (running + high) / 2;
      sequences.Length(middle) > step ? running = middle + 1 : high = middle;
    }
    const int64_t ended = sequences.offsets[sequences.count] - sequences.offsets[running];
    return running * step + ended + p.sequence;
  }

  Foreign layout;
  Sequences sequences;
  int64_t steps;
};

template <int kBytes>
struct alignas(kBytes) ForeignWord {
  std::byte bytes[kBytes];
};

template <class Word>
void CopyForeignWords(DeviceContext& device, const LoD& lod, ForeignRows rows, int64_t row_bytes,
                      bool outwards, const std::byte* source, std::byte* target) {
  const auto* from = reinterpret_cast<const Word*>(source);
  auto* to = reinterpret_cast<Word*>(target);
  const int64_t width = row_bytes / sizeof(Word);
  ForEachPosition(
      device, lod, width, 1, LODFLOW_LAMBDA(const Position& p) {
        const int64_t foreign = rows.At(p);
        const Word* in = from + (outwards ? p.row : foreign) * width;
        Word* out = to + (outwards ? foreign : p.row) * width;
        for (int64_t j = p.first; j < p.last; ++j) out[j] = in[j];
      });
}

struct ForeignLayout : Operator {
  ForeignLayout(const OpDesc* desc, std::string_view doc_of_x)
      : Operator(desc), x(Input("X", doc_of_x)) {}
  InputSlot x;
  InputSlot sequences = Input("Sequences", "Anything with the batch's LoD.", kShapeOnly);
  Foreign layout = static_cast<Foreign>(
      Choice("layout", {"rows", "batch_major", "time_major", "interleaved"},
             "[T, ...] in the order of the LoD; [N, L, ...] or [L, N, ...], padded with zeros; or "
             "[T, ...] in the order of the steps, for sequences that are sorted longest first."));
  bool full = Attr("full", false, "Whether the batch has no padding, which may save the copies.");
  int leading = layout == Foreign::kBatchMajor || layout == Foreign::kTimeMajor ? 2 : 1;

  int64_t StepsOf(const Dims& foreign) const {
    return foreign[layout == Foreign::kBatchMajor ? 1 : 0];
  }

  void CheckLeadingAxes(Context& ctx, InputSlot slot) const {
    const LoD& lod = ctx.LoDOf(sequences);
    const Sequences all = SequencesOf(lod);
    const Dims& dims = ctx.DimsOf(slot);
    LODFLOW_CHECK(dims.rank() >= leading, "{} needs an axis of sequences and one of steps",
                  ctx.Name(slot));
    if (ctx.building()) return;
    const bool fits = leading == 1 ? dims[0] == lod.NumRows()
                                   : dims[layout == Foreign::kBatchMajor ? 0 : 1] == all.count &&
                                         StepsOf(dims) >= LongestSequence(lod);
    LODFLOW_CHECK(!full || dims.Product(0, leading) == lod.NumRows(),
                  "{} has the shape {}, which the LoD {} does not fill", ctx.Name(slot), dims, lod);
    LODFLOW_CHECK(fits, "{} has the shape {}, which does not fit the LoD {}", ctx.Name(slot), dims,
                  lod);
    for (int64_t i = 1; layout == Foreign::kInterleaved && i < all.count; ++i) {
      LODFLOW_CHECK(all.Length(i) <= all.Length(i - 1),
                    "interleaved sequences must be sorted longest first, but the LoD is {}", lod);
    }
  }

  // `lead`, followed by the axes of X from `first` on.
  Dims WithRowsOfX(Context& ctx, Dims lead, int first) const {
    for (int axis = first; axis < ctx.DimsOf(x).rank(); ++axis) lead.push_back(ctx.DimsOf(x)[axis]);
    return lead;
  }

  void Copy(Context& ctx, OutputSlot out, bool outwards) const {
    if (!ctx.Wants(out)) return;
    const LoD& lod = ctx.LoDOf(sequences);
    const Tensor& foreign = outwards ? *ctx.Output<Tensor>(out) : ctx.Input<Tensor>(x);
    const bool padded = foreign.dims().Product(0, leading) > lod.NumRows();
    const bool in_order =
        layout == Foreign::kRows || layout == Foreign::kBatchMajor || SequencesOf(lod).count == 1;
    if (in_order && !padded) return ctx.Share(ctx.Input<Tensor>(x), out);

    std::byte* to = padded && outwards ? ctx.WriteZeroBytes(out) : ctx.WriteBytes(out);
    const std::byte* from = ctx.ReadBytes(x);
    const int64_t row_bytes =
        foreign.dims().Product(leading, foreign.dims().rank()) * SizeOf(foreign.dtype());
    const ForeignRows rows = {layout, SequencesOn(ctx.device(), lod), StepsOf(foreign.dims())};
    const uintptr_t bits =
        std::bit_cast<uintptr_t>(from) | std::bit_cast<uintptr_t>(to) | row_bytes;
    const auto copy = bits % 16 == 0  ? CopyForeignWords<ForeignWord<16>>
                      : bits % 4 == 0 ? CopyForeignWords<ForeignWord<4>>
                                      : CopyForeignWords<ForeignWord<1>>;
    copy(ctx.device(), lod, rows, row_bytes, outwards, from, to);
  }
};

struct SequenceFromLayout : ForeignLayout {
  explicit SequenceFromLayout(const OpDesc* desc) : ForeignLayout(desc, "A batch in the layout.") {}
  OutputSlot out = Output("Out", "[T, ...], with the LoD of Sequences.");

  void InferShape(Context& ctx) const override {
    CheckLeadingAxes(ctx, x);
    const LoD& lod = ctx.LoDOf(sequences);
    ctx.SetShape(out, ctx.TypeOf(x), WithRowsOfX(ctx, {ctx.AtRunTime(lod.NumRows())}, leading));
    ctx.SetLoD(out, lod);
  }

  template <class T>
  void Compute(Context& ctx) const {
    Copy(ctx, out, false);
  }
};

struct SequenceToLayout : ForeignLayout {
  explicit SequenceToLayout(const OpDesc* desc)
      : ForeignLayout(desc, "[T, ...], with a row for each of Sequences.") {}
  InputSlot like = Input("Like", "Anything in the layout, for its padded length.", kShapeOnly);
  OutputSlot out = Output("Out", "X in the layout, with no LoD.");

  void InferShape(Context& ctx) const override {
    ctx.ExpectAligned(x, sequences);
    CheckLeadingAxes(ctx, like);
    const int64_t rows = ctx.AtRunTime(ctx.LoDOf(sequences).NumRows());
    LODFLOW_CHECK(MayEqual(ctx.DimsOf(x)[0], rows), "{} has {} rows, but {} has {}", ctx.Name(x),
                  ctx.DimsOf(x)[0], ctx.Name(sequences), rows);
    const Dims lead(std::span(ctx.DimsOf(like).begin(), leading));
    ctx.SetShape(out, ctx.TypeOf(x), WithRowsOfX(ctx, lead, 1));
  }

  template <class T>
  void Compute(Context& ctx) const {
    Copy(ctx, out, true);
  }
};

void FromLayoutGradient(GradientMaker& g) {
  g.Add({"sequence_to_layout",
         {{"X", g.OutputGradient("Out")},
          {"Sequences", g.Input("Sequences")},
          {"Like", g.Input("X")}},
         {{"Out", g.InputGradient("X")}},
         g.attrs()});
}

void ToLayoutGradient(GradientMaker& g) {
  g.Add({"sequence_from_layout",
         {{"X", g.OutputGradient("Out")}, {"Sequences", g.Input("Sequences")}},
         {{"Out", g.InputGradient("X")}},
         g.attrs()});
}

LODFLOW_OPERATOR(sequence_from_layout, SequenceFromLayout, FromLayoutGradient,
                 "Takes sequences from a padded or interleaved layout, such as PyTorch's.");
LODFLOW_KERNELS(sequence_from_layout, SequenceFromLayout, LODFLOW_ALL_TYPES);
LODFLOW_OPERATOR(sequence_to_layout, SequenceToLayout, ToLayoutGradient,
                 "The inverse of sequence_from_layout.");
LODFLOW_KERNELS(sequence_to_layout, SequenceToLayout, LODFLOW_ALL_TYPES);

}  // namespace
}  // namespace lodflow
