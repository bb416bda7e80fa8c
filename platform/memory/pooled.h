// Standard containers over the caching host allocator, for bookkeeping that a warm run builds
// without calling the system.
#pragma once

#include <cstddef>
#include <memory>
#include <new>
#include <utility>
#include <vector>

#include "platform/memory/allocator.h"

namespace lodflow {

template <class T>
struct Pooled {
  using value_type = T;

  Pooled() = default;
  template <class U>
  Pooled(const Pooled<U>& /*other*/) {}  // NOLINT(google-explicit-constructor)
  bool operator==(const Pooled&) const = default;

  // The Buffer that owns the memory is stored at its start.
  static constexpr size_t kHeader = alignof(std::max_align_t);

  T* allocate(size_t count) {
    // NOLINTNEXTLINE(bugprone-sizeof-expression): T may be a pointer.
    Buffer buffer = HostAllocator().Allocate(static_cast<int64_t>(kHeader + count * sizeof(T)));
    std::byte* memory = buffer.data();
    new (memory) Buffer(std::move(buffer));
    return reinterpret_cast<T*>(memory + kHeader);
  }

  void deallocate(T* items, size_t /*count*/) {
    auto* header = reinterpret_cast<Buffer*>(reinterpret_cast<std::byte*>(items) - kHeader);
    const Buffer last_reference = std::move(*header);
  }
};

template <class T>
using PooledVector = std::vector<T, Pooled<T>>;

template <class T, class... Args>
std::shared_ptr<T> MakePooled(Args&&... arguments) {
  return std::allocate_shared<T>(Pooled<T>(), std::forward<Args>(arguments)...);
}

}  // namespace lodflow
