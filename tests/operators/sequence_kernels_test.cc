// Sequence kernels against naive references, at sizes that fill tiles, warps and threads.
#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <numeric>

#include "platform/device_context_pool.h"
#include "tests/support/environment.h"
#include "tests/support/gradients.h"
#include "tests/support/relative_error.h"
#include "tests/support/script.h"
#include "tests/support/tensors.h"

namespace lodflow::test {
namespace {

using Values = std::vector<double>;
using Inputs = std::map<std::string, Values>;
using Reference = std::function<Values(Inputs&)>;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

LoDTensor Ragged(const std::vector<int64_t>& lengths, int64_t width, uint64_t seed,
                 double scale = 1) {
  const LoD lod = LoD::FromLengths({lengths});
  Values values = ToDoubles(Noise({lod.NumRows(), width}, seed));
  for (double& value : values) value = static_cast<float>(value * scale);
  return FromDoubles(values, kFloat64, {lod.NumRows(), width}, lod);
}

LoDTensor Weights(int64_t rows, int64_t width, uint64_t seed, double scale = 1) {
  return LoDTensor(Tensor(Ragged({rows}, width, seed, scale)));
}

// Integers from `first` to `end` - 1.
LoDTensor Tokens(const std::vector<int64_t>& lengths, int first, int end, DataType dtype) {
  const LoDTensor noise = Ragged(lengths, 1, 99);
  Values values = ToDoubles(noise);
  for (double& value : values) value = first + std::floor(std::abs(value) * 0.999 * (end - first));
  return FromDoubles(values, dtype, noise.dims(), noise.lod());
}

std::vector<Range> RangesOf(const LoDTensor& tensor) {
  std::vector<Range> ranges;
  ranges.reserve(tensor.NumElements());
  for (int64_t i = 0; i < tensor.NumElements(); ++i)
    ranges.push_back(tensor.lod().Rows(0, {i, i + 1}));
  return ranges;
}

double LogSumExp(const Values& terms) {
  const double max = std::ranges::max(terms);
  if (max == -kInfinity) return max;
  double sum = 0;
  for (const double term : terms) sum += std::exp(term - max);
  return max + std::log(sum);
}

double Dot(const Values& a, const Values& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

class SequenceKernel : public OnEachPlace {
 protected:
  static Model Load(const std::string& script, const Batch& feeds, DataType real, int threads = 3) {
    return Model(Script(script, WithReal(real, feeds), real),
                 {.place = place(), .threads = threads});
  }

  // The script's `y` is what `reference` gives, and each gradient has the reference's slope in a
  // random direction. float32 agrees with float64, and a warm run gives the same bits again without
  // asking the system for memory.
  static void ExpectLike(const std::string& script, Batch feeds, const Reference& reference,
                         double tolerance = 1e-4) {
    Inputs inputs;
    for (const auto& [name, tensor] : feeds) inputs[name] = ToDoubles(tensor);
    const Names reals = RealFeeds(feeds);
    const LoDTensor y = Load(script, feeds, kFloat64).Predict({"y"})(feeds)["y"];
    ASSERT_EQ(Difference(y, FromDoubles(reference(inputs), y.dtype(), y.dims(), y.lod()), 1e-9),
              "");

    feeds["dy"] = Noise(y.dims(), 5);
    const std::string weighted = script + "; loss = elementwise_mul(y, dy)";
    Names fetches = {"y"};
    std::ranges::transform(reals, std::back_inserter(fetches), GradientName);
    Batch exact = Load(weighted, feeds, kFloat64).Differentiate("loss", fetches)(feeds);
    for (const std::string& name : reals) {
      constexpr double kStep = 1e-5;
      const Values direction = ToDoubles(Noise(feeds[name].dims(), 6));
      const auto loss_at = [&](double step) {
        Inputs moved = inputs;
        for (size_t i = 0; i < direction.size(); ++i) moved[name][i] += step * direction[i];
        return Dot(reference(moved), ToDoubles(feeds["dy"]));
      };
      const double slope = (loss_at(kStep) - loss_at(-kStep)) / (2 * kStep);
      EXPECT_NEAR(Dot(ToDoubles(exact[GradientName(name)]), direction), slope,
                  1e-4 * (1 + std::abs(slope)))
          << name;
    }

    const Function run = Load(weighted, feeds, kFloat32).Differentiate("loss", fetches);
    Batch first = run(WithReal(kFloat32, feeds));
    Batch second = run(WithReal(kFloat32, feeds));
    for (const std::string& name : fetches) {
      EXPECT_TENSOR(first[name], As(kFloat32, exact[name]), tolerance) << name;
      EXPECT_TENSOR(second[name], first[name], 0) << name;
    }

    const Function alone = Load(weighted, feeds, kFloat64, 1).Differentiate("loss", fetches);
    for (int warm = 0; warm < 3; ++warm) alone(feeds);
    const int64_t allocations = DeviceContextPool::MemoryOf(place()).system_allocations;
    alone(feeds);
    if (std::getenv("LODFLOW_EXACT_ALLOCATION") != nullptr) return;
    EXPECT_EQ(DeviceContextPool::MemoryOf(place()).system_allocations, allocations);
  }
};
ON_EACH_PLACE(SequenceKernel);

TEST_P(SequenceKernel, SoftmaxOfALongSequenceThatIsPartlyMasked) {
  const LoDTensor noise = Ragged({3, 0, 20000, 1, 2049, 70}, 1, 1, 30);
  Values masked = ToDoubles(noise);
  std::fill_n(masked.begin() + 1000, 5000, -kInfinity);
  const LoDTensor x = FromDoubles(masked, kFloat64, noise.dims(), noise.lod());
  ExpectLike("y = sequence_softmax(x)", {{"x", x}}, [&](Inputs& in) {
    Values y = in["x"];
    for (const Range rows : RangesOf(x)) {
      if (rows.size() == 0) continue;
      const double total = LogSumExp({y.begin() + rows.begin, y.begin() + rows.end});
      for (int64_t t = rows.begin; t < rows.end; ++t) y[t] = std::exp(y[t] - total);
    }
    return y;
  });
}

TEST_P(SequenceKernel, CopiesWithOneLongSequence) {
  constexpr int kWidth = 70;
  const LoDTensor x = Ragged({2, 0, 2000, 1, 0, 3}, kWidth, 1);
  ExpectLike(R"(r = sequence_reverse(x); e = sequence_expand_as(rows, x); s = sum([r e])
                zero = fill_constant(shape=[1], dtype=REAL)
                padded, n = sequence_pad(s, zero); y = sequence_unpad(padded, n))",
             {{"x", x}, {"rows", Weights(6, kWidth, 2)}}, [&](Inputs& in) {
               Values y;
               const double* row = in["rows"].data();
               for (const Range rows : RangesOf(x)) {
                 for (int64_t t = rows.end - 1; t >= rows.begin; --t) {
                   const double* from = &in["x"][t * kWidth];
                   for (int j = 0; j < kWidth; ++j) y.push_back(from[j] + row[j]);
                 }
                 row += kWidth;
               }
               return y;
             });
}

TEST_P(SequenceKernel, ExpandingASequenceThousandsOfTimes) {
  const std::vector<int64_t> copies = {65, 70, 0, 5000, 64};
  const LoDTensor x = Ragged({3, 0, 2, 2, 1}, 3, 1);
  ExpectLike("y = sequence_expand(x, by)", {{"x", x}, {"by", Tokens(copies, 0, 1, kInt64)}},
             [&](Inputs& in) {
               Values y;
               auto count = copies.begin();
               for (const Range rows : RangesOf(x)) {
                 for (int64_t left = *count++; left > 0; --left) {
                   y.insert(y.end(), in["x"].begin() + rows.begin * 3,
                            in["x"].begin() + rows.end * 3);
                 }
               }
               return y;
             });
}

TEST_P(SequenceKernel, Convolutions) {
  constexpr int kWidth = 67, kTaps = 4, kOutputs = 5;
  const LoDTensor x = Ragged({2, 0, 600, 1, 130}, kWidth, 1);
  // Calls `visit(t, k, row)` where tap k reads a row of the sequence.
  const auto for_each_tap = [&](int start, const auto& visit) {
    for (const Range rows : RangesOf(x)) {
      for (int64_t t = rows.begin; t < rows.end; ++t) {
        for (int k = 0; k < kTaps; ++k) {
          if (t + start + k >= rows.begin && t + start + k < rows.end) visit(t, k, t + start + k);
        }
      }
    }
  };
  ExpectLike("y = row_conv(x, w)", {{"x", x}, {"w", Weights(kTaps, kWidth, 2)}}, [&](Inputs& in) {
    const Values &a = in["x"], &w = in["w"];
    Values y(x.numel());
    for_each_tap(0, [&](int64_t t, int k, int64_t row) {
      for (int j = 0; j < kWidth; ++j) y[t * kWidth + j] += a[row * kWidth + j] * w[k * kWidth + j];
    });
    return y;
  });
  ExpectLike("y = sequence_conv(x, w, contextLength=4, contextStart=-2)",
             {{"x", x}, {"w", Weights(kTaps * kWidth, kOutputs, 3)}}, [&](Inputs& in) {
               const Values &a = in["x"], &w = in["w"];
               Values y(x.dims()[0] * kOutputs);
               for_each_tap(-2, [&](int64_t t, int k, int64_t row) {
                 for (int i = 0; i < kWidth * kOutputs; ++i) {
                   y[t * kOutputs + i % kOutputs] +=
                       a[row * kWidth + i / kOutputs] * w[k * kWidth * kOutputs + i];
                 }
               });
               return y;
             });
}

Values NaiveAttention(Inputs& in, const Batch& feeds, int heads, bool causal, int window = 0) {
  const int64_t d = feeds.at("q").dims()[1] / heads;
  const int64_t e = feeds.at("v").dims()[1] / heads;
  const Values &q = in["q"], &k = in["k"], &v = in["v"];
  Values y(feeds.at("q").dims()[0] * heads * e);
  const std::vector<Range> all_keys = RangesOf(feeds.at("k"));
  auto keys = all_keys.begin();
  for (const Range queries : RangesOf(feeds.at("q"))) {
    for (int64_t line = queries.begin * heads; line < queries.end * heads; ++line) {
      const int64_t hidden = causal ? queries.end - 1 - line / heads : 0;
      const int64_t past = window > 0 ? std::max<int64_t>(keys->size() - hidden - window, 0) : 0;
      const auto key_line = [&](int64_t s) {
        return (keys->begin + past + s) * heads + line % heads;
      };
      Values scores;
      for (int64_t s = 0; s < keys->size() - hidden - past; ++s) {
        const double* query = q.data() + line * d;
        scores.push_back(std::inner_product(query, query + d, &k[key_line(s) * d], 0.0) /
                         std::sqrt(d));
      }
      const double total = scores.empty() ? 0 : LogSumExp(scores);
      for (int64_t s = 0; s < std::ssize(scores); ++s) {
        const double weight = std::exp(scores[s] - total);
        for (int64_t j = 0; j < e; ++j) y[line * e + j] += weight * v[key_line(s) * e + j];
      }
    }
    ++keys;
  }
  return y;
}

TEST_P(SequenceKernel, Attention) {
  const std::vector<int64_t> queries = {300, 1, 0, 150, 5, 64, 20};
  const std::vector<int64_t> keys = {270, 140, 3, 9, 0, 129, 20};
  for (const bool causal : {false, true}) {
    // The second size makes scores whose exponentials overflow float32.
    for (const double size : {2, 12}) {
      SCOPED_TRACE(Format("causal={}, size {}", causal, size));
      const Batch feeds = {{"q", Ragged(queries, 2 * 19, 1, size)},
                           {"k", Ragged(keys, 2 * 19, 2, size)},
                           {"v", Ragged(keys, 2 * 70, 3)}};
      ExpectLike(
          Format("y = sequence_attention(q, k, v, num_heads=2, causal={})", causal), feeds,
          [&](Inputs& in) { return NaiveAttention(in, feeds, 2, causal); }, size * size * 1e-5);
    }
  }
}

TEST_P(SequenceKernel, AttentionInAWindow) {
  const std::vector<int64_t> queries = {300, 1, 0, 70}, keys = {270, 140, 3, 9};
  const Batch feeds = {{"q", Ragged(queries, 2 * 3, 1, 2)},
                       {"k", Ragged(keys, 2 * 3, 2, 2)},
                       {"v", Ragged(keys, 2 * 5, 3)}};
  for (const int window : {1, 7, 64, 131}) {
    SCOPED_TRACE(window);
    ExpectLike(
        Format("y = sequence_attention(q, k, v, num_heads=2, causal=true, window={})", window),
        feeds, [&](Inputs& in) { return NaiveAttention(in, feeds, 2, true, window); }, 4e-5);
  }
}

TEST_P(SequenceKernel, ANanLeavesTheWindowOfAttention) {
  Batch feeds = {{"q", Ragged({9}, 1, 1)}, {"k", Ragged({9}, 1, 2)}, {"v", Ragged({9}, 1, 3)}};
  feeds["v"].mutable_data<double>(Place::Cpu())[2] = NAN;
  const Model model(Script("y = sequence_attention(q, k, v, causal=true, window=3)", feeds),
                    {place()});
  Batch results = model.Differentiate("y", {"y", "q@GRAD", "k@GRAD"})(feeds);
  for (int t = 0; t < 9; ++t) {
    EXPECT_EQ(std::isnan(results["y"].data<double>()[t]), t >= 2 && t < 5) << t;
    EXPECT_EQ(std::isnan(results["q@GRAD"].data<double>()[t]), t >= 2 && t < 5) << t;
    EXPECT_EQ(std::isnan(results["k@GRAD"].data<double>()[t]), t < 5) << t;
  }
}

TEST(AttentionTf32, StaysCloseToFloat64_cuda) {
  SKIP_WITHOUT(Place::Cuda());
  const std::vector<int64_t> queries = {300, 1, 0, 150, 5, 64, 20};
  const std::vector<int64_t> keys = {270, 140, 3, 9, 0, 129, 20};
  const Batch feeds = {{"q", Ragged(queries, 2 * 19, 1, 2)},
                       {"k", Ragged(keys, 2 * 19, 2, 2)},
                       {"v", Ragged(keys, 2 * 70, 3)},
                       {"dy", Ragged(queries, 2 * 70, 4)}};
  for (const bool causal : {false, true}) {
    const auto run = [&](DataType real, const Options& options) {
      const std::string script = Format(
          "y = sequence_attention(q, k, v, num_heads=2, causal={}); loss = elementwise_mul(y, dy)",
          causal);
      const Batch typed = WithReal(real, feeds);
      return Model(Script(script, typed, real), options)
          .Differentiate("loss", {"y", "q@GRAD", "k@GRAD", "v@GRAD"})(typed);
    };
    Batch rounded = run(kFloat32, {.place = Place::Cuda(), .tf32 = true});
    for (const auto& [name, exact] : run(kFloat64, {})) {
      // float32 would be below the lower bound, so that shows that the tensor cores were used.
      EXPECT_THAT(RelativeError(rounded[name], exact),
                  testing::AllOf(testing::Gt(2e-5), testing::Lt(2e-3)))
          << name << " with causal=" << causal;
    }
  }
}

// 0x7fffffff is the NaN that a GPU makes, and careless rounding to TF32 carries it into the sign.
TEST(AttentionTf32, KeepsANanFromEarlierQueriesAndGivesItToLaterOnes_cuda) {
  SKIP_WITHOUT(Place::Cuda());
  Batch feeds = WithReal(
      kFloat32, {{"q", Ragged({9}, 1, 1)}, {"k", Ragged({9}, 1, 2)}, {"v", Ragged({9}, 1, 3)}});
  feeds["v"].mutable_data<float>(Place::Cpu())[4] = std::bit_cast<float>(0x7fffffff);
  const Model model(Script("y = sequence_attention(q, k, v, causal=true)", feeds),
                    {.place = Place::Cuda(), .tf32 = true});
  const Values y = ToDoubles(model.Predict({"y"})(feeds)["y"]);
  for (int t = 0; t < 9; ++t) EXPECT_EQ(std::isnan(y[t]), t >= 4) << t;
}

// Each step must name the token before the one it holds, which takes attention.
TEST_P(SequenceKernel, ATransformerBlockLearnsToLookBack) {
  constexpr int kTokens = 6, kWidth = 16, kLongest = 7;
  std::vector<int64_t> lengths(48);
  for (size_t i = 0; i < lengths.size(); ++i) lengths[i] = i * 5 % (kLongest + 1);
  const LoDTensor words = Tokens(lengths, 0, kTokens, kInt64);
  const Values ids = ToDoubles(words);
  Values positions, previous;
  for (const Range rows : RangesOf(words)) {
    for (int64_t t = rows.begin; t < rows.end; ++t) {
      positions.push_back(t - rows.begin);
      previous.push_back(ids[std::max(rows.begin, t - 1)]);
    }
  }
  const Batch data = {{"words", words},
                      {"positions", FromDoubles(positions, kInt64, words.dims(), words.lod())},
                      {"previous", FromDoubles(previous, kInt64, words.dims(), words.lod())}};
  Batch parameters = {{"by_word", Weights(kTokens, kWidth, 1)},
                      {"by_position", Weights(kLongest, kWidth, 2)},
                      {"classify", Weights(kWidth, kTokens, 3, 0.3)}};
  for (const char* name : {"wq", "wk", "wv", "up", "down"}) {
    parameters[name] = Weights(kWidth, kWidth, 1 + parameters.size(), 0.3);
  }
  std::string script = R"(
      a = lookup_table(by_word, words); b = lookup_table(by_position, positions); x = sum([a b])
      normal = layer_norm(x); q = mul(normal, wq); k = mul(normal, wk); v = mul(normal, wv)
      attended = sequence_attention(q, k, v, num_heads=2, causal=true); h = sum([x attended])
      g = layer_norm(h); wide = mul(g, up); active = relu(wide); narrow = mul(active, down)
      block = sum([h narrow]); logits = mul(block, classify)
      Loss=losses = softmax_with_cross_entropy(logits, previous); loss = mean(losses))";
  for (const std::string& name : NamesOf(parameters)) script += "; param " + name;
  Batch all = parameters;
  all.insert(data.begin(), data.end());
  Model model = Load(script, all, kFloat32);
  model.SetParameters(WithReal(kFloat32, parameters));
  const Function step = model.Minimize("loss", {"adam", 0.02}, {"loss"});
  EXPECT_GT(ToDoubles(step(data)["loss"])[0], 1.5);
  for (int i = 0; i < 150; ++i) step(data);
  EXPECT_LT(ToDoubles(step(data)["loss"])[0], 0.05);
}

// Combines the scores of all paths through `rows`.
double OverPaths(const Values& x, const Values& w, int64_t tags, Range rows,
                 const std::function<double(const Values&)>& combine) {
  Values alpha(w.begin(), w.begin() + tags);
  for (int64_t t = rows.begin; t < rows.end; ++t) {
    Values next = alpha;
    for (int64_t b = 0; b < tags; ++b) {
      Values terms = alpha;
      for (int64_t a = 0; a < tags; ++a) terms[a] += w[(2 + a) * tags + b];
      next[b] = x[t * tags + b] + (t == rows.begin ? alpha[b] : combine(terms));
    }
    alpha = next;
  }
  for (int64_t b = 0; b < tags; ++b) alpha[b] += w[tags + b];
  return combine(alpha);
}

double PathScore(const Values& x, const Values& w, int64_t tags, Range rows, const Values& path) {
  double score = w[tags + static_cast<int64_t>(path[rows.end - 1])];
  for (int64_t t = rows.begin; t < rows.end; ++t) {
    const auto tag = static_cast<int64_t>(path[t]);
    const auto from = t == rows.begin ? 0 : 2 + static_cast<int64_t>(path[t - 1]);
    score += x[t * tags + tag] + w[from * tags + tag];
  }
  return score;
}

TEST_P(SequenceKernel, CrfWithLongSequencesAndLargeScores) {
  struct Setting {
    int64_t tags, longest;
    double size;
    bool forbids;
  };
  for (const Setting& s : {Setting{1, 9, 1, false},
                           {4, 5000, 3, false},
                           {5, 300, 500, false},
                           {6, 50, 2, true},
                           {11, 40, 2, false},
                           {37, 40, 200, false},
                           {70, 40, 2, false}}) {
    SCOPED_TRACE(Format("{} tags, scores up to {}", s.tags, s.size));
    const std::vector<int64_t> lengths = {7, s.longest, 1, 33};
    Values moves = ToDoubles(Weights(s.tags + 2, s.tags, 2, s.size));
    // Tag 0 can only start a sequence, and is in no label.
    for (int64_t a = 0; s.forbids && a < s.tags; ++a) moves[(2 + a) * s.tags] = -kInfinity;
    const Batch feeds = {{"x", Ragged(lengths, s.tags, 1, s.size)},
                         {"w", FromDoubles(moves, kFloat64, {s.tags + 2, s.tags})},
                         {"label", Tokens(lengths, s.forbids ? 1 : 0, s.tags, kInt64)}};
    const LoDTensor& x = feeds.at("x");
    ExpectLike(
        "y = linear_chain_crf(x, w, label)", feeds,
        [&](Inputs& in) {
          Values y;
          for (const Range rows : RangesOf(x)) {
            y.push_back(OverPaths(in["x"], in["w"], s.tags, rows, LogSumExp) -
                        PathScore(in["x"], in["w"], s.tags, rows, in["label"]));
          }
          return y;
        },
        1e-3);

    for (const DataType real : {kFloat64, kFloat32}) {
      const Function decode = Load("y = crf_decoding(x, w)", feeds, real).Predict({"y"});
      const Values path = ToDoubles(decode(WithReal(real, feeds))["y"]);
      for (const Range rows : RangesOf(x)) {
        const auto max = [](const Values& terms) { return std::ranges::max(terms); };
        EXPECT_NEAR(PathScore(ToDoubles(x), moves, s.tags, rows, path),
                    OverPaths(ToDoubles(x), moves, s.tags, rows, max), 1e-5 * s.size);
      }
    }
  }
}

// Follows, for each prefix of the label, the paths that end in a blank and those that do not.
double NaiveCtc(const Values& x, int64_t classes, Range rows, const Values& label) {
  Values blank(label.size() + 1, -kInfinity);
  Values token = blank;
  blank[0] = 0;
  for (int64_t t = rows.begin; t < rows.end; ++t) {
    const Values row(x.begin() + t * classes, x.begin() + (t + 1) * classes);
    const double total = LogSumExp(row);
    for (int64_t n = std::ssize(label); n >= 0; --n) {
      blank[n] = LogSumExp({blank[n], token[n]}) + row[0] - total;
      if (n == 0) continue;
      Values ways = {token[n], blank[n - 1]};
      if (n > 1 && label[n - 1] != label[n - 2]) ways.push_back(token[n - 1]);
      token[n] = LogSumExp(ways) + row[static_cast<int64_t>(label[n - 1])] - total;
    }
  }
  return -LogSumExp({blank.back(), token.back()});
}

TEST_P(SequenceKernel, CtcWithLongSequencesAndLargeScores) {
  for (const int64_t classes : {3, 45}) {
    const Batch feeds = {{"x", Ragged({1500, 9, 1, 90}, classes, 1, classes == 3 ? 100 : 2)},
                         {"label", Tokens({60, 0, 1, 33}, 1, classes, kInt32)}};
    ExpectLike("y = warpctc(x, label)", feeds, [&](Inputs& in) {
      Values y;
      for (const Range tokens : RangesOf(feeds.at("label"))) {
        const auto label = in["label"].begin();
        y.push_back(NaiveCtc(in["x"], classes, RangesOf(feeds.at("x"))[y.size()],
                             {label + tokens.begin, label + tokens.end}));
      }
      return y;
    });
  }
}

}  // namespace
}  // namespace lodflow::test
