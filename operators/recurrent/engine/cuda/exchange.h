// An all-gather through distributed shared memory, with st.async and mbarriers, for
// cluster_kernel.h and mma_kernel.h.
#pragma once

#include "operators/recurrent/engine/cuda/access.h"

namespace lodflow::recurrent {

#if __CUDA_ARCH__ >= 900

/// Passes operands between the blocks of a cluster, with stores that count down a barrier in the
/// receiver. Two buffers take turns: no block can send operand n + 2 before it has all of n + 1,
/// which every block sends only when it is done with n. A cluster of one block is a single warp,
/// and needs no barrier.
template <int kMaxBlocks>
class Exchange {
 public:
  Exchange() = default;
  /// `memory` holds two barriers and two buffers.
  __device__ Exchange(unsigned memory, int buffer_bytes, int blocks)
      : barriers_(memory),
        buffer_bytes_(buffer_bytes),
        blocks_(blocks),
        // The last warp is the one least likely to be busy with a pack.
        announces_(KeepInRegister<int>(threadIdx.x + 1 == blockDim.x)) {
    if (!kAlone && threadIdx.x < 2) {
      asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(barriers_ + threadIdx.x * 8)
                   : "memory");
    }
    __syncwarp();
  }
  /// A block calls these once, however many Exchanges it has. Open returns when every block has
  /// made its own and called Announce.
  __device__ static void Announce() {
    if constexpr (!kAlone) asm volatile("barrier.cluster.arrive;" ::: "memory");
  }
  __device__ static void Open() {
    if constexpr (!kAlone) asm volatile("barrier.cluster.wait;" ::: "memory");
  }
  __device__ static void Close() {
    if constexpr (!kAlone)
      asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
  }

  /// Writes values at byte `offset` of the coming operands, in every block.
  template <int kCount>
  __device__ void Send(const float* v, int offset) const {
    const unsigned local = Buffer() + offset;
    if (__builtin_expect(kAlone || blocks_ == kMaxBlocks, 1)) {
      // Without a test for each block, the stores overlap.
      Repeat<kMaxBlocks>([&](int block) { SendTo<kCount>(block, local, v); });
    } else {
      Repeat<kMaxBlocks - 1>([&](int block) {
        if (block < blocks_) SendTo<kCount>(block, local, v);
      });
    }
  }

  /// The same for values that all lanes of the warp have. Each lane serves one block.
  template <int kCount>
  __device__ void SendShared(const float* v, int offset) const {
    const int block = threadIdx.x % kWarp;
    if (block < blocks_) SendTo<kCount>(block, Buffer() + offset, v);
  }

  /// The same in one block alone.
  template <int kCount>
  __device__ void SendOne(int block, const float* v, int offset) const {
    SendTo<kCount>(block, Buffer() + offset, v);
  }

  /// Which of the two buffers the coming operands use.
  __device__ unsigned Parity() const { return turn_ & 1; }

  /// Waits until so many bytes have been sent here, and returns the address of the operands.
  __device__ unsigned Receive(int bytes) {
    const unsigned operands = Buffer();
    if constexpr (kAlone) {
      __syncwarp();
    } else {
      asm volatile(
          "{ .reg .pred p; setp.ne.s32 p, %3, 0;"
          "  @p mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
          "  again: mbarrier.try_wait.parity.shared.b64 p, [%0], %2; @!p bra again; }" ::"r"(
              Barrier()),
          "r"(bytes), "r"(turn_ >> 1 & 1), "r"(announces_)
          : "memory");
    }
    ++turn_;
    return operands;
  }

 private:
  static constexpr bool kAlone = kMaxBlocks == 1;

  template <int kCount>
  __device__ static void Keep(unsigned local, const float* v) {
    Repeat<kCount>([&](int k) {
      asm volatile("st.shared.f32 [%0], %1;" ::"r"(local + 4 * k), "f"(v[k]) : "memory");
    });
  }

  template <int kCount>
  __device__ void SendTo(int block, unsigned local, const float* v) const {
#define LODFLOW_SEND(values, ...)                                                        \
  asm volatile(                                                                          \
      "{ .reg .b32 to, barrier;"                                                         \
      "  mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 barrier, %1, %2;" \
      "  st.async.weak.shared::cluster.mbarrier::complete_tx::bytes" values              \
      ", [barrier]; }" ::"r"(local),                                                     \
      "r"(Barrier()), "r"(block), __VA_ARGS__                                            \
      : "memory")
    if constexpr (kAlone) {
      Keep<kCount>(local, v);
    } else if constexpr (kCount == 4) {
      LODFLOW_SEND(".v4.f32 [to], {%3, %4, %5, %6}", "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3]));
    } else if constexpr (kCount == 2) {
      LODFLOW_SEND(".v2.f32 [to], {%3, %4}", "f"(v[0]), "f"(v[1]));
    } else {
      LODFLOW_SEND(".f32 [to], %3", "f"(v[0]));
    }
#undef LODFLOW_SEND
  }

  __device__ unsigned Barrier() const { return barriers_ + Parity() * 8; }
  __device__ unsigned Buffer() const {
    return barriers_ + kBarrierBytes + Parity() * buffer_bytes_;
  }

  unsigned barriers_;
  int buffer_bytes_;
  int blocks_;
  int announces_;
  unsigned turn_ = 0;
};

#endif

}  // namespace lodflow::recurrent
