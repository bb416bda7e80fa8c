// FlashAttention-2's forward pass, in which a block owns queries.
#include "operators/low_precision/cuda/attention_tiles.h"

namespace lodflow::cuda {
namespace attention {
namespace {

// The online softmax of a thread's two rows, in base 2.
template <class Half, int kWidth>
struct Softmax {
  // The scores become exp2(factor × score - the maximum so far).
  __device__ void Exponentiate(Scores& scores, float factor) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float top = -INFINITY;
#pragma unroll
      for (auto& four : scores.values) top = fmaxf(top, fmaxf(four[2 * r], four[2 * r + 1]));
      top = fmaxf(top, __shfl_xor_sync(kWholeWarp, top, 1));
      top = fmaxf(maxima[r], fmaxf(top, __shfl_xor_sync(kWholeWarp, top, 2)) * factor);
      const float fade = Exp2(maxima[r] - top);
      maxima[r] = top;
      sums[r] *= fade;
      out.Scale(r, fade);
#pragma unroll
      for (int c = 2 * r; c < 2 * r + 2; ++c) {
#pragma unroll
        for (auto& four : scores.values) sums[r] += four[c] = Exp2(four[c] * factor - top);
      }
    }
  }

  Sums<Half, kWidth> out;
  float maxima[2] = {-1e38F, -1e38F};
  float sums[2] = {};
};

// Adds the bias, and hides keys. Returns the factor that the scores still lack.
[[maybe_unused]] __device__ float Mask(const HalfAttention& a, const Task& task, int64_t key,
                                       Scores& scores) {
  const PositionBias<const float> bias = a.bias.Row(task.head);
  float factor = a.scale * kLog2E;
  if (bias.values != nullptr || factor <= 0) {
    Scores::ForEach(task, key, [&](int i, int, int, int apart) {
      scores[i] = scores[i] * factor + (bias.values != nullptr ? bias[apart] * kLog2E : 0);
    });
    factor = 1;
  }
  if (a.window > 0) {
    Scores::ForEach(task, key, [&](int i, int, int, int apart) {
      if (abs(apart) >= a.window) scores[i] = -INFINITY;
    });
  }
  if (const int keys = task.CountFrom(key); keys < kSide) {
    Scores::ForEach(task, key, [&](int i, int, int column, int) {
      if (column >= keys) scores[i] = -INFINITY;
    });
  }
  return factor;
}

template <class Half, int kWidth, bool kDrops>
__global__ void __launch_bounds__(kThreads, kWidth == 32 ? 6 : 4) ForwardKernel(HalfAttention a) {
#if __CUDA_ARCH__ >= 800
  __shared__ Tile<kWidth> q, k[2], v[2];
  AwaitPrevious();
  const Task task(a, a.queries, a.keys);
  if (task.rows <= 0) return;
  const auto fetch = [&](int64_t key, int stage) {
    if (key >= task.end) return;
    Fetch(task, a.k, a.pitch, key, task.CountFrom(key), k[stage]);
    Fetch(task, a.v, a.pitch, key, task.CountFrom(key), v[stage]);
  };
  const auto line = [&](int r) { return (task.row + OwnRow(r)) * a.heads + task.head; };
  Fetch(task, a.q, a.pitch, task.row, task.rows, q);
  fetch(task.begin, 0);
  AwaitTiles();

  const OwnRows<Half, kWidth> queries(q);
  const uint32_t seeds[] = {a.dropout.SeedOf(line(0)), a.dropout.SeedOf(line(1))};
  Softmax<Half, kWidth> softmax;
  int stage = 0;
  for (int64_t key = task.begin; key < task.end; key += kSide, stage ^= 1) {
    fetch(key + kSide, stage ^ 1);
    if (WarpTop() < task.rows) {
      Scores scores = queries.Times(k[stage], task.CountFrom(key));
      softmax.Exponentiate(scores, Mask(a, task, key, scores));
      if constexpr (kDrops) {
        Scores::ForEach(task, key, [&](int i, int r, int column, int) {
          scores[i] *= a.dropout.FactorOf(seeds[r], key + column);
        });
      }
      softmax.out.Add(scores, v[stage], task.CountFrom(key));
    }
    AwaitTiles();
  }
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const float sum = RowSum(softmax.sums[r]);
    softmax.out.Scale(r, sum == 0 ? 0 : 1 / sum);
    if (a.log_sums != nullptr && Lane() % 4 == 0 && OwnRow(r) < task.rows)
      a.log_sums[line(r)] = sum == 0 ? 0 : softmax.maxima[r] + __log2f(sum);
  }
  softmax.out.Store(task, q, a.out, a.heads * kWidth);
#endif
}

template <int kWidth>
auto KernelFor(const HalfAttention& a) {
  if (a.type == DataType::kFloat16) return ForwardKernel<Float16, kWidth, false>;
  return a.dropout.drops() ? ForwardKernel<BFloat16, kWidth, true>
                           : ForwardKernel<BFloat16, kWidth, false>;
}

}  // namespace
}  // namespace attention

void Apply(KernelChain& chain, const HalfAttention& a) {
  using namespace attention;
  chain.Launch(a.head_width == 32 ? KernelFor<32>(a) : KernelFor<64>(a),
               TilesOf(a.queries, a.query_rows) * a.heads, kThreads, a);
}

}  // namespace lodflow::cuda
