// The operators of tests/cases/, each taken out of its program with the values that it gets there.
#pragma once

#include "tests/cases/case.h"

namespace lodflow::test {

struct OperatorSample {
  /// A program of the operator alone, whose inputs are declared like `inputs`.
  ProgramDesc Program(const Batch& inputs) const;

  /// The case and the operator, for messages.
  std::string name;
  /// Each of its arguments has a name of its own.
  OpDesc op;
  /// Reals are float64.
  Batch feeds;
};

/// Those that compute tensors from tensors, outside any loop and without random numbers.
const std::vector<OperatorSample>& OperatorSamples();

/// Whether a case has this operator in that list of its exemptions.
bool IsExempt(const OperatorSample& sample, Names Case::Exemptions::*question);

}  // namespace lodflow::test
