#pragma once

#include "framework/program.h"

namespace lodflow {

/// lodflow reads any kind of number as any other, but Fluid wants each attribute in one type. This
/// gives the operator's attributes in types that Fluid takes, with values that mean the same here.
/// A FLOAT or FLOATS may have more digits than float32 holds.
OpDesc::Attributes InFluidsTypes(const OpDesc& op);

}  // namespace lodflow
