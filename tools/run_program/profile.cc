#include "tools/run_program/profile.h"

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "framework/io/json.h"

namespace lodflow {
namespace {

// A browser cannot open much more.
constexpr int64_t kMaxEvents = 1'000'000;
constexpr size_t kShown = 10;
constexpr std::string_view kEnd = "\n]}\n";

}  // namespace

Profile::Profile(std::string path) : path_(std::move(path)), trace_(path_) {
  LODFLOW_CHECK(trace_ << R"({"traceEvents": [)", "cannot write {}: {}", path_,
                std::strerror(errno));
}

// The trace of a run that has failed is still worth opening.
Profile::~Profile() {
  if (trace_.is_open()) trace_ << kEnd;
}

void Profile::Add(std::span<const OperatorTime> times) {
  for (const auto& [op, start, end] : times) {
    const std::string where = op->Where();
    // The time of a loop is that of the operators in it.
    if (!op->SubBlock()) {
      totals_[where].time += end - start;
      ++totals_[where].calls;
    }
    if (++events_ > kMaxEvents) continue;
    trace_ << (events_ > 1 ? ",\n" : "\n")
           << Format(R"({{"name": {}, "ph": "X", "ts": {:.3f}, "dur": {:.3f}, "pid": 0, "tid": 0, )"
                     R"("args": {{"where": {}, "writes": {}}}}})",
                     ToJson(op->type), Microseconds(start - start_).count(),
                     Microseconds(end - start).count(), ToJson(where), ToJson(Join(op->Writes())));
  }
  LODFLOW_CHECK(trace_.flush(), "cannot write {}: {}", path_, std::strerror(errno));
}

std::string Profile::Finish() {
  trace_ << kEnd;
  trace_.close();
  LODFLOW_CHECK(trace_, "cannot write {}: {}", path_, std::strerror(errno));

  std::vector<std::pair<std::string, Total>> ranked(totals_.begin(), totals_.end());
  std::ranges::stable_sort(ranked, std::greater(), [](const auto& row) { return row.second.time; });
  Microseconds all{};
  for (const auto& [where, total] : ranked) all += total.time;
  ranked.resize(std::min(ranked.size(), kShown));

  std::string table = Format("{:>6} {:>10} {:>8}  operator\n", "share", "ms", "calls");
  for (const auto& [where, total] : ranked) {
    table += Format("{:5.1f}% {:10.3f} {:8}  {}\n", 100 * (total.time / all),
                    total.time.count() / 1000, total.calls, where);
  }
  if (events_ <= kMaxEvents) return table;
  return table + Format("The trace has the first {} of {} events.\n", kMaxEvents, events_);
}

}  // namespace lodflow
