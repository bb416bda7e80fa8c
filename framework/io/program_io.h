// Programs in protobuf's binary and text forms.
#pragma once

#include <string>
#include <string_view>

#include "framework/io/files.h"
#include "framework/program.h"

namespace lodflow {

ProgramDesc ParseProgram(std::string_view bytes);
ProgramDesc ParseProgramText(std::string_view text);
std::string SerializeProgram(const ProgramDesc& program);
std::string ProgramText(const ProgramDesc& program);

/// A file whose name ends in .pbtxt is text, and any other is binary.
ProgramDesc ReadProgram(const Path& path);

void WriteProgram(const ProgramDesc& program, const Path& path);

}  // namespace lodflow
