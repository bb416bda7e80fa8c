#pragma once

#include <cstdint>

#include "tests/support/plain_path.h"

namespace lodflow::test {

/// A dynamic RNN whose step, form, batches and fetches all follow from `seed`. Most steps have only
/// operators that a cell can hold.
LoopProgram RandomLoop(uint64_t seed);

}  // namespace lodflow::test
