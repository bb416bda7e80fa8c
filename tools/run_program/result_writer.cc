#include "tools/run_program/result_writer.h"

#include <cerrno>
#include <cstring>
#include <iostream>

#include "framework/io/json.h"
#include "framework/io/writing.h"

namespace lodflow {

ResultWriter::ResultWriter(std::string path, Names names, bool append)
    : path_(std::move(path)), names_(std::move(names)), append_(append) {
  if (!HasExtension(path_, ".npz")) return;
  LODFLOW_CHECK(!names_.empty(), "there is nothing for {}; use --fetch", path_);
  CheckCanBeReplaced(path_);
  npz_.emplace(names_);
}

void ResultWriter::Add(std::span<const LoDTensor> results) {
  npz_ ? npz_->Add(results) : Print(ToJson(names_, results));
}

void ResultWriter::AddChunk(const std::string& key, bool closed,
                            std::span<const LoDTensor> results) {
  Print(Format("{{\"key\": {}, {}{}", key, closed ? "\"close\": true, " : "",
               ToJson(names_, results).substr(1)));
}

void ResultWriter::AddError(const std::string& message, const std::string& key) {
  Print(Format("{{{}\"error\": {}}}", key.empty() ? "" : Format("\"key\": {}, ", key),
               ToJson(message)));
}

// With no batches, earlier results must not pass for this run's.
void ResultWriter::Finish() { npz_ ? npz_->Write(path_) : void(Lines()); }

std::ostream& ResultWriter::Lines() {
  if (path_.empty()) return std::cout;
  if (!file_.is_open()) {
    CreateFolders(FolderOf(path_));
    file_.open(path_, append_ ? std::ios::app : std::ios::trunc);
  }
  LODFLOW_CHECK(file_.is_open(), "cannot write {}: {}", path_, std::strerror(errno));
  return file_;
}

void ResultWriter::Print(const std::string& line) {
  LODFLOW_CHECK((Lines() << line << '\n').flush(), "cannot write the results: {}",
                std::strerror(errno));
}

}  // namespace lodflow
