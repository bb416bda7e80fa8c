#include "tests/cases/case.h"

namespace lodflow::test {
namespace {

Case Pool(const std::string& type, std::string_view expected) {
  return {.name = "sequence_pool_" + type,
          .script = Format("y = sequence_pool(x, pooltype={}, pad_value=9)", type),
          .feeds = {{"x", Seqs("[[[-4, 1], [-1, 0], [-7, 2]], [[2, 5], [6, 3]]]")}},
          .expected = {{"y", Dense(expected)}},
          .sequences = true,
          .per_sequence = {"y"},
          .pad = 9};
}

Case Moves(DataType dtype) {
  const auto seqs = [&](std::string_view lists) { return Seqs(lists, dtype); };
  return {.name = Format("sequences_of_{}", dtype),
          .script = R"(j = sequence_concat([x x]); last = sequence_pool(j, pooltype=LAST)
                       table = lod_rank_table(j); steps = lod_tensor_to_array(j, table)
                       back = array_to_lod_tensor(steps, table); wide = concat([back back], axis=1)
                       [y rest] = split(wide, axis=1, num=2); i = cast(y, out_dtype=2))",
          .feeds = {{"x", seqs("[[1], [0, 1, 0]]")}},
          .expected = {{"y", seqs("[[1, 1], [0, 1, 0, 0, 1, 0]]")},
                       {"last", Column("[1, 0]", dtype)},
                       {"i", Seqs("[[1, 1], [0, 1, 0, 0, 1, 0]]", kInt32)}},
          .sequences = true,
          .per_sequence = {"last"}};
}

Cases SequenceCases() {
  Cases cases = {
      Pool("SUM", "[[-12, 3], [8, 8]]"),
      Pool("AVERAGE", "[[-4, 1], [4, 4]]"),
      Pool("SQRT", "[[-6.928203, 1.732051], [5.656854, 5.656854]]"),
      Pool("MAX", "[[-1, 2], [6, 5]]"),
      Pool("FIRST", "[[-4, 1], [2, 5]]"),
      Pool("LAST", "[[-7, 2], [6, 3]]"),
      {.name = "sequence_pool_keeps_upper_levels",
       .script = "y = sequence_pool(x, pooltype=SUM)",
       .feeds = {{"x", Nested("[[[1], [], [2, 3]], [[4]]]")}},
       .expected = {{"y", Seqs("[[1, 0, 5], [4]]")}},
       .sequences = true},
      {.name = "sequence_concat",
       .script = "y = sequence_concat([a b c a])",
       .feeds = {{"a", Seqs("[[[1, 2]], [], [[3, 4]]]")},
                 {"b", Seqs("[[], [[5, 6], [7, 8]], []]")},
                 {"c", Seqs("[[[9, 0]], [], []]")}},
       .expected = {{"y", Seqs("[[[1, 2], [9, 0], [1, 2]], [[5, 6], [7, 8]], [[3, 4], [3, 4]]]")}},
       .sequences = true,
       // It joins whole sequences, of any lengths.
       .exempt = {.alignment = {"sequence_concat"}}},
      {.name = "sequence_concat_nested",
       .script = "y = sequence_concat([a b])",
       .feeds = {{"a", Nested("[[[1], []], [[4]]]")}, {"b", Nested("[[], [[7], [8, 9]]]")}},
       .expected = {{"y", Nested("[[[1], []], [[4], [7], [8, 9]]]")}},
       .sequences = true},
      {.name = "lod_survives_a_plain_operator",
       .script =
           "j = sequence_concat([x x]); n = probe_negate(j); y = sequence_pool(n, pooltype=SUM)",
       .feeds = {{"x", Seqs("[[1, 2], [3]]")}},
       .expected = {{"n", Seqs("[[-1, -2, -1, -2], [-3, -3]]")}, {"y", Column("[-6, -6]")}},
       .sequences = true,
       .per_sequence = {"y"}},
      {"a_kernel_reads_offsets_through_a_raw_pointer",
       "a = probe_offsets(x); b = probe_offsets(x, level=1)",
       {{"x", Nested("[[[1], [], [2, 3]], [[4]]]")}},
       {{"a", Dense("[0, 3, 4]", kInt64)}, {"b", Dense("[0, 1, 1, 3, 4]", kInt64)}}},
  };
  for (int type = 0; type < kNumDataTypes; ++type)
    cases.push_back(Moves(static_cast<DataType>(type)));
  return cases;
}
LODFLOW_CASES(SequenceCases);

}  // namespace
}  // namespace lodflow::test
