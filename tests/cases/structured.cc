// CRF, CTC and the metrics of sequences. The values are those of Fluid 1.8.5.
#include "tests/cases/case.h"

namespace lodflow::test {
namespace {

Cases CrfCases() {
  const LoDTensor transition = Dense("[[0.5, 0], [0, 1], [1, -2], [0.5, 0]]");
  const std::string script = R"(loss = linear_chain_crf(x, w, label{0})
      best = crf_decoding(x, w{0}); right = crf_decoding(x, w, label{0}))";
  return {
      {.name = "crf",
       .script = Format(script, ""),
       .feeds = {{"x", Seqs("[[[0, 1], [0, 2], [2, 0]], [[1, 3]]]")},
                 {"w", transition},
                 {"label", Seqs("[[1, 0, 0], [0]]", kInt64)}},
       .expected = {{"loss", Column("[1.728884, 2.578890]")},
                    {"best", Seqs("[[1, 1, 0], [1]]", kInt64)},
                    {"right", Seqs("[[1, 0, 1], [0]]", kInt64)}},
       .sequences = true,
       .per_sequence = {"loss"}},
      {"crf_padded",
       Format(script, ", Length=n"),
       {{"x",
         Dense("[[[0, 1], [0, 2], [2, 0]], [[1, 3], [9, 9], [9, 9]], [[9, 9], [9, 9], [9, 9]]]")},
        {"w", transition},
        {"label", Dense("[[1, 0, 0], [0, -1, 7], [0, 0, 0]]", kInt64)},
        {"n", Column("[3, 1, 0]", kInt64)}},
       {{"loss", Column("[1.728884, 2.578890, 0]")},
        {"best", Dense("[[1, 1, 0], [1, 0, 0], [0, 0, 0]]", kInt64)},
        {"right", Dense("[[1, 0, 1], [0, 0, 0], [0, 0, 0]]", kInt64)}}},
      {"crf_decoding_breaks_ties_towards_the_lowest_tag",
       "best = crf_decoding(x, w)",
       {{"x", Seqs("[[[0, 1, 1], [2, 2, 2], [0, 3, 3]]]")},
        {"w", Dense("[[0, 0, 0], [0, 0, 0], [0, 0, 0], [0, 0, 0], [0, 0, 0]]")}},
       {{"best", Seqs("[[1, 0, 1]]", kInt64)}}},
  };
}

Cases CtcCases() {
  return {
      {.name = "warpctc",
       .script = "loss = warpctc(x, label)",
       .feeds = {{"x", Seqs(R"([[[1, 0, 0], [0, 2, 0], [0, 0, 1]], [[0, 1, 2], [1, 1, 0]],
                                [[1, 0, 0]], [[0, 2, 0], [0, 0, 1]]])")},
                 {"label", Seqs("[[1, 2], [2], [1, 1], []]", kInt32)}},
       .expected = {{"loss", Column("[0.946502, 0.920589, 0, 3.790990]")}},
       .sequences = true,
       .per_sequence = {"loss"},
       // Its time is the product of two lengths, and those of its inputs are unrelated.
       .exempt = {.alignment = {"warpctc"}, .long_sums = {"warpctc"}}},
      {"warpctc_with_the_blank_last",
       "loss = warpctc(x, label, blank=2)",
       {{"x", Seqs("[[[0, 0, 1], [2, 0, 0], [0, 1, 0]]]")}, {"label", Seqs("[[0, 1]]", kInt32)}},
       {{"loss", Column("[0.946502]")}}},
      {"warpctc_padded",
       "loss = warpctc(x, label, steps, n)",
       {{"x", Dense("[[[1, 0, 0], [0, 1, 2]], [[0, 2, 0], [1, 1, 0]], [[0, 0, 1], [5, 5, 5]]]")},
        {"label", Dense("[[1, 2], [2, 0]]", kInt32)},
        {"steps", Dense("[3, 2]", kInt64)},
        {"n", Dense("[2, 1]", kInt64)}},
       {{"loss", Column("[0.946502, 0.920589]")}}},
      {.name = "ctc_align",
       .script = "y = ctc_align(x); z = ctc_align(x, blank=3, merge_repeated=false)",
       .feeds = {{"x", Seqs("[[3, 3, 0, 3, 5, 5], [5], [0, 0]]", kInt64)}},
       .expected = {{"y", Seqs("[[3, 3, 5], [5], []]", kInt64)},
                    {"z", Seqs("[[0, 5, 5], [5], [0, 0]]", kInt64)}},
       .sequences = true},
      {"ctc_align_padded",
       "y, kept = ctc_align(x, n, padding_value=7)",
       {{"x", Dense("[[3, 3, 0, 3], [0, 1, 1, 2]]", kInt64)}, {"n", Column("[4, 3]", kInt64)}},
       {{"y", Dense("[[3, 3, 7, 7], [1, 7, 7, 7]]", kInt64)}, {"kept", Column("[2, 1]", kInt64)}}},
  };
}

Case Chunks(const std::string& name, std::string_view attributes, std::string_view inferred,
            std::string_view labelled, int in_inferred, int in_labelled, int in_both) {
  const auto ratio = [](double part, double whole) {
    return FromDoubles({part / whole}, kFloat32, {1});
  };
  const auto count = [](double value) { return FromDoubles({value}, kInt64, {1}); };
  return {"chunk_eval_" + name,
          Format("p, r, f, i, l, c = chunk_eval(a, b, num_chunk_types=2, {})", attributes),
          {{"a", Seqs(inferred, kInt64)}, {"b", Seqs(labelled, kInt64)}},
          {{"p", ratio(in_both, in_inferred)},
           {"r", ratio(in_both, in_labelled)},
           {"f", ratio(2 * in_both, in_inferred + in_labelled)},
           {"i", count(in_inferred)},
           {"l", count(in_labelled)},
           {"c", count(in_both)}}};
}

Cases SequenceMetricCases() {
  return {
      Chunks("iob", "", "[[0, 1, 4, 2, 3], [], [3, 1, 0]]", "[[0, 1, 4, 2, 3], [], [2, 1, 1]]", 5,
             4, 3),
      Chunks("excluding_a_type", "excluded_chunk_types=[1]", "[[0, 1, 4, 2, 3], [3, 1, 0]]",
             "[[0, 1, 4, 2, 3], [2, 1, 1]]", 3, 2, 1),
      Chunks("ioe", "chunk_scheme=IOE", "[[0, 1, 0, 4, 2], [3, 3, 3]]",
             "[[0, 1, 0, 0, 2], [3, 2, 3]]", 6, 5, 3),
      Chunks("iobes", "chunk_scheme=IOBES", "[[0, 1, 2, 3, 8], [5, 6, 7]]",
             "[[0, 1, 2, 3, 4], [6, 6, 7]]", 4, 6, 3),
      Chunks("plain", "chunk_scheme=plain", "[[0, 0, 1, 2, 1], [1, 0, 0]]",
             "[[0, 0, 1, 1, 1], [1, 0, 2]]", 5, 4, 2),
      {.name = "chunk_eval_without_chunks",
       .script = "p, r, f = chunk_eval(a, a, num_chunk_types=1)",
       .feeds = {{"a", Seqs("[[2, 2], [2]]", kInt64)}},
       .expected = {{"p", Dense("[0]", kFloat32)},
                    {"r", Dense("[0]", kFloat32)},
                    {"f", Dense("[0]", kFloat32)}},
       .sequences = true},
      {"chunk_eval_padded",
       "p, r = chunk_eval(a, b, n, num_chunk_types=1)",
       {{"a", Dense("[[0, 0, 9], [0, 1, 1]]", kInt64)},
        {"b", Dense("[[0, 1, 0], [0, 1, 1]]", kInt64)},
        {"n", Dense("[2, 3]", kInt64)}},
       {{"p", Dense("[0.333333]", kFloat32)}, {"r", Dense("[0.5]", kFloat32)}}},
      // The first pair is "kitten" and "sitting".
      {.name = "edit_distance",
       .script = "y = edit_distance(a, b)",
       .feeds = {{"a", Seqs("[[1, 2, 3, 3, 4, 5], [], [1, 2]]", kInt64)},
                 {"b", Seqs("[[6, 2, 3, 3, 2, 5, 7], [1], []]", kInt64)}},
       .expected = {{"y", Column("[3, 1, 2]", kFloat32)}},
       .sequences = true,
       .per_sequence = {"y"},
       // It compares whole sequences, of any lengths.
       .exempt = {.alignment = {"edit_distance"}}},
      {"edit_distance_padded_and_normalized",
       "y, count = edit_distance(a, b, m, n, normalized=true)",
       {{"a", Dense("[[3, 3, 0, 3], [0, 1, 1, 2]]", kInt64)},
        {"b", Dense("[[3, 1], [0, 1]]", kInt64)},
        {"m", Dense("[4, 3]", kInt64)},
        {"n", Dense("[2, 1]", kInt64)}},
       {{"y", Column("[1.5, 2]", kFloat32)}, {"count", Dense("[2]", kInt64)}}},
  };
}

LODFLOW_CASES(CrfCases);
LODFLOW_CASES(CtcCases);
LODFLOW_CASES(SequenceMetricCases);

}  // namespace
}  // namespace lodflow::test
