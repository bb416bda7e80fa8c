// A model on disk: a program and its parameters, in one of Fluid's layouts.
#pragma once

#include <functional>

#include "framework/io/files.h"
#include "framework/lod_tensor.h"
#include "framework/program.h"

namespace lodflow {

enum class Layout {
  kSeparate,  ///< DIR/__model__, and DIR/<name> for each parameter.
  kCombined,  ///< DIR/__model__ and DIR/__params__.
  kPdmodel,   ///< NAME.pdmodel and NAME.pdiparams; the path names the first.
};

/// The layout that `path` asks for by its extension, or by the model that is already there.
Layout LayoutFor(const Path& path);

/// The program's file, given that file or a model's folder.
Path FindProgram(const Path& path);

/// Calls `read`, which reads `program_file` and the parameters beside it, and calls it again if a
/// save has replaced them meanwhile. It writes nothing, and keeps no save waiting.
void ReadOneSave(const Path& program_file, const std::function<void()>& read);

/// Those of `program`'s parameters that are stored beside the file `program_file`.
Batch ReadParametersBeside(const ProgramDesc& program, const Path& program_file);

/// Those of `program`'s parameters that are stored in a folder, in a combined file, or beside a
/// .pdmodel. If a program is stored there too, it may have other parameters as well, and it is an
/// error if it lacks the file of one that both need.
Batch ReadParameters(const ProgramDesc& program, const Path& path);

/// Replaces the model at `path` in one step, removes the rest of it, and overwrites no other file.
/// The parameters may be on any place, and only kSeparate can leave some out. A path that ends in
/// .pdmodel always has that layout.
void WriteModel(const ProgramDesc& program, const Batch& parameters, const Path& path,
                Layout layout);
/// Throws if WriteModel would refuse `path`, or cannot write there.
void CheckModelCanBeWritten(const ProgramDesc& program, const Path& path, Layout layout);

}  // namespace lodflow
