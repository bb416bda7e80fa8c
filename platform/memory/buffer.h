#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <mutex>
#include <utility>

#include "platform/place.h"
#include "platform/support/fork.h"

namespace lodflow {

class Allocator;
struct Extent;

/// A counted reference to memory, which is usually an Allocator's. The last one gives it back.
class Buffer {
 public:
  Buffer() = default;
  Buffer(const Buffer& other);
  Buffer(Buffer&& other) noexcept : extent_(std::exchange(other.extent_, nullptr)) {}
  Buffer& operator=(Buffer other) noexcept {
    std::swap(extent_, other.extent_);
    return *this;
  }
  ~Buffer() {
    if (extent_ != nullptr) Release();
  }

  /// Memory that something else owns, such as another library's array or a mapped file. The last
  /// reference calls `deleter`, if there is one, on whichever thread it ends. If the memory is
  /// `immutable`, nobody may write it, and so the CPU can keep a packed copy of a matrix in it.
  static Buffer External(const void* data, int64_t bytes, Place place,
                         std::function<void()> deleter = {}, bool immutable = false);

  explicit operator bool() const { return extent_ != nullptr; }
  bool operator==(const Buffer&) const = default;

  template <class T = std::byte>
  T* data() const;
  int64_t size() const;
  Place place() const;
  int use_count() const;
  bool is_external() const;
  bool is_immutable() const;

  /// Identifies a rearrangement of some of the memory, such as a packed weight matrix.
  using DerivedKey = std::array<int64_t, 4>;
  static constexpr int kDerivedSlots = 2;

  /// The result of `derive()`, which is kept in `slot` until the memory is next written. Nothing,
  /// if the memory is exposed.
  template <class Derive>
  Buffer Derived(int slot, const DerivedKey& key, const Derive& derive) const;

  /// To be called before memory that has been read is written again.
  void Invalidate() const;
  /// To be called when a writable pointer leaves the runtime, which then cannot see writes.
  void Expose() const;

 private:
  friend class Allocator;
  explicit Buffer(Extent* extent) : extent_(extent) {}
  void Release() noexcept;

  Extent* extent_ = nullptr;
};

/// A contiguous range of memory. The record is on the host even if the memory is not.
struct Extent {
  std::byte* data = nullptr;
  int64_t size = 0;
  Place place;
  Allocator* owner = nullptr;  // Null for external memory.
  std::atomic<int> references = 0;
  bool free = false;
  bool immutable = false;
  int64_t freed_in_run = 0;
  std::atomic<bool> exposed = false;
  Extent* below = nullptr;  // Neighbours in memory.
  Extent* above = nullptr;
  Extent* previous = nullptr;  // Neighbours in a free list.
  Extent* next = nullptr;

  std::array<Buffer, Buffer::kDerivedSlots> derived;
  std::array<Buffer::DerivedKey, Buffer::kDerivedSlots> derived_keys = {};
  Mutex derived_mutex;
};

inline Buffer::Buffer(const Buffer& other) : extent_(other.extent_) {
  if (extent_ != nullptr) extent_->references.fetch_add(1, std::memory_order_relaxed);
}

template <class T>
T* Buffer::data() const {
  return reinterpret_cast<T*>(extent_->data);
}
inline int64_t Buffer::size() const { return extent_->size; }
inline Place Buffer::place() const { return extent_->place; }
inline int Buffer::use_count() const { return extent_->references.load(); }
inline bool Buffer::is_external() const { return extent_->owner == nullptr; }
inline bool Buffer::is_immutable() const { return extent_->immutable; }

template <class Derive>
Buffer Buffer::Derived(int slot, const DerivedKey& key, const Derive& derive) const {
  if (extent_->exposed) return {};
  const std::lock_guard lock(extent_->derived_mutex);
  if (!extent_->derived[slot] || extent_->derived_keys[slot] != key) {
    extent_->derived[slot] = derive();
    extent_->derived_keys[slot] = key;
  }
  return extent_->derived[slot];
}

inline void Buffer::Invalidate() const {
  for (Buffer& derived : extent_->derived) derived = {};
}
inline void Buffer::Expose() const { extent_->exposed = !extent_->immutable; }

}  // namespace lodflow
