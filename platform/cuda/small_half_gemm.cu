// A GEMM of few rows, with Ampere's instructions. Small tiles spread the weights over the GPU, and
// their warps then divide k.
#include "platform/cuda/small_half_gemm.h"

#include "platform/cuda/primitives.h"
#include "platform/cuda/shared_memory.h"

namespace lodflow::cuda {
namespace {

// A block takes kM × kN of c, and kK of k in each stage of its pipeline.
template <int kM, int kN, int kK, int kWarpsM, int kWarpsN, int kWarpsK, int kStages>
struct Tiling {
  static constexpr int kRows = kM, kColumns = kN;
  static constexpr int kThreads = 32 * kWarpsM * kWarpsN * kWarpsK;
  static constexpr int kDown = kM / kWarpsM / 16, kAcross = kN / kWarpsN / 16;

  struct Stage {
    SharedTile<kM, kK> a;
    SharedTile<kK, kN> b;
  };
  union Shared {
    Stage stages[kStages];
    float sums[kWarpsK][kM][kN + 8];
  };

  template <class Half, bool kGelu>
  __device__ static void Multiply(const HalfGemm& p, Shared& shared) {
    const int m = p.m, n = p.n, k = p.k;
    const unsigned down = (m + kM - 1) / kM;
    const int top = blockIdx.x % down * kM, left = blockIdx.x / down * kN;
    const auto* a = static_cast<const uint16_t*>(p.a) + int64_t{top} * k;
    const auto* b = static_cast<const uint16_t*>(p.b) + left;
    const auto fetch_a = [&](int stage, int first) {
      if (first < k)
        shared.stages[stage].a.template Fetch<kThreads>(a + first, k, m - top, k - first);
      CommitCopies();
    };
    const auto fetch_b = [&](int stage, int first) {
      if (first >= k) return;
      shared.stages[stage].b.template Fetch<kThreads>(b + int64_t{first} * n, n, k - first,
                                                      n - left);
    };
    for (int stage = 0; stage < kStages - 1; ++stage) fetch_b(stage, stage * kK);
    const int column = threadIdx.x * Run::kSize % kN;
    const bool has_column = left + column < n;
    const Run bias =
        p.bias != nullptr && has_column ? Run::Load(p.result, p.bias, left + column) : Run{};
    AwaitPrevious();
    for (int stage = 0; stage < kStages - 1; ++stage) fetch_a(stage, stage * kK);

    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, part = warp / (kWarpsM * kWarpsN);
    const int own_top = warp % kWarpsM * kDown * 16,
              own_left = warp / kWarpsM % kWarpsN * kAcross * 16;
    float sums[kDown][2 * kAcross][4] = {};
    for (int first = 0, stage = 0; first < k; first += kK, stage = (stage + 1) % kStages) {
      AwaitCopies<kStages - 2>();
      const int free = (stage + kStages - 1) % kStages;
      fetch_b(free, first + (kStages - 1) * kK);
      fetch_a(free, first + (kStages - 1) * kK);
#pragma unroll
      for (int d = 0; d < kK; d += 16 * kWarpsK)
        Add<Half>(shared.stages[stage], own_top, own_left, d + 16 * part, sums);
    }

    __syncthreads();
#pragma unroll
    for (int i = 0; i < kDown * 2 * kAcross * 2; ++i) {
      const int r = i / (4 * kAcross), c = i / 2 % (2 * kAcross), half = i % 2;
      float* to =
          &shared
               .sums[part][own_top + 16 * r + 8 * half + lane / 4][own_left + 8 * c + lane % 4 * 2];
      *reinterpret_cast<float2*>(to) = {sums[r][c][2 * half], sums[r][c][2 * half + 1]};
    }
    __syncthreads();
    const int rows = has_column ? min(kM, m - top) : 0;
#pragma unroll 4
    for (int row = threadIdx.x * Run::kSize / kN; row < rows; row += kThreads * Run::kSize / kN) {
      Run run = bias;
      for (const auto& each : shared.sums) run += *reinterpret_cast<const Run*>(&each[row][column]);
      Finish<Half, kGelu>(p, int64_t{top + row} * n + left + column, run);
    }
  }

  // Adds the 16 terms from `depth` on to a warp's sums.
  template <class Half>
  __device__ static void Add(const Stage& stage, int top, int left, int depth,
                             float (&sums)[kDown][2 * kAcross][4]) {
    uint4 a[kDown];
#pragma unroll
    for (int r = 0; r < kDown; ++r) a[r] = stage.a.Left(top + 16 * r, depth);
#pragma unroll
    for (int c = 0; c < kAcross; ++c) {
      const uint4 b = stage.b.Right(depth, left + 16 * c);
#pragma unroll
      for (int r = 0; r < kDown; ++r) {
        Half::MultiplyAdd(a[r], {b.x, b.y}, sums[r][2 * c]);
        Half::MultiplyAdd(a[r], {b.z, b.w}, sums[r][2 * c + 1]);
      }
    }
  }
};

template <class Half, bool kGelu, class Tiles>
__global__ void __launch_bounds__(Tiles::kThreads) SmallGemmKernel(HalfGemm gemm) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ uint4 memory[];
  Tiles::template Multiply<Half, kGelu>(gemm, *reinterpret_cast<typename Tiles::Shared*>(memory));
#endif
}

template <class Tiles>
void Launch(KernelChain& chain, const HalfGemm& gemm) {
  const auto kernel =
      ForEpilogue(gemm, []<class Half, bool kGelu>(Half, std::bool_constant<kGelu>) {
        return SmallGemmKernel<Half, kGelu, Tiles>;
      });
  chain.Launch(kernel, BlocksOf<Tiles>(gemm), Tiles::kThreads, gemm,
               sizeof(typename Tiles::Shared));
}

}  // namespace

void Multiply(KernelChain& chain, const HalfGemm& gemm) {
  using Tiny = Tiling<16, 16, 128, 1, 1, 4, 6>;
  using Small = Tiling<32, 32, 128, 1, 1, 8, 4>;
  using Large = Tiling<64, 64, 64, 2, 2, 2, 4>;
  constexpr int kEnoughBlocks = 132;
  if (BlocksOf<Tiny>(gemm) <= kEnoughBlocks) return Launch<Tiny>(chain, gemm);
  if (BlocksOf<Small>(gemm) <= kEnoughBlocks) return Launch<Small>(chain, gemm);
  IsHopper(chain.device()) ? MultiplyOnWarpgroups(chain, gemm) : Launch<Large>(chain, gemm);
}

}  // namespace lodflow::cuda
