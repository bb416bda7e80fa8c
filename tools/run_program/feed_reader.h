#pragma once

#include <fstream>
#include <optional>
#include <string>
#include <vector>

#include "framework/lod_tensor.h"
#include "framework/program.h"

namespace lodflow {

/// The bytes of each batch of a --feed, read as it is needed.
class FeedReader {
 public:
  struct Text {
    Batch Parse(const BlockDesc& block) const;

    std::string bytes;
    /// "feeds.jsonl, line 3"
    std::string where;
    bool is_npz = false;
  };

  /// `path` is a .json or .npz file, a file of JSON Lines, "-" for standard input, or "" for one
  /// empty batch. If there will be several passes, input that cannot be read again is kept in
  /// memory.
  FeedReader(std::string path, bool several_passes);

  /// The next batch of this pass, if any.
  std::optional<Text> Next();
  void StartPass();

 private:
  std::optional<Text> NextLine();

  std::string path_;
  std::ifstream file_;
  int64_t line_ = 0;
  bool keep_ = false;
  bool all_kept_ = false;
  std::vector<Text> kept_;
  size_t next_kept_ = 0;
};

/// Gives every rank the text that rank 0 has, if any.
std::optional<FeedReader::Text> FromRankZero(std::optional<FeedReader::Text> text);

}  // namespace lodflow
