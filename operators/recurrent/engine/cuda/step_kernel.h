// The fused pointwise kernel of one stage, whose sums are in global memory. After a GEMM by cuBLAS,
// this is the path for any width and any GPU.
#pragma once

#include "operators/recurrent/engine/cuda/access.h"

namespace lodflow::recurrent {

/// A warp runs the kWarpUnits units from `first` on, of the sequence at `place`. The sums of a
/// split-K GEMM come in `splits` rows that are yet to be added.
template <class Cell, int kStage, class T>
__device__ __forceinline__ void RunUnits(const SteppedJob& job, long long step, long long place,
                                         int first, int splits) {
  using Sum = Accumulator<T>;
  constexpr Stage kShape = kShapeOf<Cell, kStage>;
  constexpr int kNext = kShapeOf<Cell, kStage + 1>.operands;
  constexpr int kEach = kWarpUnits / kWarp;
  const int units = job.stages[kStage].units;
  const Sequence sequence = job.sequences[place];
  const int unit = first + threadIdx.x % kWarp;
  const auto real = [&](int u) { return unit + u * kWarp < units; };
  T* kept = static_cast<T*>(job.state) + place * job.pitch + unit;
  T* operand =
      static_cast<T*>(job.operands[(kStage + 1) % Cell::kStages]) + place * job.pitch + unit;

  Sum sums[kEach][AtLeastOne(kShape.sums)] = {};
  Sum loads[kEach][AtLeastOne(kShape.loads)], constants[kEach][AtLeastOne(kShape.constants)];
  Sum state[kEach][AtLeastOne(Cell::kStates)];
  const auto read = [&](auto& to, int k, const auto* from, bool exists) {
    Repeat<kEach>([&](int u) { to[u][k] = LoadIf(exists & real(u), from + u * kWarp); });
  };
  const auto read_row = [&](auto& to, Role role, int k, long long row) {
    const Located at = Locate<Cell, kStage>(job, role, k);
    Repeat<kEach>([&](int u) { to[u][k] = LoadRaw<T>(at.After(u * kWarp), row, unit, real(u)); });
  };
  Repeat<Cell::kStates>([&](int k) {
    if (Cell::Shape(kStage).Reads(k)) read(state, k, kept + k * job.state_units, true);
  });
  Repeat<kShape.constants>([&](int k) { read_row(constants, Role::kConstant, k, 0); });
  const long long row = sequence.RowAt(job, step);
  Repeat<kShape.loads>([&](int k) { read_row(loads, Role::kLoad, k, row); });

  if constexpr (kShape.op == CrossUnitOp::kGemm) {
    // Many loads are under way before the first is needed.
    constexpr int kSums = kShape.sums;
    constexpr int kAtOnce = sizeof(Sum) == 4 ? AtLeastOne(8 / kSums) : 1;
    const Sum* split = static_cast<const Sum*>(job.sums) + place * job.sums_pitch + unit;
    for (int p = 0; p < splits; p += kAtOnce, split += kAtOnce * kSums * units) {
      Sum terms[kEach][kAtOnce * kSums];
      Repeat<kAtOnce * kSums>(
          [&](int i) { read(terms, i, split + i * units, p + i / kSums < splits); });
      Repeat<kAtOnce * kSums>(
          [&](int i) { Repeat<kEach>([&](int u) { sums[u][i % kSums] += terms[u][i]; }); });
    }
  } else {
    constexpr CrossUnitOp kOp = kShape.op;
    const T* given = static_cast<const T*>(job.operands[kStage]) + place * job.pitch;
    Repeat<kShape.sums>([&](int k) {
      Sum total = Neutral<kOp, Sum>();
      for (int j = threadIdx.x % kWarp; j < units; j += kWarp) {
        total = Combined<kOp>(total, Sum(given[k * units + j]));
      }
      total = OverWarp<kOp>(total);
      Repeat<kEach>([&](int u) { sums[u][k] = total; });
    });
  }

  Sum stores[kEach][AtLeastOne(kShape.stores)], next[kEach][AtLeastOne(kNext)];
  Repeat<kEach>([&](int u) {
    WidenLoads<Cell, kStage>(job, loads[u]);
    RunCell<kStage>(CellOf<Cell>(job),
                    Unit<Sum>{sums[u], loads[u], constants[u], state[u], stores[u], next[u]});
  });
  const auto write = [&](const auto& from, int k, T* to) {
    Repeat<kEach>([&](int u) { StoreIf(real(u), to + u * kWarp, T(from[u][k])); });
  };
  Repeat<kNext>([&](int k) { write(next, k, operand + k * units); });
  Repeat<Cell::kStates>([&](int k) {
    if (Cell::Shape(kStage).Writes(k)) write(state, k, kept + k * job.state_units);
  });
  Repeat<kShape.stores>([&](int k) {
    const Located at = Locate<Cell, kStage>(job, Role::kStore, k);
    Repeat<kEach>(
        [&](int u) { StoreValue<Cell>(at.After(u * kWarp), row, unit, real(u), stores[u][k]); });
  });
}

template <class Cell, class T, int kStage = 0>
__device__ __forceinline__ void RunStep(const StepLaunch& launch, long long place) {
  if constexpr (kStage + 1 < Cell::kStages) {
    if (launch.stage > kStage) return RunStep<Cell, T, kStage + 1>(launch, place);
  }
  RunUnits<Cell, kStage, T>(launch.jobs[blockIdx.z], launch.step, place, blockIdx.y * kWarpUnits,
                            launch.splits);
}

template <class Cell, class T>
__global__ void __launch_bounds__(kStepWarps* kWarp)
    StepKernel(const __grid_constant__ StepLaunch launch) {
  static_assert(sizeof(T) == sizeof(Accumulator<T>), "a GEMM leaves its sums in the storage type");
  const long long place = static_cast<long long>(blockIdx.x) * kStepWarps + threadIdx.x / kWarp;
  if (place < launch.running) RunStep<Cell, T>(launch, place);
}

}  // namespace lodflow::recurrent
