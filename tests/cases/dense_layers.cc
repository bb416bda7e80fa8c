// Convolution, pooling, normalization and dropout. Values that are not round come from Fluid 1.8.5.
#include "tests/cases/case.h"
#include "tests/support/patterns.h"

namespace lodflow::test {
namespace {

// The running statistics are constants, since they get no gradient.
Case BatchNorm(const std::string& name, const std::string& attrs, const LoDTensor& x,
               const LoDTensor& y) {
  return {name,
          Format(R"(m = assign_value(shape=[2], dtype=REAL, fp32_values=[1, -2])
                 v = assign_value(shape=[2], dtype=REAL, fp32_values=[4, 0.25])
                 y, m, v = batch_norm(x, s, b, m, v, {}))",
                 attrs),
          {{"x", x}, {"s", Dense("[2, -1]")}, {"b", Dense("[0.5, 1]")}},
          {{"y", y}}};
}

Cases DenseLayerCases() {
  const LoDTensor words = Seqs("[[[1, 5]], [[3, -3], [-4, 2]]]");
  const LoDTensor nothing = Noise({0, 2}, 0);
  return {
      {"conv2d",
       "y = conv2d(x, f)",
       {{"x", Scrambled({2, 2, 3, 3})}, {"f", Scrambled({2, 2, 2, 2})}},
       {{"y", Shaped({2, 2, 2, 2},
                     "[46.1875, -59.5625, 35.09375, -70.65625, -22.65625, -80.296875, -26.71875, "
                     "-84.359375, -21.953125, -28.28125, 34.8125, 39.53125, -15.46875, 48.40625, "
                     "70.421875, -25.09375]")}}},
      {"conv2d_strided_and_dilated",
       "y = conv2d(x, f, strides=[2, 3], dilations=[3, 2], paddings=[1, 2])",
       {{"x", Scrambled({1, 1, 5, 6})}, {"f", Scrambled({1, 1, 2, 3})}},
       {{"y", Shaped({1, 1, 2, 2}, "[-19.1875, -31.21875, 22.78125, 7.25]")}}},
      {"conv2d_in_groups_with_channels_last",
       "y = conv2d(x, f, groups=2, data_format=NHWC, paddings=[0, 1, 1, 0], strides=[1, 2])",
       {{"x", Scrambled({2, 2, 3, 4})}, {"f", Scrambled({2, 2, 2, 2})}},
       {{"y",
         Shaped(
             {2, 2, 2, 2},
             "[12.453125, 2.796875, 20.53125, -39.0625, 16.375, 11.5625, -13.5625, 10.328125, "
             "-4.125, -15.640625, 43.828125, 7.34375, 9.484375, -22.296875, -3.0625, -34.6875]")}}},
      {"conv2d_same",
       "y = conv2d(x, f, strides=[2, 2], dilations=[2, 2], padding_algorithm=SAME)",
       {{"x", Scrambled({1, 1, 5, 4})}, {"f", Scrambled({1, 1, 2, 3})}},
       {{"y", Shaped({1, 1, 3, 2},
                     "[35.046875, 7.796875, -38.609375, 19.390625, -19.671875, -17.359375]")}}},
      {"depthwise_conv2d",
       "y = depthwise_conv2d(x, f, groups=2, paddings=[1, 1], padding_algorithm=VALID)",
       {{"x", Scrambled({1, 2, 3, 3})}, {"f", Scrambled({4, 1, 3, 2})}},
       {{"y", Shaped({1, 4, 1, 2},
                     "[33.703125, 5.953125, -17.65625, -34.421875, 0.46875, -5.3125, 16.40625, "
                     "-73.078125]")}}},
      {"pool2d_max",
       "y = pool2d(x, pooling_type=max, ksize=[3, 2], strides=[1, 2], paddings=[1, 0])",
       {{"x", Scrambled({2, 1, 4, 4})}},
       {{"y", Shaped({2, 1, 4, 2},
                     "[4.25, 3, 5.5, 3, 5.5, 2.125, 5.5, 2.125, 4.625, 5.875, 4.625, 5.875, 3.75, "
                     "6.25, 3.75, 6.25]")}}},
      {"pool2d_average_rounded_up",
       "y = pool2d(x, pooling_type=avg, ksize=[2, 2], strides=[2, 2], ceil_mode=true)",
       {{"x", Scrambled({1, 1, 5, 5})}},
       {{"y", Shaped({1, 1, 3, 3},
                     "[-1.84375, 1.09375, -1.4375, 0.21875, 0, 0.625, 0.1875, -3.1875, 3.75]")}}},
      {"pool2d_average_with_padding",
       "y = pool2d(x, pooling_type=avg, ksize=[2, 2], strides=[2, 1], paddings=[1, 0, 0, 1], "
       "exclusive=false)",
       {{"x", Scrambled({1, 1, 3, 3})}},
       {{"y", Shaped({1, 1, 2, 3}, "[-1.96875, 0.34375, 0.75, -2.0625, 2.5625, 2.4375]")}}},
      {"pool2d_adaptive",
       "y = pool2d(x, pooling_type=avg, ksize=[3, 2], adaptive=true)",
       {{"x", Scrambled({1, 1, 5, 5})}},
       {{"y", Shaped({1, 1, 3, 2}, "[-0.583333, 0.25, -0.263889, 0.569444, -0.645833, 0.1875]")}}},
      {"pool2d_adaptive_max",
       "y = pool2d(x, pooling_type=max, ksize=[3, 2], adaptive=true)",
       {{"x", Scrambled({1, 1, 2, 5})}},
       {{"y", Shaped({1, 1, 3, 2}, "[3, 3, 4.25, 5.5, 4.25, 5.5]")}}},
      {"pool2d_global_with_channels_last",
       "y = pool2d(x, pooling_type=avg, ksize=[9, 9], global_pooling=true, data_format=NHWC)",
       {{"x", Scrambled({2, 2, 3, 2})}},
       {{"y", Shaped({2, 1, 1, 2}, "[0.041667, -1.645833, -1.270833, 1.25]")}}},
      {"pool2d_same",
       "y = pool2d(x, pooling_type=avg, ksize=[2, 3], strides=[2, 2], padding_algorithm=SAME)",
       {{"x", Scrambled({1, 1, 3, 5})}},
       {{"y", Shaped({1, 1, 2, 3}, "[-1.84375, -0.166667, -0.59375, -1.875, -1.25, -0.625]")}}},
      BatchNorm("batch_norm", "", Scrambled({2, 2, 3}),
                Shaped({2, 2, 3},
                       "[-2.453891, -0.128487, 2.196916, 2.036454, 0.765223, -0.506007, -1.196916, "
                       "1.128487, 3.453891, 1.349302, 0.078072, 2.276957]")),
      BatchNorm(
          "batch_norm_with_channels_last", "data_layout=NHWC, epsilon=0.0005",
          Scrambled({2, 2, 1, 2}),
          Shaped({2, 2, 1, 2},
                 "[-2.02638, 1.368973, 3.277226, 2.3652, 1.342127, -0.3652, -0.592973, 0.631027]")),
      BatchNorm("batch_norm_in_inference", "is_test=true", Scrambled({3, 2}),
                Dense("[[-6.749991, 0.250015], [2.499998, 6.99988], [-0.874998, -11.49975]]")),
      BatchNorm("batch_norm_with_global_stats", "use_global_stats=true", Scrambled({1, 2, 2, 2}),
                Shaped({1, 2, 2, 2},
                       "[-6.749991, -2.124997, 2.499998, -5.499993, -2.249935, -11.49975, 4.49993, "
                       "-4.749885]")),
      {"layer_norm",
       "y = layer_norm(x, s, b)",
       {{"x", Scrambled({2, 2, 2})}, {"s", Dense("[1, 2, 3, 4]")}, {"b", Dense("[0, 1, 0, -1]")}},
       {{"y", Shaped({2, 2, 2},
                     "[-1.055611, 1.471099, 4.580132, -3.826596, -0.218322, 3.794518, -4.191777, "
                     "-0.126713]")}}},
      {"max_pool2d_with_index",
       "y, at = max_pool2d_with_index(x, ksize=[2, 2], strides=[2, 2], paddings=[0, 1])",
       {{"x", Scrambled({1, 2, 2, 5})}},
       {{"y", Shaped({1, 2, 1, 3}, "[4.25, 3, 5.5, 2.125, 4.625, 5.875]")},
        {"at", Shaped({1, 2, 1, 3}, "[5, 2, 8, 0, 6, 9]", kInt32)}}},
      {"conv2d_of_no_images",
       "y = conv2d(x, f)",
       {{"x", Noise({0, 1, 2, 2}, 0)}, {"f", Scrambled({3, 1, 2, 2})}},
       {{"y", Noise({0, 3, 1, 1}, 0)}}},
      {"pool2d_over_padding_alone",
       "y = pool2d(x, ksize=[1, 1], paddings=[0, 0, 1, 0], pooling_type=max)",
       {{"x", Shaped({1, 1, 1, 1}, "[-3]")}},
       {{"y", Shaped({1, 1, 1, 2}, "[0, -3]")}}},
      {.name = "batch_norm_moves_its_statistics",
       .script = "y, m, v, mean, factor, reserve = batch_norm(x, s, b, m, v, MomentumTensor=k); "
                 "param m; param v",
       .feeds = {{"x", Seqs("[[[1, 5]], [[3, 3], [4, 2]]]")},
                 {"s", Dense("[1, 1]")},
                 {"b", Dense("[0, 0]")},
                 {"m", Dense("[0, 4]")},
                 {"v", Dense("[0, 4]")},
                 {"k", Dense("[0.25]")}},
       .expected = {{"y",
                     Seqs("[[[-1.3363, 1.3363]], [[0.26726, -0.26726], [1.06904, -1.06904]]]")},
                    {"m", Dense("[2, 3.5]")},
                    {"v", Dense("[1.166667, 2.166667]")}},
       .gradients = false},
      {.name = "batch_norm_of_no_rows",
       .script = "y, m2, v2 = batch_norm(x, s, s, s, s)",
       .feeds = {{"x", nothing}, {"s", Dense("[1, 2]")}},
       .expected = {{"y", nothing}, {"m2", Dense("[1, 2]")}, {"v2", Dense("[1, 2]")}},
       .gradients = false,
       // Only X has rows. The other inputs have an element for each channel.
       .exempt = {.alignment = {"batch_norm"}}},
      {.name = "layer_norm_plain",
       .script = "y = layer_norm(x, epsilon=0)",
       .feeds = {{"x", Seqs("[[[1, 1, 4]], [[0, 3, 3]]]")}},
       .expected =
           {{"y", Seqs("[[[-0.707107, -0.707107, 1.414214]], [[-1.414214, 0.707107, 0.707107]]]")}},
       .sequences = true},
      {.name = "layer_norm_statistics",
       .script = "y, m, v = layer_norm(x, begin_norm_axis=2)",
       .feeds = {{"x", Dense("[[[1, 5], [3, 3], [4, 2]]]")}},
       .expected = {{"m", Dense("[3, 3, 3]")}, {"v", Dense("[4, 0, 1]")}},
       .gradients = false},
      {.name = "dropout_in_inference",
       .script = "a, mask = dropout(x, dropout_prob=0.25, is_test=1); b = dropout(x, is_test=true, "
                 "dropout_implementation=upscale_in_train)",
       .feeds = {{"x", words}},
       .expected = {{"a", Seqs("[[[0.75, 3.75]], [[2.25, -2.25], [-3, 1.5]]]")}, {"b", words}},
       .sequences = true},
      {.name = "dropout_of_none_and_all",
       .script = "a = dropout(x, dropout_prob=0); b = dropout(x, dropout_prob=1, "
                 "dropout_implementation=upscale_in_train)",
       .feeds = {{"x", words}},
       .expected = {{"a", words}, {"b", Seqs("[[[0, 0]], [[0, 0], [0, 0]]]")}},
       .sequences = true},
      {.name = "prelu",
       .script = "y = prelu(x, one); z = prelu(x, two, mode=channel)",
       .feeds = {{"x", words}, {"one", Dense("[0.5]")}, {"two", Dense("[2, 3]")}},
       .expected = {{"y", Seqs("[[[1, 5]], [[3, -1.5], [-2, 2]]]")},
                    {"z", Seqs("[[[1, 5]], [[3, -9], [-8, 2]]]")}},
       .sequences = true},
      {"prelu_by_element",
       "y = prelu(x, a, mode=element)",
       {{"x", Dense("[[[-1, -1], [1, -1]]]")}, {"a", Dense("[[[1, 2], [3, 4]]]")}},
       {{"y", Dense("[[[-1, -2], [1, -4]]]")}}},
      {"log_softmax",
       "y = log_softmax(x)",
       {{"x", Seqs("[[[1, 2, 3]], [[200, 0, 200]]]")}},
       {{"y",
         Seqs("[[[-2.407606, -1.407606, -0.407606]], [[-0.693147, -200.693147, -0.693147]]]")}}},
  };
}
LODFLOW_CASES(DenseLayerCases);

}  // namespace
}  // namespace lodflow::test
