// A grouped float32 GEMM on Hopper's tensor cores, with operands that are split into three bfloat16
// parts (BFloat16x3). A block takes tiles of 128 × 128 one after another, and k in chunks of 64.
// Its four warpgroups are specialized, and meet at two stages in shared memory:
//
//   two producers   One reads a, and one b. Each splits a chunk into a stage that is empty.
//   two consumers   Each multiplies 64 rows of a stage that is full (wgmma), and writes them to c.
//
// Tensor cores round their sums towards zero, so the error of a long sum would grow with its
// length. They therefore add up only one chunk, smallest products first, and ordinary additions do
// the rest.
#include "platform/cuda/grouped_gemm.h"
#include "platform/cuda/wgmma.h"
#include "platform/expression.h"
#include "platform/for_each.h"

namespace lodflow::cuda {
namespace {

using namespace wgmma;

constexpr int kSide = 128;
constexpr int kDepth = 64;
constexpr int kSums = kSide * kSide / 2 / kGroup;  // Of a consumer's thread.
constexpr TaskSizes kSizes = {.tile = kSide, .least_depth = 512};

// A part of a chunk is two panels.
constexpr int kPartBytes = 2 * kPanelBytes;
constexpr int kOperandBytes = BFloat16x3::kParts * kPartBytes;
constexpr int kStageBytes = 2 * kOperandBytes;
constexpr int kSharedBytes = 2 * kStageBytes + 48;

// A thread's place in the ring of stages. After the stages come, for each, its two mbarriers and a
// byte from each producing warp, which says whether a product of its values may be infinite.
class Ring {
 public:
  __device__ explicit Ring(unsigned memory) : memory_(memory) {
    if (threadIdx.x < 4) Barrier{memory + 2 * kStageBytes + 8 * threadIdx.x}.Init(2 * kGroup);
    __syncthreads();
  }

  __device__ unsigned Stage() const { return memory_ + turn_ % 2 * kStageBytes; }

  __device__ void AwaitEmpty() const { Wait(kEmpty, ~turn_ >> 1 & 1); }
  __device__ void Filled(bool large) {
    const auto any = static_cast<unsigned>(__any_sync(~0U, large));
    if (threadIdx.x % Team::kSize == 0)
      asm volatile("st.shared.u8 [%0], %1;" ::"r"(At(kLarge) + threadIdx.x / Team::kSize % 8),
                   "r"(any));
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    Arrive(kFull);
  }

  /// Returns whether the stage has a large value.
  __device__ bool AwaitFull() const {
    Wait(kFull, turn_ >> 1 & 1);
    uint64_t flags = 0;
    asm volatile("ld.shared.u64 %0, [%1];" : "=l"(flags) : "r"(At(kLarge)));
    return __any_sync(~0U, flags != 0) != 0;
  }
  __device__ void Emptied() { Arrive(kEmpty); }

 private:
  enum Word { kFull, kEmpty, kLarge };

  __device__ unsigned At(Word word) const {
    return memory_ + 2 * kStageBytes + 8 * (2 * word + turn_ % 2);
  }
  __device__ void Wait(Word barrier, unsigned parity) const { Barrier{At(barrier)}.Wait(parity); }
  __device__ void Arrive(Word barrier) {
    Barrier{At(barrier)}.Arrive();
    ++turn_;
  }

  const unsigned memory_;
  unsigned turn_ = 0;
};

// One operand of a tile, which has a *line* for each row of a or column of b.
struct Lines {
  const float* first;  // At the tile's first line and first k.
  int pitch;
  int count;
  int depth;
  int offset;  // In a stage.
};

template <bool kKIsRow>
__device__ __forceinline__ void Produce(const Lines& lines, Ring& ring) {
  constexpr int kVec4s = kSide * kDepth / 4 / kGroup;
  const int row = threadIdx.x % kGroup / 16, column = threadIdx.x % 16 * 4;
  const float* from = lines.first + int64_t{row} * lines.pitch + column;
  const int own = lines.offset + row * kRowBytes + (2 * column ^ 16 * row);
  const int lines_left = lines.count - (kKIsRow ? column : row);
#pragma unroll 1
  for (int k_left = lines.depth; k_left > 0; k_left -= kDepth) {
    float4 values[kVec4s];
#pragma unroll
    for (int i = 0; i < kVec4s; ++i) {
      const int down = 8 * (kKIsRow ? i / 2 : i), across = kKIsRow ? i % 2 * 64 : 0;
      const bool real = kKIsRow ? down < k_left - row && across < lines_left
                                : down < lines_left && column < k_left;
      values[i] = real ? __ldcg(reinterpret_cast<const float4*>(from + across)) : float4{};
      if (!kKIsRow || i % 2 == 1) from += int64_t{8} * lines.pitch;
      // The compiler would else keep an address for each vec4, and run out of registers.
      asm volatile("" : "+l"(from));
    }
    if (!kKIsRow) from += kDepth - int64_t{kSide} * lines.pitch;

    ring.AwaitEmpty();
    const unsigned to = ring.Stage() + own;
    float largest = 0;
#pragma unroll
    for (int i = 0; i < kVec4s; ++i) {
      const float4 v = values[i];
      largest = fmaxf(fmaxf(largest, fmaxf(fabsf(v.x), fabsf(v.y))), fmaxf(fabsf(v.z), fabsf(v.w)));
      unsigned low[BFloat16x3::kParts], high[BFloat16x3::kParts];
      BFloat16x3::Pack(v.x, v.y, low);
      BFloat16x3::Pack(v.z, v.w, high);
      const int at = kKIsRow ? i % 2 * kPanelBytes + i / 2 * kSwizzleBytes : i * kSwizzleBytes;
#pragma unroll
      for (int part = 0; part < BFloat16x3::kParts; ++part) {
        asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(to + at + part * kPartBytes),
                     "r"(low[part]), "r"(high[part]));
      }
    }
    ring.Filled(largest > 0x1p60F);
  }
}

// The sums of one chunk, for a consumer's 64 × 128 of the tile.
template <bool kKIsRowOfA, bool kKIsRowOfB>
struct ChunkSums {
  // Of the last `kCount` pairs of parts, which grow in size.
  template <int kCount>
  __device__ __forceinline__ void Multiply(unsigned a, unsigned b) {
    constexpr int kPairs[][2] = {{2, 0}, {1, 1}, {0, 2}, {1, 0}, {0, 1}, {0, 0}};
    Begin();
#pragma unroll
    for (int i = 0; i < kCount * kDepth / 16; ++i) {
      const int pair = 6 - kCount + i / (kDepth / 16), k = i % (kDepth / 16) * 16;
      wgmma::Multiply<BFloat16, kSide>(
          Operand<kKIsRowOfA>(a, k).After(kPairs[pair][0] * kPartBytes),
          Operand<kKIsRowOfB>(b, k).After(kPairs[pair][1] * kPartBytes), i > 0, values);
    }
    Commit();
    Await<0>(values);
  }

  float values[kSums] = {};
};

class Consumer {
 public:
  __device__ Consumer(const Task& p, const Assignment& own, int half)
      : p_(p), own_(own), half_(half) {}

  __device__ __forceinline__ void Run(Ring& ring) {
    if (p_.transpose_a) {
      p_.transpose_b ? Multiply<true, false>(ring) : Multiply<true, true>(ring);
    } else {
      p_.transpose_b ? Multiply<false, false>(ring) : Multiply<false, true>(ring);
    }
    if (p_.splits == 1 || AddSplits()) Epilogue();
  }

 private:
  template <bool kKIsRowOfA, bool kKIsRowOfB>
  __device__ __forceinline__ void Multiply(Ring& ring) {
    ChunkSums<kKIsRowOfA, kKIsRowOfB> chunk;
#pragma unroll 1
    for (int k = own_.first_k; k < own_.end_k; k += kDepth) {
      const bool may_overflow = ring.AwaitFull();
      const unsigned a = ring.Stage() + half_ * kPanelBytes, b = ring.Stage() + kOperandBytes;
      if (may_overflow) {
        chunk.template Multiply<1>(a, b);
#pragma unroll
        for (int i = 0; i < kSums; ++i) sums_[i] += IsFinite(chunk.values[i]) ? 0 : chunk.values[i];
      }
      chunk.template Multiply<6>(a, b);
      ring.Emptied();
      if (may_overflow) {
#pragma unroll
        for (int i = 0; i < kSums; ++i) sums_[i] += IsFinite(sums_[i]) ? chunk.values[i] : 0;
      } else {
#pragma unroll
        for (int i = 0; i < kSums; ++i) sums_[i] += chunk.values[i];
      }
    }
  }

  // As IsLastBlock, for the consumers that have the same half of a tile.
  __device__ bool IsLast() const {
    __threadfence();
    asm volatile("bar.sync %0, %1;" ::"r"(1 + half_), "n"(kGroup) : "memory");
    const unsigned others = p_.splits - 1;
    int last = threadIdx.x % kGroup == 0 &&
               atomicInc(p_.counters + 2 * own_.tile + half_, others) == others;
    asm volatile(
        "{ .reg .pred p; setp.ne.s32 p, %0, 0; bar.red.or.pred p, %1, %2, p; selp.s32 %0, 1, 0, p; "
        "}"
        : "+r"(last)
        : "r"(1 + half_), "n"(kGroup)
        : "memory");
    __threadfence();
    return last != 0;
  }

  // True in the last, which then has the sums of all.
  __device__ __forceinline__ bool AddSplits() {
    constexpr int kVec4s = kSums / 4, kThreads = 2 * kGroup;
    float4* partial = reinterpret_cast<float4*>(p_.partial) +
                      int64_t{own_.tile} * p_.splits * kVec4s * kThreads + threadIdx.x;
#pragma unroll
    for (int i = 0; i < kVec4s; ++i) {
      float* four = sums_ + 4 * i;
      partial[(own_.split * kVec4s + i) * kThreads] = {four[0], four[1], four[2], four[3]};
      four[0] = four[1] = four[2] = four[3] = 0;
    }
    if (!IsLast()) return false;
#pragma unroll 1
    for (int split = 0; split < p_.splits; ++split) {
#pragma unroll
      for (int i = 0; i < kVec4s; ++i) {
        const float4 v = __ldcg(partial + (split * kVec4s + i) * kThreads);
        sums_[4 * i] += v.x, sums_[4 * i + 1] += v.y, sums_[4 * i + 2] += v.z,
            sums_[4 * i + 3] += v.w;
      }
    }
    return true;
  }

  // Each warp has 16 rows, as a row of the Sums in mma_tile.h.
  __device__ __forceinline__ void Epilogue() {
    const int top = own_.top + threadIdx.x / Team::kSize * 16 + threadIdx.x % Team::kSize / 4;
    const int left = own_.left + threadIdx.x % 4 * 2;
    float* first = static_cast<float*>(p_.c) + top * p_.c_pitch + left;
    float* const rows[] = {first, first + 8 * p_.c_pitch};
    const int down = static_cast<int>(p_.m) - top, across = static_cast<int>(p_.n) - left;
    const auto for_each_pair = [&](const auto& visit) {
#pragma unroll
      for (int i = 0; i < kSums / 2; ++i) {
        if (i % 2 * 8 < down && i / 2 * 8 < across)
          visit(sums_ + 2 * i, reinterpret_cast<float2*>(rows[i % 2] + i / 2 * 8),
                left + i / 2 * 8);
      }
    };
    if (p_.accumulate)
      for_each_pair([](float* pair, const float2* c, int) { pair[0] += c->x, pair[1] += c->y; });
    if (const auto* bias = static_cast<const float*>(p_.bias)) {
      for_each_pair([&](float* pair, const float2*, int column) {
        pair[0] += bias[column], pair[1] += bias[column + 1];
      });
    }
    if (p_.activation != Activation::kIdentity) {
#pragma unroll
      for (float& sum : sums_) sum = Activate(p_.activation, sum);
    }
    for_each_pair([](const float* pair, float2* c, int) { *c = {pair[0], pair[1]}; });
  }

  const Task& p_;
  const Assignment own_;
  const int half_;
  float sums_[kSums] = {};
};

__global__ void __launch_bounds__(4 * kGroup, 1) SplitKernel(const __grid_constant__ Tasks tasks) {
  extern __shared__ __align__(kSwizzleBytes) float4 shared[];
  Ring ring(static_cast<unsigned>(__cvta_generic_to_shared(shared)));
  const int group = __shfl_sync(~0U, threadIdx.x / kGroup, 0);
  if (group < 2) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 168;");
    for (int block = blockIdx.x; block < tasks.blocks; block += gridDim.x) {
      const Task& p = tasks.Of(block);
      Consumer(p, Assignment(p, kSide, block), group).Run(ring);
    }
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 88;");
    for (int block = blockIdx.x; block < tasks.blocks; block += gridDim.x) {
      const Task& p = tasks.Of(block);
      const Assignment own(p, kSide, block);
      const bool is_b = group == 3, k_is_row = is_b ? !p.transpose_b : p.transpose_a;
      const int64_t pitch = is_b ? p.b_pitch : p.a_pitch;
      const int line = is_b ? own.left : own.top;
      const Lines lines = {static_cast<const float*>(is_b ? p.b : p.a) +
                               (k_is_row ? own.first_k * pitch + line : line * pitch + own.first_k),
                           static_cast<int>(pitch), static_cast<int>(is_b ? p.n : p.m) - line,
                           own.end_k - own.first_k, is_b ? kOperandBytes : 0};
      k_is_row ? Produce<true>(lines, ring) : Produce<false>(lines, ring);
    }
  }
}

}  // namespace

bool SuitsSplitGroup(const Product& p, bool shares_launch) {
  constexpr int64_t kLargest = 1 << 27;
  const auto has_vec4s = [](const void* matrix, int64_t pitch, int64_t columns) {
    return reinterpret_cast<uintptr_t>(matrix) % 16 == 0 && pitch % 4 == 0 && columns % 4 == 0 &&
           pitch < kLargest;
  };
  const int64_t tiles = TilesOf(p, kSide);
  if (p.batch.count > 1 || p.k < kDepth || std::max({p.m, p.n, p.k, tiles}) >= kLargest)
    return false;
  // At its best this is twice as fast as cuBLAS, so most of the tiles and the GPU must be in use.
  const bool fills = 10 * p.m * p.n >= 7 * tiles * kSide * kSide &&
                     tiles * SplitsOf(p, kSizes) >= (shares_launch ? 32 : 64);
  return fills && has_vec4s(p.a, p.a_pitch, p.transpose_a ? p.m : p.k) &&
         has_vec4s(p.b, p.b_pitch, p.transpose_b ? p.k : p.n) && has_vec4s(p.c, p.c_pitch, p.n);
}

void MultiplySplitGroup(DeviceContext& device, std::span<const Product> gemms) {
  CheckCuda(
      cudaFuncSetAttribute(SplitKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes),
      "give a kernel shared memory");
  int multiprocessors = 0;
  CheckCuda(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount,
                                   device.place().device),
            "describe the GPU");
  Buffer partial;
  const Tasks tasks = CutIntoTasks(device, gemms, kSizes, partial);
  SplitKernel<<<std::min(tasks.blocks, multiprocessors), 4 * kGroup, kSharedBytes,
                StreamOf(device)>>>(tasks);
  CheckLaunch();
}

}  // namespace lodflow::cuda
