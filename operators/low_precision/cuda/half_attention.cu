// FlashAttention-2's forward pass. A block takes 64 queries of one sequence and head, and each of
// its warps 16 of them. Scores, weights and sums stay in registers, as fragments of mma_tile.h,
// while the next keys and values are on their way to shared memory.
#include "operators/low_precision/half_kernels.h"
#include "platform/cuda/mma_16bit.h"
#include "platform/for_each.h"

namespace lodflow::cuda {
namespace {

constexpr int kSide = 64;
constexpr int kWarpRows = 16;
constexpr int kThreads = kSide / kWarpRows * 32;

#if __CUDA_ARCH__ >= 800

constexpr unsigned kWholeWarp = ~0U;
constexpr float kLog2E = 1.44269504F;

// The tiles of sequence s are numbered from offsets[s] / kSide + s. That leaves at most one gap
// for each, and needs no list.
__device__ int64_t FirstTileOf(const Sequences& sequences, int64_t s) {
  return sequences.offsets[s] / kSide + s;
}

// Each lane of the warp tries one place.
__device__ int64_t SequenceOfTile(const Sequences& sequences, int64_t tile, int lane) {
  int64_t low = 0;
  for (int64_t high = sequences.count; high - low > 1;) {
    const int64_t step = (high - low + 31) / 32, s = low + lane * step;
    const bool begun = s < high && FirstTileOf(sequences, s) <= tile;
    low += (__popc(__ballot_sync(kWholeWarp, begun)) - 1) * step;
    high = min(high, low + step);
  }
  return low;
}

template <int kWidth>
struct alignas(16) SharedTile {
  static constexpr int kRuns = kWidth / 8;

  // Starts to copy some rows. The others become zeros.
  __device__ void Fetch(const uint16_t* from, int64_t pitch, int count) {
#pragma unroll
    for (int i = threadIdx.x; i < kSide * kRuns; i += kThreads) {
      const int row = i / kRuns, column = i % kRuns * 8;
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(Address(row, column)),
                   "l"(from + (row < count ? row : 0) * pitch + column), "r"(row < count ? 16 : 0)
                   : "memory");
    }
  }

  // Four squares of 8 × 8, whose rows the lanes name.
  __device__ uint4 Load(int row, int column) const {
    uint4 f;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f.x), "=r"(f.y), "=r"(f.z), "=r"(f.w)
                 : "r"(Address(row, column)));
    return f;
  }
  __device__ uint4 LoadTransposed(int row, int column) const {
    uint4 f;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f.x), "=r"(f.y), "=r"(f.z), "=r"(f.w)
                 : "r"(Address(row, column)));
    return f;
  }

  __device__ unsigned Address(int row, int column) const {
    return __cvta_generic_to_shared(&values[row][column]);
  }

  // The padding keeps the rows of a square in different banks.
  uint16_t values[kSide][kWidth + 8];
};

__device__ float Exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// A thread has columns 2 × (lane % 4) and the next of every 8, in rows lane / 4 and 8 further on.
template <class Half, int kWidth>
struct Warp {
  using Tile = SharedTile<kWidth>;

  // `distance` is that from this thread's first query to the tile's first key.
  __device__ void Take(const HalfAttention& a, PositionBias<const float> bias, const Tile& k,
                       const Tile& v, int keys, int64_t distance) {
    float scores[kSide / 8][4] = {};
#pragma unroll
    for (int j = 0; j < kSide / 16; ++j) {
      if (kWidth == 32 && 16 * j >= keys) break;  // Narrow heads mostly see short sentences.
#pragma unroll
      for (int d = 0; d < kWidth / 16; ++d) {
        const uint4 b = k.Load(16 * j + lane % 8 + lane / 16 * 8, 16 * d + lane / 8 % 2 * 8);
        Half::MultiplyAdd(queries[d], {b.x, b.y}, scores[2 * j]);
        Half::MultiplyAdd(queries[d], {b.z, b.w}, scores[2 * j + 1]);
      }
    }
    const auto for_each_score = [&](const auto& visit) {
#pragma unroll
      for (int i = 0; i < kSide / 2; ++i) {
        const int key = i / 4 * 8 + lane % 4 * 2 + i % 2;
        visit(scores[i / 4][i % 4], key, static_cast<int>(distance) + key - i / 2 % 2 * 8);
      }
    };
    // A positive scale can wait for the exponent.
    float factor = a.scale * kLog2E;
    if (bias.values != nullptr || factor <= 0) {
      for_each_score([&](float& score, int, int apart) {
        score = score * factor + (bias.values != nullptr ? bias[apart] * kLog2E : 0);
      });
      factor = 1;
    }
    if (a.window > 0) {
      for_each_score([&](float& score, int, int apart) {
        if (abs(apart) >= a.window) score = -INFINITY;
      });
    }
    if (keys < kSide) {
      for_each_score([&](float& score, int key, int) {
        if (key >= keys) score = -INFINITY;
      });
    }
    Exponentiate(scores, factor);
#pragma unroll
    for (int j = 0; j < kSide / 16; ++j) {
      if (kWidth == 32 && 16 * j >= keys) break;
      uint4 p;
      Half::Pack(scores[2 * j][0], scores[2 * j][1], &p.x);
      Half::Pack(scores[2 * j][2], scores[2 * j][3], &p.y);
      Half::Pack(scores[2 * j + 1][0], scores[2 * j + 1][1], &p.z);
      Half::Pack(scores[2 * j + 1][2], scores[2 * j + 1][3], &p.w);
#pragma unroll
      for (int d = 0; d < kWidth / 16; ++d) {
        const uint4 b = v.LoadTransposed(16 * j + lane % 16, 16 * d + lane / 16 * 8);
        Half::MultiplyAdd(p, {b.x, b.y}, out[2 * d]);
        Half::MultiplyAdd(p, {b.z, b.w}, out[2 * d + 1]);
      }
    }
  }

  // The online softmax, in base 2.
  __device__ void Exponentiate(float (&scores)[kSide / 8][4], float factor) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float top = -INFINITY;
#pragma unroll
      for (auto& four : scores) top = fmaxf(top, fmaxf(four[2 * r], four[2 * r + 1]));
      top = fmaxf(top, __shfl_xor_sync(kWholeWarp, top, 1));
      top = fmaxf(maxima[r], fmaxf(top, __shfl_xor_sync(kWholeWarp, top, 2)) * factor);
      const float fade = Exp2(maxima[r] - top);
      maxima[r] = top;
      sums[r] *= fade;
#pragma unroll
      for (int c = 2 * r; c < 2 * r + 2; ++c) {
#pragma unroll
        for (auto& four : out) four[c] *= fade;
#pragma unroll
        for (auto& four : scores) sums[r] += four[c] = Exp2(four[c] * factor - top);
      }
    }
  }

  // Goes through the warp's own rows of `tile`, so that the stores are whole rows.
  __device__ void Store(Tile& tile, int first, int count, uint16_t* to, int64_t pitch) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float sum = sums[r] + __shfl_xor_sync(kWholeWarp, sums[r], 1);
      sum += __shfl_xor_sync(kWholeWarp, sum, 2);
      const float inverse = sum == 0 ? 0 : 1 / sum;
#pragma unroll
      for (int d = 0; d < kWidth / 8; ++d) {
        uint16_t* pair = &tile.values[first + lane / 4 + 8 * r][8 * d + lane % 4 * 2];
        Half::Pack(out[d][2 * r] * inverse, out[d][2 * r + 1] * inverse,
                   reinterpret_cast<unsigned*>(pair));
      }
    }
    __syncwarp();
    for (int i = lane; i < kWarpRows * Tile::kRuns; i += 32) {
      const int row = first + i / Tile::kRuns, column = i % Tile::kRuns * 8;
      if (row < count) {
        *reinterpret_cast<uint4*>(to + row * pitch + column) =
            *reinterpret_cast<const uint4*>(&tile.values[row][column]);
      }
    }
  }

  int lane;
  uint4 queries[kWidth / 16] = {};
  float out[kWidth / 8][4] = {};
  float maxima[2] = {-1e38F, -1e38F};
  float sums[2] = {};
};

#endif

template <class Half, int kWidth>
__global__ void __launch_bounds__(kThreads, kWidth == 32 ? 6 : 4) AttentionKernel(HalfAttention a) {
#if __CUDA_ARCH__ >= 800
  __shared__ SharedTile<kWidth> q, k[2], v[2];
  const int lane = threadIdx.x % 32, own_rows = threadIdx.x / 32 * kWarpRows;
  const int64_t tile = blockIdx.x / a.heads, column = blockIdx.x % a.heads * kWidth;
  const int64_t s = SequenceOfTile(a.queries, tile, lane);
  const int64_t query = a.queries.offsets[s] + (tile - FirstTileOf(a.queries, s)) * kSide;
  const int queries = min(int64_t{kSide}, a.queries.offsets[s + 1] - query);
  if (queries <= 0) return;

  int64_t key = a.keys.offsets[s], end = a.keys.offsets[s + 1];
  const int64_t own_key = query + end - a.queries.offsets[s + 1];
  if (a.window > 0) {
    key = max(key, own_key - a.window + 1);
    end = min(end, own_key + queries - 1 + a.window);
  }
  const auto fetch = [&](int64_t first, int stage) {
    if (first >= end) return;
    const int keys = min(int64_t{kSide}, end - first);
    k[stage].Fetch(a.k + first * a.pitch + column, a.pitch, keys);
    v[stage].Fetch(a.v + first * a.pitch + column, a.pitch, keys);
  };
  const auto wait = [] {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
  };
  q.Fetch(a.q + query * a.pitch + column, a.pitch, queries);
  fetch(key, 0);
  wait();

  Warp<Half, kWidth> warp = {lane};
#pragma unroll
  for (int d = 0; d < kWidth / 16; ++d)
    warp.queries[d] = q.Load(own_rows + lane % 16, 16 * d + lane / 16 * 8);
  const PositionBias<const float> bias = a.bias.Row(blockIdx.x % a.heads);
  for (int stage = 0; key < end; key += kSide, stage ^= 1) {
    fetch(key + kSide, stage ^ 1);
    if (own_rows < queries) {
      warp.Take(a, bias, k[stage], v[stage], min(int64_t{kSide}, end - key),
                key - (own_key + own_rows + lane / 4));
    }
    wait();
  }
  const int64_t pitch = a.heads * kWidth;
  warp.Store(q, own_rows, queries, a.out + query * pitch + column, pitch);
#endif
}

template <class Half>
auto KernelFor(int head_width) {
  return head_width == 32 ? AttentionKernel<Half, 32> : AttentionKernel<Half, 64>;
}

}  // namespace

void Attend(DeviceContext& device, const HalfAttention& a) {
  if (a.query_rows == 0) return;
  const auto kernel = a.type == DataType::kFloat16 ? KernelFor<Float16>(a.head_width)
                                                   : KernelFor<BFloat16>(a.head_width);
  const auto blocks = static_cast<unsigned>((a.query_rows / kSide + a.queries.count) * a.heads);
  kernel<<<blocks, kThreads, 0, StreamOf(device)>>>(a);
  CheckLaunch();
}

}  // namespace lodflow::cuda
