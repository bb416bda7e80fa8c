// The recurrent engine, as an operator's file sees it.
#pragma once

#include <cstring>
#include <utility>

#include "framework/tensor.h"
#include "operators/recurrent/engine/job.h"

#ifdef __CUDACC__
#include "operators/recurrent/engine/cuda/cluster_kernel.h"
#include "operators/recurrent/engine/cuda/column_kernel.h"
#include "operators/recurrent/engine/cuda/grid_kernel.h"
#include "operators/recurrent/engine/cuda/step_kernel.h"
#endif

namespace lodflow::recurrent {
inline namespace LODFLOW_TARGET {

/// A cell, with its code for the device that this file is compiled for.
template <class Cell>
class Compiled {
 public:
  explicit Compiled(const Cell& cell, SimdFormula simd_formula = nullptr) : cell_(cell) {
    code_.simd_formula = simd_formula;
    code_.is_square = Cell::kSquare;
    code_.is_gradient = Cell::kSource.is_gradient;
    if constexpr (requires { cell.Special(); }) code_.is_special = cell.Special();
    code_.header = Cell::kSource.header;
    code_.name = Cell::kSource.name;
    code_.first_states = Locations<0>(Role::kFirstState, Cell::kStates);
    code_.last_states = Locations<0>(Role::kLastState, Cell::kStates);
    AddStage<0>();
#ifdef __CUDACC__
    AddKernels();
#endif
  }

  Job NewJob(DataType type, const LoD& lod, bool reverse) const {
    static_assert(sizeof(Cell) <= sizeof(Job::cell));
    Job job = {{.reverse = reverse}, &code_, type, lod};
    std::memcpy(job.cell, &cell_, sizeof cell_);
    return job;
  }

 private:
  template <int kStage>
  static std::vector<Location> Locations(Role role, int count) {
    std::vector<Location> locations(count);
    for (int k = 0; k < count; ++k) locations[k] = LocationOf<Cell, kStage>(role, k);
    return locations;
  }

  template <int kStage>
  void AddStage() {
    constexpr Stage kShape = Cell::Shape(kStage);
    code_.stages.push_back({kShape, Locations<kStage>(Role::kLoad, kShape.loads),
                            Locations<kStage>(Role::kConstant, kShape.constants),
                            Locations<kStage>(Role::kStore, kShape.stores)});
#ifndef __CUDACC__
    AddFormula<kStage>();
#endif
    if constexpr (kStage + 1 < Cell::kStages) AddStage<kStage + 1>();
  }

#ifdef __CUDACC__
  void AddKernels() {
    const auto add = [&](const KernelKey& key, auto* kernel) {
      code_.kernels[key] = reinterpret_cast<const void*>(kernel);
    };
    const Precision single = Precision::Of(DataType::kFloat32);
    add({KernelPath::kStep, single}, StepKernel<Cell, float>);
    add({KernelPath::kStep, Precision::Of(DataType::kFloat64)}, StepKernel<Cell, double>);
    if constexpr (Cell::kSquare) {
      [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
        (add({KernelPath::kCluster, single, kClusterLimits[kIndex]},
             ClusterKernel<Cell, float, float, kClusterLimits[kIndex]>),
         ...);
      }
      (std::make_index_sequence<kClusterLimits.size()>());
      add({KernelPath::kGrid, single}, GridKernel<Cell, float, float>);
      add({KernelPath::kGrid, kTf32Precision}, GridKernel<Cell, float, cuda::Tf32>);
      add({KernelPath::kColumn, single}, ColumnKernel<Cell, float>);
    }
  }
#else
  template <int kStage>
  void AddFormula() {
    constexpr Stage kShape = Cell::Shape(kStage);
    constexpr int kRead = kShape.sums + kShape.loads + kShape.constants;
    constexpr int kWritten = kShape.stores + Cell::Shape((kStage + 1) % Cell::kStages).operands;
    std::vector<Symbol> in;
    in.reserve(kRead + Cell::kStates);
    for (int i = 0; i < kRead + Cell::kStates; ++i) in.push_back(Symbol::Input(i));
    std::vector<Symbol> out(kWritten, Symbol(0.0));
    out.insert(out.end(), in.begin() + kRead, in.end());
    const Symbol* loads = in.data() + kShape.sums;
    cell_.template Run<kStage>(Unit<Symbol>{in.data(), loads, loads + kShape.loads,
                                            out.data() + kWritten, out.data(),
                                            out.data() + kShape.stores});
    code_.formulas.emplace_back(out);
  }
#endif

  Cell cell_;
  CellCode code_;
};

inline void RunJobs(DeviceContext& device, std::span<Job> jobs, Narrowing narrowing = {}) {
  for (Job& job : jobs) {
    job.precision = device.PrecisionOf(job.type);
    job.narrowing = narrowing;
  }
#ifdef __CUDACC__
  RunOnGpu(device, jobs);
#else
  RunOnCpu(device, jobs);
#endif
}

}  // namespace LODFLOW_TARGET

/// A matrix as chunks of equally many columns. `data` may be null.
template <class T>
struct Blocks {
  Columns operator[](int chunk) const {
    if (data == nullptr) return {};
    return {const_cast<T*>(data) + chunk * width, static_cast<int>(pitch), static_cast<int>(width)};
  }

  /// The columns from a chunk on, in chunks of another width.
  Blocks From(int chunk, int64_t other_width) const {
    return {static_cast<const T*>((*this)[chunk].data), other_width, pitch};
  }

  /// Fills in `count` places of a stage with the first chunks.
  void Bind(Columns* to, int count) const {
    for (int k = 0; k < count; ++k) to[k] = (*this)[k];
  }

  const T* data;
  int64_t width;
  int64_t pitch = width;
};

template <class T>
Columns Whole(const T* data, int64_t width) {
  return Blocks<T>{data, width}[0];
}

/// Gives a stage its units and its matrix, which starts `offset` elements into `weights`.
inline void BindMatrix(Job& job, int stage, int64_t units, const Tensor& weights, int64_t offset,
                       int64_t pitch, bool transposed) {
  job.weights[stage] = &weights.buffer();
  job.stages[stage] = {static_cast<int>(units), static_cast<int>(pitch), transposed,
                       weights.raw_data() + offset * SizeOf(weights.dtype())};
}

}  // namespace lodflow::recurrent
