//   SUM of [[1, 2], [], [3]]   gives   [3, pad_value, 3]
#include <cmath>

#include "framework/registry.h"
#include "platform/for_each.h"

namespace lodflow {
namespace {

enum class Pool { kAverage, kSum, kSqrt, kMax, kFirst, kLast };

// Some columns of one sequence.
struct Strip {
  int64_t length;
  int64_t pitch;
  int64_t in_x;    // The position of its first element in X.
  int64_t in_out;  // And that of its result in Out.
  int width;

  template <class T>
  LODFLOW_DEVICE T Divisor(Pool pool) const {
    if (pool == Pool::kSqrt) return std::sqrt(static_cast<T>(length));
    return pool == Pool::kAverage ? static_cast<T>(length) : T(1);
  }
  /// The step that FIRST or LAST takes.
  LODFLOW_DEVICE int64_t Taken(Pool pool) const { return pool == Pool::kFirst ? 0 : length - 1; }
};

template <class Body>
struct StripOfSequence {
  const int64_t* offsets;
  int64_t pitch;
  Body body;

  LODFLOW_DEVICE void operator()(int64_t sequence, int64_t column, int width) const {
    const int64_t row = offsets[sequence];
    body(Strip{offsets[sequence + 1] - row, pitch, row * pitch + column, sequence * pitch + column,
               width});
  }
};

struct SequencePoolBase : Operator {
  SequencePoolBase(const OpDesc* desc, unsigned flags)
      : Operator(desc), x(Input("X", "A batch of sequences.", flags)) {}
  InputSlot x;
  Pool pooltype = static_cast<Pool>(Choice(
      "pooltype", {"AVERAGE", "SUM", "SQRT", "MAX", "FIRST", "LAST"}, "SQRT is sum / √length."));

  Dims OutDims(Context& ctx) const {
    return ctx.DimsOf(x).With(0, ctx.AtRunTime(std::ssize(ctx.LoDOf(x).last()) - 1));
  }

  template <class Body>
  void ForEachSequence(Context& ctx, const Body& body) const {
    const LoD& lod = ctx.LoDOf(x);
    const AxisSplit out = OutDims(ctx).Around(0);
    const int64_t* offsets = lod.OffsetsOn(ctx.device(), lod.NumLevels() - 1);
    ForEachStrip(ctx.device(), out.count, out.inner, 1 + lod.NumRows() / (out.count + 1),
                 StripOfSequence<Body>{offsets, out.inner, body});
  }
};

template <class T>
LODFLOW_DEVICE void PoolSum(Pool pool, const Strip& s, const T* x, T* out) {
  T sums[kStripWidth] = {};
  for (int64_t t = 0; t < s.length; ++t) {
    for (int j = 0; j < s.width; ++j) sums[j] += x[s.in_x + t * s.pitch + j];
  }
  for (int j = 0; j < s.width; ++j) out[s.in_out + j] = sums[j] / s.Divisor<T>(pool);
}

// NaN counts as the largest value.
template <class T>
LODFLOW_DEVICE void PoolMax(const Strip& s, const T* x, T* out, int32_t* steps) {
  T best[kStripWidth];
  int32_t best_step[kStripWidth] = {};
  for (int j = 0; j < s.width; ++j) best[j] = x[s.in_x + j];
  for (int64_t t = 1; t < s.length; ++t) {
    for (int j = 0; j < s.width; ++j) {
      const T value = x[s.in_x + t * s.pitch + j];
      const bool better = (value > best[j]) | (value != value);
      best[j] = better ? value : best[j];
      best_step[j] = better ? static_cast<int32_t>(t) : best_step[j];
    }
  }
  for (int j = 0; j < s.width; ++j) out[s.in_out + j] = best[j];
  for (int j = 0; steps != nullptr && j < s.width; ++j) steps[s.in_out + j] = best_step[j];
}

struct SequencePool : SequencePoolBase {
  explicit SequencePool(const OpDesc* desc) : SequencePoolBase(desc, 0) {}
  OutputSlot out = Output("Out", "A row for each last-level sequence, under the levels above.");
  OutputSlot max_index = Output("MaxIndex", "For the gradient of MAX.", kOptional);
  double pad_value = Attr("pad_value", 0.0, "The result for an empty sequence.");

  void InferShape(Context& ctx) const override {
    const LoD& lod = ctx.LoDOf(x);
    const DataType type = ctx.TypeOf(x);
    LODFLOW_CHECK(pooltype >= Pool::kFirst || type >= DataType::kFloat32,
                  "only FIRST and LAST can pool {}; cast it to float32 first", type);
    ctx.SetShape(out, type, OutDims(ctx));
    ctx.SetLoD(out, lod.Upper(lod.NumLevels() - 1));
    ctx.SetShape(max_index, DataType::kInt32, pooltype == Pool::kMax ? OutDims(ctx) : Dims{0});
  }

  template <class T>
  void Compute(Context& ctx) const {
    const Pool pool = pooltype;
    const T pad = Convert<T>(pad_value);
    const T* in = ctx.Read<T>(x);
    T* result = ctx.Write<T>(out);
    int32_t* steps = ctx.Write<int32_t>(max_index);
    ForEachSequence(
        ctx, LODFLOW_LAMBDA(const Strip& s) {
          if (s.length == 0 || pool >= Pool::kFirst) {
            for (int j = 0; j < s.width; ++j) {
              result[s.in_out + j] = s.length == 0 ? pad : in[s.in_x + s.Taken(pool) * s.pitch + j];
              if (steps != nullptr && pool == Pool::kMax) steps[s.in_out + j] = -1;
            }
          } else if constexpr (std::is_floating_point_v<T>) {
            pool == Pool::kMax ? PoolMax(s, in, result, steps) : PoolSum(pool, s, in, result);
          }
        });
  }
};

struct SequencePoolGrad : SequencePoolBase {
  explicit SequencePoolGrad(const OpDesc* desc) : SequencePoolBase(desc, kShapeOnly) {}
  InputSlot max_index = Input("MaxIndex", "From the forward operator, for MAX.",
                              pooltype == Pool::kMax ? 0 : kOptional | kShapeOnly | kMayBeUnset);
  InputSlot dout = Input("Out@GRAD", "The gradient of Out.");
  OutputSlot dx = Output("X@GRAD", "The gradient of X.", kOptional);

  void InferShape(Context& ctx) const override {
    ctx.ExpectShape(dout, ctx.TypeOf(x), OutDims(ctx));
    if (pooltype == Pool::kMax) ctx.ExpectShape(max_index, DataType::kInt32, OutDims(ctx));
    ctx.ShareShape(x, dx);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const Pool pool = pooltype;
    const int32_t* steps = pool == Pool::kMax ? ctx.Read<int32_t>(max_index) : nullptr;
    const T* pooled = ctx.Read<T>(dout);
    T* result = ctx.Write<T>(dx);
    ForEachSequence(
        ctx, LODFLOW_LAMBDA(const Strip& s) {
          T shares[kStripWidth];
          for (int j = 0; j < s.width; ++j) shares[j] = pooled[s.in_out + j] / s.Divisor<T>(pool);
          for (int64_t t = 0; t < s.length; ++t) {
            const bool takes = pool < Pool::kMax || t == s.Taken(pool);
            for (int j = 0; j < s.width; ++j) {
              const bool used = steps != nullptr ? steps[s.in_out + j] == t : takes;
              result[s.in_x + t * s.pitch + j] = used ? shares[j] : T(0);
            }
          }
        });
  }
};

LODFLOW_OPERATOR(sequence_pool, SequencePool, PlainGradient,
                 "Reduces each last-level sequence to one row. MAX sends its gradient to the first "
                 "maximum.");
LODFLOW_KERNELS(sequence_pool, SequencePool, LODFLOW_ALL_TYPES);
LODFLOW_OPERATOR(sequence_pool_grad, SequencePoolGrad, NotDifferentiable,
                 "The gradient of sequence_pool.");
LODFLOW_KERNELS(sequence_pool_grad, SequencePoolGrad, float, double);

}  // namespace
}  // namespace lodflow
