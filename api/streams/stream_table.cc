#include "api/streams/stream_table.h"

#include <algorithm>

namespace lodflow {

StreamTable::Claim::Claim(StreamTable& table, Streams::Keys keys, Purpose purpose) : table_(table) {
  entries_.reserve(keys.size());
  states_.reserve(keys.size());
  std::unique_lock lock(table.mutex_);
  try {
    while (!TryToTake(keys, purpose)) {
      Release();
      table.released_.wait(lock);
    }
  } catch (...) {
    Release();
    throw;
  }
}

StreamTable::Claim::~Claim() {
  const std::lock_guard lock(table_.mutex_);
  Release();
  table_.released_.notify_all();
}

bool StreamTable::Claim::TryToTake(Streams::Keys keys, Purpose purpose) {
  const std::thread::id self = std::this_thread::get_id();
  for (const std::string_view key : keys) {
    auto found = table_.streams_.find(key);
    if (found == table_.streams_.end()) {
      LODFLOW_CHECK(purpose.may_open, "there is no open stream '{}'", key);
      LODFLOW_CHECK(std::ssize(table_.streams_) < table_.limit_,
                    "cannot open the stream '{}': max_streams is {}; close those that have ended",
                    key, table_.limit_);
      found = table_.streams_.emplace(Key(key), Stream{StreamState(table_.slots_)}).first;
    }
    Stream& stream = found->second;
    if (stream.claimed_by != std::thread::id() && stream.fork_depth != ForkDepth()) {
      LODFLOW_CHECK(purpose.overwrites,
                    "the stream '{}' was in another thread's call when this process was forked; "
                    "reset or restore it",
                    key);
      // The old state may be half written, so not even its destructor runs.
      std::construct_at(&stream, Stream{.state = StreamState(table_.slots_), .is_new = false});
    }
    if (stream.claimed_by != std::thread::id()) {
      LODFLOW_CHECK(std::ranges::count(entries_, &*found) == 0,
                    "the key '{}' is given twice in one call", key);
      LODFLOW_CHECK(stream.claimed_by != self,
                    "the stream '{}' is in a call that a signal handler has interrupted", key);
      return false;
    }
    stream.claimed_by = self;
    stream.fork_depth = ForkDepth();
    entries_.push_back(&*found);
    states_.push_back(&stream.state);
  }
  return true;
}

void StreamTable::Claim::Release() {
  for (Entry* entry : entries_) {
    Stream& stream = entry->second;
    if (outcome_ == Outcome::kClosed || (stream.is_new && outcome_ == Outcome::kUnchanged)) {
      table_.streams_.erase(table_.streams_.find(entry->first));
    } else {
      stream.claimed_by = {};
      stream.is_new = false;
    }
  }
  entries_.clear();
  states_.clear();
}

Names StreamTable::Keys() const {
  Names keys;
  {
    const std::lock_guard lock(mutex_);
    for (const auto& [key, stream] : streams_) keys.emplace_back(key);
  }
  std::ranges::sort(keys);
  return keys;
}

int64_t StreamTable::size() const {
  const std::lock_guard lock(mutex_);
  return std::ssize(streams_);
}

bool StreamTable::Contains(std::string_view key) const {
  const std::lock_guard lock(mutex_);
  return streams_.contains(key);
}

}  // namespace lodflow
