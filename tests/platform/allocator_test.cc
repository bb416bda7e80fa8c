#include "platform/memory/allocator.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <random>

#include "platform/device_context_pool.h"
#include "tests/support/environment.h"

namespace lodflow::test {
namespace {

#define SKIP_IF_NOT_CACHING() \
  if (std::getenv("LODFLOW_EXACT_ALLOCATION")) GTEST_SKIP() << "LODFLOW_EXACT_ALLOCATION is set"

TEST(Allocator, NeverOverlapsAndJoinsWhatIsFreed) {
  SKIP_IF_NOT_CACHING();
  Allocator allocator(Allocator::HostMemory());
  std::mt19937 random(1);
  std::vector<Buffer> live(64);
  for (int round = 0; round < 20000; ++round) {
    const size_t slot = random() % live.size();
    const auto mark = static_cast<uint8_t>(slot);
    if (Buffer& old = live[slot]) {
      ASSERT_EQ(std::count(old.data<uint8_t>(), old.data<uint8_t>() + old.size(), mark),
                old.size());
    }
    const auto bytes = static_cast<int64_t>(random() % (2U << random() % 13));
    live[slot] = allocator.Allocate(bytes);
    ASSERT_GE(live[slot].size(), bytes);
    ASSERT_EQ(reinterpret_cast<uintptr_t>(live[slot].data()) % 64, 0U);
    std::memset(live[slot].data(), mark, live[slot].size());
  }
  live.clear();
  EXPECT_EQ(allocator.stats().live_bytes, 0);
  allocator.Allocate(allocator.stats().reserved_bytes);
  EXPECT_EQ(allocator.stats().system_allocations, 1);
}

TEST(Allocator, GivesCachedMemoryBackBeforeItFails) {
  constexpr int64_t kMegabyte = 1 << 20;
  int chunks = 0;
  Allocator::System one_chunk = Allocator::HostMemory();
  one_chunk.allocate = [&](int64_t bytes) {
    return chunks > 0 ? nullptr : (++chunks, Allocator::HostMemory().allocate(bytes));
  };
  one_chunk.free = [&](void* memory) { --chunks, std::free(memory); };
  Allocator allocator(one_chunk);
  Buffer small = allocator.Allocate(4 * kMegabyte);
  EXPECT_ERROR(allocator.Allocate(8 * kMegabyte), "out of memory on cpu", "8388608 bytes wanted");
  small = {};
  EXPECT_EQ(allocator.Allocate(8 * kMegabyte).size(), 8 * kMegabyte);
}

TEST(Buffer, KeepsWhatIsDerivedUntilItIsWritten) {
  const Buffer weights = HostAllocator().Allocate(8);
  int made = 0;
  const auto derive = [&](int64_t key) {
    weights.Derived(0, {key}, [&] { return ++made, HostAllocator().Allocate(8); });
    return made;
  };
  EXPECT_EQ(derive(1), 1);
  EXPECT_EQ(derive(1), 1);
  EXPECT_EQ(derive(2), 2);
  weights.Invalidate();
  EXPECT_EQ(derive(2), 3);
  weights.Expose();
  EXPECT_FALSE(weights.Derived(0, {2}, [] { return HostAllocator().Allocate(8); }));
}

class PoolOn : public OnEachPlace {};
ON_EACH_PLACE(PoolOn);

TEST_P(PoolOn, LendsEachContextToOneUser) {
  DeviceContextPool::Lease first = DeviceContextPool::Acquire(place());
  const DeviceContextPool::Lease second = DeviceContextPool::Acquire(place());
  const DeviceContext* returned = first.get();
  EXPECT_NE(returned, second.get());
  EXPECT_NE(returned, &DeviceContextPool::Get(place()));
  first.reset();
  EXPECT_EQ(DeviceContextPool::Acquire(place()).get(), returned);
}

TEST_P(PoolOn, CachesMemory) {
  SKIP_IF_NOT_CACHING();
  for (const Place where : {place(), place().is_host() ? place() : Place::Pinned()}) {
    Allocator& allocator = DeviceContextPool::AllocatorOf(where);
    EXPECT_EQ(allocator.Allocate(5 << 20).place(), where);
    const int64_t before = allocator.stats().system_allocations;
    for (const int64_t bytes : {5 << 20, 3 << 20, 17}) allocator.Allocate(bytes);
    EXPECT_EQ(allocator.stats().system_allocations, before);
  }
}

TEST_P(PoolOn, RunningOutOfMemoryIsAnOrdinaryError) {
  Allocator& allocator = DeviceContextPool::AllocatorOf(place());
  EXPECT_ERROR(allocator.Allocate(int64_t{1} << 47), "out of memory on " + ToString(place()));
  EXPECT_GE(allocator.Allocate(100).size(), 100);
}

}  // namespace
}  // namespace lodflow::test
