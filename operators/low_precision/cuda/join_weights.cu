#include "operators/low_precision/half_kernels.h"
#include "platform/cuda/mma_16bit.h"
#include "platform/for_each.h"

namespace lodflow::cuda {
namespace {

struct Part {
  const float* values;
  int64_t rows, width;
  bool transposed;
  DataType type;
  std::byte* to;
  int64_t pitch;

  __device__ void operator()(int64_t i) const {
#if __CUDA_ARCH__ >= 800
    const int64_t row = rows > 1 ? i / width : 0, column = i - row * width,
                  at = row * pitch + column;
    const float value = values[transposed ? column * rows + row : i];
    if (type == DataType::kFloat32) {
      reinterpret_cast<float*>(to)[at] = value;
      return;
    }
    unsigned word;
    type == DataType::kFloat16 ? Float16::Pack(value, 0, &word) : BFloat16::Pack(value, 0, &word);
    reinterpret_cast<uint16_t*>(to)[at] = word;
#endif
  }
};

}  // namespace

void Round(DeviceContext& device, const float* values, int64_t count, DataType type,
           std::byte* to) {
  ForEach(device, count, Part{values, 1, count, false, type, to, count});
}

// Each part keeps the joined matrix, and so has been written since if it keeps none or another.
Buffer JoinWeights(DeviceContext& device, std::span<const Tensor* const> parts, bool transposed,
                   DataType type) {
  const Dims& dims = parts[0]->dims();
  const int64_t width = dims[transposed ? 0 : dims.rank() - 1], rows = dims.Product() / width;
  const int64_t count = std::ssize(parts);
  uint64_t list = 0;
  for (const Tensor* part : parts)
    list = (list + reinterpret_cast<uint64_t>(part->raw_data())) * 0x9e3779b97f4a7c15;
  Buffer joined;
  for (int64_t k = 0; k < count; ++k) {
    const float* values = parts[k]->data<float>();
    const auto fill = [&] {
      if (!joined) joined = device.allocator().Allocate(rows * width * count * SizeOf(type));
      ForEach(device, rows * width,
              Part{values, rows, width, transposed, type, joined.data() + k * width * SizeOf(type),
                   width * count});
      device.Wait();  // Runs on other streams will read it.
      return joined;
    };
    // The first part's key tells apart the lists that it may head.
    const int64_t whole =
        k == 0 ? static_cast<int64_t>(list) : reinterpret_cast<int64_t>(joined.data());
    const int64_t layout = ((count * count + k) * 2 + transposed) * 64 + static_cast<int>(type);
    const Buffer kept = parts[k]->buffer().Derived(
        0, {reinterpret_cast<int64_t>(values), whole, rows, layout}, fill);
    joined = kept ? kept : fill();
  }
  return joined;
}

}  // namespace lodflow::cuda
