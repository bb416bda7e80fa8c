#include "api/borrow.h"

#include "platform/device_context_pool.h"

namespace lodflow {

Tensor Borrow(DataType dtype, const Dims& dims, void* memory, Place place) {
  if (place.is_host()) place = Place::Cpu();
  Tensor tensor(dtype, dims);
  if (tensor.numel() > 0) return {dtype, dims, Buffer::External(memory, tensor.bytes(), place)};
  tensor.Allocate(DeviceContextPool::AllocatorOf(place));  // An empty array may have no address.
  return tensor;
}

}  // namespace lodflow
