#pragma once

#include <string>

namespace lodflow {

/// Loads a shared library for good, which runs its registrations. A name with no '/' is looked for
/// beside liblodflow.so, and then where the system looks for libraries.
void LoadLibrary(const std::string& name);

/// The name, without its folder, of the shared library that holds `code`; empty for the program.
std::string LibraryOf(const void* code);

}  // namespace lodflow
