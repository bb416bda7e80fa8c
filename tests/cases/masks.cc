#include "tests/cases/case.h"

namespace lodflow::test {
namespace {

Cases MaskCases() {
  return {
      {.name = "indicator",
       .script = R"(l = indicator(x, y); le = indicator(x, y, relation=less_equal)
                    e = indicator(x, y, relation=equal))",
       .feeds = {{"x", Dense("[1, 2, 3, NaN, 0, Infinity, -Infinity]")},
                 {"y", Dense("[2, 2, 2, 2, NaN, Infinity, -Infinity]")}},
       .expected = {{"l", Dense("[1, 0, 0, 0, 0, 0, 0]")},
                    {"le", Dense("[1, 1, 0, 0, 0, 1, 1]")},
                    {"e", Dense("[0, 1, 0, 0, 0, 1, 1]")}},
       .gradients = false,
       // A comparison with NaN is false.
       .exempt = {.nan = {"indicator"}}},
      {.name = "apply_mask",
       .script = "z = apply_mask(x, y)",
       .feeds = {{"x", Seqs("[[[1, 2], [3, 4]], [[5, 6]]]")}, {"y", Dense("[1, -1]")}},
       .expected = {{"z", Seqs("[[[1, 0], [3, 0]], [[5, 0]]]")}},
       // Hiding a NaN is its purpose.
       .exempt = {.nan = {"apply_mask"}}},
      {.name = "surrogate_slope",
       .script = "z = surrogate_slope(x, y)",
       .feeds = {{"x", Seqs("[[[1, Infinity]], [[5, 6]]]")}, {"y", Dense("[2, 3]")}},
       .expected = {{"z", Seqs("[[[0, 0]], [[0, 0]]]")}},
       .gradients = false,
       // The result is always 0.
       .exempt = {.nan = {"surrogate_slope"}}},
      // Finite differences find the true slope, which is 0.
      {"surrogate_slope_of_zero",
       "z = surrogate_slope(x, y)",
       {{"x", Dense("[1, 2]")}, {"y", Dense("[0, 0]")}},
       {{"z", Dense("[0, 0]")}}},
  };
}
LODFLOW_CASES(MaskCases);

}  // namespace
}  // namespace lodflow::test
