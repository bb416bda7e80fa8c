// The kernels in which a thread needs only a few neighbours in a row.
#include <algorithm>

#include "operators/low_precision/half_kernels.h"
#include "platform/cuda/half_run.h"
#include "platform/cuda/last_block.h"
#include "platform/cuda/primitives.h"
#include "platform/for_each.h"

namespace lodflow::cuda {
namespace {

template <class Body>
struct Runs {
  int64_t rows, width;
  Body body;
};

template <class Body>
__global__ void RunKernel(Runs<Body> runs) {
  AwaitPrevious();
  const int64_t i = (int64_t{blockIdx.x} * kBlockThreads + threadIdx.x) * Run::kSize;
  if (const int64_t row = i / runs.width; row < runs.rows) runs.body(row, i - row * runs.width);
}

// Calls `body(row, column)` for the first element of each run.
template <class Body>
void ForEachRun(KernelChain& chain, int64_t rows, int64_t width, const Body& body) {
  const int64_t blocks = (rows * width / Run::kSize + kBlockThreads - 1) / kBlockThreads;
  chain.Launch(RunKernel<Body>, blocks, kBlockThreads, Runs<Body>{rows, width, body});
}

// A block takes a strip of columns, in one part of the rows. Its warps take those in turn.
constexpr int kStripColumns = Team::kSize * Run::kSize;
constexpr int kWarps = kBlockThreads / Team::kSize;

struct EpilogueJob : EpilogueGradient {
  int strips, parts;
  float* partial_sums;
  unsigned* counters;
};

// The sum of each warp's `own`, in the first warp.
__device__ Run SumOverWarps(Run own) {
  __shared__ Run sums[kWarps][Team::kSize];
  const int lane = threadIdx.x % Team::kSize;
  sums[threadIdx.x / Team::kSize][lane] = own;
  __syncthreads();
  for (int warp = 1; warp < kWarps; ++warp) own += sums[warp][lane];
  return own;
}

__global__ void EpilogueGradientKernel(EpilogueJob job) {
  constexpr DataType kType = DataType::kBFloat16;
  const int strip = blockIdx.x % job.strips, part = blockIdx.x / job.strips;
  const int warp = threadIdx.x / Team::kSize;
  const int64_t column = strip * kStripColumns + threadIdx.x % Team::kSize * Run::kSize;
  const bool has_column = column < job.width;
  AwaitPrevious();
  Run total = {};
#pragma unroll 4
  for (int64_t row = part * kWarps + warp; has_column && row < job.rows;
       row += job.parts * kWarps) {
    const int64_t at = row * job.width + column;
    Run d = Run::Load(job.given_type, job.given, at);
    if (job.activation != HalfGemm::Activation::kNone) {
      const Run x = Run::Load(kType, job.activated, at);
      for (int j = 0; j < Run::kSize; ++j)
        d[j] *= job.activation == HalfGemm::Activation::kGelu ? TanhGelu::Slope(x[j]) : x[j] > 0;
    }
    if (job.sums != nullptr) d.Store(kType, job.sums, at);
    total += d;
  }
  if (job.bias == nullptr) return;
  total = SumOverWarps(total);
  if (warp == 0 && has_column) total.Store(job.partial_sums + part * job.width + column);
  if (!IsLastBlock(job.counters + strip, job.parts)) return;
  total = {};
  for (int p = warp; has_column && p < job.parts; p += kWarps) {
    const float4 four =
        __ldcg(reinterpret_cast<float4*>(job.partial_sums + p * job.width + column));
    total += {four.x, four.y, four.z, four.w};
  }
  total = SumOverWarps(total);
  if (warp == 0 && has_column) total.Store(job.bias + column);
}

}  // namespace

void Round(KernelChain& chain, const float* values, int64_t count, DataType type, void* to) {
  ForEachRun(
      chain, 1, count,
      LODFLOW_LAMBDA(int64_t, int64_t at) { Run::Load(values + at).Store(type, to, at); });
}

void Differentiate(KernelChain& chain, const EpilogueGradient& gradient) {
  const int64_t strips = (gradient.width + kStripColumns - 1) / kStripColumns;
  const int64_t parts = std::clamp<int64_t>(std::min(gradient.rows / 32, 1024 / strips), 1, 128);
  const Buffer partial_sums =
      chain.device().allocator().Allocate(parts * gradient.width * sizeof(float));
  chain.Launch(EpilogueGradientKernel, strips * parts, kBlockThreads,
               EpilogueJob{gradient, static_cast<int>(strips), static_cast<int>(parts),
                           partial_sums.data<float>(), CountersOf(chain.device())});
}

void Apply(KernelChain& chain, const Gate& gate) {
  ForEachRun(
      chain, gate.rows, gate.width, LODFLOW_LAMBDA(int64_t row, int64_t column) {
        const int64_t at = 2 * row * gate.width + column;
        Run a = Run::Load(gate.type, gate.x, at);
        const Run b = Run::Load(gate.type, gate.x, at + gate.width);
        for (int j = 0; j < Run::kSize; ++j) a[j] = TanhGelu::Of(a[j]) * b[j];
        a.Store(gate.type, gate.y, row * gate.width + column);
      });
}

void Differentiate(KernelChain& chain, const Gate& gate, void* dx) {
  ForEachRun(
      chain, gate.rows, gate.width, LODFLOW_LAMBDA(int64_t row, int64_t column) {
        const int64_t at = 2 * row * gate.width + column;
        const Run a = Run::Load(gate.type, gate.x, at);
        Run da = Run::Load(gate.type, gate.x, at + gate.width);
        Run db = Run::Load(gate.type, gate.y, row * gate.width + column);
        for (int j = 0; j < Run::kSize; ++j) {
          da[j] *= db[j] * TanhGelu::Slope(a[j]);
          db[j] *= TanhGelu::Of(a[j]);
        }
        da.Store(gate.type, dx, at);
        db.Store(gate.type, dx, at + gate.width);
      });
}

void Apply(KernelChain& chain, const Rotation& r) {
  ForEachRun(
      chain, r.rows, r.width / 2, LODFLOW_LAMBDA(int64_t row, int number) {
        const int pair = number % r.pairs, column = 2 * number - pair;
        const int64_t at = row * r.width + column;
        Run a = Run::Load(r.type, r.x, at), b = Run::Load(r.type, r.x, at + r.pairs);
        if (3 * column < 2 * r.width) {
          const Run cos = Run::Load(r.cos + row * r.pairs + pair);
          const Run sin = Run::Load(r.sin + row * r.pairs + pair);
          for (int j = 0; j < Run::kSize; ++j) {
            const float s = r.inverse ? -sin[j] : sin[j], first = a[j];
            a[j] = first * cos[j] - b[j] * s;
            b[j] = b[j] * cos[j] + first * s;
          }
        }
        a.Store(r.type, r.y, at);
        b.Store(r.type, r.y, at + r.pairs);
      });
}

}  // namespace lodflow::cuda
