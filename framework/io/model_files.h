// Which files of a folder make up a model.
#pragma once

#include <optional>
#include <set>

#include "framework/io/files.h"
#include "framework/lod_tensor.h"
#include "framework/program.h"

namespace lodflow {

inline constexpr std::string_view kModelFile = "__model__";
inline constexpr std::string_view kParamsFile = "__params__";
/// In a folder with both `__model__` and a .pdmodel, it names the one that was saved last.
inline constexpr std::string_view kLatestFile = "__latest__";

/// Whether `file` has a name that a save gives its program.
bool IsSavedProgram(const Path& file);

/// The program that `folder` stands for, if it has any. Throws if that is ambiguous.
std::optional<Path> ProgramIn(const Path& folder);

/// The name of a parameter's own file. Throws if it can have none.
Path FileOf(const std::string& parameter);
bool CanHaveFile(const std::string& parameter);

/// The name of the combined file that belongs to `program_file`, if there is one.
std::optional<Path> CombinedFileBeside(const Path& program_file);

/// `program_file`, and each path at which its parameters would be looked for.
std::set<Path> FilesOfModel(const ProgramDesc& program, const Path& program_file);

/// Throws if writing to `file` would damage a saved model, a binary program or a checkpoint.
void CheckIsNoPartOfAModel(const Path& file);

/// Warns of the parameters that `stored`, which was read from `path`, lacks. Returns their names.
Names WarnOfUnset(const ProgramDesc& program, const Batch& stored, const Path& path);

/// Throws if `stored`, which was read beside the saved program, lacks a parameter among `wanted`
/// that a save would have written.
void CheckNoFileIsMissing(const ProgramDesc& saved, const Batch& stored, const ProgramDesc& wanted);

}  // namespace lodflow
