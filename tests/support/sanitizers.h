// A sanitizer makes the tests ten times slower. So under one they do less of the same, unless
// LODFLOW_LARGE_TESTS is set.
#pragma once

namespace lodflow::test {

/// A test of many trials makes one in this many.
int TrialStride();

}  // namespace lodflow::test
