// The table's cases are small. These sizes cross the tiles, panels, threads and blocks of kernels.
#include <hwy/targets.h>

#include <cmath>
#include <thread>

#include "platform/device_context_pool.h"
#include "platform/simd.h"
#include "platform/threads.h"
#include "tests/support/environment.h"
#include "tests/support/gradients.h"
#include "tests/support/script.h"
#include "tests/support/tensors.h"

namespace lodflow::test {
namespace {

// Runs `test` with each instruction set that this processor has.
template <class Test>
void OnEachSimdTarget(const Test& test) {
  for (const auto target : hwy::SupportedAndGeneratedTargets()) {
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    test();
  }
  hwy::SetSupportedTargetsForTest(0);
}

LoDTensor NaiveProduct(const Product& p, const std::vector<double>& a,
                       const std::vector<double>& b) {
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

void CheckProducts(Place place) {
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
                          {50, 290, 260}}) {
    for (int form = 0; form < 16; ++form) {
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
      EXPECT_TENSOR(c, NaiveProduct(p, ToDoubles(a), ToDoubles(b)), type == kFloat32 ? 2e-5 : 1e-12)
          << ToString(mnk) << " in form " << form;
    }
  }
}

TEST(Simd, ProductsMatchTheDefinition) {
  OnEachSimdTarget([] { CheckProducts(Place::Cpu()); });
}

TEST(Cublas, ProductsMatchTheDefinition) {
  SKIP_WITHOUT(Place::Cuda());
  CheckProducts(Place::Cuda());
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

TEST(Tf32, IsOffUnlessAskedFor) {
  SKIP_WITHOUT(Place::Cuda());
  const Batch feeds =
      WithReal(kFloat32, {{"x", Noise({256, 256}, 1)}, {"w", Noise({256, 256}, 2)}});
  const auto product = [&](const Options& options) {
    return Model(Script("y = mul(x, w)", feeds), options).Predict({"y"})(feeds)["y"];
  };
  const LoDTensor rounded = product({.place = Place::Cuda(), .tf32 = true});
  EXPECT_TENSOR(product({.place = Place::Cuda()}), product({}), 2e-5);
  EXPECT_TENSOR(rounded, product({}), 3e-2);
  EXPECT_NE(Difference(rounded, product({}), 1e-4), "");
}

}  // namespace
}  // namespace lodflow::test
