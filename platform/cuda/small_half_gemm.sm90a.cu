// A GEMM of some hundreds or thousands of rows, on Hopper. One thread has the tensor memory
// accelerator (TMA) fill a ring of stages with panels, and each warpgroup multiplies 64 rows.
#include "platform/cuda/driver.h"
#include "platform/cuda/small_half_gemm.h"
#include "platform/cuda/wgmma.h"

namespace lodflow::cuda {
namespace {

using namespace wgmma;

struct Job {
  CUtensorMap a, b;
  HalfGemm gemm;
};

// What lies outside the matrix is read as zeros.
CUtensorMap PanelsOf(const void* matrix, uint64_t rows, uint64_t columns) {
  static const auto encode =
      FromDriver<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled", 12000);
  const cuuint64_t sizes[] = {columns, rows}, pitch = 2 * columns;
  const cuuint32_t panel[] = {kPanelSide, kPanelSide}, steps[] = {1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, const_cast<void*>(matrix), sizes, &pitch,
             panel, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  LODFLOW_CHECK(status == CUDA_SUCCESS, "CUDA cannot describe a matrix of {} × {}", rows, columns);
  return map;
}

__device__ void FetchPanel(const CUtensorMap& map, int row, int column, unsigned to, Barrier done) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(done.address)
      : "memory");
}

// A block takes kDown × kAcross panels of c.
template <int kDown, int kAcross, int kStages>
struct PanelTiling {
  static constexpr int kRows = kDown * kPanelSide, kColumns = kAcross * kPanelSide;
  static constexpr int kConsumers = kDown * kGroup, kThreads = kConsumers + 32;
  static constexpr int kStageBytes = (kDown + kAcross) * kPanelBytes;

  struct Shared {
    std::byte stages[kStages][kStageBytes];
    Run bias[kColumns / Run::kSize];
    uint64_t full[kStages], empty[kStages];
  };

  __device__ PanelTiling(const Job& job, Shared& shared) : job(job), shared(shared) {
    const unsigned down = (job.gemm.m + kRows - 1) / kRows;
    top = blockIdx.x % down * kRows;
    left = blockIdx.x / down * kColumns;
    if (threadIdx.x < kStages) {
      Full(threadIdx.x).Init(1);
      Empty(threadIdx.x).Init(kConsumers / 32);
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    }
    if (const int column = left + threadIdx.x * Run::kSize; column < left + kColumns) {
      const bool has_bias = job.gemm.bias != nullptr && column < job.gemm.n;
      shared.bias[threadIdx.x] =
          has_bias ? Run::Load(job.gemm.result, job.gemm.bias, column) : Run{};
    }
    __syncthreads();
  }

  __device__ static unsigned AddressOf(const void* p) { return __cvta_generic_to_shared(p); }
  __device__ Barrier Full(int turn) const { return {AddressOf(&shared.full[turn % kStages])}; }
  __device__ Barrier Empty(int turn) const { return {AddressOf(&shared.empty[turn % kStages])}; }
  // Those of a come first.
  __device__ unsigned Panel(int turn, int number) const {
    return AddressOf(shared.stages[turn % kStages]) + number * kPanelBytes;
  }

  __device__ void Produce() const {
    const auto fetch_b = [&](int turn) {
      Full(turn).ArriveAndExpect(kStageBytes);
      for (int j = 0; j < kAcross; ++j)
        FetchPanel(job.b, turn * kPanelSide, left + j * kPanelSide, Panel(turn, kDown + j),
                   Full(turn));
    };
    asm volatile("prefetch.tensormap [%0];" ::"l"(&job.a));
    for (int turn = 0; turn < min(turns, kStages); ++turn) fetch_b(turn);
    AwaitPrevious();
    for (int turn = 0; turn < turns; ++turn) {
      if (turn >= kStages) {
        Empty(turn).Wait((turn / kStages - 1) & 1);
        fetch_b(turn);
      }
      for (int i = 0; i < kDown; ++i)
        FetchPanel(job.a, top + i * kPanelSide, turn * kPanelSide, Panel(turn, i), Full(turn));
    }
  }

  template <class Half, bool kGelu>
  __device__ void Consume() const {
    const int group = threadIdx.x / kGroup, lane = threadIdx.x % 32;
    float sums[kColumns / 2] = {};
    AwaitPrevious();
    for (int turn = 0; turn < turns; ++turn) {
      Full(turn).Wait(turn / kStages & 1);
      Begin();
#pragma unroll
      for (int k = 0; k < kPanelSide; k += 16) {
        wgmma::Multiply<Half, kColumns>(Operand<false>(Panel(turn, group), k),
                                        Operand<true>(Panel(turn, kDown), k), true, sums);
      }
      Commit();
      Await<1>(sums);
      if (turn > 0 && lane == 0) Empty(turn - 1).Arrive();
    }
    Await<0>(sums);

    // Of 16 columns, a thread has two in each half. Neighbours swap two, so that each has a run.
    const bool second = lane % 2 == 1;
    const int row = top + threadIdx.x / 32 * 16 + lane / 4, own = lane % 2 * 8 + lane / 2 % 2 * 4;
    const int rows = job.gemm.m - row, columns = job.gemm.n - left - own;
    const int64_t first = row * job.gemm.n + left + own;
#pragma unroll
    for (int i = 0; i < kColumns / 8; ++i) {
      const float *low = sums + i / 2 * 8 + i % 2 * 2, *high = low + 4;
      const float x = __shfl_xor_sync(~0U, second ? low[0] : high[0], 1);
      const float y = __shfl_xor_sync(~0U, second ? low[1] : high[1], 1);
      Run run = second ? Run{x, y, high[0], high[1]} : Run{low[0], low[1], x, y};
      const int down = i % 2 * 8, across = i / 2 * 16;
      run += shared.bias[(own + across) / Run::kSize];
      Finish<Half, kGelu>(job.gemm, first + down * job.gemm.n + across, run,
                          down < rows && across < columns);
    }
  }

  const Job& job;
  Shared& shared;
  const int turns = (job.gemm.k + kPanelSide - 1) / kPanelSide;
  int top, left;
};

template <class Half, bool kGelu, class Tiles>
__global__ void __launch_bounds__(Tiles::kThreads)
    PanelGemmKernel(const __grid_constant__ Job job) {
  extern __shared__ __align__(kSwizzleBytes) uint4 panels[];
  const Tiles tiles(job, *reinterpret_cast<typename Tiles::Shared*>(panels));
  if (threadIdx.x < Tiles::kConsumers) {
    tiles.template Consume<Half, kGelu>();
  } else if (threadIdx.x == Tiles::kConsumers) {
    tiles.Produce();
  }
}

template <class Tiles>
void LaunchPanels(KernelChain& chain, const HalfGemm& gemm) {
  const auto kernel =
      ForEpilogue(gemm, []<class Half, bool kGelu>(Half, std::bool_constant<kGelu>) {
        return PanelGemmKernel<Half, kGelu, Tiles>;
      });
  chain.Launch(kernel, BlocksOf<Tiles>(gemm), Tiles::kThreads,
               Job{PanelsOf(gemm.a, gemm.m, gemm.k), PanelsOf(gemm.b, gemm.k, gemm.n), gemm},
               sizeof(typename Tiles::Shared));
}

}  // namespace

void MultiplyOnWarpgroups(KernelChain& chain, const HalfGemm& gemm) {
  // The smallest tiles whose blocks all run at once. Two medium ones fit on a multiprocessor.
  using Small = PanelTiling<1, 1, 6>;
  using Medium = PanelTiling<1, 2, 4>;
  using Large = PanelTiling<3, 2, 4>;
  constexpr int kMultiprocessors = 132;
  if (BlocksOf<Small>(gemm) <= kMultiprocessors) return LaunchPanels<Small>(chain, gemm);
  if (BlocksOf<Medium>(gemm) <= 2 * kMultiprocessors) return LaunchPanels<Medium>(chain, gemm);
  LaunchPanels<Large>(chain, gemm);
}

}  // namespace lodflow::cuda
