// A model on disk: a program and its parameters, in one of Fluid's layouts.
#pragma once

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

/// Those of `program`'s parameters that are stored beside the file `program_file`.
Batch ReadParametersBeside(const ProgramDesc& program, const Path& program_file);

/// Those of `program`'s parameters that are stored in a folder, in a combined file, or beside a
/// .pdmodel. If a program is stored there too, it may have other parameters as well.
Batch ReadParameters(const ProgramDesc& program, const Path& path);

/// No file is replaced until all are written. Only kSeparate can leave parameters out.
void WriteModel(const ProgramDesc& program, const Batch& parameters, const Path& path,
                Layout layout);

}  // namespace lodflow
