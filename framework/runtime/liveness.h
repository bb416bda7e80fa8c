#pragma once

#include "framework/runtime/plan.h"

namespace lodflow {

/// Works out what each point of a plan still needs. Removes the instructions that lead to no fetch
/// and write no persistable variable, and fills in what each instruction releases, what each block
/// saves for its gradient, and which variables are `read`.
void ApplyLiveness(Plan& plan, bool drop_unread_outputs);

}  // namespace lodflow
