#include "tests/support/process.h"

#include <algorithm>
#include <cstdlib>

namespace lodflow::test {

Outcome CommandWith(const Settings& settings, const std::string& name,
                    const std::vector<std::string>& arguments, std::string_view input) {
  // Command puts the build's bin/ in front of a name, unless that is absolute.
  std::vector<std::string> words = {"GTEST_TOTAL_SHARDS=1", "GTEST_SHARD_INDEX=0"};
  for (const auto& [variable, value] : settings) words.push_back(Format("{}={}", variable, value));
  words.push_back(BuildFolder() / "bin" / name);
  words.insert(words.end(), arguments.begin(), arguments.end());
  return Command("/usr/bin/env", words, input);
}

std::string Flag(std::string_view name, const Path& path) { return Format("--{}={}", name, path); }

void ExpectFailure(const Outcome& outcome, std::initializer_list<std::string_view> parts) {
  EXPECT_EQ(outcome.status, 1);
  EXPECT_EQ(outcome.out, "");
  EXPECT_EQ(std::ranges::count(outcome.err, '\n'), 1) << outcome.err;
  ExpectMentions(outcome.err, parts);
}

bool InProcessWith(const Settings& settings) {
  const auto is_set = [](const auto& setting) {
    const char* value = std::getenv(setting.first.c_str());
    return value != nullptr && setting.second == value;
  };
  if (std::ranges::all_of(settings, is_set)) return true;
  const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
  const Outcome outcome =
      CommandWith(settings, "lodflow_tests",
                  {Format("--gtest_filter={}.{}", test.test_suite_name(), test.name())});
  constexpr size_t kShown = 2000;
  EXPECT_EQ(outcome.status, 0) << outcome.out
                               << outcome.err.substr(std::max(outcome.err.size(), kShown) - kShown);
  EXPECT_THAT(outcome.out, testing::HasSubstr("[  PASSED  ] 1 test."));
  return false;
}

}  // namespace lodflow::test
