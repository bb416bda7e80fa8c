#pragma once

#include <gtest/gtest.h>
#include <hwy/targets.h>

namespace lodflow::test {

/// Runs `test` with each instruction set that this processor has.
template <class Test>
void OnEachSimdTarget(const Test& test) {
  for (const auto target : hwy::SupportedAndGeneratedTargets()) {
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    test();
  }
  hwy::SetSupportedTargetsForTest(0);
}

}  // namespace lodflow::test
