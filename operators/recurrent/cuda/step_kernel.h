// The work of a stage whose sums are in global memory. After a product by cuBLAS, this is the path
// for any width and any GPU.
#pragma once

#include "operators/recurrent/cuda/access.h"

namespace lodflow::recurrent {

/// A warp runs the kWarpUnits units from `first` on, of the sequence at `place`. Its sums come in
/// `parts` rows that are yet to be added.
template <class Cell, int kStage, class T>
__device__ __forceinline__ void RunUnits(const SteppedJob& job, long long step, long long place,
                                         int first, int parts) {
  constexpr Stage kShape = kShapeOf<Cell, kStage>;
  constexpr int kEach = kWarpUnits / kWarp;
  const StageData& data = job.stages[kStage];
  const Sequence sequence = job.sequences[place];
  const int unit = first + threadIdx.x % kWarp;
  const auto real = [&](int u) { return unit + u * kWarp < data.units; };
  T* kept = static_cast<T*>(job.state) + place * job.pitch + unit;
  T* operand =
      static_cast<T*>(job.operands[(kStage + 1) % Cell::kStages]) + place * job.pitch + unit;

  T sums[kEach][kMostValues] = {};
  T loads[kEach][kMostValues], constants[kEach][kMostValues], state[kEach][kMostStates];
  const auto read = [&](auto& to, int k, const T* from, bool exists) {
    Repeat<kEach>([&](int u) { to[u][k] = LoadIf(exists & real(u), from + u * kWarp); });
  };
  Repeat<Cell::kStates>([&](int k) { read(state, k, kept + k * job.state_units, true); });
  Repeat<kShape.constants>([&](int k) {
    read(constants, k, static_cast<const T*>(data.constants[k]) + unit,
         data.constants[k] != nullptr);
  });
  const long long row = sequence.first_row + (job.reverse ? sequence.length - 1 - step : step);
  Repeat<kShape.loads>([&](int k) {
    read(loads, k, AddressOf<T>(data.loads[k], row, unit), data.loads[k].pitch != 0);
  });
  // Many loads are under way before the first is needed.
  constexpr int kAtOnce = sizeof(T) == 4 ? 8 / kShape.sums : 1;
  const T* part = static_cast<const T*>(job.sums) + place * job.sums_pitch + unit;
  for (int p = 0; p < parts; p += kAtOnce, part += kAtOnce * kShape.sums * data.units) {
    T terms[kEach][kAtOnce * kShape.sums];
    Repeat<kAtOnce * kShape.sums>(
        [&](int i) { read(terms, i, part + i * data.units, p + i / kShape.sums < parts); });
    Repeat<kAtOnce * kShape.sums>(
        [&](int i) { Repeat<kEach>([&](int u) { sums[u][i % kShape.sums] += terms[u][i]; }); });
  }

  T stores[kEach][kMostValues], next[kEach][kMostValues];
  Repeat<kEach>([&](int u) {
    RunCell<kStage>(CellOf<Cell>(job),
                    Unit<T>{sums[u], loads[u], constants[u], state[u], stores[u], next[u]});
  });
  const auto write = [&](const auto& from, int k, T* to, bool exists) {
    Repeat<kEach>([&](int u) { StoreIf(exists & real(u), to + u * kWarp, from[u][k]); });
  };
  Repeat<kShapeOf<Cell, kStage + 1>.operands>(
      [&](int k) { write(next, k, operand + k * data.units, true); });
  Repeat<Cell::kStates>([&](int k) { write(state, k, kept + k * job.state_units, true); });
  Repeat<kShape.stores>([&](int k) {
    write(stores, k, AddressOf<T>(data.stores[k], row, unit), data.stores[k].pitch != 0);
  });
}

template <class Cell, int kStage, class T>
__global__ void __launch_bounds__(kStepWarps* kWarp)
    StepKernel(const __grid_constant__ StepLaunch launch) {
  const long long place = static_cast<long long>(blockIdx.x) * kStepWarps + threadIdx.x / kWarp;
  if (place >= launch.running) return;
  RunUnits<Cell, kStage, T>(launch.job, launch.step, place, blockIdx.y * kWarpUnits, launch.parts);
}

}  // namespace lodflow::recurrent
