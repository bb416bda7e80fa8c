// The inner loops of a GEMM with narrow operands. All multiply 32-bit words, each of which holds
// neighbours along k, and add up a word's products in one instruction.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace lodflow {

struct DotKernel {
  /// What a word holds. In `a`, integers are from 0 to 255, and in `b` from -127 to 127.
  enum class Word : uint8_t { kFourInt8, kTwoBFloat16 };

  /// A quad is the same half of two words of a column, 2i and 2i + 1. Neither its positive nor its
  /// negative integers add up to more than this, so that its sum of products fits in 16 bits.
  static constexpr int kLargestQuad = 128;

  /// b lies in panels of [words, kPanel], and a call takes kColumns of its columns.
  static constexpr int kPanel = 16;
  static constexpr int kColumns = 64;
  /// The words of a row are a multiple of this.
  static constexpr int kWordStep = 16;

  /// sums[rows, kColumns] = a[rows, words] · b, in int32 or float32. Both have room for
  /// `block_rows`, and all three are aligned to 64 bytes.
  using Multiply = void (*)(const uint32_t* a, int64_t rows, int64_t words, const uint32_t* b,
                            uint32_t* sums);

  std::string_view name;
  Word word;
  int block_rows;
  Multiply multiply;
  /// If there are any, a thread calls these around its calls of `multiply`.
  void (*begin)() = nullptr;
  void (*end)() = nullptr;
};

/// Those that this processor runs, the fastest first. All for int8 give the same sums, and there
/// is always one.
std::span<const DotKernel> Int8Kernels();
std::span<const DotKernel> BFloat16Kernels();

}  // namespace lodflow
