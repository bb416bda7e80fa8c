#include "operators/low_precision/half_kernels.h"
#include "platform/cuda/half_run.h"
#include "platform/grouped_for_each.h"

namespace lodflow::cuda {
namespace {

struct Part {
  Part(const JoinedWeights& whole, int64_t k, std::byte* joined)
      : values(whole.parts[k]->data<float>()),
        width(whole.transposed ? whole.parts[k]->dims()[0] : whole.parts[k]->dims().back()),
        rows(whole.parts[k]->numel() / width),
        pitch(width * std::ssize(whole.parts)),
        to(joined + k * width * SizeOf(whole.type)),
        transposed(whole.transposed),
        type(whole.type) {}

  void Write(DeviceContext& device) const {
    GroupedForEach(device, rows * width / Run::kSize, *this);
  }

  __device__ void operator()(int64_t i) const {
    const int64_t row = i * Run::kSize / width, column = i * Run::kSize - row * width;
    const float* down = values + column * rows + row;
    const Run run = transposed ? Run{down[0], down[rows], down[2 * rows], down[3 * rows]}
                               : Run::Load(values + i * Run::kSize);
    run.Store(type, to, row * pitch + column);
  }

  const float* values;
  int64_t width, rows, pitch;
  std::byte* to;
  bool transposed;
  DataType type;
};

}  // namespace

void JoinedWeights::WriteTo(DeviceContext& device, std::byte* to) const {
  for (int64_t k = 0; k < std::ssize(parts); ++k) Part(*this, k, to).Write(device);
}

// Each part keeps the joined matrix, and so has been written since if it keeps none or another.
Buffer JoinedWeights::Kept(DeviceContext& device) const {
  const int64_t count = std::ssize(parts), size = parts[0]->numel();
  uint64_t list = 0;
  for (const Tensor* part : parts)
    list = (list + reinterpret_cast<uint64_t>(part->raw_data())) * 0x9e3779b97f4a7c15;
  Buffer joined;
  for (int64_t k = 0; k < count; ++k) {
    const auto fill = [&] {
      if (!joined) joined = device.allocator().Allocate(size * count * SizeOf(type));
      Part(*this, k, joined.data()).Write(device);
      device.Wait();  // Runs on other streams will read it.
      return joined;
    };
    // The first part's key tells apart the lists that it may head.
    const int64_t whole =
        k == 0 ? static_cast<int64_t>(list) : reinterpret_cast<int64_t>(joined.data());
    const int64_t layout = ((count * count + k) * 2 + transposed) * 64 + static_cast<int>(type);
    const auto values = reinterpret_cast<int64_t>(parts[k]->raw_data());
    const Buffer kept =
        parts[k]->buffer().Derived(0, {values, whole, parts[k]->dims()[0], layout}, fill);
    joined = kept ? kept : fill();
  }
  return joined;
}

}  // namespace lodflow::cuda
