// Hopper's warpgroup-level matrix multiply-accumulate, for code that is compiled for sm_90a.
//
// Its operands lie in shared memory as *panels* of 64 × 64 numbers of 16 bits, in rows of 128 bytes
// that lie as in the matrix. The 16-byte pieces of each row are swizzled.
#pragma once

#include <type_traits>

#include "platform/cuda/mma_16bit.h"

namespace lodflow::cuda::wgmma {

inline constexpr int kGroup = 128;  ///< The threads of a warpgroup.
inline constexpr int kPanelSide = 64;
inline constexpr int kRowBytes = 128;
inline constexpr int kSwizzleBytes = 8 * kRowBytes;
inline constexpr int kPanelBytes = kPanelSide * kRowBytes;

/// An operand's 16 values of k, from `k` on. It starts in the panel at that shared address.
template <bool kKIsRow>
struct Operand {
  // The halves of a matrix descriptor; see "Shared memory layout" for wgmma in the PTX manual. Its
  // fields count 16 bytes.
  static constexpr unsigned kHigh = 1U << 30 | kSwizzleBytes / 16;
  __device__ Operand(unsigned panel, int k)
      : low(panel / 16 + k * (kKIsRow ? kRowBytes : 2) / 16 + (kPanelBytes / 16 << 16)) {}
  /// The same in the panel that is so many bytes further on.
  __device__ Operand After(int bytes) const {
    Operand moved = *this;
    moved.low += bytes / 16;
    return moved;
  }

  unsigned low;
};

#define LODFLOW_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define LODFLOW_16(i) LODFLOW_4(i), LODFLOW_4(i + 4), LODFLOW_4(i + 8), LODFLOW_4(i + 12)
#define LODFLOW_FIRST_32                                                   \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define LODFLOW_SETTINGS                                                              \
  "r"(a.low), "r"(b.low), "r"(int{adds}), "n"(int{kKIsRowOfA}), "n"(int{kKIsRowOfB}), \
      "n"(Operand<false>::kHigh)
#define LODFLOW_WGMMA(type)                                                                   \
  if constexpr (kColumns == 64) {                                                             \
    asm volatile(                                                                             \
        "{ .reg .pred p; .reg .b64 a, b; setp.ne.b32 p, %34, 0;"                              \
        "  mov.b64 a, {%32, %37}; mov.b64 b, {%33, %37};"                                     \
        "  wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type "  {" LODFLOW_FIRST_32  \
        "}, a, b, p, 1, 1, %35, %36; }"                                                       \
        : LODFLOW_16(0), LODFLOW_16(16)                                                       \
        : LODFLOW_SETTINGS);                                                                  \
  } else {                                                                                    \
    asm volatile(                                                                             \
        "{ .reg .pred p; .reg .b64 a, b; setp.ne.b32 p, %66, 0;"                              \
        "  mov.b64 a, {%64, %69}; mov.b64 b, {%65, %69};"                                     \
        "  wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type "  {" LODFLOW_FIRST_32 \
        ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41,"                                 \
        "   %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55,"            \
        "   %56, %57, %58, %59, %60, %61, %62, %63}, a, b, p, 1, 1, %67, %68; }"              \
        : LODFLOW_16(0), LODFLOW_16(16), LODFLOW_16(32), LODFLOW_16(48)                       \
        : LODFLOW_SETTINGS);                                                                  \
  }

/// Starts sums[64, kColumns] = a[64, 16] · b[16, kColumns], or += if it `adds`. kColumns is 64 or
/// 128. Each warp has 16 rows, with four sums for each 8 columns as in mma_tile.h.
template <class Half, int kColumns, bool kKIsRowOfA, bool kKIsRowOfB>
__device__ __forceinline__ void Multiply(Operand<kKIsRowOfA> a, Operand<kKIsRowOfB> b, bool adds,
                                         float* sums) {
  if constexpr (std::is_same_v<Half, Float16>) {
    LODFLOW_WGMMA("f16")
  } else {
    LODFLOW_WGMMA("bf16")
  }
}

#undef LODFLOW_WGMMA
#undef LODFLOW_SETTINGS
#undef LODFLOW_FIRST_32
#undef LODFLOW_16
#undef LODFLOW_4

/// Comes before a group of multiplications.
__device__ __forceinline__ void Begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void Commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
/// Waits for all but the latest groups.
template <int kLatest, int kCount>
__device__ __forceinline__ void Await(float (&sums)[kCount]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kLatest) : "memory");
  if constexpr (kLatest == 0) {
#pragma unroll
    for (float& sum : sums) asm volatile("" : "+f"(sum));
  }
}

/// An mbarrier, by its shared address.
struct Barrier {
  __device__ void Init(int arrivals) const {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "r"(arrivals));
  }
  __device__ void Arrive() const {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address) : "memory");
  }
  /// The phase then also waits for copies of so many bytes.
  __device__ void ArriveAndExpect(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }
  __device__ void Wait(unsigned parity) const {
    asm volatile(
        "{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again; "
        "}" ::"r"(address),
        "r"(parity)
        : "memory");
  }

  unsigned address;
};

}  // namespace lodflow::cuda::wgmma
