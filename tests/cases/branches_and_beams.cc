#include "tests/cases/case.h"

namespace lodflow::test {
namespace {

// What Fluid's IfElse emits. A branch with no rows is skipped, and its result stays unset.
Case IfElse(const std::string& name, const LoDTensor& x, std::string_view mask,
            const LoDTensor& y) {
  return {"if_else_" + name,
          R"(yes, no = split_lod_tensor(x, mask)
             first = conditional_block(mask, yes) { a = elementwise_mul(yes, yes) }
             second = conditional_block(mask, no) { b = scale(no, scale=-1) }
             y = merge_lod_tensor(mask, mask, a, b))",
          {{"x", x}, {"mask", Column(mask, kBool)}},
          {{"y", y}}};
}

Cases BranchCases() {
  const LoDTensor nested = Nested("[[[1], [2, 3]], [[4]]]");
  return {
      IfElse("on_rows", Column("[1, 2, 3]"), "[0, 1, 0]", Column("[-1, 4, -3]")),
      IfElse("all_true", Column("[1, 2]"), "[1, 1]", Column("[1, 4]")),
      IfElse("all_false", Column("[1, 2]"), "[0, 0]", Column("[-1, -2]")),
      IfElse("on_sequences", Seqs("[[1, 2], [], [3], [4]]"), "[1, 0, 0, 1]",
             Seqs("[[1, 4], [], [-3], [16]]")),
      {.name = "split_and_merge_lod_tensor",
       .script = R"(yes, no = split_lod_tensor(x, mask); twice = sum([yes yes])
                    y = merge_lod_tensor_infer(x, mask, twice, no))",
       .feeds = {{"x", nested}, {"mask", Column("[0, 1]", kBool)}},
       .expected = {{"y", Nested("[[[1], [2, 3]], [[8]]]")}},
       .sequences = true,
       .per_sequence = {"mask"}},
      {"split_and_merge_a_lower_level",
       "yes, no = split_lod_tensor(x, mask, level=1); y = merge_lod_tensor(x, mask, yes, no, "
       "level=1)",
       {{"x", nested}, {"mask", Column("[1, 0, 1]", kBool)}},
       {{"yes", Seqs("[[1], [4]]")}, {"no", Seqs("[[2, 3]]")}, {"y", nested}}},
  };
}

// Fluid's choices among equal scores.
Case Ties(int beam_size, std::string_view selected) {
  return {Format("beam_search_ties_with_a_beam_of_{}", beam_size),
          Format("y, s = beam_search(last, before, ids, scores, level=0, beam_size={}, end_id=0)",
                 beam_size),
          {{"last", Column("[4, 4]", kInt64)},
           {"before", Column("[0, 0]")},
           {"ids", Dense("[[1, 2, 3, 4], [5, 6, 7, 8]]", kInt64)},
           {"scores", Seqs("[[[-1, -1, -1, -1], [-1, -1, -1, -1]]]")}},
          {{"y", Nested(selected, kInt64)}}};
}

Cases BeamCases() {
  return {
      {.name = "beam_search",
       .script =
           "y, s, parents = beam_search(last, before, ids, scores, level=0, beam_size=2, end_id=0)",
       .feeds = {{"last", Column("[4, 0, 0]", kInt64)},
                 {"before", Column("[-1, -1.5, -2]")},
                 {"ids", Dense("[[7, 8], [1, 2], [3, 4]]", kInt64)},
                 {"scores", Nested("[[[[-1.8, -1.2]], [[0, 0]]], [[[0, 0]]]]")}},
       .expected = {{"y", Nested("[[[8], [0]], [[]]]", kInt64)},
                    {"s", Nested("[[[-1.2], [-1.5]], [[]]]")},
                    {"parents", Dense("[0, 1]", kInt32)}},
       .gradients = false},
      {.name = "beam_search_over_probabilities",
       .script = "y, s = beam_search(last, before, _, p, level=0, beam_size=2, end_id=0, "
                 "is_accumulated=false)",
       .feeds = {{"last", Seqs("[[4, 4], [4]]", kInt64)},
                 {"before", Seqs("[[-1, -1.5], [-2]]")},
                 {"p", Seqs("[[[0.1, 0.2, 0.7], [0.05, 0.9, 0.05]], [[0.5, 0.3, 0.2]]]")}},
       .expected = {{"y", Nested("[[[2], [1]], [[0, 1]]]", kInt64)},
                    {"s", Nested("[[[-1.356675], [-1.605360]], [[-2.693147, -3.203973]]]")}},
       .sequences = true,
       .gradients = false,
       // The LoD of the prefixes is that of the step before, where their sources were grouped.
       .exempt = {.alignment = {"beam_search"}}},
      Ties(1, "[[[], [8]]]"),
      Ties(3, "[[[], [5, 6, 8]]]"),
      Ties(5, "[[[1], [5, 6, 7, 8]]]"),
      // The second source ends a step early, with a single hypothesis.
      {.name = "beam_search_decode",
       .script = R"(t = fill_constant(shape=[1], dtype=3)
           ids = write_to_array(X=i0, I=t); scores = write_to_array(X=s0, I=t); t = increment(t)
           ids = write_to_array(X=i1, I=t); scores = write_to_array(X=s1, I=t); t = increment(t)
           ids = write_to_array(X=i2, I=t); scores = write_to_array(X=s2, I=t)
           y, s = beam_search_decode(ids, scores, beam_size=2, end_id=0))",
       .feeds = {{"i0", Nested("[[[4, 5]], [[9]]]", kInt64)},
                 {"s0", Nested("[[[-1, -1.1]], [[-3]]]")},
                 {"i1", Nested("[[[6], [0]], [[0]]]", kInt64)},
                 {"s1", Nested("[[[-1.3], [-1.4]], [[-4]]]")},
                 {"i2", Nested("[[[7], [0]], [[]]]", kInt64)},
                 {"s2", Nested("[[[-2], [-1.4]], [[]]]")}},
       .expected = {{"y",
                     FromDoubles({5, 0, 4, 6, 7, 9, 0}, kInt64, {7}, {{0, 2, 3}, {0, 2, 5, 7}})},
                    {"s", FromDoubles({-1.1, -1.4, -1, -1.3, -2, -3, -4}, kFloat64, {7},
                                      {{0, 2, 3}, {0, 2, 5, 7}})}},
       .sequences = true,
       .gradients = false},
  };
}

LODFLOW_CASES(BranchCases);
LODFLOW_CASES(BeamCases);

}  // namespace
}  // namespace lodflow::test
