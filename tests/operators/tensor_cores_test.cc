// GEMMs and recurrent layers on tensor cores, against float64. The plain path multiplies float32 as
// it is, and so gives the error that split operands may at most double.
#include <cmath>
#include <random>

#include "tests/support/environment.h"
#include "tests/support/gradients.h"
#include "tests/support/script.h"
#include "tests/support/tensors.h"

namespace lodflow::test {
namespace {

// Each value is a number in [low, 1) times what `scale(row, column)` gives.
template <class Scale>
LoDTensor Matrix(int64_t rows, int64_t columns, double low, const Scale& scale) {
  LoDTensor matrix(Tensor(kFloat32, {rows, columns}));
  auto* values = matrix.mutable_data<float>(Place::Cpu());
  std::minstd_rand random(3 * rows + columns);
  for (int64_t i = 0; i < rows * columns; ++i) {
    const double unit = static_cast<double>(random()) / std::minstd_rand::max();
    values[i] = static_cast<float>((low + (1 - low) * unit) * scale(i / columns, i % columns));
  }
  return matrix;
}
LoDTensor Matrix(int64_t rows, int64_t columns, double low = -1, double scale = 1) {
  return Matrix(rows, columns, low, [&](int64_t, int64_t) { return scale; });
}

// ‖actual - exact‖ / ‖exact‖
double NormError(const LoDTensor& actual, const LoDTensor& exact) {
  const std::vector<double> values = ToDoubles(actual), right = ToDoubles(exact);
  double difference = 0, size = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    difference += (values[i] - right[i]) * (values[i] - right[i]);
    size += right[i] * right[i];
  }
  return std::sqrt(difference / size);
}

// A program's `y`, and the gradients that the feed `dy`, if there is one, gives the other feeds.
class Trial {
 public:
  Trial(std::string script, const Batch& feeds) : script_(std::move(script)), feeds_(feeds) {
    if (!feeds.contains("dy")) return;
    script_ += "; loss = elementwise_mul(y, dy)";
    for (const auto& [name, value] : feeds) {
      if (name != "dy") fetches_.push_back(GradientName(name));
    }
  }

  Batch Run(const Options& options, DataType real = kFloat32) const {
    Batch feeds;
    for (const auto& [name, value] : feeds_) feeds[name] = As(real, As(kFloat32, value));
    Options on_gpu = options;
    on_gpu.place = Place::Cuda();
    const Model model(Script(script_, feeds, real), on_gpu);
    return (fetches_.size() > 1 ? model.Differentiate("loss", fetches_)
                                : model.Predict({"y"}))(feeds);
  }
  Batch Exact() const { return Run({}, kFloat64); }
  Batch Plain() const { return Run({.optimize = false}); }

  void ExpectSplitIsAccurate() const {
    const Batch exact = Exact(), plain = Plain(), split = Run({});
    for (const auto& [name, right] : exact)
      EXPECT_LE(NormError(split.at(name), right), 2 * NormError(plain.at(name), right)) << name;
    EXPECT_GT(NormError(split.at("y"), plain.at("y")), 0) << "the operands were not split";
  }

  // An error far below the type's would show that it was not used.
  void ExpectRounded(OperandType type) const {
    const double epsilon = type == OperandType::kBFloat16 ? 0x1p-8 : 0x1p-11;
    const Batch exact = Exact(), rounded = Run({.precision = type});
    for (const auto& [name, right] : exact)
      EXPECT_LE(NormError(rounded.at(name), right), 3 * epsilon) << name;
    EXPECT_GT(NormError(rounded.at("y"), exact.at("y")), epsilon / 50);
  }

 private:
  std::string script_;
  Batch feeds_;
  Names fetches_ = {"y"};
};

// Only Hopper splits operands.
bool Splits() {
  const Trial gemm("y = mul(x, w)", {{"x", Matrix(1024, 256)}, {"w", Matrix(256, 1024)}});
  return NormError(gemm.Run({}).at("y"), gemm.Plain().at("y")) > 0;
}

class SplitGemm : public testing::Test {
 protected:
  void SetUp() override {
    SKIP_WITHOUT(Place::Cuda());
    if (!Splits()) GTEST_SKIP() << "this GPU multiplies float32 as it is";
  }
};

// Positive terms are the worst case for sums that round towards zero.
TEST_F(SplitGemm, IsAccurateAtAnyDepth_cuda) {
  for (const Dims& mkn :
       {Dims{2048, 64, 1536}, {1100, 260, 1000}, {1024, 4096, 1024}, {256, 40000, 256}}) {
    for (const double low : {-1.0, 0.0}) {
      SCOPED_TRACE(Format("{} from {}", mkn, low));
      Trial("y = mul(x, w)", {{"x", Matrix(mkn[0], mkn[1], low)},
                              {"w", Matrix(mkn[1], mkn[2], low)},
                              {"dy", Matrix(mkn[0], mkn[2], low)}})
          .ExpectSplitIsAccurate();
    }
  }
  Trial("y = matmul(x, w, transpose_X=true, transpose_Y=true)",
        {{"x", Matrix(300, 1100)}, {"w", Matrix(1000, 300)}})
      .ExpectSplitIsAccurate();
  Trial("y = fc(x, w, b, activation_type=relu)",
        {{"x", Matrix(1100, 300)}, {"w", Matrix(300, 1000)}, {"b", Matrix(1, 1000)}})
      .ExpectSplitIsAccurate();
}

TEST_F(SplitGemm, IsAccurateAtAnyMagnitude_cuda) {
  for (const auto& [left, right] :
       {std::pair{1e-30, 1.0}, {1.0, 1e30}, {1e30, 1e-30}, {1e-15, 1e-15}}) {
    SCOPED_TRACE(Format("{} by {}", left, right));
    Trial("y = mul(x, w)",
          {{"x", Matrix(1024, 256, -1, left)}, {"w", Matrix(256, 1024, -1, right)}})
        .ExpectSplitIsAccurate();
  }
  // Every row and column has all magnitudes, and every term counts. No scale could serve here.
  const auto power = [](int64_t k) { return std::pow(10.0, k % 61 - 30); };
  Trial("y = mul(x, w)",
        {{"x", Matrix(1024, 256, -1, [&](int64_t, int64_t k) { return power(k); })},
         {"w", Matrix(256, 1024, -1, [&](int64_t k, int64_t) { return 1 / power(k); })}})
      .ExpectSplitIsAccurate();
}

void ExpectSameSpecialValues(const Trial& trial) {
  const std::vector<double> plain = ToDoubles(trial.Plain().at("y"));
  const std::vector<double> split = ToDoubles(trial.Run({}).at("y"));
  int64_t wrong = 0, special = 0;
  for (size_t i = 0; i < plain.size(); ++i) {
    const bool near = std::abs(split[i] - plain[i]) <= 1e-3 * (1 + std::abs(plain[i]));
    const bool same = split[i] == plain[i] || (std::isnan(split[i]) && std::isnan(plain[i]));
    wrong += !(std::isfinite(plain[i]) ? near : same);
    special += !std::isfinite(plain[i]);
  }
  EXPECT_EQ(wrong, 0);
  EXPECT_GT(special, 0);
}

TEST_F(SplitGemm, KeepsNanAndInfinity_cuda) {
  LoDTensor x = Matrix(1024, 256), w = Matrix(256, 1024);
  const auto set = [](LoDTensor& matrix, int64_t row, int64_t column, float value) {
    matrix.mutable_data<float>(Place::Cpu())[row * matrix.dims()[1] + column] = value;
  };
  set(x, 1, 3, INFINITY);
  set(x, 2, 3, INFINITY), set(x, 2, 200, -INFINITY);
  set(x, 3, 70, NAN);
  set(x, 500, 9, 1e30F), set(w, 9, 500, -1e30F);
  set(x, 600, 100, std::numeric_limits<float>::max());
  set(w, 3, 0, 0), set(w, 3, 1, 0.5F), set(w, 130, 900, -INFINITY);
  ExpectSameSpecialValues(Trial("y = mul(x, w)", {{"x", x}, {"w", w}}));
}

TEST(RoundedGemm, KeepsTheRangeOfFloat32_cuda) {
  SKIP_WITHOUT(Place::Cuda());
  const Trial trial("y = mul(x, w)", {{"x", Matrix(2500, 1501, -1, 1e8)},
                                      {"w", Matrix(1501, 2001)},
                                      {"dy", Matrix(2500, 2001, -1, 1e-12)}});
  for (const OperandType type : {OperandType::kFloat16, OperandType::kBFloat16})
    trial.ExpectRounded(type);
}

TEST(RoundedGemm, TakesASavedCopyOfItsInput_cuda) {
  SKIP_WITHOUT(Place::Cuda());
  for (const int64_t rows : {300, 9001}) {
    const Trial trial("h = scale(x, scale=1e8); a = mul(h, w); b = mul(h, v); y = sum([a b])",
                      {{"x", Matrix(rows, 1203)},
                       {"w", Matrix(1203, 1500)},
                       {"v", Matrix(1203, 1500, -0.9)},
                       {"dy", Matrix(rows, 1500, -1, 1e-12)}});
    for (const OperandType type : {OperandType::kFloat16, OperandType::kBFloat16})
      trial.ExpectRounded(type);
  }
}

constexpr std::string_view kGatedStep =
    "p = mul(h, w); s = sum([p xt]); g = sigmoid(s); kept = elementwise_mul(g, h);"
    "next = sum([kept xt]); out = assign(next)";

// What a gradient of `w` keeps from the forward pass, in bytes for each row of `x`.
double SavedBytes(const std::string& script, const Batch& feeds, OperandType type) {
  const Batch floats = WithReal(kFloat32, feeds);
  const Model model(Script(script, floats, kFloat32), {.place = Place::Cuda(), .precision = type});
  std::vector<LoDTensor> results;
  double bytes = 0;
  for (const Tensor& saved : model.Split({"y"}, {"w"}).Forward(floats, results).TakeTensors())
    bytes += saved.bytes();
  return bytes / feeds.at("x").dims()[0];
}

TEST(SavedValues, Have16Bits_cuda) {
  SKIP_WITHOUT(Place::Cuda());
  const auto expect_to_spare = [](int64_t values, const std::string& script, const Batch& feeds) {
    for (const OperandType type : {OperandType::kFloat16, OperandType::kBFloat16}) {
      EXPECT_NEAR(SavedBytes(script, feeds, OperandType::kTf32) - SavedBytes(script, feeds, type),
                  2 * values, 0.5)
          << script;
    }
  };
  const LoD lod = LoD::FromLengths({std::vector<int64_t>(1000, 16)});
  const auto steps = [&](int64_t width) { return LoDTensor(lod, Matrix(16'000, width)); };
  expect_to_spare(1024, "h = scale(x, scale=2); y = mul(h, w)",
                  {{"x", steps(1024)}, {"w", Matrix(1024, 1024)}});
  expect_to_spare(3 * 128, "y = gru(x, Weight=w)",
                  {{"x", steps(3 * 128)}, {"w", Matrix(128, 3 * 128)}});
  expect_to_spare(128, "param w\n" + Rnn(kGatedStep),
                  {{"x", steps(128)}, {"w", Matrix(128, 128)}, {"h0", Matrix(1000, 128)}});
}

struct LayerShape {
  std::string type;
  int64_t width;
  int64_t sequences;
  int64_t longest;
  bool ragged = true;
};

void PrintTo(const LayerShape& s, std::ostream* out) {
  *out << Format("{}_{}_by_{}_cuda", s.type, s.sequences, s.width);
}

LoD LoDOf(const LayerShape& shape) {
  std::minstd_rand random(1);
  std::vector<int64_t> lengths(shape.sequences, shape.longest);
  for (size_t i = 1; shape.ragged && i < lengths.size(); ++i) lengths[i] = random() % shape.longest;
  return LoD::FromLengths({lengths});
}

// The gradients are far too small for float16, as those of a mean over a large batch are.
Trial LayerTrial(const LayerShape& shape) {
  const LoD lod = LoDOf(shape);
  const int64_t d = shape.width, rows = lod.NumRows(), count = shape.sequences;
  const auto weight = [&](int64_t m, int64_t n) { return Matrix(m, n, -1, 1 / std::sqrt(d)); };
  const auto steps = [&](int64_t width, double scale = 1) {
    return LoDTensor(lod, Matrix(rows, width, -1, scale));
  };
  if (shape.type == "lstm") {
    return {"y = lstm(x, w, b, H0=h, C0=c, is_reverse=true)",
            {{"x", steps(4 * d)},
             {"w", weight(d, 4 * d)},
             {"b", weight(1, 7 * d)},
             {"h", Matrix(count, d)},
             {"c", Matrix(count, d)},
             {"dy", steps(d, 1e-9)}}};
  }
  if (shape.type == "gru") {
    return {"y = gru(x, Weight=w, H0=h)",
            {{"x", steps(3 * d)},
             {"w", weight(d, 3 * d)},
             {"h", Matrix(count, d)},
             {"dy", steps(d, 1e-9)}}};
  }
  if (shape.type == "normalized") {
    return {"param w; param g\n" +
                Rnn("p = mul(h, w); s = sum([p xt]); z = layer_norm(s, g); next = tanh(z); out = "
                    "assign(next)"),
            {{"x", steps(d)},
             {"w", weight(d, d)},
             {"g", As(kFloat32, Noise({d}, 1))},
             {"h0", Matrix(count, d)},
             {"dy", steps(d, 1e-9)}}};
  }
  if (shape.type == "gated") {
    return {
        "param w\n" + Rnn(kGatedStep),
        {{"x", steps(d)}, {"w", weight(d, d)}, {"h0", Matrix(count, d)}, {"dy", steps(d, 1e-9)}}};
  }
  const int64_t sums = d * (shape.type == "LSTM" ? 4 : (shape.type == "GRU" ? 3 : 1));
  return {Format("y = sequence_rnn(x, [u u], [w v], mode={})", shape.type),
          {{"x", steps(d)},
           {"u", weight(sums, d)},
           {"w", weight(sums, d)},
           {"v", Matrix(sums, d, -0.9, 1 / std::sqrt(d))},
           {"dy", steps(2 * d, 1e-9)}}};
}

// Each shape reaches another kernel, or another way to divide the work in one.
class LayerOnTensorCores : public testing::TestWithParam<LayerShape> {
 protected:
  void SetUp() override { SKIP_WITHOUT(Place::Cuda()); }
};
INSTANTIATE_TEST_SUITE_P(
    , LayerOnTensorCores,
    testing::Values(LayerShape{"lstm", 256, 256, 20, false}, LayerShape{"lstm", 203, 1300, 12},
                    LayerShape{"lstm", 128, 512, 30, false}, LayerShape{"LSTM", 384, 70, 30},
                    LayerShape{"GRU", 256, 200, 40}, LayerShape{"gru", 300, 400, 30},
                    LayerShape{"RNN_TANH", 512, 200, 30}, LayerShape{"normalized", 320, 300, 60},
                    LayerShape{"lstm", 768, 16, 40, false}, LayerShape{"LSTM", 1024, 100, 12},
                    LayerShape{"lstm", 901, 1100, 4}, LayerShape{"gru", 901, 1100, 4},
                    LayerShape{"gated", 256, 400, 12}, LayerShape{"gated", 901, 1100, 4}),
    testing::PrintToStringParamName());

TEST_P(LayerOnTensorCores, HasTheErrorOfItsType) {
  const Trial trial = LayerTrial(GetParam());
  for (const OperandType type : {OperandType::kFloat16, OperandType::kBFloat16})
    trial.ExpectRounded(type);
}

TEST_P(LayerOnTensorCores, IsAsAccurateWithSplitOperands) {
  if (!Splits()) GTEST_SKIP() << "this GPU multiplies float32 as it is";
  LayerTrial(GetParam()).ExpectSplitIsAccurate();
}

// With ReLU and no bias, the states of all steps are as large or as small as the inputs.
TEST_F(SplitGemm, ARecurrenceKeepsItsMagnitudeAndSpecialValues_cuda) {
  for (const int64_t d : {384, 896}) {
    const LoD lod = LoDOf({"", d, 200, 32, false});
    const auto trial = [&](const LoDTensor& x) {
      return Trial("y = sequence_rnn(x, [u], [w], mode=RNN_RELU)",
                   {{"x", LoDTensor(lod, x)},
                    {"u", Matrix(d, 4)},
                    {"w", Matrix(d, d, -1, 1 / std::sqrt(d))}});
    };
    for (const double scale : {1e-30, 1e30}) {
      SCOPED_TRACE(Format("{} units near {}", d, scale));
      trial(Matrix(lod.NumRows(), 4, -1, scale)).ExpectSplitIsAccurate();
    }
    LoDTensor x = Matrix(lod.NumRows(), 4);
    x.mutable_data<float>(Place::Cpu())[4 * 30] = NAN;
    x.mutable_data<float>(Place::Cpu())[4 * 62] = INFINITY;
    ExpectSameSpecialValues(trial(x));
  }
  // One infinite unit, and positive weights, must give infinities and no NaN.
  for (const int64_t d : {384, 1024}) {
    const LoD lod = LoDOf({"", d, 200, 32, false});
    LoDTensor x(lod, Matrix(lod.NumRows(), 4 * d, 0.1, 0.1));
    x.mutable_data<float>(Place::Cpu())[0] = INFINITY;
    ExpectSameSpecialValues(
        Trial("y = lstm(x, w, b, use_peepholes=false, candidate_activation=identity, "
              "cell_activation=identity)",
              {{"x", x}, {"w", Matrix(d, 4 * d, 0.1, 0.1 / d)}, {"b", Matrix(1, 4 * d)}}));
  }
}

}  // namespace
}  // namespace lodflow::test
