// Trials that work, from the other tests. These read files, from the root of the checkout.
#pragma once

#include <vector>

#include "tests/fuzz/trial.h"
#include "tests/support/dice.h"

namespace lodflow::test {

/// One for each of tests/cases.
std::vector<Trial> CaseTrials();
Trial AnyCase(Dice& dice);
Trial AnyLoop(Dice& dice);

/// The folders of tests/fluid/fixtures.
std::vector<Path> Fixtures();
Trial FixtureTrial(const Path& folder);

}  // namespace lodflow::test
