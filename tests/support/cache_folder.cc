// Keeps the tests, and the commands that they start, out of the user's cache.
#include <cstdlib>

#include "tests/support/environment.h"

namespace lodflow::test {
namespace {

[[maybe_unused]] const int status = setenv("LODFLOW_CACHE", (BuildFolder() / "cache").c_str(), 1);

}  // namespace
}  // namespace lodflow::test
