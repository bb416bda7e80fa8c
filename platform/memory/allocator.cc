#include "platform/memory/allocator.h"

#include <malloc.h>
#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <memory>

#include "platform/error.h"
#include "platform/memory/local_allocator.h"
#include "platform/memory/memory_refusal.h"
#include "platform/support/limits.h"

namespace lodflow {
namespace {

constexpr int64_t kSmallestChunk = int64_t{2} << 20;
constexpr int64_t kLargestGrowth = int64_t{64} << 20;
constexpr int64_t kFirstRecords = 256;
constexpr int64_t kLargestRequest = int64_t{1} << 48;

struct ExternalExtent : Extent {
  std::function<void()> deleter;
};

// Sizes, counted in units of the alignment, fall in eight size classes for each doubling.
int DroppedBits(uint64_t units) { return std::max(0, 60 - std::countl_zero(units)); }

int SizeClassOf(uint64_t units) {
  const int dropped = DroppedBits(units);
  return dropped * 8 + static_cast<int>(units >> dropped);
}

// The next size that starts a class: every extent in that class is then large enough.
int64_t RoundToClass(int64_t units) {
  const int64_t step = int64_t{1} << DroppedBits(units);
  return (units + step - 1) & -step;
}

// What all allocators of host memory, pinned or not, have taken from the system.
std::atomic<int64_t> host_bytes = 0;

thread_local Allocator* local_host_allocator = nullptr;

bool IsOverLimit(const Allocator::System& system, int64_t more_bytes) {
  return system.place.is_host() && host_bytes + more_bytes > MaxMemoryBytes().value;
}

void* TakeFrom(const Allocator::System& system, int64_t bytes) {
  const auto refuses = refuses_memory.load();
  if (IsOverLimit(system, bytes) || (refuses != nullptr && refuses(system.place, bytes))) {
    return nullptr;
  }
  void* memory = system.allocate(bytes);
  if (memory != nullptr && system.place.is_host()) host_bytes += bytes;
  return memory;
}

}  // namespace

std::atomic<bool (*)(Place, int64_t)> refuses_memory = nullptr;

Allocator::System Allocator::HostMemory() {
  constexpr int64_t kCacheLine = 64;
  // Huge pages take far fewer faults at start-up, and fewer misses of the TLB ever after.
  constexpr int64_t kHugePage = int64_t{2} << 20;
  const auto allocate = [](int64_t bytes) {
    void* memory = nullptr;
    const bool huge = bytes >= kHugePage;
    if (posix_memalign(&memory, huge ? kHugePage : kCacheLine, bytes) != 0) return memory;
    if (huge) madvise(memory, bytes, MADV_HUGEPAGE);
    return memory;
  };
  // malloc would keep the pages of a chunk that it has cut from its heap.
  const auto free = [](void* memory) {
    const size_t bytes = malloc_usable_size(memory);
    if (bytes >= kHugePage) madvise(memory, bytes / kHugePage * kHugePage, MADV_DONTNEED);
    std::free(memory);
  };
  return {Place::Cpu(), kCacheLine, allocate, free};
}

Allocator::Allocator(System system)
    : system_(std::move(system)),
      unit_bits_(std::countr_zero(static_cast<uint64_t>(system_.alignment))),
      exact_(std::getenv("LODFLOW_EXACT_ALLOCATION") != nullptr) {}

Allocator::~Allocator() { ReleaseFreeChunks(); }

Buffer Allocator::Allocate(int64_t bytes) {
  LODFLOW_CHECK(bytes >= 0 && bytes <= kLargestRequest, "out of memory on {}: {} bytes wanted",
                system_.place, bytes);
  bytes = std::max<int64_t>(bytes, 1);
  if (upstream_ != nullptr) {
    Buffer given = (*upstream_)(bytes);
    LODFLOW_CHECK(given && given.size() >= bytes && given.place() == system_.place &&
                      std::bit_cast<uintptr_t>(given.data()) % system_.alignment == 0,
                  "the caller's allocator did not give {} bytes on {}, aligned to {}", bytes,
                  system_.place, system_.alignment);
    return given;
  }
  const int64_t units = RoundToClass((bytes + system_.alignment - 1) >> unit_bits_);
  const int64_t size = exact_ ? bytes : units << unit_bits_;

  const std::lock_guard lock(mutex_);
  // A live extent needs a record for itself and at worst one for a gap, and a chunk one more. By
  // providing for the worst and then doubling, a slightly different batch costs no allocation.
  if (records_left_ < 3) {
    const int64_t wanted = std::max<int64_t>(kFirstRecords, std::ssize(records_));
    for (; records_left_ < wanted; ++records_left_) Recycle(&records_.emplace_back());
  }
  Extent* extent = TakeFree(SizeClassOf(units));
  if (extent == nullptr) extent = Grow(size);
  if (extent->size > size) {
    Extent* rest = NewRecord();
    rest->data = extent->data + size;
    rest->size = extent->size - size;
    rest->below = extent;
    rest->above = std::exchange(extent->above, rest);
    if (rest->above != nullptr) rest->above->below = rest;
    extent->size = size;
    List(rest);
  }
  records_left_ -= 2;
  stats_.live_bytes += size;
  extent->references.store(1, std::memory_order_relaxed);
  extent->exposed.store(false, std::memory_order_relaxed);
  return Buffer(extent);
}

Allocator::Stats Allocator::stats() const {
  const std::lock_guard lock(mutex_);
  return stats_;
}

void Allocator::BeginRun() { run_.fetch_add(1, std::memory_order_relaxed); }

void Allocator::Trim() {
  const std::lock_guard lock(mutex_);
  ReleaseFreeChunks();
}

void Allocator::Free(Extent* extent) {
  const std::lock_guard lock(mutex_);
  records_left_ += 2;
  stats_.live_bytes -= extent->size;
  if (Extent* above = extent->above; above != nullptr && above->free) {
    Unlist(above);
    Absorb(extent, above);
  }
  if (Extent* below = extent->below; below != nullptr && below->free) {
    Unlist(below);
    Absorb(below, extent);
    extent = below;
  }
  extent->freed_in_run = run_.load(std::memory_order_relaxed);
  List(extent);
  if (exact_) ReleaseFreeChunks();
}

Extent* Allocator::TakeFree(int first_class) {
  uint64_t wanted = ~uint64_t{0} << (first_class % 64);
  for (int word = first_class / 64; word < kSizeClasses / 64; ++word, wanted = ~uint64_t{0}) {
    if (const uint64_t found = filled_[word] & wanted; found != 0) {
      Extent* extent = free_lists_[word * 64 + std::countr_zero(found)];
      Unlist(extent);
      return extent;
    }
  }
  return nullptr;
}

Extent* Allocator::Grow(int64_t size) {
  ReleaseFreeChunks(/*keep_those_of_this_run=*/run_ > 0);
  const int64_t growth = std::clamp(stats_.reserved_bytes, kSmallestChunk, kLargestGrowth);
  int64_t chunk = exact_ ? size : std::max(size, growth);
  void* memory = TakeFrom(system_, chunk);
  if (memory == nullptr) {
    ReleaseFreeChunks();
    chunk = size;
    memory = TakeFrom(system_, chunk);
  }
  LODFLOW_CHECK(memory != nullptr, "out of memory on {}: {} bytes wanted, with {} in use{}",
                system_.place, size, stats_.live_bytes,
                IsOverLimit(system_, size) ? Format(", which would pass {}", MaxMemoryBytes())
                                           : UlimitHint());
  stats_.reserved_bytes += chunk;
  ++stats_.system_allocations;
  --records_left_;
  Extent* extent = NewRecord();
  extent->data = static_cast<std::byte*>(memory);
  extent->size = chunk;
  extent->below = extent->above = nullptr;
  return extent;
}

void Allocator::ReleaseFreeChunks(bool keep_those_of_this_run) {
  for (Extent* extent : free_lists_) {
    while (extent != nullptr) {
      Extent* next = extent->next;
      const bool whole = extent->below == nullptr && extent->above == nullptr;
      if (whole && !(keep_those_of_this_run && extent->freed_in_run == run_)) {
        Unlist(extent);
        system_.free(extent->data);
        if (system_.place.is_host()) host_bytes -= extent->size;
        stats_.reserved_bytes -= extent->size;
        ++records_left_;
        Recycle(extent);
      }
      extent = next;
    }
  }
}

void Allocator::List(Extent* extent) {
  const int size_class = SizeClassOf(extent->size >> unit_bits_);
  extent->free = true;
  extent->previous = nullptr;
  extent->next = std::exchange(free_lists_[size_class], extent);
  if (extent->next != nullptr) extent->next->previous = extent;
  filled_[size_class / 64] |= uint64_t{1} << (size_class % 64);
}

void Allocator::Unlist(Extent* extent) {
  const int size_class = SizeClassOf(extent->size >> unit_bits_);
  extent->free = false;
  (extent->previous != nullptr ? extent->previous->next : free_lists_[size_class]) = extent->next;
  if (extent->next != nullptr) extent->next->previous = extent->previous;
  if (free_lists_[size_class] == nullptr)
    filled_[size_class / 64] &= ~(uint64_t{1} << (size_class % 64));
}

void Allocator::Absorb(Extent* lower, Extent* upper) {
  lower->size += upper->size;
  lower->above = upper->above;
  if (lower->above != nullptr) lower->above->below = lower;
  Recycle(upper);
}

Extent* Allocator::NewRecord() {
  Extent* record = std::exchange(spare_records_, spare_records_->next);
  record->owner = this;
  record->place = system_.place;
  return record;
}

void Allocator::Recycle(Extent* record) { record->next = std::exchange(spare_records_, record); }

Buffer Buffer::External(const void* data, int64_t bytes, Place place, std::function<void()> deleter,
                        bool immutable) {
  LODFLOW_CHECK(bytes == 0 || (data != nullptr && bytes > 0),
                "external memory needs an address and a size");
  auto* extent = new ExternalExtent;
  // An empty array may have no address, but a tensor with none has no value.
  extent->data = static_cast<std::byte*>(data != nullptr ? const_cast<void*>(data) : extent);
  extent->size = bytes;
  extent->place = place;
  extent->references = 1;
  extent->immutable = immutable;
  extent->exposed = !immutable;
  extent->deleter = std::move(deleter);
  return Buffer(extent);
}

void Buffer::Release() noexcept {
  if (extent_->references.fetch_sub(1, std::memory_order_acq_rel) != 1) return;
  if (is_external()) {
    const std::unique_ptr<ExternalExtent> external(static_cast<ExternalExtent*>(extent_));
    if (external->deleter) external->deleter();
    return;
  }
  Invalidate();
  extent_->owner->Free(extent_);
}

LocalHostAllocator::LocalHostAllocator(Allocator* allocator)
    : outer_(std::exchange(local_host_allocator, allocator)) {}

LocalHostAllocator::~LocalHostAllocator() { local_host_allocator = outer_; }

Allocator& HostAllocator() {
  if (Allocator* local = local_host_allocator) return *local;
  // Never destroyed, because static tensors may outlive any other static.
  static auto* const allocator = new Allocator(Allocator::HostMemory());
  return *allocator;
}

}  // namespace lodflow
