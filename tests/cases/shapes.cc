// Shapes, indices, and inputs that override an attribute.
#include "tests/cases/case.h"
#include "tests/support/patterns.h"

namespace lodflow::test {
namespace {

LoDTensor Ints(std::string_view list) { return Dense(list, kInt32); }

LoDTensor InShape(const Dims& dims, const LoDTensor& tensor, bool keeps_lod) {
  return {keeps_lod ? tensor.lod() : LoD(), tensor.Reshape(dims)};
}

// Both forms of an operator that only changes the shape.
Case View(const std::string& name, const std::string& type, const std::string& attrs,
          const Dims& dims, bool keeps_lod) {
  const LoDTensor x = Seqs("[[[[1, 2]]], [[[3, 4]], [[5, 6]]]]");
  const LoDTensor y = InShape(dims, x, keeps_lod);
  return {.name = name,
          .script = Format("a = {0}(x, {1}); b, shape = {0}2(x, {1})", type, attrs),
          .feeds = {{"x", x}},
          .expected = {{"a", y}, {"b", y}},
          .sequences = keeps_lod};
}

Cases ShapeCases() {
  const LoDTensor words = Seqs("[[[1, 2]], [[3, 4], [5, 6]]]");
  const LoDTensor grid = Dense("[[1, 2, 3], [4, 5, 6]]");
  const LoDTensor cube = Shaped({2, 2, 3}, "[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11]");
  return {
      View("reshape", "reshape", "shape=[0, -1, 1]", {3, 2, 1}, true),
      View("reshape_with_open_rows", "reshape", "shape=[-1, 2]", {3, 2}, true),
      View("reshape_to_other_rows", "reshape", "shape=[-1, 3]", {2, 3}, false),
      View("squeeze", "squeeze", "axes=[-2, 2]", {3, 2}, true),
      View("unsqueeze", "unsqueeze", "axes=[1, -1]", {3, 1, 1, 2, 1}, true),
      View("unsqueeze_in_front", "unsqueeze", "axes=[0]", {1, 3, 1, 2}, false),
      View("flatten", "flatten", "axis=1", {3, 2}, true),
      View("flatten_all", "flatten", "axis=0", {1, 6}, false),
      {"squeeze_all", "y = squeeze2(x); param x", {{"x", Dense("[[[7]]]")}}, {{"y", Dense("[7]")}}},
      {.name = "print",
       .script = "y = print(x, print_phase=FORWARD, first_n=1)",
       .feeds = {{"x", words}},
       .expected = {{"y", words}},
       // It computes nothing, and would fill the log.
       .exempt = {.nan = {"print"}, .long_sums = {"print"}}},
      {"transpose",
       "a = transpose(x, axis=[2, 0, 1]); b = transpose2(x, axis=[1, 0, 2])",
       {{"x", cube}},
       {{"a", Shaped({3, 2, 2}, "[0, 3, 6, 9, 1, 4, 7, 10, 2, 5, 8, 11]")},
        {"b", Shaped({2, 2, 3}, "[0, 1, 2, 6, 7, 8, 3, 4, 5, 9, 10, 11]")}}},
      {"transpose_drops_lod",
       "y = transpose2(x, axis=[1, 0])",
       {{"x", words}},
       {{"y", Dense("[[1, 3, 5], [2, 4, 6]]")}}},
      {.name = "what_keeps_the_rows_keeps_their_lod",
       .script = R"(t = transpose(cubes, axis=[-3, 2, 1]); f = flip(x, axis=[1])
                    a = arg_max(x, axis=1, keepdims=true); n = norm(x, axis=1, epsilon=0)
                    g = gather(x, i, axis=1)
                    s = strided_slice(x, axes=[1], starts=[1], ends=[9], strides=[2]))",
       .feeds = {{"cubes", Seqs("[[[[1, 2]]], [[[3, 4]], [[5, 6]]]]")},
                 {"x", Seqs("[[[3, 4]], [[8, 6], [5, 12]]]")},
                 {"i", Dense("[1, 1, 0]", kInt64)}},
       .expected = {{"t", Seqs("[[[[1], [2]]], [[[3], [4]], [[5], [6]]]]")},
                    {"f", Seqs("[[[4, 3]], [[6, 8], [12, 5]]]")},
                    {"a", Seqs("[[1], [0, 1]]", kInt64)},
                    {"n", Seqs("[[[0.6, 0.8]], [[0.8, 0.6], [0.38461538, 0.92307692]]]")},
                    {"g", Seqs("[[[4, 4, 3]], [[6, 6, 8], [12, 12, 5]]]")},
                    {"s", Seqs("[[4], [6, 12]]")}},
       .sequences = true},
      {"fluids_operators_drop_the_lod",
       "f = flip(x, axis=[1], op_role=0); a = arg_max(x, axis=1, op_role=0)",
       {{"x", words}},
       {{"f", Dense("[[2, 1], [4, 3], [6, 5]]")}, {"a", Dense("[1, 1, 1]", kInt64)}}},
      {"stack",
       "a = stack([x y x], axis=-1); b = stack([x y])",
       {{"x", Seqs("[[1], [2]]")}, {"y", Column("[3, 4]")}},
       {{"a", Seqs("[[[[1, 3, 1]]], [[[2, 4, 2]]]]")}, {"b", Dense("[[[1], [2]], [[3], [4]]]")}}},
      {"reverse",
       "a = reverse(x, axis=[0]); b = reverse(x, axis=[-1]); c = reverse(x, axis=[0, 1])",
       {{"x", words}},
       {{"a", Dense("[[5, 6], [3, 4], [1, 2]]")},
        {"b", Seqs("[[[2, 1]], [[4, 3], [6, 5]]]")},
        {"c", Dense("[[6, 5], [4, 3], [2, 1]]")}}},
      {"unstack",
       "[a b c] = unstack(x); [d _] = unstack(x, axis=1)",
       {{"x", words}},
       {{"a", Dense("[1, 2]")},
        {"c", Dense("[5, 6]")},
        {"d", FromDoubles({1, 3, 5}, kFloat64, {3}, words.lod())}}},
      {.name = "saved_shape_gradients",
       .script = R"([a _] = stack_grad(Y@GRAD=dy, axis=1); b = unstack_grad(Y@GRAD=[a a], axis=1)
                    c = pad_grad(Out@GRAD=dy, paddings=[0, 0, 1, 0]))",
       .feeds = {{"dy", words}},
       .expected = {{"b", Seqs("[[[1, 1]], [[3, 3], [5, 5]]]")}, {"c", Seqs("[[2], [4, 6]]")}},
       .sequences = true,
       .gradients = false},
      {.name = "slice_columns",
       .script = "y = slice(x, axes=[1], starts=[-1], ends=[99])",
       .feeds = {{"x", words}},
       .expected = {{"y", Seqs("[[2], [4, 6]]")}},
       .sequences = true},
      {"slice",
       R"(a = slice(x, axes=[2, 0], starts=[1, 1], ends=[3, 2], decrease_axis=[0])
          b = slice(x, axes=[1], starts=[-1], ends=[0], decrease_axis=[1])
          c = slice(x, axes=[0], starts=[2], ends=[1]))",
       {{"x", cube}},
       {{"a", Dense("[[7, 8], [10, 11]]")},
        {"b", Dense("[[3, 4, 5], [9, 10, 11]]")},
        {"c", Noise({0, 2, 3}, 0)}}},
      {"pad",
       "a = pad(x, paddings=[0, 0, 1, 0], pad_value=9); b = pad(x, paddings=[1, 0, 0, 1])",
       {{"x", words}},
       {{"a", Seqs("[[[9, 1, 2]], [[9, 3, 4], [9, 5, 6]]]")},
        {"b", Dense("[[0, 0, 0], [1, 2, 0], [3, 4, 0], [5, 6, 0]]")}}},
      {"gather",
       "a = gather(x, i); b = gather(x, j, axis=1)",
       {{"x", words}, {"i", Column("[2, 0, 2]", kInt64)}, {"j", Ints("[1, 1, 0]")}},
       {{"a", Dense("[[5, 6], [1, 2], [5, 6]]")},
        {"b", Seqs("[[[2, 2, 1]], [[4, 4, 3], [6, 6, 5]]]")}}},
      {"gather_nothing",
       "y = gather(x, i)",
       {{"x", words}, {"i", As(kInt64, Noise({0}, 0))}},
       {{"y", Noise({0, 2}, 0)}}},
      {.name = "expand_columns",
       .script = "y = expand(x, expand_times=[1, 2])",
       .feeds = {{"x", words}},
       .expected = {{"y", Seqs("[[[1, 2, 1, 2]], [[3, 4, 3, 4], [5, 6, 5, 6]]]")}},
       .sequences = true},
      {"expand",
       "a = expand(x, expand_times=[2, 2]); b = expand_as(x, a); c = expand_v2(x, shape=[2, -1, "
       "2])",
       {{"x", Column("[1, 2]")}},
       {{"a", Dense("[[1, 1], [2, 2], [1, 1], [2, 2]]")},
        {"b", Dense("[[1, 1], [2, 2], [1, 1], [2, 2]]")},
        {"c", Shaped({2, 2, 2}, "[1, 1, 2, 2, 1, 1, 2, 2]")}}},
      {"where",
       "z = where(x, y, c)",
       {{"x", Seqs("[[1], [2]]")}, {"y", Column("[3, 4]")}, {"c", Column("[false, true]", kBool)}},
       {{"z", Seqs("[[3], [2]]")}}},
      {"shape", "y = shape(x)", {{"x", words}}, {{"y", Ints("[3, 2]")}}},
      {"range",
       "a = range(i, j, k); b = range(j, i, k); c = range(x, y, z)",
       {{"i", Ints("[7]")},
        {"j", Ints("[0]")},
        {"k", Ints("[-3]")},
        {"x", Dense("[0]", kFloat32)},
        {"y", Dense("[0.3]", kFloat32)},
        {"z", Dense("[0.1]", kFloat32)}},
       {{"a", Ints("[7, 4, 1]")},
        {"b", As(kInt32, Noise({0}, 0))},
        {"c", Dense("[0, 0.1, 0.2]", kFloat32)}}},
      {.name = "one_hot",
       .script = "a = one_hot(x, depth=3, dtype=REAL); b = one_hot_v2(x, depth=2, dtype=3, "
                 "allow_out_of_range=true)",
       .feeds = {{"x", Seqs("[[1], [2, 0]]", kInt64)}},
       .expected = {{"a", Seqs("[[[0, 1, 0]], [[0, 0, 1], [1, 0, 0]]]")},
                    {"b", Seqs("[[[[0, 1]]], [[[0, 0]], [[1, 0]]]]", kInt64)}},
       .sequences = true},
      {"arg_max_and_arg_min",
       R"(a = arg_max(x, axis=1); b = arg_max(x, axis=0, keepdims=true, dtype=2)
          c = arg_min(x, axis=-1); d = arg_max(x, axis=0, flatten=true))",
       {{"x", Seqs("[[[1, 4]], [[3, 3], [5, 2]]]")}},
       {{"a", FromDoubles({1, 0, 0}, kInt64, {3}, {{0, 1, 3}})},
        {"b", Ints("[[2, 0]]")},
        {"c", FromDoubles({0, 0, 1}, kInt64, {3}, {{0, 1, 3}})},
        {"d", Dense("[4]", kInt64)}}},
      {"top_k_v2",
       "v, i = top_k_v2(x, k=2, axis=0, largest=false)",
       {{"x", Dense("[[3, 1], [2, 9], [5, 4]]")}},
       {{"v", Dense("[[2, 1], [3, 4]]")}, {"i", Dense("[[1, 0], [0, 2]]", kInt64)}}},
      {"fill_zeros_like2",
       "y = fill_zeros_like2(x)",
       {{"x", Seqs("[[1], [2]]")}},
       {{"y", Seqs("[[0], [0]]")}}},
      {.name = "truncated_gaussian_random",
       .script = R"(x = truncated_gaussian_random(shape=[100000], dtype=REAL, mean=1, std=2, seed=3)
                    m = mean(x); s = square(x); v = mean(s); low = reduce_min(x); high = reduce_max(x))",
       .expected = {{"m", Dense("[1]")},
                    {"v", Dense("[4.095]")},
                    {"low", Dense("[-3]")},
                    {"high", Dense("[5]")}},
       .tolerance = 0.01},
      {"random_for_a_batch",
       R"(u = uniform_random_batch_size_like(x, shape=[-1, 3], min=2, max=2, diag_num=2, diag_step=3, diag_val=7, dtype=REAL)
          g = gaussian_random_batch_size_like(x, shape=[1, -1], output_dim_idx=1, mean=4, std=0, dtype=REAL))",
       {{"x", Seqs("[[1], [2, 3]]", kInt64)}},
       {{"u", Dense("[[7, 2, 2], [2, 7, 2], [2, 2, 2]]")}, {"g", Dense("[[4, 4, 4]]")}}},

      {"reshape_by_tensors",
       R"(s = shape(like); a = reshape2(x, Shape=s, shape=[6]); b = reshape2(x, ShapeTensor=[one open], Shape=s)
          c = unsqueeze2(x, AxesTensorList=[one]))",
       {{"x", grid},
        {"like", As(kInt32, words)},
        {"one", Ints("[1]")},
        {"open", Dense("[-1]", kInt64)}},
       {{"a", InShape({3, 2}, grid, false)},
        {"b", InShape({1, 6}, grid, false)},
        {"c", InShape({2, 1, 3}, grid, false)}}},
      {"slice_and_expand_by_tensors",
       R"(a = slice(x, StartsTensor=one, EndsTensorList=[two], axes=[1]); b = expand(a, [], [one two])
          c = gather(x, two, Axis=one))",
       {{"x", grid}, {"one", Ints("[1]")}, {"two", Ints("[2]")}},
       {{"b", Dense("[[2, 2], [5, 5]]")}, {"c", Column("[3, 6]")}}},
      {"concat_and_split_by_tensors",
       "[a b] = split(x, AxisTensor=one, SectionsTensorList=[one open]); c = concat([b a], "
       "AxisTensor=one)",
       {{"x", grid}, {"one", Ints("[1]")}, {"open", Ints("[-1]")}},
       {{"a", Column("[1, 4]")}, {"c", Dense("[[2, 3, 1], [5, 6, 4]]")}}},
      {"top_k_and_one_hot_by_tensors",
       "v, i = top_k(x, two); h = one_hot_v2(one, two, dtype=2)",
       {{"x", grid}, {"one", Ints("[1]")}, {"two", Ints("[2]")}},
       {{"v", Dense("[[3, 2], [6, 5]]")}, {"h", Ints("[[0, 1]]")}}},
      {"constants_by_tensors",
       R"(s = shape(x); a = fill_constant(ShapeTensor=s, ValueTensor=big, str_value='1, dtype=3)
          b = fill_constant(ShapeTensorList=[two two], shape=[1], value=3, dtype=2)
          u = uniform_random(ShapeTensor=s, min=5, max=5, dtype=REAL); g = gaussian_random(ShapeTensorList=[two], std=0, dtype=REAL))",
       {{"x", Ints("[[0]]")}, {"two", Ints("[2]")}, {"big", Dense("[9007199254740993]", kInt64)}},
       {{"a", Column("[9007199254740993]", kInt64)},
        {"b", Ints("[[3, 3], [3, 3]]")},
        {"u", Column("[5]")},
        {"g", Dense("[0, 0]")}}},
  };
}
LODFLOW_CASES(ShapeCases);

}  // namespace
}  // namespace lodflow::test
