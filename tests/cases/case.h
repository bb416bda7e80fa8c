// The table that drives every operator test. operator_test.cc says what is checked of a case, and
// operator_questions_test.cc and stated_properties_test.cc what is asked of each operator in it.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "tests/support/script.h"
#include "tests/support/tensors.h"

namespace lodflow::test {

struct Case {
  std::string name;
  /// See Script.
  std::string script;
  /// The case runs as written, and again with its float64 tensors as float32.
  Batch feeds;
  Batch expected;

  /// For a program over sequences: it is also run with empty ones added. A tensor with a LoD gets
  /// an empty sequence, and each of `per_sequence` a row of `pad`. Others stay as they are.
  bool sequences = false;
  Names per_sequence;
  double pad = 0;

  /// False if the program is not differentiable, or not at these values.
  bool gradients = true;
  double tolerance = 1e-5;

  /// Operators that are spared a question, in every case. A comment says why.
  struct Exemptions {
    /// A NaN in an input need not show in the results that depend on it.
    Names nan;
    /// It takes inputs whose sequences do not line up.
    Names alignment;
    /// It is not run on long inputs.
    Names long_sums;
  } exempt;
};
using Cases = std::vector<Case>;

using Family = Cases (*)();
inline std::vector<Family>& Families() {
  static std::vector<Family> families;
  return families;
}

inline const Cases& AllCases() {
  static const Cases all = [] {
    Cases cases;
    for (const Family family : Families()) std::ranges::move(family(), std::back_inserter(cases));
    return cases;
  }();
  return all;
}

#define LODFLOW_CASES(family) const bool k##family##Added = (Families().push_back(family), true)

}  // namespace lodflow::test
