// Between the packed and the padded form of a batch:
//
//   [[1], [], [2, 3]]   <->   [[1, 0], [0, 0], [2, 3]] and the lengths [1, 0, 2]
#include <algorithm>
#include <cmath>

#include "framework/registry.h"
#include "operators/common/paddle2.h"
#include "operators/common/row_copies.h"
#include "operators/sequence/positions.h"

namespace lodflow {
namespace {

// Copies the steps of each sequence from one form to the other.
void CopySteps(DeviceContext& device, int64_t row_bytes, const Sequences& to_form, std::byte* to,
               const Sequences& from_form, const std::byte* from) {
  RowCopies copies(row_bytes);
  for (int64_t i = 0; i < to_form.count; ++i) {
    const int64_t first = from_form.First(i);
    copies.Add(to, to_form.First(i), from, {first, first + to_form.Length(i)});
  }
  copies.Run(device);
}

Sequences Padded(const LoD& lod, int64_t steps) {
  return {lod.last().data(), SequencesOf(lod).count, steps};
}

// [T, ...] as [N, steps, ...].
Dims PaddedDims(Context& ctx, InputSlot packed, int64_t steps) {
  const LoD& lod = ctx.LoDOf(packed);
  LODFLOW_CHECK(steps == kUnknown || LongestSequence(lod) <= steps,
                "{} has a sequence of {} steps, but the padded length is {}", ctx.Name(packed),
                LongestSequence(lod), steps);
  const Dims& rows = ctx.DimsOf(packed);
  Dims dims = {ctx.AtRunTime(SequencesOf(lod).count), steps};
  for (int axis = 1; axis < rows.rank(); ++axis) dims.push_back(rows[axis]);
  return dims;
}

// [N, L, ...] as [rows, ...]. [N, L] gives one column.
Dims PackedDims(const Dims& padded, int64_t rows) {
  if (padded.rank() == 2) return {rows, 1};
  return Dims(std::span(padded.begin() + 1, padded.end())).With(0, rows);
}

struct SequencePad : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "A batch of N sequences: [T, ...].");
  InputSlot pad_value = Input("PadValue", "One value, or one row.");
  OutputSlot out = Output("Out", "[N, padded_length, ...], with no LoD.");
  OutputSlot length =
      Output("Length", "The int64 lengths: [N], or [N, 1] if it is declared so.", kOptional);
  int padded_length = Attr("padded_length", -1, "The steps of Out; -1 is the longest length.");

  // Without a fixed length, it pads to the longest sequence of the whole batch.
  Independence Independent(Context& /*ctx*/) const override {
    return SequenceWise({x}).If(padded_length >= 0);
  }

  void InferShape(Context& ctx) const override {
    LODFLOW_CHECK(padded_length >= -1, "padded_length is {}, but must be -1 or a length",
                  padded_length);
    const int64_t steps =
        padded_length >= 0 ? padded_length : ctx.AtRunTime(LongestSequence(ctx.LoDOf(x)));
    const Dims dims = PaddedDims(ctx, x, steps);
    ctx.ExpectType(pad_value, ctx.TypeOf(x));
    const int64_t values = ctx.DimsOf(pad_value).Product();
    LODFLOW_CHECK(values == 1 || MayEqual(values, RowWidth(ctx, x)),
                  "{} must be one value or one row of {}", ctx.Name(pad_value), ctx.Name(x));
    ctx.SetShape(out, ctx.TypeOf(x), dims);
    const VarDesc* declared = ctx.Wants(length) ? ctx.Declaration(length) : nullptr;
    const bool column = declared != nullptr && declared->dims.rank() == 2;
    ctx.SetShape(length, DataType::kInt64, column ? Dims{dims[0], 1} : Dims{dims[0]});
  }

  template <class T>
  void Compute(Context& ctx) const {
    const Sequences sequences = SequencesOn(ctx.device(), ctx.LoDOf(x));
    if (auto* lengths = ctx.Write<int64_t>(length)) {
      ForEach(
          ctx.device(), sequences.count,
          LODFLOW_LAMBDA(int64_t i) { lengths[i] = sequences.Length(i); });
    }
    if (!ctx.Wants(out)) return;
    const int64_t steps = ctx.Output<Tensor>(out)->dims()[1];
    const int64_t width = RowWidth(ctx, x);
    const int64_t pad_stride = ctx.DimsOf(pad_value).Product() == 1 ? 0 : 1;
    const T* in = ctx.Read<T>(x);
    const T* pad = ctx.Read<T>(pad_value);
    T* result = ctx.Write<T>(out);
    ForEachStrip(
        ctx.device(), sequences.count * steps, width, 1,
        LODFLOW_LAMBDA(int64_t row, int64_t column, int columns) {
          const int64_t i = row / steps;
          const int64_t t = row - i * steps;
          T* to = result + row * width + column;
          if (t < sequences.Length(i)) {
            const T* from = in + (sequences.First(i) + t) * width + column;
            for (int j = 0; j < columns; ++j) to[j] = from[j];
          } else {
            for (int j = 0; j < columns; ++j) to[j] = pad[(column + j) * pad_stride];
          }
        });
  }
};

struct SequencePadGrad : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "The forward input.", kShapeOnly);
  InputSlot dout = Input("Out@GRAD", "The gradient of Out.");
  OutputSlot dx = Output("X@GRAD", "The gradient of X. PadValue has none.", kOptional);

  void InferShape(Context& ctx) const override {
    const Dims& padded = ctx.DimsOf(dout);
    ctx.ExpectShape(dout, ctx.TypeOf(x),
                    PaddedDims(ctx, x, padded.rank() > 1 ? padded[1] : kUnknown));
    ctx.ShareShape(x, dx);
  }

  void Compute(Context& ctx) const {
    const LoD& lod = ctx.LoDOf(x);
    CopySteps(ctx.device(), ctx.Input<Tensor>(x).row_bytes(), SequencesOf(lod), ctx.WriteBytes(dx),
              Padded(lod, ctx.DimsOf(dout)[1]), ctx.ReadBytes(dout));
  }
};

LODFLOW_OPERATOR(sequence_pad, SequencePad, PlainGradient,
                 "Pads each last-level sequence at its end, to one length.");
LODFLOW_KERNELS(sequence_pad, SequencePad, LODFLOW_ALL_TYPES);
LODFLOW_GRADIENT(sequence_pad, SequencePadGrad);

struct SequenceUnpad : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "[N, L, ...].");
  InputSlot length = Input("Length", "N integers: how many steps to keep.", kHostValue);
  OutputSlot out = Output("Out", "N sequences: [T, ...], or [T, 1] from [N, L].");

  Independence Independent(Context& /*ctx*/) const override { return SequenceWise({x, length}); }

  void InferShape(Context& ctx) const override {
    const LoD lod = SequenceLayout(ctx, x, length).lod();
    ctx.SetShape(out, ctx.TypeOf(x), PackedDims(ctx.DimsOf(x), lod.NumRows()));
    ctx.SetLoD(out, lod);
  }

  void Compute(Context& ctx) const {
    const LoDTensor& packed = *ctx.Output<LoDTensor>(out);
    CopySteps(ctx.device(), packed.row_bytes(), SequencesOf(packed.lod()), ctx.WriteBytes(out),
              Padded(packed.lod(), ctx.DimsOf(x)[1]), ctx.ReadBytes(x));
  }
};

struct SequenceUnpadGrad : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "The forward input.", kShapeOnly);
  InputSlot dout = Input("Out@GRAD", "The gradient of Out, whose LoD gives the lengths.");
  OutputSlot dx = Output("X@GRAD", "The gradient of X: zero in the padding.", kOptional);

  void InferShape(Context& ctx) const override {
    const Dims& padded = ctx.DimsOf(x);
    LODFLOW_CHECK(padded.rank() >= 2, "{} is not a padded batch", ctx.Name(x));
    ctx.ExpectShape(dout, ctx.TypeOf(x), PackedDims(padded, kUnknown));
    LODFLOW_CHECK(MayEqual(PaddedDims(ctx, dout, padded[1])[0], padded[0]),
                  "{} and {} differ in their number of sequences", ctx.Name(dout), ctx.Name(x));
    ctx.ShareShape(x, dx);
  }

  void Compute(Context& ctx) const {
    const LoD& lod = ctx.LoDOf(dout);
    CopySteps(ctx.device(), ctx.Input<Tensor>(dout).row_bytes(), Padded(lod, ctx.DimsOf(x)[1]),
              ctx.WriteZeroBytes(dx), SequencesOf(lod), ctx.ReadBytes(dout));
  }
};

LODFLOW_OPERATOR(sequence_unpad, SequenceUnpad, PlainGradient,
                 "Turns a padded batch and its lengths into sequences.");
LODFLOW_GRADIENT(sequence_unpad, SequenceUnpadGrad);

struct SequenceMask : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "Lengths, in any shape.", kHostValue);
  InputSlot max_length = Input("MaxLenTensor", "Overrides `maxlen`.", kOptional | kHostValue);
  OutputSlot y = Output("Y", "X's shape and one more axis: Y[..., j] is j < X[...]. No LoD.");
  int maxlen = Attr("maxlen", -1, "The size of that axis; if negative, the largest length.");
  DataType out_dtype = Attr("out_dtype", DataType::kInt64, "The type of Y.");
  MaybeScalar scalar{*this, "X"};

  // j < x is j < ⌈x⌉.
  PooledVector<int64_t> Lengths(Context& ctx) const {
    if (!IsFloat(ctx.TypeOf(x))) return ctx.HostValues(x);
    PooledVector<int64_t> lengths(ctx.DimsOf(x).Product());
    for (int64_t i = 0; i < std::ssize(lengths); ++i) {
      const auto value = ctx.HostValue<double>(x, i);
      lengths[i] = value > 0 ? static_cast<int64_t>(std::ceil(std::min(value, 0x1p62))) : 0;
    }
    return lengths;
  }

  int64_t Steps(Context& ctx) const {
    if (ctx.Has(max_length)) ctx.ExpectIndex(max_length);
    if (!ctx.Has(max_length) && maxlen >= 0) return maxlen;
    if (ctx.building()) return kUnknown;
    int64_t steps = ctx.Has(max_length) ? ctx.HostValue<int64_t>(max_length) : -1;
    if (steps >= 0) return steps;
    for (const int64_t length : Lengths(ctx)) steps = std::max(steps, length);
    return std::max<int64_t>(steps, 0);
  }

  Independence Independent(Context& ctx) const override {
    return RowWise({x}).If(maxlen >= 0 && !ctx.Has(max_length));
  }

  void InferShape(Context& ctx) const override {
    Dims dims = scalar.AxesOf(ctx.DimsOf(x));
    dims.push_back(Steps(ctx));
    ctx.SetShape(y, out_dtype, dims);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const int64_t steps = ctx.Output<Tensor>(y)->dims().back();
    const int64_t* lengths = ctx.Upload(Lengths(ctx));
    const T on = Convert<T>(1);
    const T off = Convert<T>(0);
    T* result = ctx.Write<T>(y);
    ForEachStrip(
        ctx.device(), ctx.DimsOf(x).Product(), steps, 1,
        LODFLOW_LAMBDA(int64_t i, int64_t first, int count) {
          for (int64_t j = first; j < first + count; ++j) {
            result[i * steps + j] = j < lengths[i] ? on : off;
          }
        });
  }
};

LODFLOW_OPERATOR(sequence_mask, SequenceMask, NoGradient,
                 "Marks the steps of a padded batch that are not padding.");
LODFLOW_KERNELS(sequence_mask, SequenceMask, LODFLOW_ALL_TYPES);

}  // namespace
}  // namespace lodflow
