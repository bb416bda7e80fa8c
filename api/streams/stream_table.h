#pragma once

#include <condition_variable>
#include <thread>
#include <unordered_map>

#include "api/streams/stream_model.h"

namespace lodflow {

/// The open streams, by key. Its memory is pooled, so streams come and go without the system.
class StreamTable {
  using Key = std::basic_string<char, std::char_traits<char>, Pooled<char>>;
  struct Stream {
    StreamState state;
    std::thread::id claimed_by;
    int fork_depth = 0;
    bool is_new = true;
  };
  struct Hash {
    using is_transparent = void;
    size_t operator()(std::string_view key) const { return std::hash<std::string_view>()(key); }
  };
  using Entry = std::pair<const Key, Stream>;

 public:
  /// What the holder of a claim will do.
  struct Purpose {
    bool may_open = false;
    /// It replaces their states, and so may take them from a thread that a fork has left behind.
    bool overwrites = false;
  };

  /// Some streams, which no other thread touches while this lives. Those that it has opened go
  /// again with it, unless they are kept.
  class Claim {
   public:
    /// Waits until no other thread has any of them.
    Claim(StreamTable& table, Streams::Keys keys, Purpose purpose);
    Claim(const Claim&) = delete;
    Claim& operator=(const Claim&) = delete;
    ~Claim();

    std::span<StreamState* const> states() const { return states_; }
    void Keep() { outcome_ = Outcome::kKept; }
    void Close() { outcome_ = Outcome::kClosed; }

   private:
    enum class Outcome : uint8_t { kUnchanged, kKept, kClosed };

    bool TryToTake(Streams::Keys keys, Purpose purpose);
    void Release();

    StreamTable& table_;
    PooledVector<Entry*> entries_;
    PooledVector<StreamState*> states_;
    Outcome outcome_ = Outcome::kUnchanged;
  };

  StreamTable(int64_t limit, int64_t slots) : limit_(limit), slots_(slots) {}

  Names Keys() const;
  int64_t size() const;
  bool Contains(std::string_view key) const;

 private:
  const int64_t limit_;
  const int64_t slots_;
  mutable Mutex mutex_;
  std::condition_variable_any released_;
  std::unordered_map<Key, Stream, Hash, std::equal_to<>, Pooled<Entry>> streams_;
};

}  // namespace lodflow
