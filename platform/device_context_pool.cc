#include "platform/device_context_pool.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "platform/cpu/cpu_context.h"
#include "platform/support/nvidia_libraries.h"

namespace lodflow {
namespace {

std::optional<CudaBackend> cuda_backend;

const CudaBackend& Cuda() {
  static const CudaBackend backend = [] {
    LoadCudaBackend();
    return cuda_backend.value();
  }();
  return backend;
}

// PyTorch takes its streams in turn from a pool of 32.
constexpr int kMaxIdleStreams = 40;

std::optional<void*> CallersStreamOf(const DeviceContext& context) {
  return context.has_callers_stream() ? std::optional(context.stream()) : std::nullopt;
}

struct Contexts {
  std::vector<std::unique_ptr<DeviceContext>> all;
  std::vector<DeviceContext*> idle;  ///< The most recently used is last.
  DeviceContext* shared = nullptr;
  /// Memory that another library's stream may still use, and how to ask if it is done.
  std::vector<std::pair<Buffer, std::function<bool()>>> lent;

  void Reclaim() {
    if (lent.empty()) return;
    const DeviceGuard guard(*all[0]);
    std::erase_if(lent, [](const auto& entry) { return entry.second(); });
  }

  // The idle context that was last used on this stream. A caller that keeps making new streams
  // gets the context of the oldest instead, so that the number of contexts has a limit.
  DeviceContext* TakeIdle(std::optional<void*> stream) {
    auto found = std::ranges::find_if(idle.rbegin(), idle.rend(), [&](DeviceContext* context) {
                   return CallersStreamOf(*context) == stream;
                 }).base();
    if (found == idle.begin()) {
      const auto of_a_caller = &DeviceContext::has_callers_stream;
      if (!stream || std::ranges::count_if(idle, of_a_caller) < kMaxIdleStreams) return nullptr;
      found = std::ranges::find_if(idle, of_a_caller) + 1;
    }
    DeviceContext* context = *--found;
    idle.erase(found);
    return context;
  }

  DeviceContext* Add(Place place) {
    all.push_back(place.is_host() ? NewCpuContext() : Cuda().new_context(place.device));
    idle.reserve(all.size());
    return all.back().get();
  }
};

Mutex pool_mutex;
std::atomic<Allocator*> pinned_allocator = nullptr;
thread_local DeviceContext* running = nullptr;

Contexts& ContextsOf(Place place) {
  // Never destroyed: tensors may outlive main, and the CUDA driver may not.
  static auto* const by_device = new std::map<int, Contexts>;
  return (*by_device)[place.is_host() ? -1 : place.device];
}

}  // namespace

bool SetCudaBackend(const CudaBackend& backend) {
  cuda_backend = backend;
  return true;
}

void DeviceContextPool::GiveBack::operator()(DeviceContext* context) const {
  const std::lock_guard lock(pool_mutex);
  ContextsOf(context->place()).idle.push_back(context);
}

DeviceContextPool::Running::Running(DeviceContext& context)
    : previous_(std::exchange(running, &context)) {}

DeviceContextPool::Running::~Running() { running = previous_; }

DeviceContext& DeviceContextPool::Get(Place place) {
  if (running != nullptr && running->place() == place) return *running;
  const std::lock_guard lock(pool_mutex);
  Contexts& contexts = ContextsOf(place);
  if (contexts.shared == nullptr) contexts.shared = contexts.Add(place);
  return *contexts.shared;
}

DeviceContextPool::Lease DeviceContextPool::Acquire(Place place, std::optional<void*> stream) {
  std::unique_lock lock(pool_mutex);
  Contexts& contexts = ContextsOf(place);
  contexts.Reclaim();
  DeviceContext* idle = contexts.TakeIdle(stream);
  Lease lease(idle != nullptr ? idle : contexts.Add(place));
  lock.unlock();
  if (stream && CallersStreamOf(*lease) != stream) lease->UseStream(*stream);
  return lease;
}

DeviceContextPool::Lease DeviceContextPool::AcquireUnused() {
  const std::lock_guard lock(pool_mutex);
  Contexts& contexts = ContextsOf(Place::Cpu());
  const auto unused = std::ranges::find_if(contexts.idle, [](DeviceContext* context) {
    return context->allocator().stats().live_bytes == 0;
  });
  if (unused == contexts.idle.end()) return Lease(contexts.Add(Place::Cpu()));
  Lease lease(*unused);
  contexts.idle.erase(unused);
  return lease;
}

Allocator& DeviceContextPool::AllocatorOf(Place place) {
  if (place.kind == Place::Kind::kCpu) return HostAllocator();
  if (place.kind == Place::Kind::kCuda) return Get(place).allocator();
  static Allocator* const pinned = pinned_allocator = new Allocator(Cuda().pinned_memory());
  return *pinned;
}

void DeviceContextPool::ReleaseAfter(Buffer buffer, void* stream) {
  const Place place = buffer.place();
  Get(place);  // The memory may be borrowed, from a GPU on which lodflow has no context yet.
  const std::lock_guard lock(pool_mutex);
  Contexts& contexts = ContextsOf(place);
  contexts.lent.emplace_back(std::move(buffer), Cuda().mark_stream(*contexts.all[0], stream));
  contexts.Reclaim();
}

int DeviceContextPool::ArchitectureOf(Place place) { return Cuda().architecture(Get(place)); }

void DeviceContextPool::Trim(Place place) {
  const std::lock_guard lock(pool_mutex);
  for (const Place each : {place, Place::Cpu()}) {
    const Contexts& contexts = ContextsOf(each);
    for (DeviceContext* context : contexts.idle) context->allocator().Trim();
    if (contexts.shared != nullptr) contexts.shared->allocator().Trim();
  }
  if (!place.is_host() && pinned_allocator != nullptr) pinned_allocator.load()->Trim();
  HostAllocator().Trim();
}

Allocator::Stats DeviceContextPool::MemoryOf(Place place) {
  Allocator::Stats total = place.is_host() ? AllocatorOf(place).stats() : Allocator::Stats{};
  if (place == Place::Pinned()) return total;
  const std::lock_guard lock(pool_mutex);
  for (const auto& context : ContextsOf(place).all) {
    const Allocator::Stats stats = context->allocator().stats();
    total.live_bytes += stats.live_bytes;
    total.reserved_bytes += stats.reserved_bytes;
    total.system_allocations += stats.system_allocations;
  }
  return total;
}

}  // namespace lodflow
