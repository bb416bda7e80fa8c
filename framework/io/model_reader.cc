#include <sys/stat.h>

#include <array>

#include "framework/analysis/inference.h"
#include "framework/io/file_kinds.h"
#include "framework/io/folder_update.h"
#include "framework/io/model_files.h"
#include "framework/io/model_io.h"
#include "framework/io/program_io.h"
#include "framework/io/tensor_io.h"
#include "platform/support/home.h"

namespace lodflow {
namespace {

// Which save the files beside a program come from. Every save writes a new program file, and while
// the old one is open, the new one cannot get its inode.
class Version {
 public:
  explicit Version(const Path& program_file) {
    const Path folder = FolderOf(program_file);
    const Path named = HasExtension(program_file, ".pdmodel")
                           ? program_file.filename()
                           : program_file.filename().replace_extension(".pdmodel");
    const std::array names = {Path(kModelFile), named};
    for (size_t i = 0; i < names.size(); ++i) {
      if (HasCurrent(folder, names[i])) programs_[i] = OpenCurrent(folder, names[i]);
      struct stat status = {};
      if (programs_[i] != nullptr) fstat(fileno(programs_[i].get()), &status);
      // NFS does hand on the inode of a file that is open on another machine.
      identities_[i] = {static_cast<int64_t>(status.st_ino), status.st_mtim.tv_sec,
                        status.st_mtim.tv_nsec};
    }
  }

  bool operator==(const Version& other) const { return identities_ == other.identities_; }

 private:
  std::array<File, 2> programs_;
  std::array<std::array<int64_t, 3>, 2> identities_ = {};
};

// Reads the streams of a file, which holds exactly these variables in this order.
void ReadStreams(const Path& folder, const Path& name, const std::vector<VarDesc>& vars,
                 Batch& values) {
  ByteSource source(OpenCurrent(folder, name), folder / name);
  Within((folder / name).string(), [&] {
    CheckKind(source.head(), FileKind::kParameters);
    for (const VarDesc& var : vars) {
      Within(Format("parameter '{}'", var.name),
             [&] { CheckAgainstDeclaration(values[var.name] = ReadLoDTensor(source), var); });
    }
    LODFLOW_CHECK(source.left() == 0, "{} bytes are left after the last parameter", source.left());
  });
}

// A combined file has no names, so only the program that it was saved with can open it.
Batch ReadFromSavedModel(const ProgramDesc& program, const Path& saved_file) {
  const ProgramDesc saved = ReadProgram(saved_file);
  Batch stored = ReadParametersBeside(saved, saved_file);
  CheckNoFileIsMissing(saved, stored, program);
  Batch values;
  for (const VarDesc& var : program.Parameters()) {
    if (!stored.contains(var.name)) continue;
    Within(Format("{}: parameter '{}'", saved_file, var.name),
           [&] { CheckAgainstDeclaration(stored[var.name], var); });
    values.insert(stored.extract(var.name));
  }
  return values;
}

// The saved program whose parameters `path` stands for, whether or not there is one.
std::optional<Path> SavedProgramOf(const Path& path) {
  if (is_directory(path)) return ProgramIn(path).value_or(path / kModelFile);
  if (IsSavedProgram(path)) return path;
  if (path.filename() == kParamsFile) return Path(path).replace_filename(kModelFile);
  if (HasExtension(path, ".pdiparams")) return Path(path).replace_extension(".pdmodel");
  return std::nullopt;
}

}  // namespace

void ReadOneSave(const Path& program_file, const std::function<void()>& read) {
  constexpr int kMaxTries = 1000;
  for (int tries = 0; tries < kMaxTries; ++tries) {
    const Version before(program_file);
    try {
      read();
    } catch (const Error&) {
      if (Version(program_file) == before) throw;
      continue;
    }
    if (Version(program_file) == before) return;
  }
  Fail("cannot read {}: it is saved again faster than it can be read", program_file);
}

Batch ReadParametersBeside(const ProgramDesc& program, const Path& program_file) {
  const Path folder = FolderOf(program_file);
  const std::vector<VarDesc> vars = program.Parameters();
  Batch values;
  if (const std::optional<Path> combined = CombinedFileBeside(program_file)) {
    if (!vars.empty() && HasCurrent(folder, *combined))
      ReadStreams(folder, *combined, vars, values);
    return values;
  }
  for (const VarDesc& var : vars) {
    if (HasCurrent(folder, FileOf(var.name))) ReadStreams(folder, var.name, {var}, values);
  }
  return values;
}

Batch ReadParameters(const ProgramDesc& program, const Path& path) {
  const Path source = ExpandHome(path);
  LODFLOW_CHECK(exists(source) || HasCurrent(FolderOf(source), source.filename()),
                "cannot read parameters: there is no {}", source);
  const std::optional<Path> saved = SavedProgramOf(source);
  Batch values;
  ReadOneSave(saved.value_or(source), [&] {
    values.clear();
    if (saved && HasCurrent(FolderOf(*saved), saved->filename())) {
      values = ReadFromSavedModel(program, *saved);
    } else if (is_directory(source)) {
      values = ReadParametersBeside(program, *saved);
    } else {
      ReadStreams(FolderOf(source), source.filename(), program.Parameters(), values);
    }
  });
  // run_program keeps its checkpoint under this name.
  LODFLOW_CHECK(!values.empty() || KindOfFile(source / "checkpoint") != FileKind::kCheckpoint,
                "{} holds a checkpoint, not parameters; open it with --checkpoint", source);
  return values;
}

}  // namespace lodflow
