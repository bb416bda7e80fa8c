#include "framework/io/model_files.h"

#include <algorithm>

#include "framework/analysis/blocks.h"
#include "framework/analysis/verify.h"
#include "framework/autodiff/backward.h"
#include "framework/io/file_kinds.h"
#include "framework/io/folder_update.h"
#include "framework/io/model_io.h"
#include "platform/support/home.h"

namespace lodflow {
namespace {

bool LeadsOutside(const std::string& name) {
  const Path path(name);
  return !path.is_relative() || name.find('\0') != std::string::npos ||
         std::ranges::any_of(path, [](const Path& part) { return part == ".."; });
}

// Empty if the folder does not say.
Path SavedLast(const Path& folder) {
  if (!HasCurrent(folder, kLatestFile)) return {};
  const Path name = ByteSource(OpenCurrent(folder, kLatestFile), folder / kLatestFile).TakeRest();
  return name == name.filename() && IsSavedProgram(name) && HasCurrent(folder, name) ? name
                                                                                     : Path();
}

}  // namespace

bool IsSavedProgram(const Path& file) {
  return file.filename() == kModelFile || HasExtension(file, ".pdmodel");
}

std::optional<Path> ProgramIn(const Path& folder) {
  std::set<Path> found = ListCurrent(folder, ".pdmodel");
  if (HasCurrent(folder, kModelFile)) {
    found.emplace(kModelFile);
    if (const Path last = SavedLast(folder); !last.empty()) found = {last};
  }
  LODFLOW_CHECK(found.size() < 2, "{} has several programs; name one of its files {}", folder,
                Join(found));
  return found.empty() ? std::nullopt : std::optional(folder / *found.begin());
}

Path FindProgram(const Path& path) {
  Path folder = ExpandHome(path);
  // Paddle 2 names a model by what its two files have in common.
  Path named = Path(folder) += ".pdmodel";
  if (!exists(folder) && HasCurrent(FolderOf(named), named.filename())) return named;
  if (!is_directory(folder)) return folder;
  if (const std::optional<Path> program = ProgramIn(folder)) return *program;
  if (const auto names = ListCurrent(folder, ".onnx"); names.size() == 1)
    return folder / *names.begin();
  // Paddle 3 keeps NAME.json beside NAME.pdiparams. Reading it will say what it is.
  for (Path name : ListCurrent(folder, ".pdiparams")) {
    if (HasCurrent(folder, name.replace_extension(".json"))) return folder / name;
  }
  Fail("the folder {} has neither {} nor a .pdmodel file, nor just one .onnx file", folder,
       kModelFile);
}

Layout LayoutFor(const Path& path) {
  if (HasExtension(path, ".pdmodel")) return Layout::kPdmodel;
  return HasCurrent(ExpandHome(path), kParamsFile) ? Layout::kCombined : Layout::kSeparate;
}

bool CanHaveFile(const std::string& parameter) {
  const Path name(parameter);
  return !LeadsOutside(parameter) && name.has_filename() && name != "." &&
         name.native() == name.lexically_normal().native() && name != kParamsFile &&
         name != kLatestFile && !IsSavedProgram(name) && !HasExtension(name, ".pdiparams");
}

Path FileOf(const std::string& parameter) {
  LODFLOW_CHECK(!LeadsOutside(parameter),
                "the parameter name '{}' would lead outside the model's folder", parameter);
  LODFLOW_CHECK(CanHaveFile(parameter), "the parameter name '{}' cannot be the name of its file",
                parameter);
  return parameter;
}

// A saved program never takes the parameters of another that was saved in the same folder.
std::optional<Path> CombinedFileBeside(const Path& program_file) {
  const Path folder = FolderOf(program_file);
  Path own = program_file.filename().replace_extension(".pdiparams");
  if (HasExtension(program_file, ".pdmodel") && HasCurrent(folder, kModelFile)) return own;
  const bool taken =
      program_file.filename() == kModelFile && HasCurrent(folder, "__model__.pdmodel");
  if (!taken && HasCurrent(folder, own)) return own;
  return HasCurrent(folder, kParamsFile) ? std::optional<Path>(kParamsFile) : std::nullopt;
}

std::set<Path> FilesOfModel(const ProgramDesc& program, const Path& program_file) {
  const Path folder = FolderOf(program_file);
  std::set<Path> files = {program_file, Path(program_file).replace_extension(".pdiparams"),
                          folder / kParamsFile};
  if (CombinedFileBeside(program_file)) return files;
  for (const VarDesc& var : program.Parameters()) {
    if (CanHaveFile(var.name)) files.insert(folder / var.name);
  }
  return files;
}

void CheckIsNoPartOfAModel(const Path& file) {
  CheckHoldsNoWeights(file);
  const FileKind kind = KindOfFile(file);
  LODFLOW_CHECK(kind != FileKind::kProgram && kind != FileKind::kOnnx &&
                    file.filename() != kParamsFile && file.filename() != kLatestFile,
                "cannot write {}: that would overwrite a part of a model", file);
}

Names WarnOfUnset(const ProgramDesc& program, const Batch& stored, const Path& path) {
  Names unset = program.ParameterNames();
  std::erase_if(unset, [&](const std::string& name) { return stored.contains(name); });
  if (!unset.empty()) Warn(Format("{} did not set the parameters {}", path, Join(unset)));
  return unset;
}

void CheckNoFileIsMissing(const ProgramDesc& saved, const Batch& stored,
                          const ProgramDesc& wanted) {
  Names missing;
  for (const VarDesc& var : saved.Parameters()) {
    const VarDesc* own = wanted.blocks[0].FindVar(var.name);
    if (own != nullptr && own->IsParameter() && !stored.contains(var.name)) {
      missing.push_back(var.name);
    }
  }
  if (missing.empty()) return;
  // A save may leave out what the forward program does not need.
  ProgramDesc forward = saved;
  LinkBlocks(forward);
  if (UnknownOperators(forward).empty()) RemoveBackward(forward);
  const NameSet needed = AccessOfBlock(forward, 0).reads_first;
  std::erase_if(missing, [&](const std::string& name) { return !needed.contains(name); });
  LODFLOW_CHECK(missing.empty(), "the model {} is not whole: it has no file for '{}'", saved.file,
                Join(missing, "', '"));
}

}  // namespace lodflow
