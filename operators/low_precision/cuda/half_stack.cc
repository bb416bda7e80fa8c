#include "operators/low_precision/half_stack.h"

#include <algorithm>
#include <bit>

#include "operators/low_precision/half_kernels.h"
#include "platform/cuda/check.h"
#include "platform/cuda/primitives.h"

namespace lodflow {
namespace {

using Tensors = HalfStack::Tensors;

// Beyond this many multiplications in a GEMM, the kernels hide their launches, and cuBLAS's are
// faster than those of a graph.
constexpr int64_t kMostGraphWork = int64_t{2} << 30;
constexpr int64_t kMostGraphRows = 4096;
constexpr int64_t kAlignment = 256;

// Two for each step, either of which may be null.
struct Weights {
  Weights() = default;
  Weights(DeviceContext& device, const HalfStack& stack, Tensors rest) {
    for (const HalfStep& step : stack.steps) {
      for (const bool is_bias : {false, true}) {
        const auto parts = rest.first(is_bias ? step.biases : step.weights);
        rest = rest.subspan(parts.size());
        if (parts.empty() || step.kind == HalfStep::kNorm) {
          addresses.push_back(parts.empty() ? nullptr : parts[0]->raw_data());
          continue;
        }
        const DataType type = is_bias && step.widens != 0 ? DataType::kFloat32 : stack.type;
        joined.push_back(
            cuda::JoinedWeights{parts, !is_bias && step.transposed != 0, type}.Kept(device));
        addresses.push_back(joined.back().data());
      }
    }
  }

  PooledVector<const void*> addresses;
  PooledVector<Buffer> joined;
};

// Where the values of one run lie.
struct Layout {
  // `memory` grows if it is too small.
  Layout(DeviceContext& device, const HalfStack& stack, Tensors inputs, int64_t rows,
         Buffer& memory)
      : rows(rows) {
    PooledVector<int64_t> starts = {0};
    for (size_t k = 0; k < stack.row_bytes.size(); ++k) {
      const int64_t bytes = stack.row_bytes[k] > 0 ? stack.row_bytes[k] * rows : inputs[k]->bytes();
      starts.push_back(starts.back() + (bytes / kAlignment + 1) * kAlignment);
    }
    if (!memory || memory.size() < starts.back())
      memory = device.allocator().Allocate(starts.back());
    starts.pop_back();
    for (const int64_t start : starts) slots.push_back(memory.data() + start);
  }

  template <class T>
  T* At(int64_t slot) const {
    return slot != HalfStep::kNone ? reinterpret_cast<T*>(slots[slot]) : nullptr;
  }

  int64_t rows;
  Sequences sequences = {};
  bool is_small = false;
  PooledVector<std::byte*> slots;
};

void Launch(cuda::KernelChain& chain, DataType type, const HalfStep& s, const Layout& at,
            const void* weight, const void* bias) {
  const int width = static_cast<int>(s.out_width), heads = static_cast<int>(s.heads);
  const auto constant = static_cast<float>(s.constant);
  const auto floats = [&](int k) { return at.At<float>(s.in[k]); };
  auto* const in = at.At<uint16_t>(s.in[0]);
  auto* const out = at.At<uint16_t>(s.out[0]);
  switch (s.kind) {
    case HalfStep::kRound:
      return cuda::Round(chain, floats(0), at.rows * width, type, out);
    case HalfStep::kDense: {
      const cuda::HalfGemm gemm = {type,
                                   s.widens != 0 ? DataType::kFloat32 : type,
                                   at.rows,
                                   width,
                                   s.in_widths[0],
                                   in,
                                   weight,
                                   bias,
                                   out,
                                   static_cast<cuda::HalfGemm::Activation>(s.activation)};
      return at.is_small ? cuda::Multiply(chain, gemm) : cuda::Multiply(chain.device(), gemm);
    }
    case HalfStep::kGate:
      return cuda::Apply(chain, cuda::Gate{type, at.rows, width, in, out});
    case HalfStep::kRotation:
      return cuda::Apply(chain,
                         cuda::Rotation{type, at.rows, width, static_cast<int>(s.in_widths[1]), in,
                                        floats(1), floats(2), out});
    case HalfStep::kAttention:
      return cuda::Apply(chain, cuda::HalfAttention{type,
                                                    at.sequences,
                                                    at.sequences,
                                                    at.rows,
                                                    in,
                                                    in + width,
                                                    in + 2 * width,
                                                    s.in_widths[0],
                                                    out,
                                                    heads,
                                                    width / heads,
                                                    constant,
                                                    static_cast<int>(s.window),
                                                    {floats(1), s.in_widths[1] / 2}});
    case HalfStep::kNorm:
      return cuda::Apply(
          chain, cuda::ResidualNorm{
                     type, at.rows, width, floats(0), at.At<void>(s.in[1]),
                     static_cast<const float*>(weight), static_cast<const float*>(bias), constant,
                     at.At<float>(s.out[0]), at.At<float>(s.out[1]), at.At<void>(s.out[2])});
  }
}

void LaunchAll(cuda::KernelChain& chain, const HalfStack& stack, const Layout& layout,
               const Weights& weights) {
  for (size_t i = 0; i < stack.steps.size(); ++i) {
    Launch(chain, stack.type, stack.steps[i], layout, weights.addresses[2 * i],
           weights.addresses[2 * i + 1]);
  }
}

bool SuitsGraph(const HalfStack& stack, const LoD& lod) {
  return std::max(lod.NumRows(), SequencesOf(lod).count) <= kMostGraphRows &&
         std::ranges::all_of(stack.steps, [&](const HalfStep& s) {
           return s.kind != HalfStep::kDense ||
                  lod.NumRows() * s.in_widths[0] * s.out_width <= kMostGraphWork;
         });
}

}  // namespace

// Those of one device context, which serves one run at a time.
struct HalfStack::Graphs {
  void Run(cuda::KernelChain& chain, const HalfStack& stack, const LoD& lod, Tensors inputs,
           Weights present, std::byte* result) {
    DeviceContext& device = chain.device();
    const std::span<const int64_t> given = lod.last();
    const auto count = static_cast<int64_t>(std::bit_ceil(given.size() - 1));
    const Buffer old_memory = memory;
    Layout layout(device, stack, inputs, cuda::HalfGemm::MostRowsLike(given.back()), memory);
    if (memory != old_memory || present.addresses != weights.addresses) by_size.clear();
    weights = std::move(present);
    if (!offsets) offsets = device.allocator().Allocate((kMostGraphRows + 1) * sizeof(int64_t));
    layout.sequences = {offsets.data<int64_t>(), count};
    layout.is_small = true;

    PooledVector<int64_t> padded(count + 1, given.back());
    std::ranges::copy(given, padded.begin());
    const auto bytes = static_cast<int64_t>(padded.size() * sizeof(int64_t));
    PooledVector<CopyRange> copies = {
        {offsets.data(), static_cast<const std::byte*>(cuda::Staged(device, padded.data(), bytes)),
         bytes}};
    for (size_t k = 0; k < inputs.size(); ++k)
      copies.push_back({layout.slots[k], inputs[k]->raw_data(), inputs[k]->bytes()});
    device.CopyRanges(copies);

    // A size gets its graph the second time that it comes.
    const auto [entry, is_new] = by_size.try_emplace({layout.rows, count});
    cuda::KernelChain::Graph& graph = entry->second;
    if (is_new) {
      LaunchAll(chain, stack, layout, weights);
    } else {
      if (!graph) graph = chain.GraphOf([&] { LaunchAll(chain, stack, layout, weights); });
      CheckCuda(cudaGraphLaunch(graph.get(), static_cast<cudaStream_t>(device.stream())),
                "launch a graph");
    }
    const CopyRange output = {result, layout.slots.back(), given.back() * stack.row_bytes.back()};
    device.CopyRanges({&output, 1});
  }

  Weights weights;
  Buffer offsets, memory;
  std::map<std::pair<int64_t, int64_t>, cuda::KernelChain::Graph> by_size;
};

void HalfStack::Run(cuda::KernelChain& chain, const LoD& lod, Tensors inputs, Tensors parameters,
                    std::byte* result) const {
  DeviceContext& device = chain.device();
  if (lod.NumRows() == 0) return;
  Weights weights(device, *this, parameters);
  if (!SuitsGraph(*this, lod)) {
    Buffer memory;
    Layout layout(device, *this, inputs, lod.NumRows(), memory);
    layout.sequences = SequencesOn(device, lod);
    for (size_t k = 0; k < inputs.size(); ++k)
      layout.slots[k] = const_cast<std::byte*>(inputs[k]->raw_data());
    layout.slots.back() = result;
    return LaunchAll(chain, *this, layout, weights);
  }
  std::unique_lock lock(mutex);
  std::shared_ptr<Graphs>& own = graphs[&device];
  if (!own) own = std::make_shared<Graphs>();
  lock.unlock();
  own->Run(chain, *this, lod, inputs, std::move(weights), result);
}

}  // namespace lodflow
