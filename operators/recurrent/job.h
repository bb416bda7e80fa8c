// What the engines take. Operators make a Job with engine.h.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "framework/lod.h"
#include "operators/recurrent/cell.h"
#include "platform/expression.h"

namespace lodflow::recurrent {

/// The sizes of cluster that kernels are compiled for. Smaller ones leave more registers.
inline constexpr std::array<int, 3> kClusterLimits = {4, 8, 12};

/// A cell in the form that one device runs.
struct CellCode {
  std::vector<Stage> stages;
  int states = 0;

  /// For the CPU, each stage as a function from sums, loads, constants and state to stores, the
  /// next operand and state.
  std::vector<Expression> formulas;

  /// For the GPU: a kernel for each stage, in float32 and float64.
  std::vector<std::array<const void*, 2>> step_kernels;
  /// And, if the stages' matrices suit them, one for each of kClusterLimits.
  std::array<const void*, kClusterLimits.size()> cluster_kernels = {};
  /// And one for the whole GPU, without and with TF32.
  std::array<const void*, 2> grid_kernels = {};
};

struct Job : Recurrence {
  int StageCount() const { return static_cast<int>(code->stages.size()); }
  int After(int stage) const { return (stage + 1) % StageCount(); }
  int64_t OperandWidth(int stage) const {
    return code->stages[stage].operands * stages[(stage + StageCount() - 1) % StageCount()].units;
  }
  int64_t SumsWidth(int stage) const { return code->stages[stage].sums * stages[stage].units; }
  /// A stage's product, for no rows yet.
  Product ProductOf(int stage) const {
    return {.type = type,
            .n = SumsWidth(stage),
            .k = OperandWidth(stage),
            .b = stages[stage].matrix,
            .transpose_b = stages[stage].transposed,
            .weights = weights[stage],
            .b_pitch = stages[stage].pitch};
  }

  const CellCode* code = nullptr;
  DataType type = DataType::kFloat32;
  /// The cell runs over the sequences of the last level.
  LoD lod;
  /// The memory that holds each stage's matrix.
  std::array<const Buffer*, kMostStages> weights = {};
};

/// The jobs must not depend on each other, and may run side by side.
void RunOnCpu(DeviceContext& device, std::span<const Job> jobs);
void RunOnGpu(DeviceContext& device, std::span<const Job> jobs);

}  // namespace lodflow::recurrent
