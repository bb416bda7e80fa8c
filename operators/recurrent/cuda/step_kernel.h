// The work of a stage after cuBLAS has done its product: the path for any width and any GPU.
#pragma once

#include "operators/recurrent/cuda/launch.h"

namespace lodflow::recurrent {

template <class T>
__device__ T Load(const Columns& columns, long long row, int column) {
  return columns.data != nullptr ? static_cast<const T*>(columns.data)[row * columns.pitch + column]
                                 : T(0);
}

template <class T>
__device__ void Store(const Columns& columns, long long row, int column, T value) {
  if (columns.data != nullptr) static_cast<T*>(columns.data)[row * columns.pitch + column] = value;
}

template <class T>
__device__ T Constant(const void* values, int unit) {
  return values != nullptr ? static_cast<const T*>(values)[unit] : T(0);
}

template <class Cell>
__device__ const Cell& CellOf(const Recurrence& job) {
  return *reinterpret_cast<const Cell*>(job.cell);
}

/// Calls `visit(k)` for each k < kCount, unrolled, so that arrays indexed by it stay in registers.
template <int kCount, class Visit>
__device__ __forceinline__ void Repeat(const Visit& visit) {
  if constexpr (kCount > 0) {
#pragma unroll
    for (int k = 0; k < kCount; ++k) visit(k);
  }
}

template <class Cell, int kStage>
inline constexpr Stage kShapeOf = Cell::Shape(kStage % Cell::kStages);

template <class Cell, int kStage, class T>
__global__ void __launch_bounds__(kStepThreads)
    StepKernel(const __grid_constant__ StepLaunch launch) {
  constexpr Stage kShape = kShapeOf<Cell, kStage>;
  const StageData& data = launch.job.stages[kStage];
  const int unit = blockIdx.y * blockDim.x + threadIdx.x;
  const long long place = static_cast<long long>(blockIdx.x) * blockDim.y + threadIdx.y;
  if (unit >= data.units || place >= launch.running) return;
  const Sequence sequence = launch.sequences[place];
  const long long row =
      sequence.first_row + (launch.job.reverse ? sequence.length - 1 - launch.step : launch.step);
  T* kept = static_cast<T*>(launch.state) + place * launch.pitch + unit;
  const Columns products = {const_cast<void*>(launch.sums), kShape.sums * data.units};

  T sums[kMostValues], loads[kMostValues], constants[kMostValues];
  T state[kMostStates], stores[kMostValues], next[kMostValues];
  Repeat<kShape.sums>([&](int k) { sums[k] = Load<T>(products, place, k * data.units + unit); });
  Repeat<kShape.loads>([&](int k) { loads[k] = Load<T>(data.loads[k], row, unit); });
  Repeat<kShape.constants>([&](int k) { constants[k] = Constant<T>(data.constants[k], unit); });
  Repeat<Cell::kStates>([&](int k) { state[k] = kept[k * launch.state_units]; });
  CellOf<Cell>(launch.job)
      .template Run<kStage>(Unit<T>{sums, loads, constants, state, stores, next});
  Repeat<Cell::kStates>([&](int k) { kept[k * launch.state_units] = state[k]; });
  Repeat<kShape.stores>([&](int k) { Store(data.stores[k], row, unit, stores[k]); });
  Repeat<kShapeOf<Cell, kStage + 1>.operands>([&](int k) {
    static_cast<T*>(launch.next)[place * launch.pitch + k * data.units + unit] = next[k];
  });
}

}  // namespace lodflow::recurrent
