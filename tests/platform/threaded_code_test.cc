// Threaded code gives the results of the expression in double, on each instruction set.
#include "platform/cpu/threaded_code.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "tests/support/dice.h"
#include "tests/support/simd_targets.h"

namespace lodflow::test {
namespace {

using simd::ThreadedCode;
using Shape = ThreadedCode::Shape;

constexpr int kInputs = 4, kOutputs = 4, kSteps = 3;

// Its values stay near 1, so that their errors stay small.
Expression RandomExpression(Dice& dice) {
  std::vector<Symbol> values = {Symbol(0.5)};
  for (int k = 0; k < kInputs; ++k) values.push_back(Symbol::Input(k));
  const auto input = [&] { return values[dice.Between(1, kInputs)]; };
  for (int n = 0; n < 10; ++n) {
    const Symbol a = dice.OneIn(2) ? values.back() : dice.Among(values), b = dice.Among(values);
    const Symbol two(2), c = dice.Among(values), x = input(), y = input();
    const Symbol choices[] = {a * b,
                              a - b,
                              b - a,
                              a * b + c,
                              a * b + c * x,
                              a * b * c,
                              Exp(x * y),
                              MultiplyNoNan(a, b) + c,
                              Tanh(a) / two,
                              x < y * two,
                              x * two < y,
                              MultiplyNoNan(b, a) + c,
                              MultiplyNoNan(b, a),
                              Sigmoid(a),
                              Exp(Tanh(a)),
                              b / (two + Tanh(a)),
                              Sqrt(two + Tanh(a)),
                              Select(x < y, a, b)};
    values.push_back(dice.Among(choices));
  }
  const auto result = [&](const Symbol& value) { return dice.OneIn(2) ? value : value * input(); };
  // The last result replaces an input, and so may not be one.
  return Expression({result(dice.Among(values)), result(dice.Among(values)), result(values.back()),
                     result(Tanh(dice.Among(values)))});
}

void ExpectLikeDouble(uint64_t seed) {
  Dice dice(seed);
  const Expression expression = RandomExpression(dice);
  ASSERT_TRUE(ThreadedCode::Takes(expression));
  const int strip = simd::StripWidth(), width = 2 * strip;
  const auto any_shape = [&] {
    return dice.Among({Shape::kNone, Shape::kRow, Shape::kRow, Shape::kScalar});
  };
  const std::array<Shape, kInputs> inputs = {Shape::kRow, any_shape(), any_shape(), any_shape()};
  std::array<ThreadedCode::Output, kOutputs> outputs;
  for (ThreadedCode::Output& output : outputs) output = {any_shape(), dice.OneIn(2)};
  outputs.back() = {Shape::kRow, false, 0};

  // A row for each input, output and step. Input 0 is a state, which has only its first.
  std::vector<float> found((kInputs + kOutputs) * kSteps * width);
  for (float& x : found) x = static_cast<float>(dice.Between(-8, 8)) / 8;
  std::vector<double> exact(found.begin(), found.end());
  std::array<ThreadedCode::Place, kInputs + kOutputs> places;
  for (int k = 0; k < std::ssize(places); ++k) {
    const bool is_row = (k < kInputs ? inputs[k] : outputs[k - kInputs].shape) == Shape::kRow;
    places[k] = {&found[k * kSteps * width], width, is_row ? strip : dice.Between(0, 1), true};
  }
  places.back() = places[0] = {found.data(), 0, strip};
  ThreadedCode(expression, inputs, outputs, seed % 2 == 0)
      .Run(places.data(), &places[kInputs], kSteps, 2);

  for (int step = 0; step < kSteps; ++step) {
    const auto at = [&](int k, Shape shape, int i) {
      return &exact[places[k].data - found.data() + step * places[k].stride +
                    (shape == Shape::kRow ? i : i / strip * places[k].pitch)];
    };
    for (int i = 0; i < width; ++i) {
      std::array<const double*, kInputs> from;
      for (int k = 0; k < kInputs; ++k)
        from[k] = inputs[k] == Shape::kNone ? nullptr : at(k, inputs[k], i);
      std::array<double, kOutputs> y;
      expression.Evaluate(from.data(), std::array{y.data(), &y[1], &y[2], &y[3]}.data(), 1);
      for (int k = 0; k < kOutputs; ++k) {
        const auto [shape, adds, replaces] = outputs[k];
        double& to = *at(kInputs + k, shape, i);
        if (shape != Shape::kNone) to = y[k] + (adds || shape == Shape::kScalar ? to : 0);
      }
    }
  }
  for (size_t i = 0; i < found.size(); ++i)
    ASSERT_NEAR(found[i], exact[i], 1e-4 * (1 + std::abs(exact[i]))) << "row " << i / width;
}

TEST(ThreadedCode, RunsRandomExpressions) {
  OnEachSimdTarget([] {
    for (int seed = 0; seed < 300; ++seed) {
      SCOPED_TRACE(seed);
      ExpectLikeDouble(seed);
    }
  });
}

TEST(ThreadedCode, KeepsInfinitiesAndMasksThem) {
  const Symbol x = Symbol::Input(0), mask = Symbol::Input(1);
  const Expression expression(
      {Exp(x), MultiplyNoNan(mask, Exp(x)) + Symbol(1), MultiplyNoNan(mask * mask, x) + Symbol(1)});
  OnEachSimdTarget([&] {
    const int width = simd::StripWidth();
    std::vector<float> rows(4 * width, 0);
    std::ranges::copy(std::array{100.0F, -INFINITY, NAN}, rows.begin());
    const ThreadedCode::Place places[] = {
        {rows.data()}, {&rows[width]}, {&rows[2 * width]}, {&rows[3 * width]}};
    const ThreadedCode::Output row = {Shape::kRow};
    ThreadedCode(expression, std::array{Shape::kRow, Shape::kNone}, std::array{row, row, row})
        .Run(places, &places[1], 1, 1);
    EXPECT_EQ(rows[width], INFINITY);
    EXPECT_EQ(rows[width + 1], 0);
    EXPECT_TRUE(std::isnan(rows[width + 2]));
    EXPECT_EQ(rows[width + 3], 1);
    EXPECT_EQ(std::count(rows.begin() + 2 * width, rows.end(), 1), 2 * width);
  });
}

TEST(ThreadedCode, TakesTheExpOfAProductAccurately) {
  const Expression expression(Exp(Symbol::Input(0) * Symbol(2)));
  OnEachSimdTarget([&] {
    constexpr int kCount = 1 << 14;
    const int strip = simd::StripWidth();
    std::vector<float> x(kCount), y(kCount);
    for (int i = 0; i < kCount; ++i) x[i] = static_cast<float>(87.5 * i / kCount - 43.5);
    const ThreadedCode::Place from = {x.data(), strip}, to = {y.data(), strip};
    ThreadedCode(expression, std::array{Shape::kRow}, std::array{ThreadedCode::Output{Shape::kRow}})
        .Run(&from, &to, kCount / strip, 1);
    for (int i = 0; i < kCount; ++i)
      ASSERT_NEAR(y[i] / std::exp(2.0 * x[i]), 1, 0x1p-24 * (4 + std::abs(2 * x[i]))) << x[i];
  });
}

TEST(ThreadedCode, SpeculatesOnlyWhereANanWouldShow) {
  const Symbol x = Symbol::Input(0), mask = Symbol::Input(1), one(1);
  const auto masked = [&] { return MultiplyNoNan(mask, x); };
  const Expression expression({masked(), masked() - one < one, Select(masked(), x, one)});
  const int width = simd::StripWidth();
  std::vector<float> rows(4 * width, INFINITY);
  const ThreadedCode::Place places[] = {
      {rows.data()}, {&rows[width]}, {&rows[2 * width]}, {&rows[3 * width]}};
  const ThreadedCode::Output row = {Shape::kRow};
  ThreadedCode(expression, std::array{Shape::kRow, Shape::kNone}, std::array{row, row, row}, true)
      .Run(places, &places[1], 1, 1);
  EXPECT_TRUE(std::isnan(rows[width]));
  EXPECT_EQ(std::count(rows.begin() + 2 * width, rows.end(), 1), 2 * width);
}

TEST(ThreadedCode, LeavesOtherFunctionsToTheTiles) {
  EXPECT_FALSE(ThreadedCode::Takes(Expression(Sin(Symbol::Input(0)))));
}

}  // namespace
}  // namespace lodflow::test
