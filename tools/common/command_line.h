// What every lodflow command does the same way.
#pragma once

#include <functional>
#include <new>
#include <string_view>

#include "framework/program.h"
#include "platform/support/limits.h"

namespace lodflow {

/// Parses the flags, answers --help with `usage` and the flags that `source_file` defines, and
/// calls `run` with the other arguments. An exception becomes one message and the exit status 1.
int RunCommand(int argc, char** argv, std::string_view usage, std::string_view source_file,
               const std::function<int(const Names& arguments)>& run);

/// As Within, and a lack of memory becomes an Error too.
template <class Work>
decltype(auto) WithinMemory(std::string_view where, const Work& work) {
  return Within(where, [&] {
    try {
      return work();
    } catch (const std::bad_alloc&) {
      Fail("out of memory{}", UlimitHint());
    }
  });
}

/// Whether a flag was given.
bool WasGiven(const char* flag);

/// The items of "a,b", without spaces around them.
Names SplitList(std::string_view list);

}  // namespace lodflow
