#include "operators/math/formula.h"

#include <algorithm>

#include "platform/cpu/simd.h"

namespace lodflow {
namespace {

// Writes out elements [first, first + count) of a stretched operand.
template <class T>
void Stretch(const Operand<T>& operand, int64_t first, int count, T* to) {
  const Broadcast& broadcast = operand.broadcast;
  const int64_t run = broadcast.sizes[0];
  int64_t length = std::min<int64_t>(run - first % run, count);
  for (int64_t done = 0; done < count; done += length, length = std::min(run, count - done)) {
    // A bias is the same row again and again, so its place need not be worked out.
    const bool bias = done > 0 && broadcast.rank == 2 && !broadcast.first_stretched;
    const T* from = operand.data + (bias ? 0 : broadcast.Source(first + done));
    if (broadcast.first_stretched) {
      std::fill_n(to + done, length, *from);
    } else {
      std::copy_n(from, length, to + done);
    }
  }
}

}  // namespace

template <class T>
void MapTiles(DeviceContext& device, const Expression& expression,
              std::span<const Operand<T>> operands, std::span<T* const> outputs, int64_t count) {
  using simd::kTile;
  const int64_t cost = kTile * std::ssize(expression.instructions()) / 4;
  const bool any_stretched = std::ranges::any_of(
      operands, [](const Operand<T>& operand) { return operand.broadcast.rank > 0; });
  ParallelFor(device.threads, (count + kTile - 1) / kTile, cost, [&](int64_t begin, int64_t end) {
    alignas(64) T stretched[kMaxOperands][kTile];
    const int64_t step = any_stretched ? kTile : (end - begin) * kTile;
    for (int64_t first = begin * kTile; first < end * kTile; first += step) {
      const int64_t size = std::min(step, count - first);
      std::array<const T*, kMaxOperands> inputs = {};
      for (int k = 0; k < std::ssize(operands); ++k) {
        if (!expression.Reads(k)) continue;
        const bool stretch = operands[k].broadcast.rank > 0;
        if (stretch) Stretch(operands[k], first, static_cast<int>(size), stretched[k]);
        inputs[k] = stretch ? stretched[k] : operands[k].data + first;
      }
      std::array<T*, kMaxOperands> results = {};
      for (size_t k = 0; k < outputs.size(); ++k) {
        if (outputs[k] != nullptr) results[k] = outputs[k] + first;
      }
      expression.Evaluate(inputs.data(), results.data(), size);
    }
  });
}

template void MapTiles(DeviceContext&, const Expression&, std::span<const Operand<float>>,
                       std::span<float* const>, int64_t);
template void MapTiles(DeviceContext&, const Expression&, std::span<const Operand<double>>,
                       std::span<double* const>, int64_t);

}  // namespace lodflow
