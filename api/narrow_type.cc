#include "api/narrow_type.h"

#include "platform/cpu/dot_kernels.h"
#include "platform/device_context_pool.h"

namespace lodflow {

std::optional<DataType> NarrowTypeFor(const Options& options) {
  const bool on_host = options.place.is_host();
  if (on_host && options.int8) return DataType::kInt8;
  const auto has_tensor_cores = [&] {
    return !on_host && DeviceContextPool::ArchitectureOf(options.place) >= 80;
  };
  if (options.precision == OperandType::kFloat16 && has_tensor_cores()) return DataType::kFloat16;
  if (options.precision == OperandType::kBFloat16 &&
      (on_host ? !BFloat16Kernels().empty() : has_tensor_cores())) {
    return DataType::kBFloat16;
  }
  return std::nullopt;
}

}  // namespace lodflow
