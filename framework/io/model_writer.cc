#include <algorithm>
#include <map>

#include "framework/io/file_kinds.h"
#include "framework/io/folder_update.h"
#include "framework/io/model_files.h"
#include "framework/io/model_io.h"
#include "framework/io/program_io.h"
#include "framework/io/tensor_io.h"
#include "platform/support/home.h"

namespace lodflow {
namespace {

Path ProgramFileFor(const Path& path, Layout layout) {
  LODFLOW_CHECK(!path.empty(), "cannot write a model: the path is empty");
  LODFLOW_CHECK(!HasExtension(path, ".onnx"),
                "cannot save {}: an ONNX file holds no whole program; export it instead", path);
  CheckExtension(path, "a model, which is a folder or NAME.pdmodel,", {".pdmodel"});
  LODFLOW_CHECK(path.filename() != kModelFile,
                "cannot write {}: name the model's folder, not the program in it", path);
  return layout == Layout::kPdmodel ? path : path / kModelFile;
}

bool IsReadOnly(const Path& file) {
  using std::filesystem::perms;
  return (status(file).permissions() & perms::owner_write) == perms::none;
}

// One save of a model, which has the folder to itself.
class Save {
 public:
  Save(const ProgramDesc& program, const Path& path, Layout layout)
      : program_(program),
        layout_(HasExtension(path, ".pdmodel") ? Layout::kPdmodel : layout),
        program_file_(ProgramFileFor(ExpandHome(path), layout_)),
        folder_(FolderOf(program_file_)),
        update_(folder_),
        old_files_(OldParameterFiles()) {
    for (const VarDesc& var : program.Parameters()) {
      files_[layout_ == Layout::kSeparate ? FileOf(var.name) : CombinedFile()].push_back(var.name);
    }
    if (layout_ != Layout::kSeparate) files_.try_emplace(CombinedFile());
    Claim(program_file_.filename());
    for (const auto& [name, parameters] : files_) Claim(name);
  }

  void Write(const Batch& values) {
    for (const auto& file : files_) {
      const Names& parameters = file.second;
      if (layout_ == Layout::kSeparate && !values.contains(parameters[0])) {
        // What is there would be read as its value.
        update_.Remove(file.first);
        continue;
      }
      WriteFile(file.first, [&](const ByteSink& write) {
        for (const std::string& name : parameters) {
          LODFLOW_CHECK(values.contains(name), "the parameter '{}' is not set", name);
          WriteLoDTensor(values.at(name), write);
        }
      });
    }
    for (const Path& name : old_files_) {
      if (files_.contains(name) || (CanHaveFile(name) && !HoldsParameters(name))) continue;
      update_.Remove(name);
    }
    WriteText(program_file_.filename(), SerializeProgram(program_));
    const bool beside_other = layout_ == Layout::kPdmodel
                                  ? HasCurrent(folder_, kModelFile)
                                  : !ListCurrent(folder_, ".pdmodel").empty();
    beside_other ? WriteText(kLatestFile, program_file_.filename()) : update_.Remove(kLatestFile);
    update_.Commit();
  }

 private:
  Path CombinedFile() const {
    return layout_ == Layout::kPdmodel ? program_file_.filename().replace_extension(".pdiparams")
                                       : Path(kParamsFile);
  }

  // Those of the model that is replaced, which its program names. Beside a combined file, such a
  // name may be left from an earlier save, or be the user's.
  std::set<Path> OldParameterFiles() const {
    if (layout_ == Layout::kPdmodel) return {CombinedFile()};
    const std::optional<Path> combined = CombinedFileBeside(program_file_);
    std::set<Path> names = {kParamsFile, combined.value_or(kParamsFile)};
    for (const VarDesc& var : OldParameters()) {
      if (!CanHaveFile(var.name)) continue;
      if (!combined || HoldsParameters(var.name)) names.emplace(var.name);
    }
    return names;
  }

  std::vector<VarDesc> OldParameters() const {
    try {
      if (HasCurrent(folder_, kModelFile)) return ReadProgram(program_file_).Parameters();
    } catch (const Error&) {
      // A damaged model can be replaced, but none of its files is known.
    }
    return {};
  }

  bool HoldsParameters(const Path& name) const {
    return KindOfFile(folder_ / name) == FileKind::kParameters;
  }

  // Throws unless a file of this name can be written, and would replace only what a save wrote.
  void Claim(const Path& name) {
    update_.CheckPlace(name);
    const Path file = folder_ / name;
    const bool is_program = name == program_file_.filename();
    const FileKind kind = KindOfFile(file);
    const bool is_alike = kind == FileKind::kNothing ||
                          kind == (is_program ? FileKind::kProgram : FileKind::kParameters);
    LODFLOW_CHECK(is_alike || is_program || old_files_.contains(name),
                  "cannot write {}: that would overwrite a file that is no part of a saved model; "
                  "move it away, or save elsewhere",
                  file);
    if (!is_symlink(file) || !exists(file) || !is_alike) return;
    const Path target = canonical(file);
    if (IsReadOnly(target) || IsShared(target, name) || !targets_.insert(target).second) return;
    CheckCanBeReplaced(target);
    update_.KeepLink(name);
  }

  // Whether the target of the link `name` is also a file of another model, or another of this one.
  bool IsShared(const Path& target, const Path& name) const {
    if (layout_ == Layout::kPdmodel) {
      const char* twin = name == CombinedFile() ? ".pdmodel" : ".pdiparams";
      const Path theirs = Path(target).replace_extension(twin);
      std::error_code missing;
      return exists(theirs) &&
             !equivalent(theirs, Path(program_file_).replace_extension(twin), missing);
    }
    const Path inside = target.lexically_relative(canonical(folder_));
    if (*inside.begin() != "..") {
      return files_.contains(inside) || old_files_.contains(inside) || !CanHaveFile(inside);
    }
    Path above = target;
    return std::ranges::any_of(name, [&](const Path& /*part*/) {
      above = above.parent_path();
      return exists(above / kModelFile);
    });
  }

  void WriteText(const Path& name, const std::string& text) {
    WriteFile(name, [&](const ByteSink& write) { write(text); });
  }

  // The new files of a private model are private too.
  void WriteFile(const Path& name, const Contents& contents) {
    update_.Write(name, contents, program_file_.filename());
  }

  const ProgramDesc& program_;
  const Layout layout_;
  const Path program_file_;
  const Path folder_;
  FolderUpdate update_;
  const std::set<Path> old_files_;
  // The parameters that each new file holds.
  std::map<Path, Names> files_;
  // What the links that are kept lead to.
  std::set<Path> targets_;
};

}  // namespace

void WriteModel(const ProgramDesc& program, const Batch& parameters, const Path& path,
                Layout layout) {
  Save(program, path, layout).Write(parameters);
}

void CheckModelCanBeWritten(const ProgramDesc& program, const Path& path, Layout layout) {
  const Save unwritten(program, path, layout);
}

}  // namespace lodflow
