#include "tools/run_program/feed_reader.h"

#include <array>
#include <cerrno>
#include <cstring>
#include <iostream>

#include "framework/io/files.h"
#include "framework/io/json.h"
#include "framework/io/reading.h"
#include "platform/distributed/process_group.h"
#include "platform/error.h"
#include "tools/common/command_line.h"
#include "tools/run_program/npz.h"

namespace lodflow {
namespace {

// std::getline would read a line of any length.
bool ReadLine(std::istream& in, std::string& line) {
  line.clear();
  std::array<char, 4096> piece;
  while (!in.getline(piece.data(), piece.size()) && !in.eof() && !in.bad()) {
    line.append(piece.data(), in.gcount());
    CheckFileSize(line.size());
    in.clear();
  }
  line.append(piece.data(), in.gcount() - (in.good() ? 1 : 0));
  CheckFileSize(line.size());
  return in.good() || (!in.bad() && !line.empty());
}

}  // namespace

Batch FeedReader::Text::Parse(const BlockDesc& block) const {
  return is_npz ? ParseNpz(bytes, block) : ParseBatch(bytes, block);
}

FeedReader::FeedReader(std::string path, bool several_passes) : path_(std::move(path)) {
  const Path file(path_);
  const bool is_npz = HasExtension(file, ".npz");
  all_kept_ = path_.empty() || is_npz || HasExtension(file, ".json");
  if (all_kept_) {
    kept_.push_back({path_.empty() ? "{}" : ReadFile(file), path_, is_npz});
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
  for (std::string line;;) {
    const std::string where = Format("{}, line {}", name, ++line_);
    if (!WithinMemory(where, [&] { return ReadLine(in, line); })) break;
    std::string_view text = WithoutByteOrderMark(line);
    text = text.substr(0, text.find_last_not_of(" \t\r") + 1);
    if (text.empty()) continue;
    LODFLOW_CHECK(line_ > 1 || (text != "{" && text != "["),
                  "{} is read as JSON Lines, with one whole batch on each line; a single batch of "
                  "several lines goes in a .json file",
                  name);
    return Text{std::move(line), where};
  }
  LODFLOW_CHECK(!in.bad(), "cannot read {}: {}", name, std::strerror(errno));
  return std::nullopt;
}

std::optional<FeedReader::Text> FromRankZero(std::optional<FeedReader::Text> text) {
  ProcessGroup& ranks = ProcessGroup::Get();
  ranks.InLockstep(ProcessGroup::Task::kRead, 0, [&] {
    const ProcessGroup::Numbers first =
        ranks.Exchange(ProcessGroup::Numbers{text.has_value(), text && text->is_npz})[0];
    if (first[0] == 0) return;
    FeedReader::Text mine = std::move(text).value_or(FeedReader::Text());
    text = {ranks.Broadcast(std::move(mine.bytes)), ranks.Broadcast(mine.where), first[1] != 0};
  });
  return text;
}

}  // namespace lodflow
