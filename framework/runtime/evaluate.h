// One operator on its own, outside any program. Constant folding is built on this.
#pragma once

#include <memory>
#include <vector>

#include "framework/operator.h"
#include "framework/variable.h"

namespace lodflow {

/// `arguments` has a variable for each of the operator's, of which the inputs are set. This gives
/// the outputs abstract values, as while a program is built.
void InferAlone(const Operator& op, std::vector<Variable>& arguments);

/// Likewise, but it runs the operator, on one thread of the CPU. `op` is an instance of `desc`, and
/// has no sub-block.
void RunAlone(const OpDesc& desc, std::unique_ptr<Operator> op, std::vector<Variable>& arguments);

}  // namespace lodflow
