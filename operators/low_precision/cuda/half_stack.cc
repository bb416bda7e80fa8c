#include "operators/low_precision/half_stack.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "operators/low_precision/half_kernels.h"
#include "platform/cuda/check.h"
#include "platform/cuda/half_gemm.h"
#include "platform/cuda/primitives.h"

namespace lodflow {
namespace {

// Beyond this many rows, even a narrow model's kernels hide their launches.
constexpr int64_t kMostGraphRows = 4096;
constexpr int64_t kAlignment = 256;

// Two for each step, either of which may be null.
struct Weights {
  Weights() = default;
  Weights(DeviceContext& device, const HalfStack& stack, std::span<const Tensor* const> rest) {
    for (const HalfStep& step : stack.steps) {
      for (const bool is_bias : {false, true}) {
        const auto parts = rest.first(is_bias ? step.biases : step.weights);
        rest = rest.subspan(parts.size());
        if (parts.empty() || step.kind == HalfStep::kNorm) {
          addresses.push_back(parts.empty() ? nullptr : parts[0]->raw_data());
          continue;
        }
        const DataType type = is_bias && step.widens != 0 ? DataType::kFloat32 : stack.type;
        joined.push_back(cuda::JoinWeights(device, parts, !is_bias && step.transposed != 0, type));
        addresses.push_back(joined.back().data());
      }
    }
  }

  PooledVector<const void*> addresses;
  PooledVector<Buffer> joined;
};

// Where the values of one run lie.
struct Layout {
  static int64_t BytesFor(const HalfStack& stack, int64_t rows) {
    return std::reduce(stack.row_bytes.begin(), stack.row_bytes.end()) * rows +
           kAlignment * std::ssize(stack.row_bytes) + cuda::HalfGemm::kWorkspace;
  }

  Layout(const HalfStack& stack, int64_t rows, Sequences sequences, std::byte* memory)
      : rows(rows), sequences(sequences), workspace(memory) {
    memory += cuda::HalfGemm::kWorkspace;
    for (const int64_t bytes : stack.row_bytes)
      slots.push_back(std::exchange(memory, memory + (bytes * rows / kAlignment + 1) * kAlignment));
  }

  template <class T>
  T* At(int64_t slot) const {
    return slot != HalfStep::kNone ? reinterpret_cast<T*>(slots[slot]) : nullptr;
  }

  int64_t rows;
  Sequences sequences;
  std::byte* workspace;
  PooledVector<std::byte*> slots;
};

void Launch(DeviceContext& device, DataType type, const HalfStep& s, const Layout& at,
            const void* weight, const void* bias) {
  const int width = static_cast<int>(s.out_width), heads = static_cast<int>(s.heads);
  const auto constant = static_cast<float>(s.constant);
  auto* const halves = at.At<uint16_t>(s.in[0]);
  switch (s.kind) {
    case HalfStep::kRound:
      return cuda::Round(device, at.At<float>(s.in[0]), at.rows * width, type,
                         at.At<std::byte>(s.out[0]));
    case HalfStep::kDense:
      return cuda::Multiply(
          device, {type, s.widens != 0 ? DataType::kFloat32 : type, at.rows, width, s.in_width,
                   halves, weight, bias, at.At<void>(s.out[0]),
                   static_cast<cuda::HalfGemm::Activation>(s.activation), at.workspace});
    case HalfStep::kAttention:
      return cuda::Attend(
          device, {type, at.sequences, at.sequences, at.rows, halves, halves + width,
                   halves + 2 * width, s.in_width, at.At<uint16_t>(s.out[0]), heads, width / heads,
                   constant, static_cast<int>(s.window)});
    case HalfStep::kNorm:
      return cuda::Normalize(
          device, {type, at.rows, width, at.At<float>(s.in[0]), at.At<uint16_t>(s.in[1]),
                   static_cast<const float*>(weight), static_cast<const float*>(bias), constant,
                   at.At<float>(s.out[0]), at.At<float>(s.out[1]), at.At<uint16_t>(s.out[2])});
  }
}

void LaunchAll(DeviceContext& device, const HalfStack& stack, const Layout& layout,
               const Weights& weights) {
  for (size_t i = 0; i < stack.steps.size(); ++i) {
    Launch(device, stack.type, stack.steps[i], layout, weights.addresses[2 * i],
           weights.addresses[2 * i + 1]);
  }
}

template <class Work>
std::shared_ptr<CUgraphExec_st> Capture(cudaStream_t stream, const Work& work) {
  CheckCuda(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "begin a graph");
  cudaGraph_t graph = nullptr;
  try {
    work();
  } catch (...) {
    if (cudaStreamEndCapture(stream, &graph) == cudaSuccess) cudaGraphDestroy(graph);
    throw;
  }
  CheckCuda(cudaStreamEndCapture(stream, &graph), "end a graph");
  cudaGraphExec_t ready = nullptr;
  const cudaError_t status = cudaGraphInstantiate(&ready, graph);
  cudaGraphDestroy(graph);
  CheckCuda(status, "prepare a graph");
  return {ready, cudaGraphExecDestroy};
}

}  // namespace

// Those of one device context, which serves one run at a time.
struct HalfStack::Graphs {
  void Run(DeviceContext& device, const HalfStack& stack, const LoDTensor& x, Weights present,
           std::byte* result) {
    const std::span<const int64_t> given = x.lod().last();
    const int64_t rows = cuda::HalfGemm::MostRowsLike(x.dims()[0]);
    const auto count = static_cast<int64_t>(std::bit_ceil(given.size() - 1));
    if (rows > most_rows || present.addresses != weights.addresses) by_size.clear();
    weights = std::move(present);
    if (rows > most_rows) {
      const auto more = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(rows)));
      offsets = device.allocator().Allocate((kMostGraphRows + 1) * sizeof(int64_t));
      memory = device.allocator().Allocate(Layout::BytesFor(stack, more));
      most_rows = more;
    }
    const Layout layout(stack, rows, {offsets.data<int64_t>(), count}, memory.data());

    PooledVector<int64_t> padded(count + 1, given.back());
    std::ranges::copy(given, padded.begin());
    const auto bytes = static_cast<int64_t>(padded.size() * sizeof(int64_t));
    const CopyRange inputs[] = {
        {offsets.data(), static_cast<const std::byte*>(cuda::Staged(device, padded.data(), bytes)),
         bytes},
        {layout.slots.front(), x.raw_data(), x.bytes()}};
    device.CopyRanges(inputs);

    // The first run of a size loads its kernels, and the second is captured.
    auto* const stream = static_cast<cudaStream_t>(device.stream());
    const auto launch = [&] { LaunchAll(device, stack, layout, weights); };
    const auto [graph, is_new] = by_size.try_emplace({rows, count});
    if (!is_new && !graph->second) graph->second = Capture(stream, launch);
    is_new ? launch() : CheckCuda(cudaGraphLaunch(graph->second.get(), stream), "launch a graph");

    const CopyRange output = {result, layout.slots.back(), x.dims()[0] * stack.row_bytes.back()};
    device.CopyRanges({&output, 1});
  }

  Weights weights;
  Buffer offsets, memory;
  int64_t most_rows = 0;
  std::map<std::pair<int64_t, int64_t>, std::shared_ptr<CUgraphExec_st>> by_size;
};

void HalfStack::Run(DeviceContext& device, const LoDTensor& x,
                    std::span<const Tensor* const> parameters, std::byte* result) const {
  const int64_t rows = x.dims()[0];
  if (rows == 0) return;
  Weights weights(device, *this, parameters);
  // A caller's stream may be one that cannot be captured, or that the caller is capturing.
  if (std::max(rows, SequencesOf(x.lod()).count) > kMostGraphRows || device.has_callers_stream()) {
    const Buffer memory = device.allocator().Allocate(Layout::BytesFor(*this, rows));
    Layout layout(*this, rows, SequencesOn(device, x.lod()), memory.data());
    layout.slots.front() = const_cast<std::byte*>(x.raw_data());
    layout.slots.back() = result;
    return LaunchAll(device, *this, layout, weights);
  }
  std::unique_lock lock(mutex);
  std::shared_ptr<Graphs>& own = graphs[&device];
  if (!own) own = std::make_shared<Graphs>();
  lock.unlock();
  own->Run(device, *this, x, std::move(weights), result);
}

}  // namespace lodflow
