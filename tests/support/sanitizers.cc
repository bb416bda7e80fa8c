#include "tests/support/sanitizers.h"

#include <fnmatch.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <string>

// Weak, so each is null unless its sanitizer is linked in.
// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" [[gnu::weak]] void __asan_init();
extern "C" [[gnu::weak]] void __tsan_init();

// Protobuf loses the message that it is parsing when a test makes an allocation fail.
extern "C" const char* __lsan_default_suppressions() { return "leak:google::protobuf::"; }
// NOLINTEND(bugprone-reserved-identifier)

namespace lodflow::test {
namespace {

bool IsAbridged() {
  return (__asan_init != nullptr || __tsan_init != nullptr) &&
         std::getenv("LODFLOW_LARGE_TESTS") == nullptr;
}

// Other tests run the same code at smaller sizes, or fewer times.
constexpr const char* kLargeTests[] = {
    "Loops.ThatNestDeeply*",
    "Memory.*Million*",
    "Memory.IsFlat*",
    "OperatorTableCoverage.EveryOperatorHasACase",
    "PublishedCellTest.*_by_[2-9][0-9][0-9]_*",
    "PublishedCellTest.*_1400_by_*",
    "RandomSteps.*",
    "RandomStepsOnCpu.*/[1-9]",
    "SequenceKernel.Attention/*",
};

class LargeTestSkipper : public testing::EmptyTestEventListener {
  void OnTestStart(const testing::TestInfo& test) override {
    const std::string name = std::string(test.test_suite_name()) + '.' + test.name();
    for (const char* pattern : kLargeTests) {
      if (IsAbridged() && fnmatch(pattern, name.c_str(), 0) == 0) {
        GTEST_SKIP() << "it is too long under a sanitizer; set LODFLOW_LARGE_TESTS";
      }
    }
  }
};

[[maybe_unused]] const bool listening = [] {
  testing::UnitTest::GetInstance()->listeners().Append(new LargeTestSkipper);
  return true;
}();

}  // namespace

int TrialStride() { return IsAbridged() ? 11 : 1; }

}  // namespace lodflow::test
