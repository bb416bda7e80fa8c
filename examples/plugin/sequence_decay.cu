// An operator from outside lodflow, with kernels for both devices and a gradient.
//
//   y[t] = x[t] + rate × y[t - 1]   along each sequence, with a learned rate for each column
#include "framework/registry.h"
#include "platform/for_each.h"

namespace {

using namespace lodflow;

struct SequenceDecay : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "Sequences, [rows, width].");
  InputSlot rate = Input("Rate", "[width].");
  OutputSlot out = Output("Out", "The running sums, with X's shape and LoD.");

  void InferShape(Context& ctx) const override {
    ctx.LoDOf(x);
    ctx.ExpectShape(x, ctx.TypeOf(x), {kUnknown, kUnknown});
    ctx.ExpectShape(rate, ctx.TypeOf(x), {ctx.DimsOf(x)[1]});
    ctx.ShareShape(x, out);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const LoD& lod = ctx.LoDOf(x);
    const int level = lod.NumLevels() - 1;
    const int64_t* offsets = lod.OffsetsOn(ctx.device(), level);
    const int64_t width = ctx.DimsOf(x)[1];
    const T* in = ctx.Read<T>(x);
    const T* rates = ctx.Read<T>(rate);
    T* y = ctx.Write<T>(out);
    ForEach(
        ctx.device(), lod.NumElements(level) * width, LODFLOW_LAMBDA(int64_t i) {
          const int64_t sequence = i / width;
          const int64_t column = i % width;
          T sum = 0;
          for (int64_t row = offsets[sequence]; row < offsets[sequence + 1]; ++row) {
            y[row * width + column] = sum = in[row * width + column] + rates[column] * sum;
          }
        });
  }
};

// dx[t] = dy[t] + rate × dx[t + 1], and drate = Σ dx[t] × y[t - 1]
struct SequenceDecayGrad : Operator {
  using Operator::Operator;
  InputSlot out = Input("Out", "The forward result.");
  InputSlot rate = Input("Rate", "As in the forward operator.");
  InputSlot dout = Input("Out@GRAD", "The gradient of Out.");
  OutputSlot din = Output("X@GRAD", "The gradient of X.", kOptional);
  OutputSlot drate = Output("Rate@GRAD", "The gradient of Rate.", kOptional);

  void InferShape(Context& ctx) const override {
    ctx.ExpectShape(out, ctx.TypeOf(out), {kUnknown, kUnknown});
    ctx.ExpectShape(rate, ctx.TypeOf(out), {ctx.DimsOf(out)[1]});
    ctx.ExpectSameShape(dout, out);
    ctx.ShareShape(out, din);
    ctx.ShareShape(rate, drate);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const LoD& lod = ctx.LoDOf(out);
    const int level = lod.NumLevels() - 1;
    const int64_t* offsets = lod.OffsetsOn(ctx.device(), level);
    const int64_t sequences = lod.NumElements(level);
    const int64_t width = ctx.DimsOf(out)[1];
    const T* y = ctx.Read<T>(out);
    const T* dy = ctx.Read<T>(dout);
    const T* rates = ctx.Read<T>(rate);
    T* dx = ctx.Write<T>(din);
    const Buffer scratch =
        ctx.device().allocator().Allocate(sequences * width * SizeOf(kTypeOf<T>));
    T* per_sequence = scratch.data<T>();
    ForEach(
        ctx.device(), sequences * width, LODFLOW_LAMBDA(int64_t i) {
          const int64_t first = offsets[i / width];
          const int64_t column = i % width;
          T gradient = 0;
          per_sequence[i] = 0;
          for (int64_t row = offsets[i / width + 1] - 1; row >= first; --row) {
            gradient = dy[row * width + column] + rates[column] * gradient;
            if (dx != nullptr) dx[row * width + column] = gradient;
            if (row > first) per_sequence[i] += gradient * y[(row - 1) * width + column];
          }
        });
    if (!ctx.Wants(drate)) return;
    ctx.device().SumAxis(kTypeOf<T>, per_sequence, {1, sequences, width}, 1, ctx.Write<T>(drate));
  }
};

LODFLOW_OPERATOR(sequence_decay, SequenceDecay, PlainGradient, "Running sums that fade.");
LODFLOW_KERNELS(sequence_decay, SequenceDecay, float, double);
LODFLOW_OPERATOR(sequence_decay_grad, SequenceDecayGrad, NotDifferentiable,
                 "The gradient of sequence_decay.");
LODFLOW_KERNELS(sequence_decay_grad, SequenceDecayGrad, float, double);

}  // namespace
