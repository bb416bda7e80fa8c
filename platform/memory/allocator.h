#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>

#include "platform/memory/buffer.h"
#include "platform/place.h"

namespace lodflow {

/// A caching allocator for any place, by two-level segregated fit (TLSF). It takes large chunks
/// from the system, cuts requests from them and joins free neighbours again, all in constant time,
/// so that a batch of any shape can reuse the memory of a larger one. It is thread-safe, and must
/// outlive its Buffers.
///
/// With LODFLOW_EXACT_ALLOCATION set in the environment, every request goes to the system at its
/// exact size, which lets memory checkers see overruns.
class Allocator {
 public:
  /// Where chunks come from. `allocate` returns null if there is no memory.
  struct System {
    Place place;
    int64_t alignment;
    std::function<void*(int64_t bytes)> allocate;
    std::function<void(void*)> free;
  };
  struct Stats {
    int64_t live_bytes = 0;
    int64_t reserved_bytes = 0;
    int64_t system_allocations = 0;
  };

  static System HostMemory();

  explicit Allocator(System system);
  ~Allocator();

  Buffer Allocate(int64_t bytes);
  Stats stats() const;

  /// For an allocator that serves one run after another. When it has to grow, it keeps the chunks
  /// that the present run has used, since the next is likely to need them too. Any other chunk that
  /// is free has proved too small, and goes back to the system.
  void BeginRun();
  /// While there is an `upstream`, it gets every request. Only the one user of an allocator may set
  /// it.
  void Delegate(const std::function<Buffer(int64_t bytes)>* upstream) { upstream_ = upstream; }
  /// Gives all free chunks back to the system.
  void Trim();

 private:
  friend class Buffer;
  static constexpr int kSizeClasses = 384;

  void Free(Extent* extent);
  Extent* TakeFree(int first_class);
  Extent* Grow(int64_t size);
  void ReleaseFreeChunks(bool keep_those_of_this_run = false);
  void List(Extent* extent);
  void Unlist(Extent* extent);
  void Absorb(Extent* lower, Extent* upper);
  Extent* NewRecord();
  void Recycle(Extent* record);

  const System system_;
  const int unit_bits_;
  const bool exact_;
  const std::function<Buffer(int64_t bytes)>* upstream_ = nullptr;

  mutable Mutex mutex_;
  std::atomic<int64_t> run_ = 0;
  std::array<Extent*, kSizeClasses> free_lists_ = {};    // Free extents, by size.
  std::array<uint64_t, kSizeClasses / 64> filled_ = {};  // One bit for each list that has any.
  std::deque<Extent> records_;
  Extent* spare_records_ = nullptr;
  int64_t records_left_ = 0;  // Beyond those that the live extents and chunks could need.
  Stats stats_;
};

/// The allocator of host memory that belongs to no call.
Allocator& HostAllocator();

}  // namespace lodflow
