#include <cmath>
#include <functional>

#include "tests/cases/case.h"

namespace lodflow::test {
namespace {

// Long enough for whole vectors and a ragged end.
Case Unary(const std::string& name, const std::string& call, double low, double high,
           const std::function<double(double)>& reference) {
  const LoD lod = {{0, 2, 7}};
  std::vector<double> x;
  std::vector<double> y;
  for (int i = 0; i < 21; ++i) {
    x.push_back(low + (high - low) * (i + 0.37) / 21);
    y.push_back(reference(x.back()));
  }
  return {name,
          "y = " + call,
          {{"x", FromDoubles(x, kFloat64, {7, 3}, lod)}},
          {{"y", FromDoubles(y, kFloat64, {7, 3}, lod)}}};
}

double Logistic(double x) { return 1 / (1 + std::exp(-x)); }

Cases UnaryCases() {
  return {
      Unary("relu", "relu(x)", -2, 2, [](double x) { return x > 0 ? x : 0; }),
      Unary("sigmoid", "sigmoid(x)", -6, 6, Logistic),
      Unary("tanh", "tanh(x)", -4, 4, [](double x) { return std::tanh(x); }),
      Unary("exp", "exp(x)", -3, 2, [](double x) { return std::exp(x); }),
      Unary("log", "log(x)", 0.1, 9, [](double x) { return std::log(x); }),
      Unary("expm1", "expm1(x)", -3, 2, [](double x) { return std::expm1(x); }),
      Unary("log1p", "log1p(x)", -0.9, 9, [](double x) { return std::log1p(x); }),
      Unary("sqrt", "sqrt(x)", 0.1, 9, [](double x) { return std::sqrt(x); }),
      Unary("abs", "abs(x)", -2, 2, [](double x) { return std::abs(x); }),
      Unary("square", "square(x)", -2, 2, [](double x) { return x * x; }),
      Unary("pow", "pow(x, factor=3)", -2, 2, [](double x) { return x * x * x; }),
      Unary("leaky_relu", "leaky_relu(x)", -2, 2, [](double x) { return x > 0 ? x : x / 50; }),
      Unary("elu", "elu(x, alpha=2)", -2, 2,
            [](double x) { return x > 0 ? x : 2 * std::expm1(x); }),
      Unary("relu6", "relu6(x)", -2, 8, [](double x) { return std::clamp(x, 0.0, 6.0); }),
      Unary("softplus", "softplus(x, beta=2)", -4, 4,
            [](double x) { return std::log(1 + std::exp(2 * x)) / 2; }),
      Unary("softsign", "softsign(x)", -4, 4, [](double x) { return x / (1 + std::abs(x)); }),
      Unary("swish", "swish(x, beta=2)", -4, 4, [](double x) { return x * Logistic(2 * x); }),
      Unary("softplus_threshold", "softplus(x, threshold=1.05)", -4, 4,
            [](double x) { return x > 1.05 ? x : std::log(1 + std::exp(x)); }),
      Unary("silu", "silu(x)", -4, 4, [](double x) { return x * Logistic(x); }),
      Unary("erf", "erf(x)", -2, 2, [](double x) { return std::erf(x); }),
      Unary("hard_swish", "hard_swish(x)", -4.1, 4.2,
            [](double x) { return x * std::clamp(x + 3, 0.0, 6.0) / 6; }),
      Unary("hard_sigmoid", "hard_sigmoid(x)", -4, 4,
            [](double x) { return std::clamp(x / 5 + 0.5, 0.0, 1.0); }),
      Unary("gelu", "gelu(x)", -4, 4,
            [](double x) { return x * std::erfc(-x / std::sqrt(2)) / 2; }),
      Unary("gelu_approximate", "gelu(x, approximate=true)", -4, 4,
            [](double x) {
              return x * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2;
            }),
      Unary("scale", "scale(x, scale=3, bias=1)", -2, 2, [](double x) { return 3 * x + 1; }),
      Unary("scale_bias_first", "scale(x, scale=3, bias=1, bias_after_scale=false)", -2, 2,
            [](double x) { return 3 * (x + 1); }),
      {"scale_keeps_large_integers",
       "y = scale(x); z = scale(x, scale=-1, bias=2)",
       {{"x", Dense("[9007199254740993]", kInt64)}},
       {{"y", Dense("[9007199254740993]", kInt64)}, {"z", Dense("[-9007199254740991]", kInt64)}}},
      {.name = "extreme_values",
       .script =
           "s = sigmoid(x); t = tanh(x); e = exp(x); p = softplus(x); r = relu(x); l = log(r)",
       .feeds = {{"x", Dense("[-1e30, -800, 0, 800, Infinity, NaN]")}},
       .expected = {{"s", Dense("[0, 0, 0.5, 1, 1, NaN]")},
                    {"t", Dense("[-1, -1, 0, 1, 1, NaN]")},
                    {"e", Dense("[0, 0, 1, Infinity, Infinity, NaN]")},
                    {"p", Dense("[0, 0, 0.693147, 800, Infinity, NaN]")},
                    {"l", Dense("[-Infinity, -Infinity, -Infinity, 6.684612, Infinity, NaN]")}},
       .gradients = false},
  };
}

Case Binary(const std::string& type, std::string_view expected) {
  return {type,
          Format("z = {}(x, y)", type),
          {{"x", Seqs("[[[1, 2], [3, 4]], [[0.5, 8]]]")}, {"y", Dense("[2, 3]")}},
          {{"z", Seqs(expected)}}};
}

Case Stretched(const std::string& name, int axis, std::string_view y, std::string_view expected) {
  return {
      "broadcast_" + name,
      Format("z = elementwise_mul(x, y, axis={})", axis),
      {{"x", Dense("[[[1, 2], [3, 4], [5, 6]], [[7, 8], [9, 10], [11, 12]]]")}, {"y", Dense(y)}},
      {{"z", Dense(expected)}}};
}

Case Integers(DataType dtype) {
  return {Format("elementwise_{}", dtype),
          R"(a = elementwise_add(x, y); s = elementwise_sub(x, y); m = elementwise_mul(x, y)
             d = elementwise_div(x, y); hi = elementwise_max(x, y); lo = elementwise_min(x, y)
             p = elementwise_pow(x, y); k = scale(x, scale=2, bias=1); less = less_than(x, y))",
          {{"x", Dense("[7, -7, 2]", dtype)}, {"y", Dense("[2, 2, -1]", dtype)}},
          {{"a", Dense("[9, -5, 1]", dtype)},
           {"s", Dense("[5, -9, 3]", dtype)},
           {"m", Dense("[14, -14, -2]", dtype)},
           {"d", Dense("[3, -3, -2]", dtype)},
           {"hi", Dense("[7, 2, 2]", dtype)},
           {"lo", Dense("[2, -7, -1]", dtype)},
           {"p", Dense("[49, 49, 0]", dtype)},
           {"k", Dense("[15, -13, 5]", dtype)},
           {"less", Dense("[false, true, false]", kBool)}}};
}

Cases BinaryCases() {
  return {
      Binary("elementwise_add", "[[[3, 5], [5, 7]], [[2.5, 11]]]"),
      Binary("elementwise_sub", "[[[-1, -1], [1, 1]], [[-1.5, 5]]]"),
      Binary("elementwise_mul", "[[[2, 6], [6, 12]], [[1, 24]]]"),
      Binary("elementwise_div", "[[[0.5, 0.666667], [1.5, 1.333333]], [[0.25, 2.666667]]]"),
      Binary("elementwise_max", "[[[2, 3], [3, 4]], [[2, 8]]]"),
      Binary("elementwise_min", "[[[1, 2], [2, 3]], [[0.5, 3]]]"),
      Binary("elementwise_pow", "[[[1, 8], [9, 64]], [[0.25, 512]]]"),
      Stretched("middle", 1, "[1, 0, -1]",
                "[[[1, 2], [0, 0], [-5, -6]], [[7, 8], [0, 0], [-11, -12]]]"),
      Stretched("first", 0, "[[1], [2]]",
                "[[[1, 2], [3, 4], [5, 6]], [[14, 16], [18, 20], [22, 24]]]"),
      Stretched("ones_stick_out", 2, "[[1], [0]]",
                "[[[1, 0], [3, 0], [5, 0]], [[7, 0], [9, 0], [11, 0]]]"),
      Stretched("scalar", -1, "[-1]",
                "[[[-1, -2], [-3, -4], [-5, -6]], [[-7, -8], [-9, -10], [-11, -12]]]"),
      Stretched("inner", -1, "[[[1, 0]], [[0, 1]]]",
                "[[[1, 0], [3, 0], [5, 0]], [[0, 8], [0, 10], [0, 12]]]"),
      {"broadcast_both",
       "z = elementwise_sub(x, y)",
       {{"x", Dense("[1, 2, 3]")}, {"y", Column("[10, 20]")}},
       {{"z", Dense("[[-9, -8, -7], [-19, -18, -17]]")}}},
      {"only_x_gives_its_lod",
       "z = elementwise_add(x, y)",
       {{"x", Column("[1, 2]")}, {"y", Seqs("[[3], [4]]")}},
       {{"z", Column("[4, 6]")}}},
      {"same_variable_everywhere",
       "x = elementwise_mul(x, x); x = elementwise_mul(x, x)",
       {{"x", Dense("[2, -1.5]")}},
       {{"x", Dense("[16, 5.0625]")}}},
      {"no_rows",
       "z = elementwise_mul(x, y); p = mul(z, w)",
       {{"x", Noise({0, 2}, 1)}, {"y", Dense("[2, 3]")}, {"w", Noise({2, 3}, 2)}},
       {{"p", Noise({0, 3}, 1)}}},
      Integers(kInt32),
      Integers(kInt64),
      {"lowest_integer_over_minus_one",
       "z = elementwise_div(x, y)",
       {{"x", Dense("[-2147483648, 4]", kInt32)}, {"y", Dense("[-1, 2]", kInt32)}},
       {{"z", Dense("[-2147483648, 2]", kInt32)}}},
  };
}

Cases MathCases() {
  Cases cases = {
      {"mul",
       "z = mul(x, w)",
       {{"x", Seqs("[[[1, 2]], [[3, 4], [5, 6]]]")}, {"w", Dense("[[1, 0, -1], [2, 1, 0]]")}},
       {{"z", Seqs("[[[5, 2, -1]], [[11, 4, -3], [17, 6, -5]]]")}}},
      {"mul_flattens",
       "a = mul(x, w); b = mul(x, v, x_num_col_dims=2)",
       {{"x", Dense("[[[1, 2], [3, 4]]]")},
        {"w", Column("[1, 10, 100, 1000]")},
        {"v", Column("[1, 10]")}},
       {{"a", Dense("[[4321]]")}, {"b", Dense("[[[21], [43]]]")}}},
      {"sum",
       "z = sum([empty x y x])",
       {{"x", Seqs("[[1], [2]]")}, {"y", Column("[10, 20]")}, {"empty", Column("[]")}},
       {{"z", Column("[12, 24]")}}},
      {"sum_of_sequences",
       "z = sum([x empty y])",
       {{"x", Seqs("[[1], [2]]")}, {"y", Column("[10, 20]")}, {"empty", Column("[]")}},
       {{"z", Seqs("[[11], [22]]")}}},
      {"mean", "z = mean(x)", {{"x", Seqs("[[[1, 2]], [[3, 6]]]")}}, {{"z", Dense("[3]")}}},
  };
  for (const Cases& more : {UnaryCases(), BinaryCases()})
    cases.insert(cases.end(), more.begin(), more.end());
  return cases;
}
LODFLOW_CASES(MathCases);

}  // namespace
}  // namespace lodflow::test
