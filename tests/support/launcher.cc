#include "tests/support/launcher.h"

#include <cstdlib>

#include "tests/support/scoped_setting.h"

namespace lodflow::test {

Outcome Mpirun(int ranks, const std::string& name, const std::vector<std::string>& arguments,
               std::string_view input) {
  // Shared memory and the loopback interface are all that the ranks use. A test that runs in a
  // shard must not be sharded again.
  std::vector<std::string> words = {"OMPI_MCA_pml=ob1",
                                    "OMPI_MCA_btl=self,vader",
                                    "OMPI_MCA_oob_tcp_if_include=lo",
                                    "OMPI_MCA_mpi_yield_when_idle=1",
                                    "NCCL_SOCKET_IFNAME=lo",
                                    "GTEST_TOTAL_SHARDS=1",
                                    "GTEST_SHARD_INDEX=0",
                                    "timeout",
                                    "--kill-after=5",
                                    "90",
                                    "mpirun",
                                    "--allow-run-as-root",
                                    "--oversubscribe",
                                    "--bind-to",
                                    "none",
                                    "-n",
                                    std::to_string(ranks),
                                    BuildFolder() / "bin" / name};
  words.insert(words.end(), arguments.begin(), arguments.end());
  Outcome outcome = Command("/usr/bin/env", words, input);
  EXPECT_TRUE(outcome.status != 124 && outcome.status >= 0) << "timed out:\n" << outcome.err;
  return outcome;
}

bool IsRank() { return std::getenv("LODFLOW_TEST_NOTE") != nullptr; }

Outcome LaunchThisTest(int ranks, const std::string& note) {
  const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
  // compute-sanitizer does not pass an empty variable on.
  const ScopedSetting setting("LODFLOW_TEST_NOTE", ":" + note);
  return Mpirun(
      ranks, "lodflow_tests",
      {"--gtest_color=no", Format("--gtest_filter={}.{}", test.test_suite_name(), test.name())});
}

std::string LaunchNote() { return std::getenv("LODFLOW_TEST_NOTE") + 1; }

bool OnRanks(const std::vector<int>& counts) {
  if (IsRank()) return true;
  for (const int ranks : counts) {
    const Outcome outcome = LaunchThisTest(ranks);
    EXPECT_EQ(outcome.status, 0) << ranks << " ranks:\n" << outcome.out << outcome.err;
    EXPECT_THAT(outcome.out, testing::HasSubstr("[  PASSED  ] 1 test."));
  }
  return false;
}

}  // namespace lodflow::test
