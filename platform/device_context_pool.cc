#include "platform/device_context_pool.h"

#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "platform/cpu_context.h"
#include "platform/library.h"

namespace lodflow {
namespace {

std::optional<CudaBackend> cuda_backend;

const CudaBackend& Cuda() {
  static const CudaBackend backend =
      Within("CUDA is not available (it is built when nvcc is on the PATH)", [] {
        LoadLibrary("liblodflow_cuda.so");
        return cuda_backend.value();
      });
  return backend;
}

struct Contexts {
  std::vector<std::unique_ptr<DeviceContext>> all;
  std::vector<DeviceContext*> idle;
  DeviceContext* shared = nullptr;

  DeviceContext* Add(Place place) {
    all.push_back(place.is_host() ? NewCpuContext() : Cuda().new_context(place.device));
    idle.reserve(all.size());
    return all.back().get();
  }
};

std::mutex pool_mutex;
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

DeviceContextPool::Lease DeviceContextPool::Acquire(Place place) {
  const std::lock_guard lock(pool_mutex);
  Contexts& contexts = ContextsOf(place);
  if (contexts.idle.empty()) return Lease(contexts.Add(place));
  Lease lease(contexts.idle.back());
  contexts.idle.pop_back();
  return lease;
}

Allocator& DeviceContextPool::AllocatorOf(Place place) {
  if (place.kind == Place::Kind::kCpu) return HostAllocator();
  if (place.kind == Place::Kind::kCuda) return Get(place).allocator();
  static auto* const pinned = new Allocator(Cuda().pinned_memory());
  return *pinned;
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
