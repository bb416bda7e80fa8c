// A warp's piece of a weight matrix, which it keeps for many steps in one of the types of
// mma_16bit.h, and multiplies on tensor cores.
//
// The transposed weights are the left matrix, so that as few as 8 sequences fill the right one.
// Their operands are in shared memory, with a row for each sequence and part:
//
//   part 0, sequence 0   | k = 0, 1, 2, ...            | inverse scale | padding |   OperandPitch
//           sequence 1   |
//           ...
//   part 1, sequence 0   |
#pragma once

#include "operators/recurrent/engine/cuda/access.h"
#include "operators/recurrent/engine/cuda/mma_layout.h"
#include "platform/cuda/mma_16bit.h"

namespace lodflow::recurrent {

#if __CUDA_ARCH__ >= 800

/// Writes two neighbours of a row of operands.
template <class Operand>
__device__ __forceinline__ void StorePair(unsigned address, int part_bytes, float a, float b) {
  unsigned words[Operand::kParts];
  Operand::Pack(a, b, words);
  Repeat<Operand::kParts>([&](int part) {
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(address + part * part_bytes), "r"(words[part]));
  });
}

template <class Operand>
__device__ __forceinline__ void StoreSingle(unsigned address, int part_bytes, float value) {
  unsigned words[Operand::kParts];
  Operand::Pack(value, 0, words);
  Repeat<Operand::kParts>([&](int part) {
    asm volatile("st.shared.b16 [%0], %1;" ::"r"(address + part * part_bytes),
                 "h"(static_cast<unsigned short>(words[part])));
  });
}

/// Scales a row that the lanes of a warp hold for float16, and writes the inverse at `address`.
template <int kCount>
__device__ __forceinline__ void ScaleRow(float* values, unsigned address) {
  unsigned largest = 0;
  Repeat<kCount>(
      [&](int k) { largest = max(largest, cuda::Float16Scale::MagnitudeOf(values[k])); });
  const cuda::Float16Scale scale(__reduce_max_sync(~0U, largest));
  Repeat<kCount>([&](int k) { values[k] *= scale.factor; });
  if (threadIdx.x % kWarp == 0)
    asm volatile("st.shared.f32 [%0], %1;" ::"r"(address), "f"(scale.inverse));
}

/// Multiplies four sums by what ScaleRow wrote.
__device__ inline void Unscale(float* sums, unsigned address) {
  float inverse;
  LoadShared<1>(address, &inverse);
  Repeat<4>([&](int i) { sums[i] *= inverse; });
}

/// It has 16 × kDown of the sums, and 16 × kAcross values of k. Of its fragments, kInRegisters stay
/// in registers, and the others in shared memory. Those are evenly spread among the first, so that
/// reading them overlaps with the multiplications.
template <class Operand, int kDown, int kAcross, int kInRegisters>
class WarpMatrix {
 public:
  /// `read(k, sum)` gives a weight. `memory` has kFragmentBytes for each fragment that needs it.
  template <class Read>
  __device__ __forceinline__ void Fill(unsigned memory, const Read& read) {
    memory_ = memory + threadIdx.x * 16;
    const int lane = threadIdx.x % kWarp;
    Repeat<kAcross * kDown>([&](int tile) {
      // Rows g and g + 8 of a fragment are neighbouring sums.
      const int k = tile / kDown * 16 + lane % 4 * 4, sum = tile % kDown * 16 + lane / 4 * 2;
      unsigned words[4][kParts];
      Repeat<4>([&](int i) {
        Operand::Pack(read(k + i / 2 * 2, sum + i % 2), read(k + i / 2 * 2 + 1, sum + i % 2),
                      words[i]);
      });
      Repeat<kParts>([&](int part) {
        Put(FragmentOf(tile % kDown, tile / kDown, part),
            {words[0][part], words[1][part], words[2][part], words[3][part]});
      });
    });
  }

  /// For 8 × kTiles sequences, calls `write(sequence, first, sums)` with four neighbouring sums.
  template <int kTiles, class Write>
  __device__ __forceinline__ void Multiply(unsigned operands, int pitch, int part_bytes,
                                           const Write& write) const {
    // If the operands can stay in registers, the first sums leave while the others are made.
    constexpr int kGroup = kAcross * kTiles * kParts <= 12 && kDown % 2 == 0 ? 2 : kDown;
    const int lane = threadIdx.x % kWarp;
    operands += lane / 4 * pitch + lane % 4 * 8;
    uint2 b[kAcross][kTiles][kParts];
    Repeat<kDown / kGroup>([&](int group) {
      Sums<ChainsFor(kGroup * kTiles)> sums[kGroup][kTiles] = {};
      Repeat<kAcross>([&](int k) {
        Repeat<kTiles * kParts>([&](int i) {
          if (group > 0) return;
          uint2& to = b[k][i / kParts][i % kParts];
          asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];"
                       : "=r"(to.x), "=r"(to.y)
                       : "r"(operands + i % kParts * part_bytes + i / kParts * 8 * pitch + k * 32));
        });
        Repeat<kGroup>([&](int m) {
          uint4 a[kParts];
          Repeat<kParts>([&](int part) { a[part] = Get(FragmentOf(group * kGroup + m, k, part)); });
          Repeat<kTiles>([&](int n) { sums[m][n].Add(a, b[k][n], k); });
        });
      });
      Repeat<kGroup * kTiles>([&](int i) {
        float four[4];
        sums[i / kTiles][i % kTiles].Finish(four);
        write(i % kTiles * 8 + lane % 4 * 2 + lane / 4 % 2,
              16 * (group * kGroup + i / kTiles) + lane / 8 * 4, four);
      });
    });
  }

 private:
  static constexpr int kParts = Operand::kParts;
  static constexpr int kFragments = kDown * kAcross * kParts;

  /// A tile of 16 sums for 8 sequences.
  template <int kChains>
  struct Sums {
    __device__ __forceinline__ void Add(const uint4* a, const uint2* b, int k) {
      if constexpr (kParts == 1) {
        Operand::MultiplyAdd(a[0], b[0], chains[k % kChains]);
      } else {
        // Tensor cores round towards zero, so they may only add up the small products.
        float product[4] = {};
        Operand::MultiplyAdd(a[0], b[0], product);
        Repeat<4>([&](int i) { leading[i] += product[i]; });
        constexpr int kPairs[][2] = {{0, 1}, {1, 0}, {1, 1}, {0, 2}, {2, 0}};
        Repeat<5>([&](int i) {
          Operand::MultiplyAdd(a[kPairs[i][0]], b[kPairs[i][1]], chains[(5 * k + i) % kChains]);
        });
      }
    }

    // A lane has two sums of two sequences, and trades with the lane that has the next two sums.
    __device__ __forceinline__ void Finish(float* four) const {
      float v[4];
      Repeat<4>([&](int i) {
        v[i] = chains[0][i];
        Repeat<kChains - 1>([&](int chain) { v[i] += chains[chain + 1][i]; });
        if constexpr (kParts > 1) v[i] = leading[i] + (cuda::IsFinite(leading[i]) ? v[i] : 0);
      });
      const bool odd = (threadIdx.x & 4) != 0;
      const float x = __shfl_xor_sync(~0U, odd ? v[0] : v[1], 4);
      const float y = __shfl_xor_sync(~0U, odd ? v[2] : v[3], 4);
      four[0] = odd ? x : v[0], four[1] = odd ? y : v[2];
      four[2] = odd ? v[1] : x, four[3] = odd ? v[3] : y;
    }

    float chains[kChains][4];
    float leading[4];
  };

  __device__ static int FragmentOf(int m, int k, int part) {
    return (m * kAcross + k) * kParts + part;
  }
  /// How many of the fragments before this one are in registers.
  __device__ static int KeptBefore(int fragment) { return fragment * kInRegisters / kFragments; }
  __device__ static bool IsKept(int fragment) {
    return KeptBefore(fragment + 1) > KeptBefore(fragment);
  }
  __device__ unsigned AddressOf(int fragment) const {
    return memory_ + (fragment - KeptBefore(fragment)) * kFragmentBytes;
  }

  __device__ __forceinline__ void Put(int fragment, const uint4& words) {
    if (IsKept(fragment)) {
      kept_[KeptBefore(fragment)] = words;
    } else {
      asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(AddressOf(fragment)),
                   "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w));
    }
  }
  __device__ __forceinline__ uint4 Get(int fragment) const {
    if (IsKept(fragment)) return kept_[KeptBefore(fragment)];
    uint4 words;
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "r"(AddressOf(fragment)));
    return words;
  }

  uint4 kept_[AtLeastOne(kInRegisters)];
  unsigned memory_;
};

#endif

}  // namespace lodflow::recurrent
