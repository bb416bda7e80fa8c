// Operators that move the rows of sequences, or cut them anew.
#include "onnx/export/families.h"
#include "onnx/export/ragged.h"

namespace lodflow::onnx::exporting {
namespace {

const Wire& LengthsOf(Call& op, std::string_view slot = "X") {
  return op.Ragged(slot).sequences.lengths;
}

void SequenceLengths(Emitter& /*g*/, Call& op) {
  op.Ignore({"level"});
  op.Set(LengthsOf(op));
}

void SequencePositions(Emitter& g, Call& op) {
  const Wire lengths = LengthsOf(op);
  if (!op.Has("Skip")) return op.Set(g.Unsqueeze(PositionOfRow(g, lengths), {1}));
  const Wire counted = g("Where", {op.In("Skip"), g.Index(0), g.Index(1)});
  const Wire counts = g("CumSum", {Pad(g, counted, lengths, Steps(g, lengths)), g.Index(1)});
  op.Set(g("Sub", {g("Mul", {Unpad(g, counts, lengths), counted}), g.Index(1)}));
}

void ResetLoD(Emitter& /*g*/, Call& op) {
  op.Ignore({"target_lod", "append"});
  LODFLOW_CHECK(op.Has("Y") && op.In("Y").has_sequences(), "to offsets");
  op.Set("Out", op.In(), op.In("Y").sequences);
}

void SequenceReverse(Emitter& g, Call& op) { op.Set("Y", Reversed(g, op.In(), LengthsOf(op))); }

void SequenceShift(Emitter& g, Call& op) {
  const Value& x = op.Ragged();
  op.Set(g.Squeeze(Neighbours(g, x, {-op.Int("shift")}, op.Number("fill_value", x.dtype)), 1));
}

void SequenceEnumerate(Emitter& g, Call& op) {
  const Value& x = op.Ragged();
  const Integers offsets = AxesBetween(0, op.Int("win_size"));
  op.Set(g("Flatten", {Neighbours(g, x, offsets, op.Number("pad_value", x.dtype))}));
}

void SequenceExpand(Emitter& g, Call& op) {
  op.Ignore({"ref_level"});
  const Value copies = TakeItems(g, op.In(), SequenceOfRow(g, LengthsOf(op, "Y")));
  op.Set("Out", copies, copies.sequences);
}

void SequenceExpandAs(Emitter& g, Call& op) {
  op.Set("Out", g.Gather(op.In(), SequenceOfRow(g, LengthsOf(op, "Y"))), op.In("Y").sequences);
}

// With all inputs end to end, their sequences are ranges that only need another order.
void SequenceConcat(Emitter& g, Call& op) {
  Names parts, lengths;
  for (const Value& part : op.All()) {
    LODFLOW_CHECK(part.has_sequences(), "of rows that are not declared as sequences");
    parts.push_back(part.name);
    lengths.push_back(part.sequences.lengths);
  }
  const auto by_input = [&](WireView all) { return g.Reshape(all, {std::ssize(parts), -1}); };
  const auto by_sequence = [&](WireView all) {
    return g.Reshape(g.Transpose(by_input(all), {1, 0}), {-1});
  };
  const Wire all = g.Concat(lengths, 0);
  const Wire rows = RowsOfRanges(g, by_sequence(Starts(g, all)), by_sequence(all));
  op.Set("Out", g.Gather(g.Concat(parts, 0), rows), {g.Reduce("ReduceSum", by_input(all), 0)});
}

void SequenceSlice(Emitter& g, Call& op) {
  const Wire starts = g("Add", {Starts(g, LengthsOf(op)), AsVector(g, op.In("Offset"))});
  const Wire lengths = AsVector(g, op.In("Length"));
  op.Set("Out", g.Gather(op.In(), RowsOfRanges(g, starts, lengths)), {lengths});
}

void SequenceReshape(Emitter& g, Call& op) {
  const int64_t width = op.Int("new_dim");
  const Wire elements = g("Mul", {LengthsOf(op), g.Size(op.In(), 1)});
  op.Set("Out", g.Reshape(op.In(), {-1, width}), {g("Div", {elements, g.Index(width)})});
}

void SequencePad(Emitter& g, Call& op) {
  const Wire& lengths = LengthsOf(op);
  const Value &x = op.In(), &fill = op.In("PadValue");
  const int64_t fixed = op.Int("padded_length");
  const Wire steps = fixed < 0 ? Longest(g, lengths) : g.List({fixed});
  const Wire inside = g.Unsqueeze(Mask(g, lengths, steps), AxesBetween(2, x.rank() + 1));
  const Wire row = Reshaped(g, fill, fill.dims.Product() == 1 ? Dims{1} : x.dims.With(0, 1));
  op.Set(Choose(g, inside, Pad(g, x, lengths, steps), row, x.dtype));
  if (op.Wants("Length"))
    op.Set("Length", g.Unsqueeze(lengths, AxesBetween(1, op.Result("Length").rank())));
}

void SequenceUnpad(Emitter& g, Call& op) {
  const Wire lengths = AsVector(g, op.In("Length"));
  const Wire rows = Unpad(g, op.In(), lengths);
  op.Set("Out", op.In().rank() == 2 ? g.Unsqueeze(rows, {1}) : rows, {lengths});
}

void SequenceMask(Emitter& g, Call& op) {
  op.Ignore({"out_dtype"});
  const Value& x = op.In();
  Wire lengths = g.Cast(IsFloat(x.dtype) ? g("Ceil", {x}) : x.name, DataType::kInt64);
  if (op.MeansScalar()) lengths = g.Squeeze(lengths, 0);
  const int64_t fixed = op.Int("maxlen");
  Wire steps = Longest(g, g.Reshape(lengths, {-1}));
  if (op.Has("MaxLenTensor")) {
    const Wire given = AsVector(g, op.In("MaxLenTensor"));
    steps = g("Where", {g("Less", {given, g.Index(0)}), steps, given});
  } else if (fixed >= 0) {
    steps = g.List({fixed});
  }
  op.Set("Y", g.Cast(Mask(g, lengths, steps), op.Result("Y").dtype));
}

// `dropped` has a bool for each token.
void DropTokens(Emitter& g, Call& op, std::string_view slot, const Value& x, WireView dropped) {
  const Wire& lengths = x.sequences.lengths;
  const Wire kept = g.Reshape(g("Not", {dropped}), {-1});
  const Wire ones = Pad(g, g.Cast(kept, DataType::kInt64), lengths, Steps(g, lengths));
  op.Set(slot, g.Gather(x, g.Squeeze(g("NonZero", {kept}), 0)), {g.Reduce("ReduceSum", ones, 1)});
}

void SequenceErase(Emitter& g, Call& op) {
  const Value& x = op.Ragged();
  const Wire tokens = g.Cast(x, DataType::kInt64);
  Wire dropped = g("Less", {tokens, tokens});
  for (const int64_t token : op.Ints("tokens"))
    dropped = g("Or", {dropped, g("Equal", {tokens, g.Index(token)})});
  DropTokens(g, op, "Out", x, dropped);
}

void CtcAlign(Emitter& g, Call& op) {
  op.Ignore({"padding_value"});
  LODFLOW_CHECK(!op.Has("InputLength"), "of a padded batch");
  const Value& x = op.Ragged("Input");
  const Wire blank = op.Number("blank", x.dtype);
  Wire dropped = g("Equal", {x, blank});
  if (op.Flag("merge_repeated"))
    dropped = g("Or", {dropped, g("Equal", {x, g.Squeeze(Neighbours(g, x, {-1}, blank), 1)})});
  DropTokens(g, op, "Output", x, dropped);
}

constexpr Translation kSequenceMoves[] = {
    {"ctc_align", CtcAlign},
    {"lod_reset", ResetLoD},
    {"sequence_concat", SequenceConcat},
    {"sequence_enumerate", SequenceEnumerate},
    {"sequence_erase", SequenceErase},
    {"sequence_expand", SequenceExpand},
    {"sequence_expand_as", SequenceExpandAs},
    {"sequence_lengths", SequenceLengths},
    {"sequence_mask", SequenceMask},
    {"sequence_pad", SequencePad},
    {"sequence_positions", SequencePositions},
    {"sequence_reshape", SequenceReshape},
    {"sequence_reverse", SequenceReverse},
    {"sequence_shift", SequenceShift},
    {"sequence_slice", SequenceSlice},
    {"sequence_unpad", SequenceUnpad},
};

}  // namespace

Translations SequenceMoves() { return kSequenceMoves; }

}  // namespace lodflow::onnx::exporting
