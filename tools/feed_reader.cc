#include "tools/feed_reader.h"

#include <cerrno>
#include <cstring>
#include <iostream>

#include "framework/io/files.h"
#include "platform/error.h"

namespace lodflow {

FeedReader::FeedReader(std::string path, bool several_passes) : path_(std::move(path)) {
  const Path file(path_);
  LODFLOW_CHECK(!HasExtension(file, ".npz"),
                "{}: .npz feeds are not supported; use .json or .jsonl", path_);
  all_kept_ = path_.empty() || HasExtension(file, ".json");
  if (all_kept_) {
    kept_.push_back({path_.empty() ? "{}" : ReadFile(file), path_});
    return;
  }
  keep_ = several_passes && (path_ == "-" || !is_regular_file(file));
  if (path_ == "-") return;
  LODFLOW_CHECK(!is_directory(file), "cannot read {}: it is a folder", path_);
  file_.open(file, std::ios::binary);
  LODFLOW_CHECK(file_.is_open(), "cannot read {}: {}", path_, std::strerror(errno));
}

void FeedReader::StartPass() {
  next_kept_ = 0;
  if (all_kept_ || line_ == 0) return;
  line_ = 0;
  file_.clear();
  file_.seekg(0);
}

std::optional<FeedReader::Text> FeedReader::Next() {
  if (all_kept_)
    return next_kept_ < kept_.size() ? std::optional(kept_[next_kept_++]) : std::nullopt;
  std::optional<Text> text = NextLine();
  if (keep_ && text) kept_.push_back(*text);
  all_kept_ = keep_ && !text;
  return text;
}

std::optional<FeedReader::Text> FeedReader::NextLine() {
  std::istream& in = path_ == "-" ? std::cin : file_;
  const std::string name = path_ == "-" ? "standard input" : path_;
  for (std::string line; std::getline(in, line);) {
    ++line_;
    std::string_view text = WithoutByteOrderMark(line);
    text = text.substr(0, text.find_last_not_of(" \t\r") + 1);
    if (text.empty()) continue;
    LODFLOW_CHECK(line_ > 1 || (text != "{" && text != "["),
                  "{} is read as JSON Lines, with one whole batch on each line; a single batch of "
                  "several lines goes in a .json file",
                  name);
    return Text{std::move(line), Format("{}, line {}", name, line_)};
  }
  LODFLOW_CHECK(!in.bad(), "cannot read {}: {}", name, std::strerror(errno));
  return std::nullopt;
}

}  // namespace lodflow
