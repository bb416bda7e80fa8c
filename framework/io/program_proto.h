// Programs to and from their protobuf messages. A complete program comes back byte for byte.
#pragma once

#include <memory>

#include "framework/program.h"

namespace lodflow {

ProgramDesc FromProto(const std::shared_ptr<const proto::ProgramDesc>& message);
void ToProto(const ProgramDesc& program, proto::ProgramDesc& message);

}  // namespace lodflow
