// The table's cases are small. These sizes cross the tiles, panels, threads and blocks of kernels.
#include <bit>
#include <cmath>
#include <thread>

#include "platform/cpu/offsets.h"
#include "platform/cpu/simd.h"
#include "platform/cpu/threads.h"
#include "platform/device_context_pool.h"
#include "platform/grouped_launch.h"
#include "tests/support/environment.h"
#include "tests/support/gradients.h"
#include "tests/support/sanitizers.h"
#include "tests/support/script.h"
#include "tests/support/simd_targets.h"
#include "tests/support/tensors.h"

namespace lodflow::test {
namespace {

LoDTensor NaiveGemm(const Product& p, const std::vector<double>& a, const std::vector<double>& b) {
  std::vector<double> c(p.m * p.n);
  for (int64_t i = 0; i < p.m; ++i) {
    for (int64_t j = 0; j < p.n; ++j) {
      for (int64_t k = 0; k < p.k; ++k) {
        c[i * p.n + j] += a[p.transpose_a ? k * p.m + i : i * p.k + k] *
                          b[p.transpose_b ? j * p.k + k : k * p.n + j];
      }
    }
  }
  return FromDoubles(c, p.type, {p.m, p.n});
}

void CheckGemms(Place place) {
  const DeviceContextPool::Lease device = DeviceContextPool::Acquire(place);
  device->threads = 3;
  for (const Dims& mnk : {Dims{1, 1, 1},
                          {1, 131, 7},
                          {2, 64, 300},
                          {3, 5, 0},
                          {0, 5, 3},
                          {7, 17, 513},
                          {4, 600, 40},
                          {13, 33, 9},
                          {205, 70, 30},
                          {205, 9, 40},
                          {50, 290, 260}}) {
    const int stride = mnk[0] * mnk[1] * mnk[2] > 100'000 ? TrialStride() : 1;
    for (int form = 0; form < 16; form += stride) {
      const DataType type = form % 2 == 0 ? kFloat32 : kFloat64;
      LoDTensor a = As(type, Noise({mnk[0], mnk[2]}, 1));
      LoDTensor b = As(type, Noise({mnk[2], mnk[1]}, 2));
      LoDTensor c = As(type, Noise({mnk[0], mnk[1]}, 3));
      for (LoDTensor* tensor : {&a, &b, &c}) tensor->MoveTo(place, *device);
      const Product p = {type,
                         mnk[0],
                         mnk[1],
                         mnk[2],
                         a.raw_data(),
                         (form & 2) != 0,
                         b.raw_data(),
                         (form & 4) != 0,
                         c.mutable_data(type, place),
                         (form & 8) != 0 ? &b.buffer() : nullptr};
      device->Multiply(p);
      device->Wait();
      EXPECT_TENSOR(c, NaiveGemm(p, ToDoubles(a), ToDoubles(b)), type == kFloat32 ? 2e-5 : 1e-12)
          << ToString(mnk) << " in form " << form;
    }
  }
}

// Two GEMMs of submatrices, added to c, with a bias and an activation.
void CheckGemmOptions(Place place, DataType type = kFloat32, double tolerance = 2e-5) {
  constexpr int64_t kPitch = 310;
  constexpr int64_t kMatrix = kPitch * kPitch;
  const DeviceContextPool::Lease device = DeviceContextPool::Acquire(place);
  device->threads = 2;
  const LoDTensor inputs = As(type, Noise({2, kMatrix}, 1));
  const std::vector<double> x = ToDoubles(inputs);
  for (const Dims& sizes : {Dims{9, 35, 0, 1}, {9, 35, 41, 1}, {9, 35, 300, 1}, {5, 19, 7, 2}}) {
    for (int form = 0; form < 4; ++form) {
      LoDTensor in = inputs;
      LoDTensor c = inputs;
      for (LoDTensor* tensor : {&in, &c}) tensor->MoveTo(place, *device);
      const Product p = {.type = type,
                         .m = sizes[0],
                         .n = sizes[1],
                         .k = sizes[2],
                         .a = in.raw_data(),
                         .transpose_a = (form & 1) != 0,
                         .b = in.raw_data() + 3 * SizeOf(type),
                         .transpose_b = (form & 2) != 0,
                         .c = c.mutable_data(type, place),
                         .accumulate = true,
                         .a_pitch = kPitch,
                         .b_pitch = kPitch,
                         .c_pitch = kPitch,
                         .batch = {sizes[3], kMatrix, 0, kMatrix},
                         .bias = in.raw_data(),
                         .activation = static_cast<Activation>(form)};
      device->Multiply(p);
      device->Wait();
      std::vector<double> expected = x;
      for (int64_t row = 0; row < p.batch.count * p.m; ++row) {
        const int64_t matrix = row / p.m * kMatrix;
        const int64_t i = row % p.m;
        for (int64_t j = 0; j < p.n; ++j) {
          double& sum = expected[matrix + i * kPitch + j];
          for (int64_t k = 0; k < p.k; ++k) {
            sum += x[matrix + (p.transpose_a ? k * kPitch + i : i * kPitch + k)] *
                   x[3 + (p.transpose_b ? j * kPitch + k : k * kPitch + j)];
          }
          sum = Activate(p.activation, sum + x[j]);
        }
      }
      EXPECT_TENSOR(c, FromDoubles(expected, type, c.dims()), tolerance)
          << ToString(sizes) << " in form " << form;
    }
  }
}

TEST(Simd, GemmsMatchTheDefinition) {
  OnEachSimdTarget([] {
    CheckGemms(Place::Cpu());
    CheckGemmOptions(Place::Cpu());
  });
}

TEST(Cublas, GemmsMatchTheDefinition_cuda) {
  SKIP_WITHOUT(Place::Cuda());
  CheckGemms(Place::Cuda());
  CheckGemmOptions(Place::Cuda());
}

class SixteenBitGemm : public OnEachPlace {};
ON_EACH_PLACE(SixteenBitGemm);

TEST_P(SixteenBitGemm, TakesEveryOption) {
  CheckGemmOptions(place(), DataType::kBFloat16, 0x1p-7);
  CheckGemmOptions(place(), DataType::kFloat16, 0x1p-10);
}

// A result is within half of its last place of the exact one. Sums in 16 bits would miss that by
// far, and so would a second rounding before the bias or between the k-blocks of the deepest case.
TEST_P(SixteenBitGemm, FcAccumulatesInFloat32AndRoundsOnce) {
  for (const auto& [type, half_place] :
       {std::pair(DataType::kBFloat16, 0x1p-8), std::pair(DataType::kFloat16, 0x1p-11)}) {
    for (const Dims& mnk :
         {Dims{1, 1, 1}, {0, 5, 3}, {37, 19, 301}, {256, 128, 512}, {8, 24, 40'000}}) {
      const Batch feeds = {{"x", As(type, Noise({mnk[0], mnk[2]}, 1))},
                           {"w", As(type, Noise({mnk[2], mnk[1]}, 2))},
                           {"b", As(type, Noise({mnk[1]}, 3))}};
      Batch wide;
      for (const auto& [name, value] : feeds) wide[name] = As(kFloat64, value);
      const auto run = [](const Batch& inputs, Place where) {
        return Model(Script("y = fc(x, w, b, activation_type=relu)", inputs), {where})
            .Predict({"y"})(inputs)["y"];
      };
      const LoDTensor y = run(feeds, place());
      ASSERT_EQ(y.dtype(), type);
      const std::vector<double> actual = ToDoubles(y);
      const std::vector<double> exact = ToDoubles(run(wide, Place::Cpu()));
      ASSERT_EQ(actual.size(), exact.size());
      const double float32_error = 2e-7 * static_cast<double>(mnk[2]);
      for (size_t i = 0; i < exact.size(); ++i) {
        ASSERT_NEAR(actual[i], exact[i], half_place * exact[i] + float32_error)
            << ToString(type) << " " << ToString(mnk) << " at " << i;
      }
    }
  }
}

// Every float that lies on or beside a tie, subnormal ones too.
template <class T>
void ExpectFloatsRoundAsDoublesDo() {
  for (uint32_t upper = 0; upper < 1U << 20; ++upper) {
    for (const uint32_t bits : {(upper << 12) - 1, upper << 12, (upper << 12) + 1}) {
      const auto value = std::bit_cast<float>(bits);
      const auto direct = std::bit_cast<uint16_t>(Convert<T>(value));
      if (direct != std::bit_cast<uint16_t>(Convert<T>(double{value}))) FAIL() << value;
    }
  }
}

TEST(HalfFloat, RoundsAFloatAsItDoesTheSameDouble) {
  ExpectFloatsRoundAsDoublesDo<float16>();
  ExpectFloatsRoundAsDoublesDo<bfloat16>();
  // As a float, this would first become a tie, and then be rounded down.
  EXPECT_EQ(Convert<bfloat16>((1 << 30) + (1 << 22) + 1), 0x1.02p30F);
}

TEST(Precision, OfAGemmMustSuitItsType) {
  const DeviceContextPool::Lease device = DeviceContextPool::Acquire(Place::Cpu());
  EXPECT_ERROR(device->Multiply({.type = kFloat64, .precision = kTf32Precision}), "float64",
               "float32");
  EXPECT_ERROR(device->Multiply({.type = kInt32}), "cannot compute in int32");
}

TEST(Tf32, IsOffUnlessAskedFor_cuda) {
  SKIP_WITHOUT(Place::Cuda());
  const Batch feeds =
      WithReal(kFloat32, {{"x", Noise({1024, 256}, 1)}, {"w", Noise({256, 1024}, 2)}});
  const auto gemm = [&](const Options& options) {
    return Model(Script("y = mul(x, w)", feeds), options).Predict({"y"})(feeds)["y"];
  };
  const LoDTensor rounded = gemm({.place = Place::Cuda(), .tf32 = true});
  EXPECT_TENSOR(gemm({.place = Place::Cuda()}), gemm({}), 2e-5);
  EXPECT_TENSOR(rounded, gemm({}), 3e-2);
  EXPECT_NE(Difference(rounded, gemm({}), 1e-4), "");

  // A GEMM that states its precision overrides the context's.
  const DeviceContextPool::Lease device = DeviceContextPool::Acquire(Place::Cuda());
  LoDTensor x = feeds.at("x"), w = feeds.at("w"), y = rounded;
  for (LoDTensor* tensor : {&x, &w, &y}) tensor->MoveTo(Place::Cuda(), *device);
  Product p = {kFloat32,     1024,         1024,
               256,          x.raw_data(), false,
               w.raw_data(), false,        y.mutable_data(kFloat32, Place::Cuda())};
  p.precision = Precision::Of(kFloat32);
  device->AllowOperands(OperandType::kTf32);
  device->Multiply(p);
  device->AllowOperands(OperandType::kFloat32);
  device->Wait();
  EXPECT_TENSOR(y, gemm({}), 2e-5);
}

// Small integers are exact in TF32, and so are these sums. The rows end inside their vec4s.
TEST(Tf32, GroupedGemmsAreExactForSmallIntegers_cuda) {
  SKIP_WITHOUT(Place::Cuda());
  std::vector<double> values = ToDoubles(Noise({1 << 21}, 1));
  for (double& value : values) value = std::round(4 * value);
  const LoDTensor integers = FromDoubles(values, kFloat32, {1 << 21});
  const auto work = [&](Place place) {
    const DeviceContextPool::Lease device = DeviceContextPool::Acquire(place);
    LoDTensor in = integers;
    in.MoveTo(place, *device);
    std::vector<LoDTensor> results;
    device->AllowOperands(OperandType::kTf32);
    GroupedLaunch(*device, [&] {
      for (const Dims& mnk : {Dims{65, 130, 5001}, {300, 257, 199}, {1024, 256, 1536}}) {
        for (int form = 0; form < 8; ++form) {
          const int64_t m = mnk[0], n = mnk[1], k = mnk[2], odd = form / 4;
          LoDTensor& c = results.emplace_back(in.Slice(0, m * (n + odd)));
          c.MoveTo(place, *device);
          device->Multiply({.type = kFloat32,
                            .m = m,
                            .n = n,
                            .k = k,
                            .a = in.data<float>(),
                            .transpose_a = form % 2 != 0,
                            .b = in.data<float>() + 4,
                            .transpose_b = form % 4 > 1,
                            .c = c.mutable_data<float>(place),
                            .accumulate = odd != 0,
                            .a_pitch = ((form % 2 != 0 ? m : k) + 3) / 4 * 4,
                            .b_pitch = ((form % 4 > 1 ? k : n) + 3) / 4 * 4,
                            .c_pitch = n + odd,
                            .bias = odd != 0 ? in.data<float>() : nullptr,
                            .activation = odd != 0 ? Activation::kRelu : Activation::kIdentity});
        }
      }
    });
    device->AllowOperands(OperandType::kFloat32);
    device->Wait();
    return results;
  };
  const std::vector<LoDTensor> expected = work(Place::Cpu());
  const std::vector<LoDTensor> found = work(Place::Cuda());
  for (size_t i = 0; i < expected.size(); ++i) EXPECT_TENSOR(found[i], expected[i], 0) << i;
}

// More of each kind than fit in one launch, with some that are too large to be held back.
std::vector<LoDTensor> GroupedWork(Place place) {
  const DeviceContextPool::Lease device = DeviceContextPool::Acquire(place);
  LoDTensor in = As(kFloat32, Noise({1 << 21}, 1));
  in.MoveTo(place, *device);
  std::vector<LoDTensor> results;
  const auto result = [&](int64_t rows, int64_t columns) {
    return results.emplace_back(Tensor(kFloat32, {rows, columns})).Allocate(device->allocator());
  };
  GroupedLaunch(*device, [&] {
    for (const Dims& mnk : {Dims{33, 65, 5000}, {1, 700, 129}, {300, 300, 300}, {700, 600, 500}}) {
      const int64_t m = mnk[0], n = mnk[1], k = mnk[2];
      for (int form = 0; form < 4; ++form) {
        const float* b = in.data<float>() + form;
        device->Multiply(
            {kFloat32, m, n, k, in.raw_data(), form % 2 != 0, b, form > 1, result(m, n)});
        device->CopyStrided({result(m, n), 4 * n, in.raw_data() + 4 * form, 8 * n, 4 * n, m});
      }
      device->SumAxis(kFloat32, in.raw_data(), {1, k, n}, 1, result(1, n));
      device->SumAxis(kFloat32, in.raw_data(), {2, k, n}, 0.5, result(2, n));
    }
  });
  device->Wait();
  return results;
}

TEST(GroupedLaunch, GivesWhatSeparateLaunchesWould_cuda) {
  SKIP_WITHOUT(Place::Cuda());
  const std::vector<LoDTensor> expected = GroupedWork(Place::Cpu());
  const std::vector<LoDTensor> first = GroupedWork(Place::Cuda());
  const std::vector<LoDTensor> second = GroupedWork(Place::Cuda());
  for (size_t i = 0; i < expected.size(); ++i) {
    EXPECT_TENSOR(first[i], expected[i], 5e-4) << i;
    EXPECT_TENSOR(second[i], first[i], 0) << i;
  }
}

TEST(Simd, FindsTheLongestStepOrAFallAtAnyPlace) {
  OnEachSimdTarget([] {
    EXPECT_EQ(simd::LongestStep({}), 0);
    for (size_t place = 1; place < 20; ++place) {
      std::vector<int64_t> offsets(20);
      for (size_t i = 1; i < offsets.size(); ++i)
        offsets[i] = offsets[i - 1] + (i == place ? 7 : 2);
      EXPECT_EQ(simd::LongestStep(offsets), 7);
      for (const int64_t wrong : {offsets[place - 1] - 1, std::numeric_limits<int64_t>::min()}) {
        offsets[place] = wrong;
        EXPECT_EQ(simd::LongestStep(offsets), -1);
      }
    }
  });
}

template <class Formula>
void CheckFormula(const Formula& formula) {
  std::vector<float> x = {0, INFINITY, -INFINITY, NAN, 88, -87, 1e-30F, 3e38F, -3e38F, 1e-40F};
  for (int i = -200; i < 201; ++i) x.push_back(static_cast<float>(i) * 0.113F);
  std::vector<float> y(x.size());
  Expression(formula(Symbol::Input(0)))
      .Evaluate(std::array{std::as_const(x).data()}.data(), std::array{y.data()}.data(),
                static_cast<int>(x.size()));
  for (size_t i = 0; i < x.size(); ++i) {
    const auto exact = static_cast<float>(formula(double{x[i]}));
    const float tolerance = std::isfinite(exact) ? 1e-6F * std::abs(exact) + 1e-37F : 0;
    EXPECT_THAT(y[i], testing::NanSensitiveFloatNear(exact, tolerance)) << "at " << x[i];
  }
}

TEST(Simd, FormulasMatchTheCLibrary) {
  OnEachSimdTarget([] {
    CheckFormula([](auto x) { return Exp(x); });
    CheckFormula([](auto x) { return Log(x); });
    CheckFormula([](auto x) { return Tanh(x); });
    CheckFormula([](auto x) { return Sigmoid(x); });
    CheckFormula(
        []<class T>(T x) { return Select(x < T(1), Min(x, T(-2)), Sqrt(Max(x, T(4))) / T(3)); });
    CheckFormula([]<class T>(T) { return T(2); });
    CheckFormula([](auto x) { return x; });
  });
}

TEST(Threads, EachItemIsDoneOnceWhenCallersCompete) {
  std::vector<std::jthread> callers(3);
  for (std::jthread& caller : callers) {
    caller = std::jthread([] {
      std::vector<int> visits(37);
      for (int round = 1; round <= 3000; ++round) {
        ParallelFor(2 + round % 4, std::ssize(visits), kParallelWork,
                    [&](int64_t begin, int64_t end) {
                      for (int64_t i = begin; i < end; ++i) ++visits[i];
                    });
        ASSERT_EQ(std::ranges::count(visits, round), 37);
      }
    });
  }
}

class LargeBatch : public OnEachPlace {};
ON_EACH_PLACE(LargeBatch);

// One sequence is far longer than the rest. float64 on one thread takes none of the fast paths.
TEST_P(LargeBatch, AgreesWithThePlainPathAndRepeatsItsBits) {
  std::vector<int64_t> lengths = {0, 3000};
  for (int i = 0; i < 70; ++i) lengths.push_back(i % 9);
  const LoD lod = LoD::FromLengths({lengths});
  std::vector<double> ids(lod.NumRows());
  for (size_t i = 0; i < ids.size(); ++i) ids[i] = static_cast<double>(i * i % 37);
  const Batch feeds = {{"ids", FromDoubles(ids, kInt64, {lod.NumRows(), 1}, lod)},
                       {"table", Noise({40, 77}, 1)},
                       {"w", Noise({77, 70}, 2)},
                       {"bias", Noise({70}, 3)},
                       {"gain", Noise({lod.NumRows(), 1}, 4)}};
  const std::string script = R"(
      rows = lookup_table(table, ids); p = mul(rows, w); q = elementwise_add(p, bias); r = elementwise_mul(q, gain)
      s = tanh(r); twice = sequence_concat([s s]); [left right] = split(twice, axis=1, sections=[33, 37])
      ranks = lod_rank_table(right); steps = lod_tensor_to_array(right, ranks); back = array_to_lod_tensor(steps, ranks)
      average = sequence_pool(back); largest = sequence_pool(left, pooltype=MAX); pooled = concat([average largest], axis=1)
      soft = softmax(pooled); best = top_k(soft, k=5); a = mean(best)
      Loss=losses = softmax_with_cross_entropy(r, ids); b = mean(losses); loss = sum([a b]))";
  const Names fetches = {"loss",   "pooled",    "best",     "table@GRAD",
                         "w@GRAD", "bias@GRAD", "gain@GRAD"};
  const auto run = [&](DataType real, const Options& options) {
    const Batch typed = WithReal(real, feeds);
    return Model(Script(script, typed), options).Differentiate("loss", fetches)(typed);
  };
  const Batch plain = run(kFloat64, {.threads = 1, .optimize = false});
  for (const DataType real : {kFloat64, kFloat32}) {
    Batch first = run(real, {.place = place(), .threads = 3});
    Batch second = run(real, {.place = place(), .threads = 3});
    for (const auto& [name, value] : WithReal(real, plain)) {
      EXPECT_TENSOR(first[name], value, real == kFloat32 ? 1e-4 : 1e-11) << name;
      EXPECT_TENSOR(first[name], second[name], 0) << name;
    }
  }
}

// Each column rises to a peak and falls again, so that its maximum is in another piece each time.
TEST_P(LargeBatch, ALongSequenceIsPooledInPieces) {
  constexpr int64_t kLength = 1001;
  const LoD lod = LoD::FromLengths({{0, kLength, 0}});
  for (const int64_t width : {3, 20}) {
    const auto peak = [](int64_t column) { return 50 * column + 7; };
    std::vector<double> x(kLength * width);
    for (int64_t i = 0; i < kLength * width; ++i) x[i] = -std::abs(i / width - peak(i % width));
    const Batch feeds = {{"x", FromDoubles(x, kFloat32, {kLength, width}, lod)}};
    const auto check = [&](const std::string& type, const auto& weight) {
      std::vector<double> y(3 * width, 9);
      std::fill_n(&y[width], width, 0);
      std::vector<double> dx;
      for (int64_t i = 0; i < kLength * width; ++i) {
        y[width + i % width] += x[i] * dx.emplace_back(weight(i / width, i % width));
      }
      const Model model(
          Script(Format("y = sequence_pool(x, pooltype={}, pad_value=9)", type), feeds),
          {.place = place()});
      Batch results = model.Differentiate("y", {"y", "x@GRAD"})(feeds);
      EXPECT_TENSOR(results["y"], FromDoubles(y, kFloat32, {3, width})) << type;
      EXPECT_TENSOR(results["x@GRAD"], FromDoubles(dx, kFloat32, {kLength, width}, lod)) << type;
    };
    check("SUM", [](int64_t, int64_t) { return 1.0; });
    check("AVERAGE", [](int64_t, int64_t) { return 1.0 / kLength; });
    check("SQRT", [](int64_t, int64_t) { return 1 / std::sqrt(kLength); });
    check("MAX", [&](int64_t row, int64_t column) { return row == peak(column) ? 1.0 : 0.0; });
    check("LAST", [](int64_t row, int64_t) { return row + 1 == kLength ? 1.0 : 0.0; });
  }
}

TEST_P(LargeBatch, ManySequencesArePooledInChunks) {
  std::vector<int64_t> lengths(9000);
  std::vector<double> x, sums;
  for (int64_t i = 0; i < std::ssize(lengths); ++i) {
    lengths[i] = i % 5;
    x.insert(x.end(), 4 * lengths[i], i);
    sums.insert(sums.end(), 4, i * lengths[i]);
  }
  const LoD lod = LoD::FromLengths({lengths});
  const Batch feeds = {{"x", FromDoubles(x, kFloat32, {lod.NumRows(), 4}, lod)}};
  const Model model(Script("y = sequence_pool(x, pooltype=SUM)", feeds), {place()});
  EXPECT_TENSOR(model.Predict({"y"})(feeds)["y"], FromDoubles(sums, kFloat32, {9000, 4}), 0);
}

TEST_P(LargeBatch, ManySequencesAreJoinedInChunks) {
  std::vector<std::vector<int64_t>> a(2000), b(2000), joined(2000);
  for (int64_t i = 0; i < 2000; ++i) {
    a[i].assign(i % 3, i);
    b[i].assign(i == 700 ? 2200001 : i % 2, -i);
    joined[i] = a[i];
    joined[i].insert(joined[i].end(), b[i].begin(), b[i].end());
  }
  const Batch feeds = {{"a", LoDTensor::FromNested(a)}, {"b", LoDTensor::FromNested(b)}};
  const Model model(Script("y = sequence_concat([a b])", feeds),
                    {.place = place(), .results_on_device = true});
  const LoDTensor y = model.Predict({"y"})(feeds)["y"];
  EXPECT_EQ(y.place(), place());
  EXPECT_TENSOR(y, LoDTensor::FromNested(joined));
}

}  // namespace
}  // namespace lodflow::test
