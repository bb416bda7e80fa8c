// With one rank. distributed_test.cc has several.
#include "tests/cases/case.h"

namespace lodflow::test {
namespace {

Cases CollectiveCases() {
  const LoDTensor x = Seqs("[[1, 2], [3]]");
  Cases cases;
  for (const std::string type : {"all_reduce", "all_gather", "broadcast"}) {
    cases.push_back({.name = type,
                     .script = Format("y = {}(x)", type),
                     .feeds = {{"x", x}},
                     .expected = {{"y", x}},
                     .sequences = true});
  }
  return cases;
}
LODFLOW_CASES(CollectiveCases);

}  // namespace
}  // namespace lodflow::test
