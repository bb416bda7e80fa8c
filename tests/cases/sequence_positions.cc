// Operators that go by each row's position in its sequence.
#include "tests/cases/case.h"

namespace lodflow::test {
namespace {

Cases PositionCases() {
  return {
      {.name = "sequence_shift",
       .script = R"(a = sequence_shift(x); b = sequence_shift(x, shift=-2, fill_value=9)
                    c = sequence_shift(i, shift=1, fill_value=-1))",
       .feeds = {{"x", Seqs("[[[1, 2], [3, 4], [5, 6]], [[7, 8]]]")},
                 {"i", Seqs("[[1, 2], [3]]", kInt64)}},
       .expected = {{"a", Seqs("[[[0, 0], [1, 2], [3, 4]], [[0, 0]]]")},
                    {"b", Seqs("[[[5, 6], [9, 9], [9, 9]], [[9, 9]]]")},
                    {"c", Seqs("[[-1, 1], [-1]]", kInt64)}},
       .sequences = true},
      {.name = "sequence_positions_that_skip_rows",
       .script = "skip = cast(marks, out_dtype=0); y = sequence_positions(marks, skip)",
       .feeds = {{"marks", Seqs("[[0, 1, 0, 0], [], [1, 0]]", kInt64)}},
       .expected = {{"y", Seqs("[[0, -1, 1, 2], [], [-1, 0]]", kInt64)}},
       .sequences = true},
      {.name = "sequence_positions",
       .script = "y = sequence_positions(x)",
       .feeds = {{"x", Seqs("[[[1, 2], [3, 4], [5, 6]], [[7, 8]]]")}},
       .expected = {{"y", Seqs("[[0, 1, 2], [0]]", kInt64)}},
       .sequences = true},
  };
}
LODFLOW_CASES(PositionCases);

}  // namespace
}  // namespace lodflow::test
