// What the engines take. Operators make a Job with engine.h.
#pragma once

#include <array>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string_view>
#include <vector>

#include "framework/lod.h"
#include "operators/recurrent/engine/cell.h"
#include "operators/recurrent/engine/narrowing.h"
#include "platform/cpu/simd.h"
#include "platform/expression.h"
#include "platform/precision.h"

namespace lodflow::recurrent {

/// The sizes of cluster that kernels are compiled for. Smaller ones leave more registers.
inline constexpr std::array<int, 4> kClusterLimits = {1, 4, 8, 12};

/// The GPU's ways to run a cell. cuda/step_kernel.h and its neighbours describe them.
enum class KernelPath { kStep, kCluster, kGrid, kColumn, kMma };

struct KernelKey {
  auto operator<=>(const KernelKey&) const = default;

  KernelPath path;
  Precision precision;
  int cluster_limit = 0;  ///< For kCluster, one of kClusterLimits.
  int block_units = 0;    ///< For kMma, as in MmaShape.
  int tiles = 0;
};

/// What a kernel may assume of its jobs, if it is compiled for them.
struct Specialization {
  auto operator<=>(const Specialization&) const = default;

  int units = 0;
  bool special = false;  ///< As the cell's Special().
  bool has_step_rows = false;
  /// The members of a Binding for each tensor, if `is_bound`.
  bool is_bound = false;
  std::array<std::array<int, 4>, kMaxTensors> bindings = {};
};

struct StageCode : Stage {
  std::vector<Location> load_locations;
  std::vector<Location> constant_locations;
  std::vector<Location> store_locations;
};

/// A formula that was compiled with the library, for rows whose width is a multiple of 16.
using SimdFormula = void (*)(const simd::Rows<const float>* inputs,
                             const simd::Rows<float>* outputs, int rows, int width);

/// A cell in the form that one device runs.
struct CellCode {
  int states() const { return static_cast<int>(first_states.size()); }

  std::vector<StageCode> stages;
  std::vector<Location> first_states;
  std::vector<Location> last_states;
  bool is_square = true;
  bool is_gradient = false;
  bool is_special = false;  ///< As the cell's Special().

  /// For the CPU, each stage as a function from sums, loads, constants and state to stores, the
  /// next operand and the states that it writes.
  std::vector<Expression> formulas;
  /// The same, if the cell has one stage and such a version of it.
  SimdFormula simd_formula = nullptr;

  /// For the GPU. Every cell has a step kernel, and the others if its matrices suit them.
  std::map<KernelKey, const void*> kernels;
  /// Those for 16-bit operands suit one width and few shapes of batch, and are compiled when a job
  /// needs them. A built-in cell is then taken from its header, by the name of its type.
  struct RuntimeKernels {
    std::mutex mutex;
    std::map<std::pair<KernelKey, Specialization>, const void*> kernels;
  };
  std::shared_ptr<RuntimeKernels> runtime_kernels = std::make_shared<RuntimeKernels>();
  std::string_view header;
  std::string_view name;
};

struct Job : Recurrence {
  int StageCount() const { return static_cast<int>(code->stages.size()); }
  int After(int stage) const { return (stage + 1) % StageCount(); }
  int64_t OperandWidth(int stage) const {
    return code->stages[stage].operands * stages[(stage + StageCount() - 1) % StageCount()].units;
  }
  int64_t SumsWidth(int stage) const { return code->stages[stage].sums * stages[stage].units; }
  /// The number of values in all the matrices.
  int64_t Weights() const {
    int64_t count = 0;
    for (int s = 0; s < StageCount(); ++s) {
      if (code->stages[s].op == CrossUnitOp::kGemm) count += OperandWidth(s) * SumsWidth(s);
    }
    return count;
  }
  /// One of CellCode::kernels, or null. It rounds operands to TF32 at most.
  const void* Kernel(KernelPath path, int cluster_limit = 0) const {
    for (const Precision candidate :
         {precision.Rounds() ? kTf32Precision : precision, Precision::Of(type)}) {
      const auto found = code->kernels.find({path, candidate, cluster_limit});
      if (found != code->kernels.end()) return found->second;
    }
    return nullptr;
  }
  Columns At(Location location) const {
    if (location.tensor < 0 || tensors[location.tensor].data == nullptr) return {};
    Columns columns = tensors[location.tensor];
    columns.data =
        static_cast<std::byte*>(columns.data) + location.chunk * columns.width * SizeOf(type);
    return columns;
  }

  // For a cell that gives each value its own tensor.
  Columns* Loads(int stage) { return tensors + code->stages[stage].load_locations[0].tensor; }
  Columns* Constants(int stage) {
    return tensors + code->stages[stage].constant_locations[0].tensor;
  }
  Columns* Stores(int stage) { return tensors + code->stages[stage].store_locations[0].tensor; }
  Columns Stored(int stage, int k) const { return At(code->stages[stage].store_locations[k]); }
  Columns& FirstState(int k) { return tensors[code->first_states[k].tensor]; }
  Columns& LastState(int k) { return tensors[code->last_states[k].tensor]; }

  /// A stage's GEMM, for no rows yet.
  Product GemmOf(int stage) const {
    return {.type = type,
            .n = SumsWidth(stage),
            .k = OperandWidth(stage),
            .b = stages[stage].matrix,
            .transpose_b = stages[stage].transposed,
            .weights = weights[stage],
            .b_pitch = stages[stage].pitch,
            .precision = precision};
  }

  const CellCode* code = nullptr;
  DataType type = DataType::kFloat32;
  /// The cell runs over the sequences of the last level.
  LoD lod;
  /// Whether sequence i starts in row i, and so the rows of one step follow each other.
  bool time_major = false;
  /// Whether first and last states are in the order of a rank table, and not of the batch.
  bool sorted_by_length = false;
  /// The memory that holds each stage's matrix.
  std::array<const Buffer*, kMaxStages> weights = {};
  /// That of the GEMMs. RunJobs sets it to the device's for `type`.
  Precision precision = {};
  /// A bit for each tensor that holds the operand type, of 16 bits. See SavedValues.
  uint64_t narrow_tensors = 0;
  Narrowing narrowing;
};

/// The jobs must not depend on each other, and may run side by side.
void RunOnCpu(DeviceContext& device, std::span<const Job> jobs);
void RunOnGpu(DeviceContext& device, std::span<const Job> jobs);

}  // namespace lodflow::recurrent
