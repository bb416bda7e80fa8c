// Tests that need a process with settings of its own.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "tests/support/environment.h"

namespace lodflow::test {

using Settings = std::map<std::string, std::string>;

/// As Command, with these variables in the environment.
Outcome CommandWith(const Settings& settings, const std::string& name,
                    const std::vector<std::string>& arguments, std::string_view input = "");

/// "--name=path"
std::string Flag(std::string_view name, const Path& path);

/// A command has printed no result and one message with all of these parts, and exited with 1.
void ExpectFailure(const Outcome& outcome, std::initializer_list<std::string_view> parts);

/// Runs the current test again in a process with these variables, and returns false. In that
/// process it returns true.
bool InProcessWith(const Settings& settings);

}  // namespace lodflow::test
