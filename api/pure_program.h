// Programs as pure functions, for a framework that holds the parameters and chains gradients
// itself.
#pragma once

#include <string>
#include <string_view>

#include "framework/program.h"

namespace lodflow {

/// The forward part of a verified program, with its parameters turned into inputs. Throws if two
/// runs on equal feeds could differ.
ProgramDesc PureProgram(ProgramDesc program);

/// The input through which AppendPullback takes the gradient of `fetch`.
std::string CotangentName(std::string_view fetch);

/// Appends Σ fetch × cotangent over the floating fetches, and returns its name. Its gradients are
/// the vector-Jacobian products.
std::string AppendPullback(ProgramDesc& program);

}  // namespace lodflow
