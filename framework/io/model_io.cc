#include "framework/io/model_io.h"

#include <algorithm>

#include "framework/inference.h"
#include "framework/io/folder_update.h"
#include "framework/io/program_io.h"
#include "framework/io/tensor_io.h"

namespace lodflow {
namespace {

constexpr std::string_view kModel = "__model__";
constexpr std::string_view kParams = "__params__";

Path FolderOf(const Path& file) { return file.has_parent_path() ? file.parent_path() : Path("."); }

Path FileOf(const std::string& name) {
  Path relative(name);
  const bool leaves = std::ranges::any_of(relative, [](const Path& part) { return part == ".."; });
  LODFLOW_CHECK(!leaves && relative.is_relative() && name.find('\0') == std::string::npos,
                "the parameter name '{}' would lead outside the model's folder", name);
  LODFLOW_CHECK(relative.has_filename() && name.find("//") == std::string::npos &&
                    relative == relative.lexically_normal() && name != kModel && name != kParams,
                "the parameter name '{}' cannot be the name of its file", name);
  return relative;
}

std::optional<Path> ProgramIn(const Path& folder) {
  if (exists(CurrentFile(folder, kModel))) return folder / kModel;
  std::set<Path> found;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    if (HasExtension(entry.path(), ".pdmodel")) found.insert(entry.path());
  }
  LODFLOW_CHECK(found.size() < 2, "{} has several programs; name one of {}", folder, Join(found));
  return found.empty() ? std::nullopt : std::optional(*found.begin());
}

// Reads the streams of a file, which holds exactly these variables in this order.
void ReadStreams(const Path& file, const std::vector<VarDesc>& vars, Batch& values) {
  const std::string contents = ReadFile(file);
  std::string_view stream = contents;
  for (const VarDesc& var : vars) {
    Within(Format("{}: parameter '{}'", file, var.name),
           [&] { CheckAgainstDeclaration(values[var.name] = ReadLoDTensor(stream), var); });
  }
  LODFLOW_CHECK(stream.empty(), "{}: {} bytes are left after the last parameter", file,
                stream.size());
}

Batch ReadCombined(const ProgramDesc& program, const Path& file) {
  Batch values;
  ReadStreams(file, program.Parameters(), values);
  return values;
}

Batch ReadSeparate(const ProgramDesc& program, const Path& folder) {
  Batch values;
  for (const VarDesc& var : program.Parameters()) {
    const Path file = CurrentFile(folder, FileOf(var.name));
    if (is_regular_file(file)) ReadStreams(file, {var}, values);
  }
  return values;
}

}  // namespace

Layout LayoutFor(const Path& path) {
  if (HasExtension(path, ".pdmodel")) return Layout::kPdmodel;
  return exists(path / kParams) ? Layout::kCombined : Layout::kSeparate;
}

Path FindProgram(const Path& path) {
  if (!is_directory(path)) return path;
  const std::optional<Path> program = ProgramIn(path);
  if (program) return *program;
  // Paddle 3 keeps NAME.json beside NAME.pdiparams. Reading it will say what it is.
  for (const auto& entry : std::filesystem::directory_iterator(path)) {
    Path json = Path(entry).replace_extension(".json");
    if (HasExtension(entry, ".pdiparams") && exists(json)) return json;
  }
  Fail("the folder {} has neither {} nor a .pdmodel file", path, kModel);
}

Batch ReadParametersBeside(const ProgramDesc& program, const Path& program_file) {
  const Path folder = FolderOf(program_file);
  for (const Path& name :
       {program_file.filename().replace_extension(".pdiparams"), Path(kParams)}) {
    const Path file = CurrentFile(folder, name);
    if (exists(file) && !program.Parameters().empty()) return ReadCombined(program, file);
  }
  return ReadSeparate(program, folder);
}

Batch ReadParameters(const ProgramDesc& program, const Path& path) {
  LODFLOW_CHECK(exists(path), "cannot read parameters: there is no {}", path);
  std::optional<Path> stored_program;
  if (is_directory(path)) {
    stored_program = ProgramIn(path);
    if (!stored_program) return ReadParametersBeside(program, path / kModel);
  } else if (HasExtension(path, ".pdmodel") || path.filename() == kModel) {
    stored_program = path;
  } else {
    return ReadCombined(program, CurrentFile(path.parent_path(), path.filename()));
  }

  // A combined file has no names, so only the program that it was saved with can open it.
  Batch stored = ReadParametersBeside(ReadProgram(*stored_program), *stored_program);
  Batch values;
  for (const VarDesc& var : program.Parameters()) {
    if (!stored.contains(var.name)) continue;
    Within(Format("{}: parameter '{}'", path, var.name),
           [&] { CheckAgainstDeclaration(stored[var.name], var); });
    values.insert(stored.extract(var.name));
  }
  return values;
}

void WriteModel(const ProgramDesc& program, const Batch& parameters, const Path& path,
                Layout layout) {
  const bool named = layout == Layout::kPdmodel;
  FolderUpdate files(named ? FolderOf(path) : path);
  std::string stream;
  for (const VarDesc& var : program.Parameters()) {
    const auto value = parameters.find(var.name);
    if (value == parameters.end()) {
      LODFLOW_CHECK(layout == Layout::kSeparate, "the parameter '{}' is not set", var.name);
      continue;
    }
    WriteLoDTensor(value->second, stream);
    if (layout == Layout::kSeparate) files.Write(FileOf(var.name), std::exchange(stream, {}));
  }
  if (named) files.Write(path.filename().replace_extension(".pdiparams"), stream);
  if (layout == Layout::kCombined) files.Write(kParams, stream);
  // The combined file of the model that is replaced would hide the new parameters.
  if (layout == Layout::kSeparate) files.Remove(kParams);
  files.Write(named ? path.filename() : kModel, SerializeProgram(program));
  files.Commit();
}

}  // namespace lodflow
