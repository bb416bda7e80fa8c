#include "platform/cpu/dot_kernels.h"

#include <cstring>
#include <vector>

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace lodflow {
namespace {

using enum DotKernel::Word;

constexpr int kPanel = DotKernel::kPanel;
constexpr int kColumns = DotKernel::kColumns;
constexpr int kBlockRows = 48;

// A tile of sums stays in registers, as in gemm.cc. `Isa` has a vector type, the tile's shape, and
// the instructions that take kWords words.
template <class Isa, int kRows>
void Tile(const uint32_t* a, int64_t words, const uint32_t* b, uint32_t* out) {
  using V = typename Isa::V;
  constexpr int kLanes = sizeof(V) / sizeof(uint32_t);
  alignas(sizeof(V)) V sums[kRows][Isa::kVectors] = {};
  const auto step = [&] {
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 8
      for (int j = 0; j < Isa::kVectors; ++j) {
        const uint32_t* columns = b + j * kLanes / kPanel * kPanel * words + j * kLanes % kPanel;
        Isa::AddDot(a + r * words, columns, sums[r][j]);
      }
    }
    a += Isa::kWords;
    b += Isa::kWords * kPanel;
  };
  // With more than two words in a turn, AVX2 runs out of registers.
  // NOLINTNEXTLINE(bugprone-branch-clone)
  if constexpr (const uint32_t* end = a + words; Isa::kWords == 2) {
    while (a != end) step();
  } else {
#pragma GCC unroll 2
    while (a != end) step();
  }
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 8
    for (int j = 0; j < Isa::kVectors; ++j) {
      const V sum = sums[r][j];
      std::memcpy(out + r * kColumns + j * kLanes, &sum, sizeof(V));
    }
  }
}

// The rows that are left over get a tile of their own height.
template <class Isa, int kRows = Isa::kRows>
void Tiles(const uint32_t* a, int64_t rows, int64_t words, const uint32_t* b, uint32_t* out) {
  for (; rows >= kRows; rows -= kRows, a += kRows * words, out += kRows * kColumns)
    Tile<Isa, kRows>(a, words, b, out);
  if constexpr (kRows > 1) Tiles<Isa, kRows - 1>(a, rows, words, b, out);
}

template <class Isa>
void MultiplyInTiles(const uint32_t* a, int64_t rows, int64_t words, const uint32_t* b,
                     uint32_t* sums) {
  constexpr int kWidth = Isa::kVectors * sizeof(typename Isa::V) / sizeof(uint32_t);
  for (int column = 0; column < kColumns; column += kWidth)
    Tiles<Isa>(a, rows, words, b + column * words, sums + column);
}

struct Portable {
  using V [[gnu::vector_size(16)]] = int32_t;
  static constexpr int kRows = 6, kVectors = kPanel / 4, kWords = 1;
  static void AddDot(const uint32_t* a, const uint32_t* b, V& sum) {
    V columns;
    std::memcpy(&columns, b, sizeof(V));
    for (int shift = 0; shift < 32; shift += 8)
      sum += ((columns << (24 - shift)) >> 24) * static_cast<uint8_t>(*a >> shift);
  }
};

#ifdef __x86_64__

[[gnu::target("avx2")]] __m256i Splat256(const uint32_t* a) {
  return _mm256_set1_epi32(static_cast<int>(*a));
}
[[gnu::target("avx2")]] __m256i Load256(const uint32_t* b) {
  return _mm256_load_si256(reinterpret_cast<const __m256i*>(b));
}
[[gnu::target("avx512f")]] __m512i Splat512(const uint32_t* a) {
  return _mm512_set1_epi32(static_cast<int>(*a));
}

// AVX2's product of bytes gives sums of 16 bits, and it takes another multiplication to widen them.
// kLargestQuad lets two products share that one, and keeps them from saturating.
[[gnu::target("avx2")]] __m256i DotOfQuads(const uint32_t* a, const uint32_t* b) {
  const __m256i quads =
      _mm256_add_epi16(_mm256_maddubs_epi16(Splat256(a), Load256(b)),
                       _mm256_maddubs_epi16(Splat256(a + 1), Load256(b + kPanel)));
  return _mm256_madd_epi16(quads, _mm256_set1_epi16(1));
}

// A generic loop gets the instructions of the function into which it is flattened.
#define LODFLOW_DOT_ISA(Name, isa, Element, bytes, tile_rows, vectors, step, new_sum)         \
  struct Name {                                                                               \
    using V [[gnu::vector_size(bytes)]] = Element;                                            \
    static constexpr int kRows = tile_rows, kVectors = vectors, kWords = step;                \
    [[gnu::target(isa)]] static void AddDot(const uint32_t* a, const uint32_t* b, V& sum) {   \
      sum = V(new_sum);                                                                       \
    }                                                                                         \
    [[gnu::target(isa), gnu::flatten]] static void Multiply(const uint32_t* a, int64_t rows,  \
                                                            int64_t words, const uint32_t* b, \
                                                            uint32_t* sums) {                 \
      MultiplyInTiles<Name>(a, rows, words, b, sums);                                         \
    }                                                                                         \
  }

LODFLOW_DOT_ISA(Avx2, "avx2", int32_t, 32, 2, 4, 2, sum + V(DotOfQuads(a, b)));
LODFLOW_DOT_ISA(AvxVnni, "avx2,avxvnni", int32_t, 32, 6, 2, 1,
                _mm256_dpbusd_avx_epi32(__m256i(sum), Splat256(a), Load256(b)));
LODFLOW_DOT_ISA(Avx512Vnni, "avx512f,avx512vnni", int32_t, 64, 6, 4, 1,
                _mm512_dpbusd_epi32(__m512i(sum), Splat512(a), _mm512_load_si512(b)));
LODFLOW_DOT_ISA(Avx512BFloat16, "avx512f,avx512bw,avx512bf16", float, 64, 6, 4, 1,
                _mm512_dpbf16_ps(sum, __m512bh(Splat512(a)), __m512bh(_mm512_load_si512(b))));

#undef LODFLOW_DOT_ISA

// AMX has eight tiles of 16 rows of 16 words: four for the sums, and two for each operand.
constexpr int kAmxSide = 16;

[[gnu::target("amx-tile")]] void ConfigureAmx() {
  static constexpr struct alignas(64) {
    uint8_t palette = 1;
    uint8_t reserved[15] = {};
    uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
  } kConfiguration;
  _tile_loadconfig(&kConfiguration);
}

[[gnu::target("amx-tile")]] void ReleaseAmx() { _tile_release(); }

// The instructions take the numbers of their tiles as text.
#define LODFLOW_AMX_KERNEL(Name, dot)                                                        \
  [[gnu::target("amx-tile,amx-int8,amx-bf16")]] void Name(                                   \
      const uint32_t* a, int64_t rows, int64_t words, const uint32_t* b, uint32_t* sums) {   \
    constexpr int64_t kWord = sizeof(uint32_t);                                              \
    for (int column = 0; column < kColumns; column += 2 * kPanel, b += 2 * kPanel * words) { \
      for (int64_t r = 0; r < rows; r += 2 * kAmxSide) {                                     \
        _tile_zero(0);                                                                       \
        _tile_zero(1);                                                                       \
        _tile_zero(2);                                                                       \
        _tile_zero(3);                                                                       \
        for (int64_t k = 0; k < words; k += kAmxSide) {                                      \
          _tile_loadd(4, a + r * words + k, words * kWord);                                  \
          _tile_loadd(6, b + k * kPanel, kPanel * kWord);                                    \
          dot(0, 4, 6);                                                                      \
          _tile_loadd(7, b + (words + k) * kPanel, kPanel * kWord);                          \
          dot(1, 4, 7);                                                                      \
          _tile_loadd(5, a + (r + kAmxSide) * words + k, words * kWord);                     \
          dot(2, 5, 6);                                                                      \
          dot(3, 5, 7);                                                                      \
        }                                                                                    \
        uint32_t* out = sums + r * kColumns + column;                                        \
        _tile_stored(0, out, kColumns* kWord);                                               \
        _tile_stored(1, out + kPanel, kColumns * kWord);                                     \
        _tile_stored(2, out + kAmxSide * kColumns, kColumns * kWord);                        \
        _tile_stored(3, out + kAmxSide * kColumns + kPanel, kColumns * kWord);               \
      }                                                                                      \
    }                                                                                        \
  }
LODFLOW_AMX_KERNEL(MultiplyAmxInt8, _tile_dpbusd)
LODFLOW_AMX_KERNEL(MultiplyAmxBFloat16, _tile_dpbf16ps)
#undef LODFLOW_AMX_KERNEL

struct Features {
  explicit Features(unsigned subleaf) { __get_cpuid_count(7, subleaf, &eax, &ebx, &ecx, &edx); }
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};

// Linux lets a process use the tiles only after it has asked.
bool MayUseAmx() {
  constexpr unsigned kBFloat16TileAndInt8 = 1U << 22 | 1U << 24 | 1U << 25;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return (Features(0).edx & kBFloat16TileAndInt8) == kBFloat16TileAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

#endif

}  // namespace

std::span<const DotKernel> Int8Kernels() {
  static const std::vector<DotKernel> kKernels = [] {
    std::vector<DotKernel> all;
#ifdef __x86_64__
    constexpr unsigned kAvxVnni = 1U << 4;
    if (MayUseAmx())
      all.push_back({"AMX", kFourInt8, 4 * kAmxSide, MultiplyAmxInt8, ConfigureAmx, ReleaseAmx});
    if (__builtin_cpu_supports("avx512vnni"))
      all.push_back({"AVX-512 VNNI", kFourInt8, kBlockRows, Avx512Vnni::Multiply});
    if (__builtin_cpu_supports("avx2") && (Features(1).eax & kAvxVnni) != 0)
      all.push_back({"AVX-VNNI", kFourInt8, kBlockRows, AvxVnni::Multiply});
    if (__builtin_cpu_supports("avx2"))
      all.push_back({"AVX2", kFourInt8, kBlockRows, Avx2::Multiply});
#endif
    all.push_back({"portable", kFourInt8, kBlockRows, MultiplyInTiles<Portable>});
    return all;
  }();
  return kKernels;
}

std::span<const DotKernel> BFloat16Kernels() {
  static const std::vector<DotKernel> kKernels = [] {
    std::vector<DotKernel> all;
#ifdef __x86_64__
    if (MayUseAmx()) {
      all.push_back(
          {"AMX", kTwoBFloat16, 4 * kAmxSide, MultiplyAmxBFloat16, ConfigureAmx, ReleaseAmx});
    }
    if (__builtin_cpu_supports("avx512bf16"))
      all.push_back({"AVX-512 BF16", kTwoBFloat16, kBlockRows, Avx512BFloat16::Multiply});
#endif
    return all;
  }();
  return kKernels;
}

}  // namespace lodflow
