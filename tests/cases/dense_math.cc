// Products, reductions, norms and further elementwise functions.
#include <cmath>
#include <functional>

#include "tests/cases/case.h"
#include "tests/support/patterns.h"

namespace lodflow::test {
namespace {

// At 21 points between `low` and `high`.
Case Sampled(const std::string& name, const std::string& call, double low, double high,
             const std::function<double(double)>& reference) {
  std::vector<double> x;
  std::vector<double> y;
  for (int i = 0; i < 21; ++i) {
    x.push_back(low + (high - low) * (i + 0.37) / 21);
    y.push_back(reference(x.back()));
  }
  const LoD lod = {{0, 2, 7}};
  return {name,
          "y = " + call,
          {{"x", FromDoubles(x, kFloat64, {7, 3}, lod)}},
          {{"y", FromDoubles(y, kFloat64, {7, 3}, lod)}}};
}

Cases FunctionCases() {
  return {
      Sampled("clip", "clip(x, min=-1, max=0.5)", -2, 2,
              [](double x) { return std::clamp(x, -1.0, 0.5); }),
      Sampled("brelu", "brelu(x, t_min=1, t_max=3)", 0, 4,
              [](double x) { return std::clamp(x, 1.0, 3.0); }),
      Sampled("soft_relu", "soft_relu(x, threshold=8)", -4, 12,
              [](double x) { return std::log1p(std::exp(std::min(x, 8.0))); }),
      Sampled("logsigmoid", "logsigmoid(x)", -150, 20,
              [](double x) { return -std::log1p(std::exp(-x)); }),
      Sampled("tanh_shrink", "tanh_shrink(x)", -3, 3, [](double x) { return x - std::tanh(x); }),
      Sampled("stanh", "stanh(x)", -3, 3, [](double x) { return 1.7159 * std::tanh(0.67 * x); }),
      Sampled("rsqrt", "rsqrt(x)", 0.1, 9, [](double x) { return 1 / std::sqrt(x); }),
      Sampled("reciprocal", "reciprocal(x)", 0.1, 9, [](double x) { return 1 / x; }),
      Sampled("sin", "sin(x)", -4, 4, [](double x) { return std::sin(x); }),
      Sampled("cos", "cos(x)", -4, 4, [](double x) { return std::cos(x); }),
      Sampled("floor", "floor(x)", -4, 4, [](double x) { return std::floor(x); }),
      Sampled("ceil", "ceil(x)", -4, 4, [](double x) { return std::ceil(x); }),
      Sampled("round", "round(x)", -4, 4, [](double x) { return std::round(x); }),
      Sampled("rint", "rint(x)", -4, 4, [](double x) { return std::rint(x); }),
      {.name = "rint_of_halves",
       .script = "y = rint(x)",
       .feeds = {{"x", Dense("[0.5, 1.5, 2.5, -2.5, -3.5, 8388607.5, Infinity]")}},
       .expected = {{"y", Dense("[0, 2, 2, -2, -4, 8388608, Infinity]")}},
       .gradients = false},
      {.name = "steps_at_their_edges",
       .script = "r = round(x); s = sign(x)",
       .feeds = {{"x", Dense("[0.5, 1.5, -2.5, 0]")}},
       .expected = {{"r", Dense("[1, 2, -3, 0]")}, {"s", Dense("[1, 1, -1, 0]")}},
       .gradients = false},
      {.name = "saved_slopes_at_their_edges",
       .script = "a = leaky_relu_grad(Out=x, Out@GRAD=dy, alpha=0.5); b = clip_grad(X=x, "
                 "Out@GRAD=dy, Min=[], min=-1, max=1)",
       .feeds = {{"x", Dense("[-1, 0, 1]")}, {"dy", Dense("[2, 4, 6]")}},
       .expected = {{"a", Dense("[1, 2, 6]")}, {"b", Dense("[0, 4, 0]")}},
       .gradients = false},
      {"clip_by_tensors",
       "y = clip(x, Min=low, Max=high); z = clip(x, Max=high, min=-3, max=9)",
       {{"x", Seqs("[[-2], [0, 3]]")},
        {"low", Dense("[-1]", kFloat32)},
        {"high", Dense("[2]", kFloat32)}},
       {{"y", Seqs("[[-1], [0, 2]]")}, {"z", Seqs("[[-2], [0, 2]]")}}},
      {"scale_by_tensor",
       "y = scale(x, s, scale=9, bias=1); z = scale(x, s, bias=1, bias_after_scale=false)",
       {{"x", Seqs("[[-2], [0, 3]]")}, {"s", Dense("[2]")}},
       {{"y", Seqs("[[-3], [1, 7]]")}, {"z", Seqs("[[-2], [2, 8]]")}}},
      {"pow_by_tensor",
       "y = pow(x, n)",
       {{"x", Dense("[-2, 3]")}, {"n", Dense("[3]", kFloat32)}},
       {{"y", Dense("[-8, 27]")}}},
      {"integer_division",
       "q = elementwise_floordiv(x, y); r = elementwise_mod(x, y)",
       {{"x", Dense("[[7, -7], [-7, 7]]", kInt64)}, {"y", Dense("[2, -2]", kInt64)}},
       {{"q", Dense("[[3, 3], [-3, -3]]", kInt64)}, {"r", Dense("[[1, -1], [-1, 1]]", kInt64)}}},
      {.name = "real_remainder",
       .script = "r = elementwise_mod(x, y)",
       .feeds = {{"x", Dense("[7, -7, 7, -7, -4]")}, {"y", Dense("[2, 2, -2, -2, 2]")}},
       .expected = {{"r", Dense("[1, 1, -1, -1, 0]")}},
       .gradients = false},
  };
}
LODFLOW_CASES(FunctionCases);

// The values that are not round come from NumPy.
Cases ProductCases() {
  const LoDTensor words = Seqs("[[[1, 5]], [[3, 3], [4, 2]]]");
  const LoDTensor weights = Dense("[[1, -1], [0, 2]]");
  return {
      {"matmul_v2",
       "z = matmul_v2(x, y)",
       {{"x", Scrambled({2, 2, 3})}, {"y", Scrambled({3, 2})}},
       {{"z",
         Shaped({2, 2, 2},
                "[33.0625, 31.03125, 28.53125, 28.0625, 24, 25.09375, 24.203125, -31.53125]")}}},
      {"matmul_v2_broadcast_both_ways",
       "z = matmul_v2(x, y)",
       {{"x", Scrambled({2, 1, 1, 2})}, {"y", Scrambled({3, 2, 2})}},
       {{"z", Shaped({2, 3, 1, 2},
                     "[34.1875, 18.28125, 8.4375, -27.984375, -37.828125, 25.171875, -33.75, "
                     "20.125, 17.625, 8.375, 5.875, 21.875]")}}},
      {"matmul_v2_transposed",
       "z = matmul_v2(x, y, trans_x=true, trans_y=true)",
       {{"x", Scrambled({2, 3, 2})}, {"y", Scrambled({2, 1, 3})}},
       {{"z", Shaped({2, 2, 1}, "[33.0625, 31.03125, 25.71875, -28.40625]")}}},
      {"matmul_v2_shared_left",
       "z = matmul_v2(x, y, trans_x=true)",
       {{"x", Scrambled({3, 2})}, {"y", Scrambled({2, 3, 2})}},
       {{"z", Shaped({2, 2, 2},
                     "[48.203125, -6.4375, -6.4375, 45.703125, 39.140625, -10.765625, -12.375, "
                     "-13.890625]")}}},
      {"matmul_v2_vector_first",
       "z = matmul_v2(x, y, trans_x=true)",
       {{"x", Scrambled({3})}, {"y", Scrambled({2, 3, 2})}},
       {{"z", Dense("[[33.0625, 31.03125], [20.875, -19.03125]]")}}},
      {"matmul_v2_two_vectors",
       "z = matmul_v2(x, y)",
       {{"x", Scrambled({3})}, {"y", Scrambled({3})}},
       {{"z", Dense("[50.703125]")}}},
      {"matmul",
       "z = matmul(x, y, transpose_Y=true, alpha=0.5)",
       {{"x", Scrambled({2, 2, 3})}, {"y", Scrambled({2, 2, 3})}},
       {{"z", Shaped({2, 2, 2},
                     "[25.351562, 22.304688, 22.304688, 21.601562, 22.539062, -10.539062, "
                     "-10.539062, 22.640625]")}}},
      {"matmul_shared_right",
       "z = matmul(x, y, transpose_X=true)",
       {{"x", Scrambled({2, 3, 2})}, {"y", Scrambled({3})}},
       {{"z", Dense("[[33.0625, 31.03125], [20.875, -19.03125]]")}}},
      {.name = "matmul_keeps_lod",
       .script = "y = matmul(x, v)",
       .feeds = {{"x", words}, {"v", Column("[1, 2]")}},
       .expected = {{"y", Seqs("[[11], [9, 8]]")}},
       .sequences = true},
      {"matmul_transposes_a_vector",
       "z = matmul(x, y, transpose_X=true)",
       {{"x", Dense("[1, 2]")}, {"y", Dense("[[3, 4]]")}},
       {{"z", Dense("[[3, 4], [6, 8]]")}}},
      {"matmul_of_no_matrices",
       "z = matmul(x, y, transpose_X=true)",
       {{"x", Noise({0, 2, 3}, 0)}, {"y", weights}},
       {{"z", Noise({0, 3, 2}, 0)}}},
      {.name = "fc",
       .script = "y = fc(x, w, b, activation_type=relu)",
       .feeds = {{"x", words}, {"w", weights}, {"b", Dense("[[-2, -1]]")}},
       .expected = {{"y", Seqs("[[[0, 8]], [[1, 2], [2, 0]]]")}},
       .sequences = true},
      {"fc_without_bias",
       "y = fc(x, w, in_num_col_dims=2)",
       {{"x", Dense("[[[1, 5], [3, 3]]]")}, {"w", weights}},
       {{"y", Dense("[[[1, 9], [3, 3]]]")}}},
      {"products_of_one_input",
       "p = mul(x, w); q = mul(x, v); r = fc(x, v); s = fc(x, w, b, activation_type=relu); "
       "y = concat([p q r s], axis=1)",
       {{"x", Dense("[[1, 2]]")},
        {"w", Dense("[[1, 0], [2, 1]]")},
        {"v", Dense("[[3], [4]]")},
        {"b", Dense("[1, -3]")}},
       {{"y", Dense("[[5, 2, 11, 11, 6, 0]]")}}},
  };
}
LODFLOW_CASES(ProductCases);

// The values that are not round come from NumPy or Fluid 1.8.5.
Cases ReductionCases() {
  const LoDTensor words = Seqs("[[[1, 5]], [[3, 3], [4, 2]]]");
  return {
      {"reduce_sum",
       "a = reduce_sum(x, dim=[0, -1]); b = reduce_sum(x, dim=[1], keep_dim=true)",
       {{"x", Scrambled({2, 3, 2})}},
       {{"a", Dense("[-10.75, 1, 0.125]")},
        {"b", Shaped({2, 1, 2}, "[-3.625, -2.375, 3.875, -7.5]")}}},
      {"reduce_mean",
       "a = reduce_mean(x, dim=[0, -1]); b = reduce_mean(x, dim=[1], keep_dim=true)",
       {{"x", Scrambled({2, 3, 2})}},
       {{"a", Dense("[-2.6875, 0.25, 0.03125]")},
        {"b", Shaped({2, 1, 2}, "[-1.208333, -0.791667, 1.291667, -2.5]")}}},
      {"reduce_max",
       "a = reduce_max(x, dim=[0, -1]); b = reduce_max(x, dim=[1], keep_dim=true)",
       {{"x", Scrambled({2, 3, 2})}},
       {{"a", Dense("[0.875, 5.5, 4.25]")}, {"b", Shaped({2, 1, 2}, "[3, 4.25, 5.5, 0.875]")}}},
      {"reduce_min",
       "a = reduce_min(x, dim=[0, -1]); b = reduce_min(x, dim=[1], keep_dim=true)",
       {{"x", Scrambled({2, 3, 2})}},
       {{"a", Dense("[-6.25, -5, -5.875]")},
        {"b", Shaped({2, 1, 2}, "[-6.25, -5, -3.75, -5.875]")}}},
      {"reduce_prod",
       "a = reduce_prod(x, dim=[0, -1]); b = reduce_prod(x, dim=[1], keep_dim=true)",
       {{"x", Scrambled({2, 3, 2})}},
       {{"a", Dense("[-33.325195, 206.25, 19.896973]")},
        {"b", Shaped({2, 1, 2}, "[7.03125, 34.53125, -43.828125, 12.851562]")}}},
      {.name = "reduce_keeps_lod",
       .script = "y = reduce_sum(x, dim=[1], keep_dim=true); z = reduce_sum(x); all = "
                 "reduce_mean(x, reduce_all=true)",
       .feeds = {{"x", words}},
       .expected = {{"y", Seqs("[[6], [6, 6]]")}, {"z", Dense("[8, 10]")}, {"all", Dense("[3]")}}},
      {"reduce_prod_with_zeros",
       "y = reduce_prod(x, dim=[1])",
       {{"x", Dense("[[2, 0, 3], [0, 5, 0]]")}},
       {{"y", Dense("[0, 0]")}}},
      {"reduce_no_rows",
       "s = reduce_sum(x); p = reduce_prod(x)",
       {{"x", Noise({0, 2}, 0)}},
       {{"s", Dense("[0, 0]")}, {"p", Dense("[1, 1]")}}},
      {"reduce_integers",
       "s = reduce_sum(x, dim=[]); m = reduce_mean(x); top = reduce_max(x, dim=[1])",
       {{"x", Dense("[[1, -4], [2, -9]]", kInt64)}},
       {{"s", Dense("[-10]", kInt64)},
        {"m", Dense("[1, -6]", kInt64)},
        {"top", Dense("[1, 2]", kInt64)}}},
      {"reduce_booleans",
       "a = reduce_all(x); b = reduce_any(x); c = reduce_all(x, dim=[1]); d = reduce_any(x, "
       "dim=[1])",
       {{"x", Dense("[[true, false, false], [true, true, false]]", kBool)}},
       {{"a", Dense("[true, false, false]", kBool)},
        {"b", Dense("[true, true, false]", kBool)},
        {"c", Dense("[false, false]", kBool)},
        {"d", Dense("[true, true]", kBool)}}},
      {"reduce_amax_and_reduce_amin",
       R"(a = reduce_amax(x, dim=[0, -1]); b = reduce_amax(x, dim=[1], keep_dim=true)
          c = reduce_amin(x, dim=[0, -1]))",
       {{"x", Scrambled({2, 3, 2})}},
       {{"a", Dense("[0.875, 5.5, 4.25]")},
        {"b", Shaped({2, 1, 2}, "[3, 4.25, 5.5, 0.875]")},
        {"c", Dense("[-6.25, -5, -5.875]")}}},
      {.name = "ties_share_the_gradient_of_reduce_amax",
       .script = R"(y = reduce_amax(x, dim=[1]); z = reduce_amin(x, dim=[1])
                    a = reduce_amax_grad(X=x, Out=y, Out@GRAD=dy, dim=[1])
                    b = reduce_amin_grad(X=x, Out=z, Out@GRAD=dy, dim=[1]))",
       .feeds = {{"x", Dense("[[3, 1, 3], [2, 2, 2]]")}, {"dy", Dense("[5, 6]")}},
       .expected = {{"a", Dense("[[2.5, 0, 2.5], [2, 2, 2]]")},
                    {"b", Dense("[[0, 5, 0], [2, 2, 2]]")}},
       .gradients = false},
      {.name = "saved_reduce_max_grad_on_a_tie",
       .script = "y = reduce_max(x); dx = reduce_max_grad(X=x, Out=y, Out@GRAD=dy)",
       .feeds = {{"x", Dense("[3, 1, 3]")}, {"dy", Dense("[5]")}},
       .expected = {{"dx", Dense("[5, 0, 5]")}},
       .gradients = false},
      {"cumsum",
       "a = cumsum(x); b = cumsum(x, axis=0, exclusive=true, reverse=true); c = cumsum(x, "
       "flatten=true)",
       {{"x", words}},
       {{"a", Seqs("[[[1, 6]], [[3, 6], [4, 6]]]")},
        {"b", Seqs("[[[7, 5]], [[4, 2], [0, 0]]]")},
        {"c", Dense("[1, 6, 9, 12, 16, 18]")}}},
      {.name = "clip_by_norm",
       .script = "a = clip_by_norm(x, max_norm=1); b = clip_by_norm(x, max_norm=9)",
       .feeds = {{"x", words}},
       .expected = {{"a", Seqs("[[[0.125, 0.625]], [[0.375, 0.375], [0.5, 0.25]]]")}, {"b", words}},
       .sequences = true,
       .gradients = false},
      {"squared_l2_norm", "y = squared_l2_norm(x)", {{"x", words}}, {{"y", Dense("[64]")}}},
      {"norm",
       "y = norm(x, axis=1, epsilon=1)",
       {{"x", words}},
       {{"y", Seqs("[[[0.19245, 0.96225]], [[0.688247, 0.688247], [0.872872, 0.436436]]]")}}},
      {"norm_on_axis_0",
       "y = norm(x, axis=0)",
       {{"x", Dense("[[3, 0], [4, -2]]")}},
       {{"y", Dense("[[0.6, 0], [0.8, -1]]")}}},
      {.name = "cos_sim",
       .script = "a = cos_sim(x, y); b = cos_sim(x, one)",
       .feeds = {{"x", words},
                 {"y", Seqs("[[[-5, 1]], [[1, 1], [0, 3]]]")},
                 {"one", Dense("[[2, 0]]")}},
       .expected = {{"a", Seqs("[[0], [1, 0.447214]]")},
                    {"b", Seqs("[[0.196116], [0.707107, 0.894427]]")}},
       .sequences = true},
      {.name = "cos_sim_of_zeros",
       .script = "z = cos_sim(x, x)",
       .feeds = {{"x", Dense("[[0, 0]]")}},
       .expected = {{"z", Column("[0]")}},
       .gradients = false},
  };
}
LODFLOW_CASES(ReductionCases);

}  // namespace
}  // namespace lodflow::test
