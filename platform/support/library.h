#pragma once

#include <string>

namespace lodflow {

/// Loads a shared library for good, which runs its registrations. A name with no '/' is looked for
/// beside liblodflow.so, and then where the system looks for libraries.
void LoadLibrary(const std::string& name);

}  // namespace lodflow
