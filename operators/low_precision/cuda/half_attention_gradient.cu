// FlashAttention-2's backward pass, with the formulas of sequence_attention. It runs twice, so that
// it needs no atomic additions: blocks first own queries, for dQ and the bias, and then keys.
//
//   a block owns   it goes through   scores       slopes        it adds up
//   Q and dOut     K and V           Q·Kᵀ         dOut·Vᵀ       dQ = dS·K
//   K and V        Q and dOut        K·Qᵀ         V·dOutᵀ       dK = dSᵀ·Q, dV = Pᵀ·dOut
#include "operators/low_precision/cuda/attention_tiles.h"

namespace lodflow::cuda {
namespace attention {
namespace {

// What the first run finds for each query and head.
struct alignas(16) Line {
  float log_sum;
  float dot;  // Σ dOut * Out
  uint32_t seed;
};

struct Job {
  HalfAttention a;
  AttentionGradients d;  // With a bias for each block.
  Line* lines;
};

template <int kWidth>
__device__ Line FindLine(const Job& job, const Task& task, const Tile<kWidth>& dout, int r) {
  const HalfAttention& a = job.a;
  const bool exists = OwnRow(r) < task.rows;
  const int64_t line = (task.row + OwnRow(r)) * a.heads + task.head;
  float dot = 0;
#pragma unroll
  for (int column = Lane() % 4 * 8; exists && column < kWidth; column += 32) {
    alignas(16) uint16_t out[8];
    *reinterpret_cast<uint4*>(out) = *reinterpret_cast<uint4*>(a.out + line * kWidth + column);
#pragma unroll
    for (int j = 0; j < 8; ++j)
      dot += BFloat16::Widen(out[j]) * BFloat16::Widen(dout.values[OwnRow(r)][column + j]);
  }
  const Line found = {exists ? a.log_sums[line] : 0, RowSum(dot), a.dropout.SeedOf(line)};
  if (exists && Lane() % 4 == 0) job.lines[line] = found;
  return found;
}

// Adds up the diagonals of a tile of dS, whose first element has that `distance`.
[[maybe_unused]] __device__ void AddToBias(const Task& task, const Scores& ds, int64_t distance,
                                           PositionBias<float> sums) {
  __shared__ Tile<kSide> tile;
  __shared__ float diagonals[2 * kSide];
  PutRows<BFloat16>(ds.values, tile);
  __syncthreads();
  const int own = threadIdx.x, shift = own - kSide;
  float sum = 0;
  for (int row = max(0, -shift); row < min(task.rows, kSide - shift); ++row)
    sum += BFloat16::Widen(tile.values[row][row + shift]);
  diagonals[own] = sum;
  __syncthreads();
  // The outermost columns have several diagonals, of which the first adds the others.
  const auto column_of = [&](int diagonal) { return sums.ColumnOf(distance + diagonal - kSide); };
  if (own > 0 && column_of(own - 1) == column_of(own)) return;
  for (int next = own + 1; next < 2 * kSide && column_of(next) == column_of(own); ++next)
    sum += diagonals[next];
  sums.values[column_of(own)] += sum;
}

template <int kWidth, bool kOwnsKeys>
__global__ void __launch_bounds__(kThreads) BackwardKernel(Job job) {
#if __CUDA_ARCH__ >= 800
  const HalfAttention& a = job.a;
  __shared__ Tile<kWidth> tiles[2][2];
  __shared__ Line other_lines[2][kOwnsKeys ? kSide : 1];
  AwaitPrevious();
  const Task task(a, kOwnsKeys ? a.keys : a.queries, kOwnsKeys ? a.queries : a.keys);
  if (task.rows <= 0) return;
  const auto fetch = [&](bool keys, int64_t first, int count, int stage) {
    if (count <= 0) return;
    Fetch(task, keys ? a.k : a.q, a.pitch, first, count, tiles[stage][0]);
    Fetch(task, keys ? a.v : job.d.out, keys ? a.pitch : a.heads * kWidth, first, count,
          tiles[stage][1]);
    if (const int row = threadIdx.x; kOwnsKeys && !keys && row < count)
      CopyAsync(&other_lines[stage][row], job.lines + (first + row) * a.heads + task.head);
  };
  fetch(kOwnsKeys, task.row, task.rows, 1);
  fetch(!kOwnsKeys, task.begin, task.CountFrom(task.begin), 0);
  AwaitTiles();
  const OwnRows<BFloat16, kWidth> for_scores(tiles[1][0]), for_slopes(tiles[1][1]);
  Line own_lines[2] = {};
  if constexpr (!kOwnsKeys) {
#pragma unroll
    for (int r = 0; r < 2; ++r) own_lines[r] = FindLine(job, task, tiles[1][1], r);
  }
  __syncthreads();

  const PositionBias<const float> bias = a.bias.Row(task.head);
  const int window = a.window > 0 ? a.window : INT_MAX;
  Sums<BFloat16, kWidth> sums, dv;
  int stage = 0;
  for (int64_t first = task.begin; first < task.end; first += kSide, stage ^= 1) {
    fetch(!kOwnsKeys, first + kSide, task.CountFrom(first + kSide), stage ^ 1);
    const int count = task.CountFrom(first);
    Scores ds;
    if (WarpTop() < task.rows) {
      Scores p = for_scores.Times(tiles[stage][0], count);
      ds = for_slopes.Times(tiles[stage][1], count);
      Scores::ForEach(task, first, [&](int i, int, int, int) { p[i] *= a.scale * kLog2E; });
      if (bias.values != nullptr) {
        Scores::ForEach(task, first, [&](int i, int, int, int apart) {
          p[i] += bias[kOwnsKeys ? -apart : apart] * kLog2E;
        });
      }
      const auto differentiate = [&](auto drops) {
        Scores::ForEach(task, first, [&](int i, int r, int column, int apart) {
          const Line& line = kOwnsKeys ? other_lines[stage][column] : own_lines[r];
          const int64_t key = kOwnsKeys ? task.row + OwnRow(r) : first + column;
          const bool seen = column < count && abs(apart) < window;
          const float weight = Exp2(p[i] - line.log_sum);
          const float kept = drops ? a.dropout.FactorOf(line.seed, key) : 1;
          ds[i] = seen ? weight * (ds[i] * kept - line.dot) : 0;
          p[i] = seen ? weight * kept : 0;
        });
      };
      a.dropout.drops() ? differentiate(std::true_type()) : differentiate(std::false_type());
      sums.Add(ds, tiles[stage][0], count);
      if constexpr (kOwnsKeys) dv.Add(p, tiles[stage][1], count);
    }
    if constexpr (!kOwnsKeys) {
      const PositionBias<float> all = {job.d.bias, bias.farthest};
      if (all.values != nullptr) AddToBias(task, ds, first - task.aligned, all.Row(blockIdx.x));
    }
    AwaitTiles();
  }
  sums.Scale(0, a.scale);
  sums.Scale(1, a.scale);
  sums.Store(task, tiles[0][0], kOwnsKeys ? job.d.k : job.d.q, a.pitch);
  if constexpr (kOwnsKeys) dv.Store(task, tiles[0][1], job.d.v, a.pitch);
#endif
}

}  // namespace
}  // namespace attention

void Differentiate(KernelChain& chain, const HalfAttention& a, const AttentionGradients& d) {
  using namespace attention;
  DeviceContext& device = chain.device();
  const Buffer lines = device.allocator().Allocate(a.query_rows * a.heads * sizeof(Line));
  Job job = {a, d, lines.data<Line>()};
  const AxisSplit by_tile = {1, TilesOf(a.queries, a.query_rows), a.heads * a.bias.Columns()};
  Buffer bias_sums;
  if (d.bias != nullptr) {
    const int64_t bytes = by_tile.count * by_tile.inner * sizeof(float);
    bias_sums = device.allocator().Allocate(bytes);
    device.Zero(job.d.bias = bias_sums.data<float>(), bytes);
  }
  const bool narrow = a.head_width == 32;
  chain.Launch(narrow ? BackwardKernel<32, false> : BackwardKernel<64, false>,
               by_tile.count * a.heads, kThreads, job);
  chain.Launch(narrow ? BackwardKernel<32, true> : BackwardKernel<64, true>,
               TilesOf(a.keys, d.key_rows) * a.heads, kThreads, job);
  if (d.bias != nullptr) device.SumAxis(DataType::kFloat32, job.d.bias, by_tile, 1, d.bias);
}

}  // namespace lodflow::cuda
