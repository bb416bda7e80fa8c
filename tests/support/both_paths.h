// What the tests of a pass ask of its result.
#pragma once

#include <cstdlib>

#include "api/model.h"
#include "tests/support/allocations.h"
#include "tests/support/environment.h"
#include "tests/support/tensors.h"

namespace lodflow::test {

/// With and without `optimize`, `y` is the same, and so are the gradients of its sum for `wanted`.
inline void ExpectBothPathsAgree(const ProgramDesc& program, const Batch& feeds,
                                 const Names& wanted, Place place, double tolerance) {
  Names fetches = {"y"};
  for (const std::string& name : wanted) fetches.push_back(GradientName(name));
  const Model plain(program, {.place = place, .optimize = false});
  const Model fast(program, {.place = place});
  const Batch expected = plain.Differentiate("y", fetches)(feeds);
  EXPECT_TENSOR(fast.Run({"y"})(feeds)["y"], expected.at("y"), tolerance);
  for (const auto& [name, actual] : fast.Differentiate("y", fetches)(feeds)) {
    EXPECT_TENSOR(actual, expected.at(name), tolerance) << name;
  }
}

/// For the CPU, since the libraries of CUDA may allocate.
inline void ExpectWarmRunAllocatesNothing(const Function& function, const Batch& feeds) {
  if (std::getenv("LODFLOW_EXACT_ALLOCATION") != nullptr) GTEST_SKIP() << "nothing is cached";
  constexpr int64_t kPlenty = 1 << 30;
  std::vector<LoDTensor> results;
  for (int run = 0; run < 3; ++run) function.Run(feeds, results);
  allocations.left = kPlenty;
  function.Run(feeds, results);
  EXPECT_EQ(std::exchange(allocations.left, -1), kPlenty);
}

}  // namespace lodflow::test
