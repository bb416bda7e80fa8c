#include "api/borrow.h"

#include <map>
#include <mutex>

#include "platform/device_context_pool.h"
#include "platform/memory/allocator.h"

namespace lodflow {
namespace {

thread_local void* offered = nullptr;

// Hands out whatever memory its caller has just offered, and frees nothing.
Allocator& LenderOf(Place place) {
  static Mutex mutex;
  static auto* const lenders = new std::map<int, Allocator>;  // Tensors may outlive any static.
  const Allocator::System system = {place, 1, [](int64_t) { return offered; }, [](void*) {}};
  const std::lock_guard lock(mutex);
  return lenders->try_emplace(place.is_host() ? -1 : place.device, system).first->second;
}

}  // namespace

Tensor Borrow(DataType dtype, const Dims& dims, void* memory, Place place) {
  if (place.is_host()) place = Place::Cpu();
  Tensor tensor(dtype, dims);
  offered = memory;
  // An empty array may have no address.
  tensor.Allocate(tensor.numel() > 0 ? LenderOf(place) : DeviceContextPool::AllocatorOf(place));
  tensor.buffer().Expose();
  return tensor;
}

}  // namespace lodflow
