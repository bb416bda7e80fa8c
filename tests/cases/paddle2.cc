// The operators that only Paddle 2 writes, and those that mean something else in its files.
#include "tests/cases/case.h"
#include "tests/support/patterns.h"

namespace lodflow::test {
namespace {

LoDTensor Longs(std::string_view list) { return Dense(list, kInt64); }

Cases Paddle2TensorCases() {
  const LoDTensor grid = Dense("[[1, 2, 3], [4, 5, 6]]");
  return {
      {"flatten_contiguous_range",
       "y = flatten_contiguous_range(x, start_axis=1, stop_axis=-2)",
       {{"x", Shaped({2, 2, 2, 1}, "[1, 2, 3, 4, 5, 6, 7, 8]")}},
       {{"y", Shaped({2, 4, 1}, "[1, 2, 3, 4, 5, 6, 7, 8]")}}},
      {"size", "y = size(x)", {{"x", grid}}, {{"y", Longs("[6]")}}},
      {"flip", "y = flip(x, axis=[1])", {{"x", grid}}, {{"y", Dense("[[3, 2, 1], [6, 5, 4]]")}}},
      {"unbind",
       "[a b] = unbind(x, axis=0)",
       {{"x", grid}},
       {{"a", Dense("[1, 2, 3]")}, {"b", Dense("[4, 5, 6]")}}},
      {"tile",
       "y = tile(x, repeat_times=[2, 2])",
       {{"x", Dense("[1, 2]")}},
       {{"y", Dense("[[1, 2, 1, 2], [1, 2, 1, 2]]")}}},
      {"stretching",
       "a = expand_as_v2(x, like); [b c] = broadcast_tensors([x row])",
       {{"x", Column("[1, 2]")}, {"like", grid}, {"row", Dense("[7, 8, 9]")}},
       {{"a", Dense("[[1, 1, 1], [2, 2, 2]]")},
        {"b", Dense("[[1, 1, 1], [2, 2, 2]]")},
        {"c", Dense("[[7, 8, 9], [7, 8, 9]]")}}},
      {"index_select",
       "y = index_select(x, i, dim=1)",
       {{"x", grid}, {"i", Longs("[2, 2, 0]")}},
       {{"y", Dense("[[3, 3, 1], [6, 6, 4]]")}}},
      {"gather_nd",
       "a = gather_nd(x, i); b = gather_nd(x, j)",
       {{"x", grid}, {"i", Longs("[[1, 2], [0, 0], [1, 2]]")}, {"j", Dense("[[1]]", kInt32)}},
       {{"a", Dense("[6, 1, 6]")}, {"b", Dense("[[4, 5, 6]]")}}},
      {"strided_slice",
       R"(a = strided_slice(x, axes=[1], starts=[-1], ends=[-1], strides=[-2])
          b = strided_slice(x, axes=[0, 1], starts=[1, 0], ends=[2, 9], strides=[1, 2], decrease_axis=[0]))",
       {{"x", grid}},
       {{"a", Dense("[[3, 1], [6, 4]]")}, {"b", Dense("[4, 6]")}}},
      {"set_value",
       R"(a = set_value(x, ValueTensor=v, axes=[1], starts=[0], ends=[3], steps=[2])
          b = set_value(n, axes=[0], starts=[1], ends=[2], steps=[1], shape=[1], dtype=3, values=[9]))",
       {{"x", grid}, {"v", Dense("[7, 8]")}, {"n", Longs("[[1, 2], [3, 4]]")}},
       {{"a", Dense("[[7, 2, 8], [7, 5, 8]]")}, {"b", Longs("[[1, 2], [9, 9]]")}}},
      {"tril_triu",
       "a = tril_triu(x); b = tril_triu(x, diagonal=1, lower=false)",
       {{"x", grid}},
       {{"a", Dense("[[1, 0, 0], [4, 5, 0]]")}, {"b", Dense("[[0, 2, 3], [0, 0, 6]]")}}},
      {"nearest_interp_v2",
       "y = nearest_interp_v2(x, scale=[2, 1.5], align_corners=false)",
       {{"x", Shaped({1, 1, 1, 2}, "[1, 2]")}},
       {{"y", Shaped({1, 1, 2, 3}, "[1, 1, 2, 1, 1, 2]")}}},
      {"scalars_without_axes",
       "a = stack([x x], scalar_inputs=[X]); b = gather(m, i, scalar_inputs=[Index])",
       {{"x", Dense("[7]")}, {"m", grid}, {"i", Longs("[1]")}},
       {{"a", Dense("[7, 7]")}, {"b", Dense("[4, 5, 6]")}}},
      {.name = "int32_ids",
       .script = "y = lookup_table(w, ids)",
       .feeds = {{"w", Column("[5, 6, 7]")}, {"ids", Seqs("[[2], [0, 2]]", kInt32)}},
       .expected = {{"y", Seqs("[[7], [5, 7]]")}},
       .sequences = true},
  };
}
LODFLOW_CASES(Paddle2TensorCases);

Cases Paddle2MathCases() {
  return {
      {"bitwise",
       "a = bitwise_and(x, y); b = bitwise_or(x, y); c = bitwise_xor(x, y); d = bitwise_not(x)",
       {{"x", Longs("[12, -1]")}, {"y", Longs("[10, 5]")}},
       {{"a", Longs("[8, 5]")},
        {"b", Longs("[14, -1]")},
        {"c", Longs("[6, -6]")},
        {"d", Longs("[-13, 0]")}}},
      {"division_of_paddle_2_6",
       "q = elementwise_floordiv(x, y, paddle_version=2006002); "
       "r = elementwise_mod(x, y, paddle_version=2006002)",
       {{"x", Longs("[-7, 7, -6]")}, {"y", Longs("[2, -2, 3]")}},
       {{"q", Longs("[-4, -4, -2]")}, {"r", Longs("[1, -1, 0]")}}},
      {"average_of_paddle_2",
       "y = pool2d(x, pooling_type=avg, ksize=[1, 2], strides=[1, 2], ceil_mode=true, "
       "exclusive=false, paddle_version=2006002)",
       {{"x", Shaped({1, 1, 1, 3}, "[1, 2, 4]")}},
       {{"y", Shaped({1, 1, 1, 2}, "[1.5, 4]")}}},
      {"sum_of_bool",
       "y = reduce_sum(x, reduce_all=true)",
       {{"x", Dense("[true, false, true]", kBool)}},
       {{"y", Longs("[2]")}}},
      {"bmm",
       "z = bmm(x, y)",
       {{"x", Shaped({2, 1, 2}, "[1, 2, 3, 4]")}, {"y", Shaped({2, 2, 1}, "[5, 6, 7, 8]")}},
       {{"z", Shaped({2, 1, 1}, "[17, 53]")}}},
      {"p_norm",
       "a = p_norm(x); b = p_norm(x, porder=1, asvector=true)",
       {{"x", Dense("[[3, -4], [5, 12]]")}},
       {{"a", Dense("[5, 13]")}, {"b", Dense("[24]")}}},
      // h = relu(x + 2h + 1), from each end. The second sequence has one step.
      {.name = "padded_rnn",
       .script = "y, [h] = rnn(x, [first], [one two one two bias zero bias zero], steps, "
                 "mode=RNN_RELU, is_bidirec=true)",
       .feeds = {{"x", Shaped({2, 2, 1}, "[1, 2, 3, 9]")},
                 {"first", Shaped({2, 2, 1}, "[0, 1, 0, 0]")},
                 {"one", Dense("[[1]]")},
                 {"two", Dense("[[2]]")},
                 {"bias", Dense("[1]")},
                 {"zero", Dense("[0]")},
                 {"steps", Longs("[2, 1]")}},
       .expected = {{"y", Shaped({2, 2, 2}, "[2, 10, 5, 3, 8, 4, 0, 0]")},
                    {"h", Shaped({2, 2, 1}, "[8, 5, 10, 3]")}},
       .gradients = false},
      {.name = "viterbi_decode",
       .script = "score, path = viterbi_decode(x, moves, steps, include_bos_eos_tag=false)",
       .feeds = {{"x", Shaped({2, 2, 2}, "[2, 1, 0, 1, 0, 3, 9, 9]")},
                 {"moves", Dense("[[0, -5], [0, 1]]")},
                 {"steps", Longs("[2, 1]")}},
       .expected = {{"score", Dense("[3, 3]")}, {"path", Longs("[[1, 1], [1, 0]]")}},
       .gradients = false},
  };
}
LODFLOW_CASES(Paddle2MathCases);

}  // namespace
}  // namespace lodflow::test
