#include "tests/cases/case.h"

namespace lodflow::test {
namespace {

Case Moments(const std::string& type, const std::string& attrs, std::string_view mean,
             std::string_view square) {
  return {.name = type,
          .script = Format(
              "x = {}(shape=[200, 500], dtype=REAL, {}); m = mean(x); s = square(x); v = mean(s)",
              type, attrs),
          .expected = {{"m", Dense(mean)}, {"v", Dense(square)}},
          .tolerance = 0.01};
}

Cases TensorCases() {
  const LoDTensor wide = Seqs("[[[1, 2, 3]], [[4, 5, 6], [7, 8, 9]]]");
  return {
      {"concat_columns",
       "z = concat([x y x], axis=-1)",
       {{"x", Seqs("[[1], [2]]")}, {"y", Dense("[[3, 4], [5, 6]]")}},
       {{"z", Seqs("[[[1, 3, 4, 1]], [[2, 5, 6, 2]]]")}}},
      {"concat_rows_without_lod",
       "z = concat([x y w])",
       {{"x", Seqs("[[1], [2]]")}, {"y", Column("[3]")}, {"w", Seqs("[[1, 2]]")}},
       {{"z", Column("[1, 2, 3, 1, 2]")}}},
      {"split_columns",
       "[a b] = split(x, axis=1, sections=[1, -1])",
       {{"x", wide}},
       {{"a", Seqs("[[1], [4, 7]]")}, {"b", Seqs("[[[2, 3]], [[5, 6], [8, 9]]]")}}},
      {"split_rows",
       "[a b c] = split(x, num=3); d = sum([a c])",
       {{"x", wide}},
       {{"b", Dense("[[4, 5, 6]]")}, {"d", Dense("[[8, 10, 12]]")}}},
      {"cast_between_floats",
       "y = cast(x, out_dtype=6); z = cast(y, out_dtype=REAL)",
       {{"x", Seqs("[[1.5], [-2]]")}},
       {{"z", Seqs("[[1.5], [-2]]")}}},
      {"cast_rounds",
       R"(i = cast(x, out_dtype=2); b = cast(x, out_dtype=0)
                         h = cast(x, out_dtype=4); f = cast(x, out_dtype=22))",
       {{"x", Dense("[-2.75, 0, 2051]", kFloat32)}},
       {{"i", Dense("[-2, 0, 2051]", kInt32)},
        {"b", Dense("[true, false, true]", kBool)},
        {"h", Dense("[-2.75, 0, 2052]", DataType::kFloat16)},
        {"f", Dense("[-2.75, 0, 2048]", DataType::kBFloat16)}}},
      {"top_k",
       "v, i = top_k(x, k=2)",
       {{"x", Seqs("[[[1, 3, 2]], [[9, -1, 4]]]")}},
       {{"v", Seqs("[[[3, 2]], [[9, 4]]]")}, {"i", Seqs("[[[1, 2]], [[0, 2]]]", kInt64)}}},
      {.name = "top_k_ties_and_nan",
       .script = "v, i = top_k(x, k=4)",
       .feeds = {{"x", Dense("[[2, NaN, 2, -Infinity]]")}},
       .expected = {{"i", Dense("[[1, 0, 2, 3]]", kInt64)}},
       .gradients = false},
      {"fill_constant",
       R"(a = fill_constant(shape=[2, 1], value=1.5, dtype=REAL)
                           b = fill_constant(shape=[2], str_value='9007199254740993, dtype=3)
                           c = fill_constant(shape=[0, 2], dtype=REAL, force_cpu=1))",
       {},
       {{"a", Column("[1.5, 1.5]")},
        {"b", Dense("[9007199254740993, 9007199254740993]", kInt64)},
        {"c", Noise({0, 2}, 0)}}},
      {"fill_like",
       R"(z = fill_zeros_like(x); o = fill_any_like(x, value=1, dtype=2)
                       s = fill_constant_batch_size_like(x, shape=[-1, 1], value=7, dtype=REAL)
                       c = fill_constant_batch_size_like(x, shape=[1, -1], dtype=REAL, input_dim_idx=1, output_dim_idx=1))",
       {{"x", wide}},
       {{"z", Seqs("[[[0, 0, 0]], [[0, 0, 0], [0, 0, 0]]]")},
        {"o", Seqs("[[[1, 1, 1]], [[1, 1, 1], [1, 1, 1]]]", kInt32)},
        {"s", Column("[7, 7]")},
        {"c", Dense("[[0, 0, 0]]")}}},
      {"assign_value",
       R"(f = assign_value(shape=[1, 2], dtype=REAL, fp32_values=[0.5, 2])
                          i = assign_value(shape=[2], dtype=3, int64_values=[3, -4]))",
       {},
       {{"f", Dense("[[0.5, 2]]")}, {"i", Dense("[3, -4]", kInt64)}}},
      Moments("uniform_random", "min=1, max=4", "[2.5]", "[7]"),
      Moments("gaussian_random", "mean=1, std=2, seed=5", "[1]", "[5]"),
  };
}
LODFLOW_CASES(TensorCases);

}  // namespace
}  // namespace lodflow::test
