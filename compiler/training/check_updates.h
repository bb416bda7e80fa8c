// Makes a run fail, and so change nothing, if it would leave a parameter that is not finite:
//
//   w = sgd(Param=w, Grad=g, LearningRate=lr)
//
// becomes
//
//   checked = @check_update(Param=w, Grad=g, LearningRate=lr)
//   w = sgd(Param=w, Grad=g, LearningRate=checked)
//
// An optimizer is any operator with those three inputs that may write in place. Other state that is
// written back, such as running statistics, is checked once all else has run.
#pragma once

#include "framework/program.h"

namespace lodflow {

/// The program must have unique names.
void CheckUpdates(ProgramDesc& program);

}  // namespace lodflow
