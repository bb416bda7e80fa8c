#include "tests/support/recurrent_reference.h"

#include <cmath>

namespace lodflow::test {
namespace {

using Values = std::vector<double>;

double Logistic(double x) { return 1 / (1 + std::exp(-x)); }

// sums[j] += Σ x[i] matrix[i, j]
void AddProduct(const Values& x, const double* matrix, int64_t columns, double* sums) {
  for (const double factor : x) {
    for (int64_t j = 0; j < columns; ++j) sums[j] += factor * *matrix++;
  }
}

struct Reference {
  double Squash(double x) const {
    if (s.activation == "relu") return std::max(x, 0.0);
    return s.activation == "tanh" ? std::tanh(x) : (s.activation == "sigmoid" ? Logistic(x) : x);
  }
  double Clip(double x) const { return s.clip > 0 ? std::clamp(x, -s.clip, s.clip) : x; }

  void LstmStep(Values a, Values& h, Values& c) const {
    const int64_t d = s.width;
    AddProduct(h, weight.data(), 4 * d, a.data());
    h.resize(d);
    for (int64_t j = 0; j < d; ++j) {
      const auto peep = [&](int k) { return s.variant ? bias[(3 + k) * d + j] * c[j] : 0; };
      const double i = Logistic(a[d + j] + peep(1));
      const double f = Logistic(a[2 * d + j] + peep(2));
      c[j] = Clip(f * c[j] + i * Squash(a[j]));
      h[j] = Logistic(a[3 * d + j] + peep(3)) * Squash(c[j]);
    }
    if (s.projection == 0) return;
    Values r(s.projection);
    AddProduct(h, projection.data(), s.projection, r.data());
    for (double& value : r) value = Clip(Squash(value));
    h = r;
  }

  void GruStep(Values a, Values& h) const {
    const int64_t d = s.width;
    AddProduct(h, weight.data(), 2 * d, a.data());
    Values reset = h;
    for (int64_t j = 0; j < d; ++j) reset[j] *= Logistic(a[d + j]);
    AddProduct(reset, &weight[2 * d * d], d, &a[2 * d]);
    for (int64_t j = 0; j < d; ++j) {
      const double u = s.variant ? 1 - Logistic(a[j]) : Logistic(a[j]);
      h[j] = (1 - u) * h[j] + u * Squash(a[2 * d + j]);
    }
  }

  const RecurrentSetup& s;
  Values weight, bias, projection;
};

}  // namespace

Case RecurrentCase(const std::string& name, const RecurrentSetup& s) {
  const bool gru = s.type == "gru";
  const int64_t d = s.width;
  const int64_t p = s.projection > 0 ? s.projection : d;
  const int64_t gates = (gru ? 3 : 4) * d;
  const int64_t count = s.lod.NumElements();
  Case c = {.name = name, .sequences = true};
  const auto named = [&](const std::string& base) { return Format("{}{}", base, s.number); };
  const auto feed = [&](const std::string& slot, const Dims& dims, double scale,
                        const LoD& lod = {}) {
    Values values = ToDoubles(Noise(dims, c.feeds.size() + 10 * s.number));
    for (double& value : values) value *= scale;
    c.feeds[named(slot)] = FromDoubles(values, kFloat64, dims, lod);
    c.script += Format("{}={}, ", slot, named(slot));
    return values;
  };

  c.script =
      gru ? Format("{} = gru(", named("h")) : Format("{} {} = {}(", named("h"), named("c"), s.type);
  const Values x = feed("Input", {s.lod.NumRows(), gates}, 1, s.lod);
  Reference reference = {s, feed("Weight", {p, gates}, 1 / std::sqrt(p)),
                         feed("Bias", {1, !gru && s.variant ? 7 * d : gates}, 0.5)};
  if (s.projection > 0) reference.projection = feed("ProjWeight", {d, p}, 2 / std::sqrt(d));
  const Values h0 = s.first_states ? feed("H0", {count, p}, 1) : Values(count * p);
  const Values c0 = s.first_states && !gru ? feed("C0", {count, d}, 1) : Values(count * d);
  c.per_sequence = {named("H0"), named("C0")};
  c.script += Format(
      "is_reverse={0}, use_peepholes={1}, origin_mode={1}, activation={2}, "
      "candidate_activation={2}, "
      "cell_activation={2}, proj_activation={2}, cell_clip={3}, proj_clip={3})",
      s.reverse, s.variant, s.activation, s.clip);

  Values hs(s.lod.NumRows() * p);
  Values cs(s.lod.NumRows() * d);
  for (int64_t n = 0; n < count; ++n) {
    Values h(&h0[n * p], &h0[n * p] + p);
    Values cell(&c0[n * d], &c0[n * d] + d);
    const Range rows = s.lod.Rows(0, {n, n + 1});
    for (int64_t t = 0; t < rows.size(); ++t) {
      const int64_t row = s.reverse ? rows.end - 1 - t : rows.begin + t;
      Values a(&x[row * gates], &x[row * gates] + gates);
      for (int64_t j = 0; j < gates; ++j) a[j] += reference.bias[j];
      gru ? reference.GruStep(a, h) : reference.LstmStep(a, h, cell);
      std::ranges::copy(h, hs.begin() + row * p);
      std::ranges::copy(cell, cs.begin() + row * d);
    }
  }
  c.expected[named("h")] = FromDoubles(hs, kFloat64, {s.lod.NumRows(), p}, s.lod);
  if (!gru) c.expected[named("c")] = FromDoubles(cs, kFloat64, {s.lod.NumRows(), d}, s.lod);
  return c;
}

Case SideBySide(Case first, const Case& second) {
  first.script += Format("; {}; y = elementwise_mul(h0, h1)", second.script);
  first.feeds.insert(second.feeds.begin(), second.feeds.end());
  first.per_sequence.insert(first.per_sequence.end(), second.per_sequence.begin(),
                            second.per_sequence.end());
  const LoDTensor& other = second.expected.at("h1");
  Values y = ToDoubles(first.expected.at("h0"));
  std::ranges::transform(y, ToDoubles(other), y.begin(), std::multiplies<>());
  first.expected = {{"y", FromDoubles(y, kFloat64, other.dims(), other.lod())}};
  return first;
}

}  // namespace lodflow::test
