#pragma once

#include <fstream>
#include <optional>
#include <span>
#include <string>

#include "tools/run_program/npz.h"

namespace lodflow {

/// Writes the results of each batch to an --output. An earlier file stays until there is a result.
class ResultWriter {
 public:
  /// `path` is an .npz file, a file of JSON Lines, or "" for standard output. With `append`, lines
  /// go behind those that the file has.
  ResultWriter(std::string path, Names names, bool append);

  void Add(std::span<const LoDTensor> results);
  /// The results of one stream, after its key, which is JSON already.
  void AddChunk(const std::string& key, bool closed, std::span<const LoDTensor> results);
  void AddError(const std::string& message, const std::string& key = "");
  void Finish();

 private:
  std::ostream& Lines();
  void Print(const std::string& line);

  std::string path_;
  Names names_;
  bool append_;
  std::ofstream file_;
  std::optional<NpzWriter> npz_;
};

}  // namespace lodflow
