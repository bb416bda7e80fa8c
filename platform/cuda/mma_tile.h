// Warp-level matrix multiply-accumulate (mma.sync) on tensor cores. All lanes of a warp together do
//
//   Sums[16, 8] += Left[16, 16] · Right[16, 8]
//
// and each holds a *fragment* of each matrix in its registers. Lane 4g + c has:
//
//              rows           columns
//   Left       g and g + 8    4c to 4c + 3
//   Right      4c to 4c + 3   g
//   Sums       g and g + 8    2c and 2c + 1
//
// The hardware numbers k differently. A sum does not depend on that as long as both operands agree,
// and in this order a lane's values are neighbours, which one vector load can fetch.
//
// A new operand type is a new specialization of MmaTile. This file needs no standard header, so
// that NVRTC can compile it.
#pragma once

namespace lodflow::cuda {

/// TF32: a float of which tensor cores read only the upper 19 bits.
struct Tf32 {
  Tf32() = default;
  /// The hardware truncates, so adding half of the last place rounds to nearest. A NaN is left
  /// alone, since the GPU's own is 0x7fffffff, and the carry would turn it into -0.
  __device__ explicit Tf32(float value) {
    bits = __float_as_uint(value) + (value == value ? 0x1000 : 0);
  }
  /// The same in one instruction on Hopper, where that counts. It keeps the NaNs that arithmetic
  /// makes, but not a negative one whose upper 20 bits are all set.
  __device__ static Tf32 Quickly(float value) {
    Tf32 rounded;
    rounded.bits = max(static_cast<int>(__float_as_uint(value) + 0x1000), __float_as_int(value));
    return rounded;
  }

  unsigned bits;
};

template <class Operand>
struct MmaTile;

#if __CUDA_ARCH__ >= 800

template <>
struct MmaTile<Tf32> {
  static constexpr int kRows = 16;
  static constexpr int kColumns = 8;
  static constexpr int kDepth = 16;

  /// The first of a lane's four values of k.
  __device__ static int FirstK(int lane) { return lane % 4 * 4; }

  struct Left {
    /// `read(row, k)` gives an element.
    template <class Read>
    __device__ __forceinline__ void Load(int lane, const Read& read) {
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = read(lane / 4 + i % 2 * 8, FirstK(lane) + i / 2);
    }
    Tf32 values[8];
  };

  struct Right {
    __device__ static int Column(int lane) { return lane / 4; }
    Tf32 values[4];  ///< From FirstK on.
  };

  struct Sums {
    /// Where values[i] is.
    __device__ static int Row(int lane, int i) { return lane / 4 + i / 2 * 8; }
    __device__ static int Column(int lane, int i) { return lane % 4 * 2 + i % 2; }
    float values[4];
  };

  /// This takes two instructions, each for half of k. If `first` and `second` are different sums,
  /// which the caller adds up in the end, the second need not wait for the first.
  __device__ __forceinline__ static void MultiplyAdd(const Left& a, const Right& b, Sums& first,
                                                     Sums& second) {
    Instruction(a.values, b.values, first.values);
    Instruction(a.values + 4, b.values + 2, second.values);
  }

 private:
  __device__ __forceinline__ static void Instruction(const Tf32* a, const Tf32* b, float* c) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7},"
        " {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0].bits), "r"(a[1].bits), "r"(a[2].bits), "r"(a[3].bits), "r"(b[0].bits),
          "r"(b[1].bits));
  }
};

#endif

}  // namespace lodflow::cuda
