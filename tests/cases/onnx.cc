// The operators that imported ONNX models have besides Fluid's.
#include "tests/cases/case.h"

namespace lodflow::test {
namespace {

Case WithoutGradients(Case c) {
  c.gradients = false;
  return c;
}

Cases OnnxCases() {
  const LoDTensor matrix = Dense("[[1, 2, 3], [4, 5, 6]]");
  return {
      {.name = "take",
       .script = "y = take(x, i, axis=1); z = take(x, i)",
       .feeds = {{"x", matrix}, {"i", Dense("[[-1], [0]]", kInt64)}},
       .expected = {{"y", Dense("[[[3], [1]], [[6], [4]]]")},
                    {"z", Dense("[[[4, 5, 6]], [[1, 2, 3]]]")}},
       // It pairs no rows.
       .exempt = {.alignment = {"take"}}},
      {"select",
       "z = select(x, y, c)",
       {{"x", matrix}, {"y", Dense("[[7], [8]]")}, {"c", Dense("[1, 0, 1]", DataType::kBool)}},
       {{"z", Dense("[[1, 7, 3], [4, 8, 6]]")}}},
      {"broadcast_with",
       "y = broadcast_with(x, shape=[2, 1, 2])",
       {{"x", Dense("[[1], [2]]")}},
       {{"y", Dense("[[[1, 1], [2, 2]], [[1, 1], [2, 2]]]")}}},
      {"divide_by_and_atan",
       "y = divide_by(x, divisor=4); z = atan(y)",
       {{"x", Seqs("[[4], [-2]]")}},
       {{"y", Seqs("[[1], [-0.5]]")}, {"z", Seqs("[[0.785398], [-0.463648]]")}}},
      {"to_scalar_and_check",
       "s = to_scalar(x); y = check(s, c, message=never)",
       {{"x", Dense("[[3]]")}, {"c", Dense("[1]", DataType::kBool)}},
       {{"y", Dense("[3]")}}},
      {.name = "conv1d",
       .script = "y = conv1d(x, w, b, strides=[2], paddings=[2, 0], dilations=[2])",
       .feeds = {{"x", Dense("[[[1, 2, 3, 4, 5]]]")},
                 {"w", Dense("[[[1, 10]], [[0, -1]]]")},
                 {"b", Dense("[100, 0]")}},
       .expected = {{"y", Dense("[[[110, 131, 153], [-1, -3, -5]]]")}},
       // A filter as long as its input costs the square of the length.
       .exempt = {.long_sums = {"conv1d"}}},
      {"conv1d_same_lower",
       "y = conv1d(x, w, padding_algorithm=SAME_LOWER); z = tanh(y)",
       {{"x", Dense("[[[0.1, 0.2]]]")}, {"w", Dense("[[[1, 2]]]")}},
       {{"z", Dense("[[[0.197375, 0.462117]]]")}}},
      WithoutGradients(
          {"pool1d",
           R"(y = pool1d(x, ksize=2, stride=2, ceil_mode=true)
                           z = pool1d(x, axis=0, pooling_type=avg, ksize=2, paddings=[1, 0]))",
           {{"x", matrix}},
           {{"y", Dense("[[2, 3], [5, 6]]")}, {"z", Dense("[[1, 2, 3], [2.5, 3.5, 4.5]]")}}}),
      WithoutGradients({"resample",
                        R"(y = resample(x, size=5, mode=linear, coordinates=align_corners)
                           z = resample(x, axis=0, scale=1.5, coordinates=asymmetric, rounding=floor))",
                        {{"x", matrix}},
                        {{"y", Dense("[[1, 1.5, 2, 2.5, 3], [4, 4.5, 5, 5.5, 6]]")},
                         {"z", Dense("[[1, 2, 3], [1, 2, 3], [4, 5, 6]]")}}}),
      WithoutGradients(
          {"put",
           R"(p = positions_along_axis(x, i, axis=1); y = put(x, p, u, axes=2, reduction=add)
                           q = positions_nd(x, i, depth=2); n = nonzero(i))",
           {{"x", matrix},
            {"i", Dense("[[0, 0], [-1, 1]]", kInt64)},
            {"u", Dense("[[10, 20], [30, 40]]")}},
           {{"y", Dense("[[31, 2, 3], [4, 45, 36]]")},
            {"q", Dense("[0, 4]", kInt64)},
            {"n", Dense("[[1, 1], [0, 1]]", kInt64)}}}),
  };
}
LODFLOW_CASES(OnnxCases);

}  // namespace
}  // namespace lodflow::test
