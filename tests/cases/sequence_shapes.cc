// Operators that move, cut or mix the rows of sequences.
#include "tests/cases/case.h"
#include "tests/support/patterns.h"

namespace lodflow::test {
namespace {

Cases ViewCases() {
  const LoDTensor nested = Nested("[[[1], [2, 3]], [[], [4]]]");
  return {
      {.name = "lod_reset_from_a_lod",
       .script = "y = lod_reset(x, like)",
       .feeds = {{"x", Seqs("[[1, 2, 3], [4]]")}, {"like", As(kInt64, nested)}},
       .expected = {{"y", nested}},
       .sequences = true},
      {"lod_reset_from_offsets",
       "a = lod_reset(x, target_lod=[0, 0, 3]); b = lod_reset(x, offsets)",
       {{"x", Column("[1, 2, 3]")}, {"offsets", Dense("[0, 1, 3]", kInt32)}},
       {{"a", Seqs("[[], [1, 2, 3]]")}, {"b", Seqs("[[1], [2, 3]]")}}},
      {"lod_reset_appends_a_level",
       "y = lod_reset(x, target_lod=[0, 1, 2, 3], append=true)",
       {{"x", Seqs("[[1], [2, 3]]")}},
       {{"y", Nested("[[[1]], [[2], [3]]]")}}},
      {.name = "sequence_reshape",
       .script = "y = sequence_reshape(x, new_dim=3)",
       .feeds = {{"x", Seqs("[[[1, 2], [3, 4], [5, 6]], [[7, 8], [9, 0], [1, 2]]]")}},
       .expected = {{"y", Seqs("[[[1, 2, 3], [4, 5, 6]], [[7, 8, 9], [0, 1, 2]]]")}},
       .sequences = true},
      {"slice_levels",
       "a = slice_levels(x, begin=0, end=1); b = slice_levels(x, begin=1, end=2)",
       {{"x", nested}},
       {{"a", Seqs("[[1, 2, 3], [4]]")}, {"b", Seqs("[[1], [2, 3], [], [4]]")}}},
      {"slice_in_level",
       R"(a = slice_in_level(x, level=0, begin=1, end=2)
          b = slice_in_level(x, level=1, begin=1, end=3)
          none = slice_in_level(x, level=1, begin=2, end=3))",
       {{"x", nested}},
       {{"a", Nested("[[[], [4]]]")}, {"b", Seqs("[[2, 3], []]")}, {"none", Seqs("[[]]")}}},
      {.name = "sequence_lengths_of_the_top_level",
       .script = "y = sequence_lengths(x, level=0)",
       .feeds = {{"x", nested}},
       .expected = {{"y", Dense("[2, 2]", kInt64)}},
       .sequences = true,
       .per_sequence = {"y"}},
      {"sequence_lengths",
       "y = sequence_lengths(x)",
       {{"x", nested}},
       {{"y", Dense("[1, 2, 0, 1]", kInt64)}}},
  };
}

Cases CopyCases() {
  return {
      {.name = "sequence_expand_rows",
       .script = "e = sequence_expand(x, by); y = lod_reset(e, by)",
       .feeds = {{"x", Dense("[[1, 2], [3, 4]]")}, {"by", Seqs("[[0, 0], [0]]", kInt64)}},
       .expected = {{"y", Seqs("[[[1, 2], [1, 2]], [[3, 4]]]")}},
       .sequences = true,
       .per_sequence = {"x"}},
      {"sequence_expand_rows_by_an_upper_level",
       "y = sequence_expand(x, by, ref_level=0)",
       {{"x", Column("[1, 2]")}, {"by", Nested("[[[0], [0, 0]], []]", kInt64)}},
       {{"y", Column("[1, 1]")}}},
      {"sequence_expand_sequences",
       "y = sequence_expand(x, by)",
       {{"x", Seqs("[[[1, 2], [3, 4]], [], [[5, 6]], [[7, 8]]]")},
        {"by", Seqs("[[0, 0], [0, 0], [], [0]]", kInt64)}},
       {{"y", Seqs("[[[1, 2], [3, 4]], [[1, 2], [3, 4]], [], [], [[7, 8]]]")}}},
      {.name = "sequence_expand_as",
       .script = "y = sequence_expand_as(x, like)",
       .feeds = {{"x", Dense("[[1, 2], [3, 4]]")}, {"like", Seqs("[[0], [0, 0]]", kInt64)}},
       .expected = {{"y", Seqs("[[[1, 2]], [[3, 4], [3, 4]]]")}},
       .sequences = true,
       .per_sequence = {"x"}},
      {.name = "sequence_reverse",
       .script = "y = sequence_reverse(x); j = sequence_reverse(i)",
       .feeds = {{"x", Seqs("[[[1, 2], [3, 4], [5, 6]], [[7, 8]]]")},
                 {"i", Nested("[[[1, 2], [3]], [[4, 5]]]", kInt64)}},
       .expected = {{"y", Seqs("[[[5, 6], [3, 4], [1, 2]], [[7, 8]]]")},
                    {"j", Nested("[[[2, 1], [3]], [[5, 4]]]", kInt64)}},
       .sequences = true},
      {.name = "sequence_slice",
       .script = "y = sequence_slice(x, from, count)",
       .feeds = {{"x", Seqs("[[1, 2, 3], [4, 5], [6]]")},
                 {"from", Column("[1, 0, 1]", kInt64)},
                 {"count", Column("[2, 1, 0]", kInt64)}},
       .expected = {{"y", Seqs("[[2, 3], [4], []]")}},
       .sequences = true,
       .per_sequence = {"from", "count"}},
      {.name = "sequence_scatter",
       .script = "y = sequence_scatter(x, ids, updates)",
       .feeds = {{"x", Dense("[[1, 1, 1], [2, 2, 2]]")},
                 {"ids", Seqs("[[2, 0, 2], [1]]", kInt64)},
                 {"updates", Seqs("[[10, 20, 30], [40]]")}},
       .expected = {{"y", Dense("[[21, 1, 41], [2, 42, 2]]")}},
       .sequences = true,
       .per_sequence = {"x", "y"}},
      {.name = "sequence_erase",
       .script = "y = sequence_erase(x, tokens=[5, 2]); z = sequence_erase(deep, tokens=[2])",
       .feeds = {{"x", Seqs("[[1, 2, 5, 3], [2]]", kInt64)},
                 {"deep", Nested("[[[2], [1, 2]], [[3]]]", kInt32)}},
       .expected = {{"y", Seqs("[[1, 3], []]", kInt64)},
                    {"z", Nested("[[[], [1]], [[3]]]", kInt32)}},
       .sequences = true},
      {.name = "sequence_enumerate",
       .script = "y = sequence_enumerate(x, win_size=2, pad_value=9)",
       .feeds = {{"x", Seqs("[[1, 2, 3], [4]]", kInt64)}},
       .expected = {{"y", Seqs("[[[1, 2], [2, 3], [3, 9]], [[4, 9]]]", kInt64)}},
       .sequences = true},
  };
}

Cases PaddingCases() {
  const LoDTensor x = Seqs("[[[1, 2]], [[3, 4], [5, 6]]]");
  return {
      {.name = "sequence_pad",
       .script = R"(zero = fill_constant(shape=[1], dtype=REAL)
                    y, n = sequence_pad(x, zero, padded_length=3))",
       .feeds = {{"x", x}},
       .expected = {{"y", Dense("[[[1, 2], [0, 0], [0, 0]], [[3, 4], [5, 6], [0, 0]]]")},
                    {"n", Dense("[1, 2]", kInt64)}},
       .sequences = true,
       .per_sequence = {"y", "n"}},
      {"sequences_to_other_layouts",
       R"(a = sequence_to_layout(x, x, flat); b = sequence_to_layout(x, x, wide, layout=batch_major)
          c = sequence_to_layout(x, x, tall, layout=time_major)
          d = sequence_to_layout(x, x, flat, layout=interleaved))",
       {{"x", Seqs("[[1, 2, 3], [4, 5], [6], []]")},
        {"flat", Column("[0, 0, 0, 0, 0, 0]", kInt32)},
        {"wide", As(kInt32, Dense("[[0, 0, 0], [0, 0, 0], [0, 0, 0], [0, 0, 0]]"))},
        {"tall", As(kInt32, Dense("[[0, 0, 0, 0], [0, 0, 0, 0], [0, 0, 0, 0], [0, 0, 0, 0]]"))}},
       {{"a", Column("[1, 2, 3, 4, 5, 6]")},
        {"b", Shaped({4, 3, 1}, "[1, 2, 3, 4, 5, 0, 6, 0, 0, 0, 0, 0]")},
        {"c", Shaped({4, 4, 1}, "[1, 4, 6, 0, 2, 5, 0, 0, 3, 0, 0, 0, 0, 0, 0, 0]")},
        {"d", Column("[1, 4, 6, 2, 5, 3]")}}},
      {.name = "sequences_to_a_layout_and_back",
       .script = R"(zero = fill_constant(shape=[1], dtype=REAL); like, n = sequence_pad(x, zero)
                    padded = sequence_to_layout(x, x, like, layout=batch_major)
                    y = sequence_from_layout(padded, x, layout=batch_major))",
       .feeds = {{"x", x}},
       .expected = {{"y", x}},
       .sequences = true},
      {"sequences_from_other_layouts",
       R"(a = sequence_from_layout(wide, like, layout=batch_major)
          b = sequence_from_layout(tall, like, layout=time_major)
          c = sequence_from_layout(steps, like, layout=interleaved))",
       {{"like", As(kInt32, Seqs("[[0, 0], [0]]"))},
        {"wide", Shaped({2, 3, 1}, "[1, 2, 9, 3, 9, 9]")},
        {"tall", Shaped({2, 2, 1}, "[1, 3, 2, 9]")},
        {"steps", Column("[1, 3, 2]")}},
       {{"a", Seqs("[[1, 2], [3]]")}, {"b", Seqs("[[1, 2], [3]]")}, {"c", Seqs("[[1, 2], [3]]")}}},
      {"sequence_pad_with_a_row",
       "y = sequence_pad(x, row)",
       {{"x", As(kInt32, x)}, {"row", Dense("[8, 9]", kInt32)}},
       {{"y", Dense("[[[1, 2], [8, 9]], [[3, 4], [5, 6]]]", kInt32)}}},
      {.name = "sequence_pad_and_back",
       .script = R"(one = fill_constant(shape=[1], dtype=REAL, value=1)
                    padded, n = sequence_pad(x, one); y = sequence_unpad(padded, n))",
       .feeds = {{"x", x}},
       .expected = {{"y", x}},
       .sequences = true},
      {"sequence_unpad_a_matrix",
       "y = sequence_unpad(x, n)",
       {{"x", Dense("[[1, 2, 3], [4, 5, 6], [7, 8, 9]]")}, {"n", Column("[2, 0, 3]", kInt64)}},
       {{"y", Seqs("[[1, 2], [], [7, 8, 9]]")}}},
      {.name = "sequence_mask_of_a_batch",
       .script = "n = sequence_lengths(x); y = sequence_mask(n, maxlen=3, out_dtype=0)",
       .feeds = {{"x", x}},
       .expected = {{"y", Dense("[[1, 0, 0], [1, 1, 0]]", kBool)}},
       .sequences = true,
       .per_sequence = {"y"}},
      {.name = "sequence_mask",
       .script = R"(a = sequence_mask(n, out_dtype=REAL); b = sequence_mask(n, one, maxlen=5)
                    c = sequence_mask(real, out_dtype=2))",
       .feeds = {{"n", Column("[2, 0]", kInt64)},
                 {"one", Dense("[1]", kInt32)},
                 {"real", Dense("[1, 2]")}},
       .expected = {{"a", Dense("[[[1, 1]], [[0, 0]]]")},
                    {"b", Dense("[[[1]], [[0]]]", kInt64)},
                    {"c", Dense("[[1, 0], [1, 1]]", kInt32)}},
       .gradients = false},
  };
}

// The values with PaddingData are Fluid's, and those of attention NumPy's.
Cases MixingCases() {
  const Batch attention = {
      {"q", Seqs("[[[1, 0], [0, 2]], [[1, 1], [2, 0], [0, 1]], [[3, 3]], []]")},
      {"k", Seqs("[[[1, 1], [0, -1], [2, 0]], [[0, 1], [1, 0]], [], [[1, 2]]]")},
      {"v", Seqs("[[[1, 2], [3, 4], [5, 7]], [[1, 0], [-1, 2]], [], [[3, 4]]]")}};
  return {
      {.name = "sequence_softmax",
       .script = "y = sequence_softmax(x)",
       .feeds = {{"x", Nested("[[[1], [2, 3]], [[0, 1, 2]]]")}},
       .expected = {{"y",
                     Nested("[[[1], [0.268941, 0.731059]], [[0.090031, 0.244728, 0.665241]]]")}},
       .sequences = true},
      {.name = "sequence_conv",
       .script = "y = sequence_conv(x, w, contextLength=2, contextStart=-1)",
       .feeds = {{"x", Seqs("[[[1, 2], [3, 4]], [[5, 6]]]")},
                 {"w", Dense("[[1, 0], [0, 2], [1, 1], [0, -1]]")}},
       .expected = {{"y", Seqs("[[[1, -1], [4, 3]], [[5, -1]]]")}},
       .sequences = true},
      {.name = "sequence_conv_with_trained_padding",
       .script =
           "y = sequence_conv(x, w, p, contextLength=4, contextStart=-2, paddingTrainable=true)",
       .feeds = {{"x", Seqs("[[1], [2, 3, 4]]")},
                 {"w", Column("[1, 0.1, 0.01, 0.001]")},
                 {"p", Column("[7, 8, 9]")}},
       .expected = {{"y", Seqs("[[7.819], [7.823, 8.234, 2.349]]")}},
       .sequences = true},
      {.name = "sequence_conv_that_looks_ahead",
       .script =
           "y = sequence_conv(x, w, p, contextLength=2, contextStart=1, paddingTrainable=true)",
       .feeds = {{"x", Seqs("[[1], [2, 3, 4]]")},
                 {"w", Column("[10, 1]")},
                 {"p", Column("[7, 8]")}},
       .expected = {{"y", Seqs("[[78], [34, 47, 78]]")}},
       .sequences = true},
      {.name = "sequence_conv1d",
       .script = R"(causal = sequence_conv1d(x, w, paddings=[2, 0], dilation=2)
                    strided = sequence_conv1d(x, w, paddings=[0, 1], stride=2)
                    valid = sequence_conv1d(x, w))",
       .feeds = {{"x", Seqs("[[[1, 2]], [[1, 0], [2, 1], [3, 5]]]")},
                 {"w", Dense("[[[1], [0.1]], [[2], [-1]]]")}},
       .expected = {{"causal", Seqs("[[0], [2, 3, 2]]")},
                    {"strided", Seqs("[[1.2], [4, 3.5]]")},
                    {"valid", Seqs("[[], [4, 3.1]]")}},
       .sequences = true},
      {.name = "sequence_conv1d_in_groups",
       .script = R"(depthwise = sequence_conv1d(x, w, groups=2, paddings=[1, 0])
                    twice = sequence_conv1d(x, u, groups=2, paddings=[1, 1], stride=2))",
       .feeds = {{"x", Seqs("[[[1, 2]], [[1, 0], [2, 1], [3, 5]]]")},
                 {"w", Dense("[[[1, 0.1]], [[2, -1]]]")},
                 {"u", Dense("[[[1, 0, 2, 1]], [[2, -1, 0, 3]]]")}},
       .expected = {{"depthwise", Seqs("[[[2, -2]], [[2, 0], [5, -1], [8, -4.9]]]")},
                    {"twice", Seqs("[[[2, -1, 0, 6]], [[2, -1, 0, 0], [8, -3, 2, 16]]]")}},
       .sequences = true},
      {.name = "row_conv",
       .script = "y = row_conv(x, w)",
       .feeds = {{"x", Seqs("[[[1, 2], [3, 4], [5, 6]], [[7, 8]]]")},
                 {"w", Dense("[[1, 2], [10, -1]]")}},
       .expected = {{"y", Seqs("[[[31, 0], [53, 2], [5, 12]], [[7, 16]]]")}},
       .sequences = true},
      {"row_conv_of_a_dense_batch",
       "y = row_conv(x, w)",
       {{"x", Dense("[[[1], [2]], [[3], [4]]]")}, {"w", Column("[1, 10]")}},
       {{"y", Dense("[[[21], [2]], [[43], [4]]]")}}},
      {.name = "sequence_attention",
       .script = "y = sequence_attention(q, k, v)",
       .feeds = attention,
       .expected = {{"y", Seqs(R"([[[3.58396, 5.159935], [1.837552, 3.024245]],
           [[0, 1], [-0.608859, 1.608859], [0.339523, 0.660477]], [[0, 0]], []])")}},
       .sequences = true,
       // Its time is the product of two unrelated lengths. numerics_test.cc makes one of them long.
       .exempt = {.alignment = {"sequence_attention"}, .long_sums = {"sequence_attention"}}},
      {.name = "sequence_attention_in_a_window",
       .script = "y = sequence_attention(q, k, v, causal=true, window=1)",
       .feeds = attention,
       .expected = {{"y", Seqs("[[[3, 4], [5, 7]], [[0, 0], [1, 0], [-1, 2]], [[0, 0]], []]")}},
       .sequences = true},
      // The weights are as 2 : 4 and 1 : 2, since the keys are all alike.
      {"sequence_attention_with_a_position_bias",
       "y = sequence_attention(q, k, v, bias)",
       {{"q", Seqs("[[[1], [2]]]")},
        {"k", Seqs("[[[3], [3]]]")},
        {"v", Seqs("[[[3], [6]]]")},
        {"bias", Dense("[[0, 0.693147181, 1.386294361]]")}},
       {{"y", Seqs("[[[5], [5]]]")}}},
      {.name = "sequence_attention_causal_with_heads",
       .script = "y = sequence_attention(q, k, v, num_heads=2, causal=true, scale=0.5)",
       .feeds = attention,
       .expected = {{"y", Seqs(R"([[[1.755081, 3], [3, 3.403704]],
           [[0, 0], [1, 0], [0, 0.755081]], [[0, 0]], []])")}},
       .sequences = true},
  };
}

LODFLOW_CASES(ViewCases);
LODFLOW_CASES(CopyCases);
LODFLOW_CASES(PaddingCases);
LODFLOW_CASES(MixingCases);

}  // namespace
}  // namespace lodflow::test
