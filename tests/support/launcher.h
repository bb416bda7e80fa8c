// Tests that start real ranks, on this machine.
#pragma once

#include <string>
#include <vector>

#include "tests/support/environment.h"

namespace lodflow::test {

#define SKIP_WITHOUT_MPI()                                                   \
  if (!exists(::lodflow::test::BuildFolder() / "lib" / "liblodflow_mpi.so")) \
  GTEST_SKIP() << "lodflow was built without MPI"

/// Runs a command of the build's bin/ under mpirun. It is a failure if that takes too long.
Outcome Mpirun(int ranks, const std::string& name, const std::vector<std::string>& arguments,
               std::string_view input = "");

/// Whether mpirun has started this process.
bool IsRank();

/// Runs the current test again under mpirun, where LaunchNote gives `note`.
Outcome LaunchThisTest(int ranks, const std::string& note = "");
std::string LaunchNote();

/// Runs the current test again on each number of ranks, and returns false. There it returns true.
bool OnRanks(const std::vector<int>& counts);

}  // namespace lodflow::test
