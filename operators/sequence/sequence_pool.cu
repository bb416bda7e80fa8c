//   SUM of [[1, 2], [], [3]]   gives   [3, pad_value, 3]
#include <cmath>

#include "framework/registry.h"
#include "operators/common/constants.h"
#include "operators/sequence/runs.h"
#include "platform/cpu/sum_rows.h"

namespace lodflow {
namespace {

enum class Pool { kAverage, kSum, kSqrt, kMax, kFirst, kLast };

template <class T>
LODFLOW_DEVICE T Divisor(Pool pool, int64_t length) {
  if (pool == Pool::kSqrt) return std::sqrt(static_cast<T>(length));
  return pool == Pool::kAverage ? static_cast<T>(length) : T(1);
}

// The step that FIRST or LAST takes.
LODFLOW_DEVICE int64_t Taken(Pool pool, int64_t length) {
  return pool == Pool::kFirst ? 0 : length - 1;
}

struct SequencePoolBase : Operator {
  SequencePoolBase(const OpDesc* desc, unsigned flags)
      : Operator(desc), x(Input("X", "A batch of sequences.", flags)) {}
  InputSlot x;
  Pool pooltype = static_cast<Pool>(Choice(
      "pooltype", {"AVERAGE", "SUM", "SQRT", "MAX", "FIRST", "LAST"}, "SQRT is sum / √length."));

  Dims OutDims(Context& ctx) const {
    return ctx.DimsOf(x).With(0, ctx.AtRunTime(std::ssize(ctx.LoDOf(x).last()) - 1));
  }
  int64_t Width(Context& ctx) const { return ctx.DimsOf(x).Around(0).inner; }
};

template <class T>
LODFLOW_DEVICE void PoolSum(Pool pool, const Strip& s, const T* x, T* out) {
  T sums[kStripWidth] = {};
  for (int64_t t = 0; t < s.length; ++t) {
    for (int j = 0; j < s.width; ++j) sums[j] += x[s.in_x + t * s.pitch + j];
  }
  for (int j = 0; j < s.width; ++j) out[s.in_out + j] = sums[j] / Divisor<T>(pool, s.length);
}

template <class T>
LODFLOW_DEVICE void AddStrip(const Strip& s, T pad, const T* x, T* out) {
  double sums[kStripWidth] = {};
#ifdef __CUDACC__
#pragma unroll 16
#endif
  for (int64_t t = 0; t < s.length; ++t) {
    for (int j = 0; j < s.width; ++j) sums[j] += x[s.in_x + t * s.pitch + j];
  }
  for (int j = 0; j < s.width; ++j)
    out[s.in_out + j] = s.length > 0 ? static_cast<T>(sums[j]) : pad;
}

// NaN counts as the largest value.
template <class T>
LODFLOW_DEVICE void PoolMax(const Strip& s, const T* x, T* out, int32_t* steps) {
  T best[kStripWidth];
  int32_t best_step[kStripWidth] = {};
  for (int j = 0; j < s.width; ++j) best[j] = x[s.in_x + j];
#ifdef __CUDACC__
#pragma unroll 16
#endif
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

#ifdef __CUDACC__
void SumVec4s(DeviceContext& device, Pool pool, Runs runs, int64_t vec4s, float pad,
              const float4* x, float4* out) {
  ForEachStripOf(
      device, runs, vec4s, LODFLOW_LAMBDA(const Strip& s) {
        constexpr int kAtOnce = 8;
        const auto add = [](float4& a, float4 b) {
          a = {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
        };
        float4 sum = {};
        for (int64_t t = 0; t < s.length; t += kAtOnce) {
          float4 rows[kAtOnce];
          for (int k = 0; k < kAtOnce; ++k)
            rows[k] = t + k < s.length ? __ldcs(x + s.in_x + (t + k) * s.pitch) : float4{};
          // From the last row up, so that all are under way before the first is needed.
          for (int k = kAtOnce - 1; k > 0; --k) add(rows[k - 1], rows[k]);
          add(sum, rows[0]);
        }
        const float d = Divisor<float>(pool, s.length);
        out[s.in_out] = s.length > 0 ? float4{sum.x / d, sum.y / d, sum.z / d, sum.w / d}
                                     : float4{pad, pad, pad, pad};
      });
}
#endif

// Sums whole rows at a time, which reads memory in order. Returns false if it cannot.
template <class T>
bool SumInOrder(DeviceContext& device, Pool pool, Runs runs, int64_t width, T pad, const T* x,
                T* out) {
  if constexpr (std::is_same_v<T, float>) {
#ifdef __CUDACC__
    if (width % 4 != 0 || reinterpret_cast<uintptr_t>(x) % sizeof(float4) != 0) return false;
    SumVec4s(device, pool, runs, width / 4, pad, reinterpret_cast<const float4*>(x),
             reinterpret_cast<float4*>(out));
#else
    ForEachRun(device, runs, width / 4 + 1, [&](int64_t i) {
      const int64_t length = runs.offsets[i + 1] - runs.offsets[i];
      if (length == 0) {
        std::fill_n(out + i * width, width, pad);
      } else {
        simd::SumRows(x + runs.offsets[i] * width, length, width, Divisor<T>(pool, length),
                      out + i * width);
      }
    });
#endif
  }
  return std::is_same_v<T, float>;
}

template <class T>
void PoolRuns(DeviceContext& device, Pool pool, Runs runs, int64_t width, T pad, const T* x, T* out,
              int32_t* steps) {
  if (pool < Pool::kMax && SumInOrder(device, pool, runs, width, pad, x, out)) return;
  ForEachStripOf(
      device, runs, width, LODFLOW_LAMBDA(const Strip& s) {
        if (s.length == 0 || pool >= Pool::kFirst) {
          for (int j = 0; j < s.width; ++j) {
            out[s.in_out + j] =
                s.length == 0 ? pad : x[s.in_x + Taken(pool, s.length) * s.pitch + j];
            if (steps != nullptr) steps[s.in_out + j] = -1;
          }
        } else if constexpr (std::is_floating_point_v<T>) {
          pool == Pool::kMax ? PoolMax(s, x, out, steps) : PoolSum(pool, s, x, out);
        }
      });
}

// A sequence may have any number of pieces, so their sums are added in double.
template <class T>
void AddPieces(DeviceContext& device, Runs sequences, int64_t width, T pad, const T* partial,
               T* out) {
  ForEachStripOf(
      device, sequences, width, LODFLOW_LAMBDA(const Strip& s) { AddStrip(s, pad, partial, out); });
}

// Pools the pieces, then their results, and puts right what was counted in pieces.
template <class T>
void PoolPieces(Context& ctx, Pool pool, const Pieces& pieces, int64_t width, T pad, const T* x,
                T* out, int32_t* steps) {
  const Pool inner = pool == Pool::kMax ? pool : Pool::kSum;
  T* partial = ctx.Scratch<T>(pieces.rows.count * width);
  int32_t* partial_steps =
      steps != nullptr ? ctx.Scratch<int32_t>(pieces.rows.count * width) : nullptr;
  PoolRuns(ctx.device(), inner, pieces.rows, width, pad, x, partial, partial_steps);
  if (pool == Pool::kMax) {
    PoolRuns<T>(ctx.device(), pool, pieces.of_sequences, width, pad, partial, out, steps);
  } else {
    AddPieces<T>(ctx.device(), pieces.of_sequences, width, pad, partial, out);
  }
  if (pool == inner && steps == nullptr) return;
  const int64_t* firsts = pieces.of_sequences.offsets;
  const int64_t* starts = pieces.rows.offsets;
  ForEachStripOf(
      ctx.device(), pieces.of_sequences, width, LODFLOW_LAMBDA(const Strip& s) {
        const int64_t length = starts[firsts[s.run + 1]] - starts[firsts[s.run]];
        for (int64_t i = s.in_out; i < s.in_out + s.width && length > 0; ++i) {
          out[i] /= Divisor<T>(pool, length);
          if (steps == nullptr) continue;
          steps[i] = steps[i] * Pieces::kMaxRows +
                     partial_steps[(firsts[s.run] + steps[i] - s.run) * width + i];
        }
      });
}

struct SequencePool : SequencePoolBase {
  explicit SequencePool(const OpDesc* desc) : SequencePoolBase(desc, 0) {}
  OutputSlot out = Output("Out", "A row for each last-level sequence, under the levels above.");
  OutputSlot max_index = Output("MaxIndex", "For the gradient of MAX.", kOptional);
  double pad_value = Attr("pad_value", 0.0, "The result for an empty sequence.");

  Independence Independent(Context& /*ctx*/) const override { return SequenceWise({x}); }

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
    const T pad = ConstantAs<T>(pad_value);
    const T* in = ctx.Read<T>(x);
    T* result = ctx.Write<T>(out);
    int32_t* steps = ctx.Write<int32_t>(max_index);
    if (pooltype != Pool::kMax) steps = nullptr;
    const std::span<const int64_t> offsets = ctx.LoDOf(x).last();
    if constexpr (std::is_floating_point_v<T>) {
      if (pooltype < Pool::kFirst && Pieces::Needed(offsets)) {
        return PoolPieces(ctx, pooltype, Pieces(ctx, offsets), Width(ctx), pad, in, result, steps);
      }
    }
    PoolRuns(ctx.device(), pooltype,
             {offsets.data(), std::ssize(offsets) - 1, offsets.back(), true}, Width(ctx), pad, in,
             result, steps);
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
    const LoD& lod = ctx.LoDOf(x);
    const Runs sequences = {lod.OffsetsOn(ctx.device(), lod.NumLevels() - 1),
                            std::ssize(lod.last()) - 1, lod.NumRows()};
    Runs runs = sequences;
    const int64_t* owners = nullptr;
    if (Pieces::Needed(lod.last())) {
      const Pieces pieces(ctx, lod.last());
      runs = pieces.rows;
      owners = pieces.owners;
    }
    ForEachStripOf(
        ctx.device(), runs, Width(ctx), LODFLOW_LAMBDA(const Strip& s) {
          const int64_t sequence = owners != nullptr ? owners[s.run] : s.run;
          const int64_t first = runs.offsets[s.run] - sequences.offsets[sequence];
          const int64_t length = sequences.offsets[sequence + 1] - sequences.offsets[sequence];
          const int64_t in_out = s.in_out + (sequence - s.run) * s.pitch;
          T shares[kStripWidth];
          for (int j = 0; j < s.width; ++j)
            shares[j] = pooled[in_out + j] / Divisor<T>(pool, length);
          for (int64_t t = 0; t < s.length; ++t) {
            const bool takes = pool < Pool::kMax || first + t == Taken(pool, length);
            for (int j = 0; j < s.width; ++j) {
              const bool used = steps != nullptr ? steps[in_out + j] == first + t : takes;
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
LODFLOW_GRADIENT(sequence_pool, SequencePoolGrad, float, double);

}  // namespace
}  // namespace lodflow
