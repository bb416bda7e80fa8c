// What the table cannot show of the dense operators: large sizes, state, randomness and errors.
#include <cmath>
#include <numeric>

#include "tests/support/environment.h"
#include "tests/support/gradients.h"
#include "tests/support/patterns.h"
#include "tests/support/script.h"

namespace lodflow::test {
namespace {

using Values = std::vector<double>;

class DenseOperators : public OnEachPlace {
 protected:
  static Model Load(const std::string& script, const Batch& feeds) {
    return Model(Script(script, feeds), {.place = place(), .threads = 3});
  }
  static LoDTensor Y(const std::string& script, const Batch& feeds) {
    return Load(script, feeds).Run({"y"})(feeds).at("y");
  }

  // The gradient of Σ y × noise along a random direction, against a central difference.
  static void CheckGradients(const std::string& script, Batch feeds) {
    const Names names = RealFeeds(feeds);
    feeds["noise"] = Noise(Y(script, feeds).dims(), 11);
    const Model model =
        Load(script + "; z = elementwise_mul(y, noise); loss = reduce_sum(z, dim=[])", feeds);
    for (const std::string& name : names) {
      constexpr double kStep = 1e-7;
      const LoDTensor& x = feeds.at(name);
      const Values direction = ToDoubles(Noise(x.dims(), 12));
      const auto loss_at = [&](double distance) {
        Values values = ToDoubles(x);
        for (size_t i = 0; i < values.size(); ++i) values[i] += distance * direction[i];
        Batch moved = feeds;
        moved[name] = FromDoubles(values, kFloat64, x.dims());
        return ToDoubles(model.Run({"loss"})(moved).at("loss"))[0];
      };
      const std::string gradient = GradientName(name);
      const Values slopes = ToDoubles(model.Differentiate("loss", {gradient})(feeds).at(gradient));
      const double expected = (loss_at(kStep) - loss_at(-kStep)) / (2 * kStep);
      EXPECT_NEAR(std::inner_product(slopes.begin(), slopes.end(), direction.begin(), 0.0),
                  expected, 1e-4 * (1 + std::abs(expected)))
          << script << ", " << name;
    }
  }

  static void Check(const std::string& script, const Batch& feeds, const Dims& dims,
                    const Values& y) {
    EXPECT_TENSOR(Y(script, feeds), FromDoubles(y, kFloat64, dims), 1e-9) << script;
    CheckGradients(script, feeds);
  }
};
ON_EACH_PLACE(DenseOperators);

// On the CPU, these images do not all fit in one matrix of patches.
TEST_P(DenseOperators, ConvolvesManyImages) {
  const Batch feeds = {{"x", Noise({7, 6, 41, 70}, 1)}, {"f", Noise({4, 3, 3, 5}, 2)}};
  const Values x = ToDoubles(feeds.at("x"));
  const Values f = ToDoubles(feeds.at("f"));
  Values y(size_t{7} * 4 * 41 * 70);
  for (int i = 0; i < std::ssize(y); ++i) {
    const int filter = i / (41 * 70) % 4;
    for (int w = 0; w < 45; ++w) {
      const int plane = i / (4 * 41 * 70) * 6 + filter / 2 * 3 + w / 15;
      const int row = i / 70 % 41 + w / 5 % 3 - 1;
      const int column = i % 70 + w % 5 - 2;
      if (row < 0 || row >= 41 || column < 0 || column >= 70) continue;
      y[i] += x[(plane * 41 + row) * 70 + column] * f[filter * 45 + w];
    }
  }
  Check("y = conv2d(x, f, groups=2, paddings=[1, 2])", feeds, {7, 4, 41, 70}, y);
}

TEST_P(DenseOperators, PoolsWideImages) {
  const Batch feeds = {{"x", Noise({3, 5, 20, 151}, 1)}};
  const Values x = ToDoubles(feeds.at("x"));
  Values largest(size_t{3} * 5 * 10 * 75, -1);
  Values mean(largest.size());
  for (int i = 0; i < std::ssize(mean); ++i) {
    for (int k = 0; k < 6; ++k) {
      const double cell = x[(i / 75 * 2 + k / 3) * 151 + i % 75 * 2 + k % 3];
      largest[i] = std::max(largest[i], cell);
      mean[i] += cell / 6;
    }
  }
  Check("y = pool2d(x, ksize=[2, 3], strides=[2, 2], pooling_type=max)", feeds, {3, 5, 10, 75},
        largest);
  Check("y = pool2d(x, ksize=[2, 3], strides=[2, 2], pooling_type=avg)", feeds, {3, 5, 10, 75},
        mean);
}

TEST_P(DenseOperators, NormalizesAsTheFormulasDo) {
  const Batch feeds = {{"x", Noise({90, 203}, 1)}, {"s", Noise({203}, 2)}, {"b", Noise({203}, 3)}};
  const auto formula = [&](int axis) {
    return ToDoubles(Y(Format(R"(
        m = reduce_mean(x, dim=[{0}], keep_dim=true); d = elementwise_sub(x, m); q = square(d)
        v = reduce_mean(q, dim=[{0}], keep_dim=true); e = scale(v, bias=1e-5); r = rsqrt(e)
        n = elementwise_mul(d, r); t = elementwise_mul(n, s); y = elementwise_add(t, b))",
                              axis),
                       feeds));
  };
  Check("y = layer_norm(x, s, b)", feeds, {90, 203}, formula(1));
  Check("y = batch_norm(x, s, b, b, b)", feeds, {90, 203}, formula(0));
  Check(
      R"(t = transpose2(x, axis=[1, 0]); u = reshape2(t, shape=[1, 203, 90]); n = batch_norm(u, s, b, b, b)
           v = transpose2(n, axis=[0, 2, 1]); y = squeeze2(v, axes=[0]))",
      feeds, {90, 203}, formula(0));

  const Batch rows = {{"x", Noise({90, 203}, 1)}, {"w", Noise({1, 203}, 2)}};
  Check("y = cos_sim(x, w)", rows, {90, 1},
        ToDoubles(Y("u = norm(x, axis=1, epsilon=0); v = norm(w, axis=1, epsilon=0); y = matmul(u, "
                    "v, transpose_Y=true)",
                    rows)));
}

TEST_P(DenseOperators, ReducesAndScansLongAxes) {
  for (const auto& [count, inner] : {std::pair{70001, 1}, {700, 67}}) {
    const Dims dims = {2, count, inner};
    const Batch feeds = {{"x", Noise(dims, 1)}};
    const Values x = ToDoubles(feeds.at("x"));
    Values largest(2 * inner, -1);
    Values where(largest.size());
    Values totals(largest.size());
    Values running(x.size());
    for (int i = static_cast<int>(x.size()) - 1; i >= 0; --i) {
      const int line = i / (count * inner) * inner + i % inner;
      if (x[i] >= largest[line]) where[line] = i / inner % count;
      largest[line] = std::max(largest[line], x[i]);
      running[i] = totals[line] += x[i];
    }
    Check("y = reduce_max(x, dim=[1])", feeds, {2, inner}, largest);
    Check("y = reduce_sum(x, dim=[1])", feeds, {2, inner}, totals);
    Check("y = cumsum(x, axis=1, reverse=true)", feeds, dims, running);
    EXPECT_TENSOR(Y("y = arg_max(x, axis=1)", feeds), FromDoubles(where, kInt64, {2, inner}), 0);
  }
}

TEST_P(DenseOperators, MovesLargeBlocks) {
  Values ids(300);
  for (int i = 0; i < 300; ++i) ids[i] = i * 7 % 40;
  const Batch feeds = {{"x", Noise({5, 40, 150}, 1)}, {"ids", FromDoubles(ids, kInt32, {300})}};
  const Values x = ToDoubles(feeds.at("x"));
  Values y(size_t{260} * 5 * 300);
  for (int i = 0; i < std::ssize(y); ++i) {
    y[i] = x[(i / 300 % 5 * 40 + i % 300 * 7 % 40) * 150 + 10 + i / 1500 % 130];
  }
  Check(R"(a = gather(x, ids, axis=1); b = slice(a, axes=[2], starts=[10], ends=[-10])
           c = expand(b, expand_times=[1, 1, 2]); y = transpose2(c, axis=[2, 0, 1]))",
        feeds, {260, 5, 300}, y);
}

TEST_P(DenseOperators, MultipliesBroadcastBatches) {
  const Batch feeds = {{"a", Noise({3, 1, 20, 33}, 1)}, {"b", Noise({4, 17, 33}, 2)}};
  const Values a = ToDoubles(feeds.at("a"));
  const Values b = ToDoubles(feeds.at("b"));
  Values y(size_t{3} * 4 * 20 * 17);
  for (int i = 0; i < std::ssize(y); ++i) {
    for (int k = 0; k < 33; ++k) {
      y[i] +=
          a[(i / (4 * 340) * 20 + i / 17 % 20) * 33 + k] * b[(i / 340 % 4 * 17 + i % 17) * 33 + k];
    }
  }
  Check("y = matmul_v2(a, b, trans_y=true)", feeds, {3, 4, 20, 17}, y);
}

TEST_P(DenseOperators, DropsAtRandom) {
  const Batch feeds = {{"x", FromDoubles(Values(40000, 1), kFloat64, {200, 200})}};
  const std::string call =
      "y = dropout(x, dropout_prob=0.75, dropout_implementation=upscale_in_train";
  const Model model = Load(call + ")", feeds);
  const Function run = model.Differentiate("y", {"y", "x@GRAD"});
  const Batch first = run(feeds);
  const Values y = ToDoubles(first.at("y"));
  EXPECT_EQ(std::ranges::count(y, 4) + std::ranges::count(y, 0), 40000);
  EXPECT_NEAR(std::ranges::count(y, 4), 10000, 400);
  EXPECT_TENSOR(first.at("x@GRAD"), first.at("y"), 0);
  EXPECT_NE(ToDoubles(run(feeds).at("y")), y);

  const Model fixed = Load(call + ", fix_seed=true, seed=7)", feeds);
  const LoDTensor once = fixed.Run({"y"})(feeds).at("y");
  EXPECT_TENSOR(fixed.Run({"y"})(feeds).at("y"), once, 0);
  EXPECT_TENSOR(Y(call + ", Seed=seed)", {{"x", feeds.at("x")}, {"seed", Dense("[7]", kInt32)}}),
                once, 0);
}

TEST_P(DenseOperators, BatchNormKeepsStatisticsOnlyInTraining) {
  const Batch batch = {{"x", Column("[2, 6]")}, {"s", Dense("[1]")}};
  Batch with_state = batch;
  with_state["m"] = with_state["v"] = Dense("[0]");
  for (const auto& [attrs, mean] :
       {std::pair{"", "[3]"}, {"is_test=true", "[0]"}, {"use_global_stats=true", "[0]"}}) {
    const Model model = Load(
        Format("y, m, v = batch_norm(x, s, s, m, v, momentum=0.5, {}); param m; param v", attrs),
        with_state);
    model.Run({"y"})(with_state);
    EXPECT_TENSOR(model.Run({"m"})(batch).at("m"), Dense(mean)) << attrs;
  }
}

TEST_P(DenseOperators, RefusesBadValues) {
  const Batch feeds = {
      {"x", Dense("[[0.5, 0.5]]")}, {"i", Column("[2]", kInt64)}, {"zero", Dense("[0]", kInt64)}};
  EXPECT_ERROR(Y("y = gather(x, i)", feeds), "gather", "index 2 is outside an axis of size 1");
  EXPECT_ERROR(Y("y = gather_grad(X=x, Index=i, Out@GRAD=x)", feeds), "index 2 is outside");
  EXPECT_ERROR(Y("y = one_hot(i, depth=2)", feeds), "id 2 is outside a depth of 2");
  EXPECT_ERROR(Y("y = one_hot(i, zero)", feeds), "depth is 0");
  EXPECT_ERROR(Y("y = cross_entropy(x, i)", feeds), "label 2 is outside the 2 classes");
  EXPECT_ERROR(Y("y = cross_entropy2(x, i)", feeds), "label 2 is outside the 2 classes");
  EXPECT_ERROR(Y("y = elementwise_mod(i, zero)", feeds), "division by zero");
  EXPECT_ERROR(Y("y = range(zero, i, zero)", feeds), "steps of 0");
  EXPECT_ERROR(Y("y = top_k(x, zero)", feeds), "k is 0");
  EXPECT_ERROR(Y("y = concat([x x], AxisTensor=i)", feeds), "has no axis 2");
  EXPECT_ERROR(Y("y = reshape2(x, ShapeTensor=[i i])", feeds), "cannot reshape [1, 2] to [2, 2]");
  EXPECT_ERROR(Y("y = scale(x, x)", feeds), "ScaleTensor", "one element");
  EXPECT_ERROR(Y("y = clip(x, Min=i, max=1)", feeds), "min 2 is above max 1");
  EXPECT_ERROR(Y(R"(p = scale(x, scale=3); s = fill_constant(shape=[3], dtype=3)
                    y = auc(p, zero, s, s, num_thresholds=2, slide_steps=0))",
                 feeds),
               "row 0 predicts 1.5");
}

TEST_P(DenseOperators, RefusesBadShapesAndAttributes) {
  const Batch feeds = {{"x", Scrambled({2, 3})},
                       {"v", Scrambled({2})},
                       {"image", Scrambled({1, 2, 3, 3})},
                       {"f", Scrambled({3, 1, 2, 2})}};
  const std::pair<const char*, const char*> mistakes[] = {
      {"conv2d(x, f)", "four axes"},
      {"conv2d(image, f)", "Input has 2 channels"},
      {"conv2d(image, f, groups=2)", "cannot share 3 filters"},
      {"conv2d(image, image, groups=0)", "groups is 0"},
      {"conv2d(image, image, strides=[1, 0])", "strides is [1, 0]"},
      {"conv2d(image, image, paddings=[-1, 0])", "paddings is [-1, 0]"},
      {"conv2d(image, image, dilations=[2, 2])", "spans 5 cells does not fit in 3"},
      {"pool2d(image, ksize=[0, 1])", "ksize is [0, 1]"},
      {"batch_norm(x, v, v, v, v)", "Scale"},
      {"layer_norm(x, v)", "Scale"},
      {"prelu(x, v, mode=channel)", "Alpha has 2 slopes"},
      {"dropout(x, dropout_prob=2)", "dropout_prob is 2"},
      {"matmul(x, x)", "3 columns but Y has 2 rows"},
      {"fc(x, x)", "input W"},
      {"reduce_sum(x, dim=[2])", "has no axis 2"},
      {"clip_by_norm(x, max_norm=0)", "max_norm is 0"},
      {"cos_sim(x, v)", "input Y"},
      {"reshape2(x, shape=[-1, 4])", "cannot reshape [2, 3]"},
      {"reshape2(x, shape=[-1, -1])", "more than one -1"},
      {"reshape2(x, shape=[-2, -3])", "negative size"},
      {"reshape2(x, Shape=v)", "must hold integers"},
      {"unsqueeze2(x, axes=[3])", "has no axis 3"},
      {"transpose2(x, axis=[0, 0])", "each of X's 2 axes once"},
      {"stack([x v])", "must have"},
      {"unstack(x, axis=1)", "there are 1 outputs"},
      {"slice(x, axes=[0], starts=[0, 0], ends=[1])", "2 starts"},
      {"slice(x, axes=[1], starts=[0], ends=[2], decrease_axis=[1])", "cannot remove axis 1"},
      {"pad(x, paddings=[0, 0, -1, 0])", "paddings is"},
      {"expand(x, expand_times=[1, -1])", "expand_times is"},
      {"expand_as(x, v)", "do not fill"},
      {"expand_v2(x, shape=[2, 6])", "cannot stretch"},
      {"gather(x, v)", "must be int64"},
  };
  for (const auto& mistake : mistakes) {
    EXPECT_ERROR(Y(Format("y = {}", mistake.first), feeds), mistake.second);
  }
}

}  // namespace
}  // namespace lodflow::test
