#include "platform/cpu/narrow_gemm.h"

#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <random>
#include <vector>

namespace lodflow {
namespace {

using Floats = std::vector<float>;

struct Operands {
  Operands(int64_t m, int64_t n, int64_t k) : m(m), n(n), k(k), a(m * k), b(k * n), bias(n) {
    std::mt19937 generator(m + n + k);
    std::normal_distribution<float> normal;
    for (Floats* values : {&a, &b, &bias}) {
      for (float& value : *values) value = normal(generator);
    }
  }

  Floats Product(const DotKernel& kernel, bool transposed = false, int threads = 1) const {
    Floats c(m * n);
    lodflow::Product gemm = {DataType::kFloat32, m,          n,       k, a.data(), false,
                             b.data(),           transposed, c.data()};
    gemm.bias = bias.data();
    NarrowGemm(kernel, gemm, false, HostAllocator(), threads);
    return c;
  }

  // The largest, relative to what a sum of k such terms typically is.
  double ErrorOf(const Floats& c, bool transposed) const {
    double worst = 0;
    for (int64_t i = 0; i < m * n; ++i) {
      double exact = bias[i % n];
      for (int64_t j = 0; j < k; ++j)
        exact += double{a[i / n * k + j]} * b[transposed ? i % n * k + j : j * n + i % n];
      const double error = std::abs(c[i] - exact);
      if (!(error <= worst)) worst = error;
    }
    return worst / std::sqrt(k);
  }

  int64_t m, n, k;
  Floats a, b, bias;
};

// These test the layouts of words for which this processor may have no instruction.
int32_t DotOfInt8(uint32_t a, uint32_t b) {
  int32_t sum = 0;
  for (int shift = 0; shift < 32; shift += 8)
    sum += static_cast<uint8_t>(a >> shift) * static_cast<int8_t>(b >> shift);
  return sum;
}

float DotOfBFloat16(uint32_t a, uint32_t b) {
  const auto high = [](uint32_t word) { return std::bit_cast<float>(word & 0xffff0000); };
  return high(a) * high(b) + high(a << 16) * high(b << 16);
}

template <auto kDot>
void Emulate(const uint32_t* a, int64_t rows, int64_t words, const uint32_t* b, uint32_t* sums) {
  constexpr int64_t kPanel = DotKernel::kPanel, kColumns = DotKernel::kColumns;
  for (int64_t i = 0; i < rows * kColumns; ++i) {
    const uint32_t* column = b + i % kColumns / kPanel * kPanel * words + i % kPanel;
    decltype(kDot(0, 0)) sum = 0;
    for (int64_t k = 0; k < words; ++k)
      sum += kDot(a[i / kColumns * words + k], column[k * kPanel]);
    sums[i] = std::bit_cast<uint32_t>(sum);
  }
}

std::vector<DotKernel> AllKernels() {
  std::vector<DotKernel> all(Int8Kernels().begin(), Int8Kernels().end());
  all.insert(all.end(), BFloat16Kernels().begin(), BFloat16Kernels().end());
  all.push_back({"emulated int8", DotKernel::Word::kFourInt8, 48, Emulate<DotOfInt8>});
  all.push_back({"emulated bfloat16", DotKernel::Word::kTwoBFloat16, 48, Emulate<DotOfBFloat16>});
  return all;
}

TEST(NarrowGemm, IsCloseToFloat64WithEveryKernel) {
  for (const Operands& x : {Operands(1, 64, 64), Operands(3, 65, 67), Operands(101, 200, 130)}) {
    for (const DotKernel& kernel : AllKernels()) {
      SCOPED_TRACE(Format("{}, {} rows", kernel.name, x.m));
      const bool is_int8 = kernel.word != DotKernel::Word::kTwoBFloat16;
      for (const bool transposed : {false, true}) {
        const Floats c = x.Product(kernel, transposed);
        EXPECT_LT(x.ErrorOf(c, transposed), is_int8 ? 0.1 : 0.015);
        EXPECT_EQ(c, x.Product(is_int8 ? Int8Kernels().back() : kernel, transposed, 3));
      }
    }
  }
}

TEST(NarrowGemm, TheLargestIntegersDoNotSaturate) {
  Operands x(2, 2, kDeepestInt8Gemm);
  for (int64_t i = 0; i < 2 * x.k; ++i) {
    x.a[i] = i < x.k ? 1 : -1;
    x.b[i] = i % 2 == 0 ? 1 : -1;
  }
  for (const DotKernel& kernel : AllKernels())
    EXPECT_LT(x.ErrorOf(x.Product(kernel), false), 1e-4) << kernel.name;
}

TEST(NarrowGemm, NoSignsOfTheWeightsSaturate) {
  // Each column has its own pattern of -1, 0 and 1, and sizes that round in either direction.
  for (const int64_t k : {3, 7, 8}) {
    Operands x(1, 6561, k);
    std::fill_n(x.a.begin(), k, 1);
    for (int64_t column = 0; column < x.n; ++column) {
      for (int64_t i = 0, digits = column; i < k; ++i, digits /= 3) {
        float& weight = x.b[i * x.n + column];
        weight = static_cast<float>(digits % 3 - 1) * (1 + weight / 16);
      }
    }
    const Floats portable = x.Product(Int8Kernels().back());
    EXPECT_LT(x.ErrorOf(portable, false), 0.06);
    for (const DotKernel& kernel : Int8Kernels())
      EXPECT_EQ(x.Product(kernel), portable) << kernel.name << ", k = " << k;
  }
}

TEST(NarrowGemm, EveryHeightOfATileGivesTheSameRows) {
  Operands x(13, 70, 70);
  for (const DotKernel& kernel : AllKernels()) {
    x.m = 13;
    Floats rows = x.Product(kernel);
    while (--x.m > 0) {
      rows.resize(x.m * x.n);
      EXPECT_EQ(x.Product(kernel), rows) << kernel.name << ", " << x.m << " rows";
    }
  }
}

TEST(NarrowGemm, ARowOrColumnAffectsNoOther) {
  const Operands clean(5, 3, 70);
  Operands x = clean;
  x.a[1 * x.k + 69] = NAN;
  x.a[2 * x.k] = 1e30;
  std::fill_n(&x.a[3 * x.k], x.k, 0);
  x.b[2] = INFINITY;
  for (const DotKernel& kernel : AllKernels()) {
    SCOPED_TRACE(kernel.name);
    const Floats c = x.Product(kernel), usual = clean.Product(kernel);
    for (const int i : {0, 1, 12, 13}) EXPECT_EQ(c[i], usual[i]);
    for (const int i : {2, 3, 4, 14}) EXPECT_FALSE(std::isfinite(c[i])) << i;
    EXPECT_NEAR(c[6] / 1e30, x.b[0], 0.03);
    EXPECT_EQ(c[9], x.bias[0]);
  }
}

}  // namespace
}  // namespace lodflow
