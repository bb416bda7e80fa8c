// Prints a generated cell as the struct that cell.h describes.
#include <algorithm>

#include "framework/program.h"
#include "operators/recurrent/engine/cuda/launch.h"
#include "operators/recurrent/engine/generated_cell.h"
#include "platform/codegen/expression_code.h"

namespace lodflow::recurrent {
namespace {

constexpr std::string_view kSource = R"(#include "operators/recurrent/engine/cuda/{}.h"
#include "operators/recurrent/engine/cuda/fast_gate.h"
#include "platform/codegen/cuda/runtime_math.h"

namespace lodflow::generated::cell {{
using namespace recurrent;

float Sigmoid(float x) {{ return Gate(Activation::kSigmoid, x); }}
float Tanh(float x) {{ return Gate(Activation::kTanh, x); }}
using generated::Sigmoid, generated::Tanh;

struct Cell {{
  static constexpr int kUnits = {};
  static constexpr int kStates = {};
  static constexpr int kStages = {};

  static constexpr Stage Shape(int stage) {{
{}    return {{}};
  }}

  __forceinline__ static constexpr Location Where(Role role, int stage, int k) {{
{}    return {{}};
  }}

  template <int kStage, class T>
  __forceinline__ void Run(const Unit<T>& u) const {{
{}  }}
}};

}}

namespace lodflow::recurrent {{
template __global__ void {}<generated::cell::Cell, {}>(const __grid_constant__ {});
}}
)";

std::string LocationsOf(Role role, int stage, const std::vector<Location>& locations) {
  std::string text;
  for (size_t k = 0; k < locations.size(); ++k) {
    if (locations[k].tensor < 0) continue;
    text += Format("    if (role == Role({}) && stage == {} && k == {}) return {{{}, {}}};\n",
                   static_cast<int>(role), stage, k, locations[k].tensor, locations[k].chunk);
  }
  return text;
}

std::string WorkOf(const CellCode& code, int number) {
  const StageCode& stage = code.stages[number];
  const auto add = [](Names& names, std::string_view array, int count) {
    for (int k = 0; k < count; ++k) names.push_back(Format("u.{}[{}]", array, k));
  };
  Names inputs;
  add(inputs, "sums", stage.sums);
  add(inputs, "loads", stage.loads);
  add(inputs, "constants", stage.constants);
  add(inputs, "state", code.states());
  Names outputs;
  add(outputs, "stores", stage.stores);
  add(outputs, "next", code.stages[(number + 1) % code.stages.size()].operands);
  for (int k = 0; k < code.states(); ++k) {
    if (stage.Writes(k)) outputs.push_back(Format("u.state[{}]", k));
  }
  return Format("    if constexpr (kStage == {}) {{\n{}    }}\n", number,
                PrintStatements(code.formulas[number], inputs, outputs));
}

struct Kernel {
  std::string_view header;
  std::string_view name;
  std::string_view launch;
  std::string arguments;  // Of the template, after the cell.
};

Kernel KernelFor(const KernelKey& key) {
  std::string storage;
  VisitAmong<float, double>(key.precision.storage, [&]<class T>(T) {
    storage = std::is_same_v<T, float> ? "float" : "double";
  });
  const std::string types =
      storage + ", " + (key.precision.operand == OperandType::kTf32 ? "cuda::Tf32" : storage);
  switch (key.path) {
    case KernelPath::kCluster:
      return {"cluster_kernel", "ClusterKernel", "ClusterLaunch",
              Format("{}, {}", types, key.cluster_limit)};
    case KernelPath::kGrid:
      return {"grid_kernel", "GridKernel", "GridLaunch", types};
    case KernelPath::kColumn:
      return {"column_kernel", "ColumnKernel", "GridLaunch", storage};
    default:
      return {"step_kernel", "StepKernel", "StepLaunch", storage};
  }
}

std::string SourceOf(const CellCode& code, int units, const Kernel& kernel) {
  std::string shapes;
  std::string locations = LocationsOf(Role::kFirstState, 0, code.first_states) +
                          LocationsOf(Role::kLastState, 0, code.last_states);
  std::string work;
  for (int s = 0; s < std::ssize(code.stages); ++s) {
    const StageCode& stage = code.stages[s];
    shapes += Format(
        "    if (stage == {}) return {{{}, {}, {}, {}, {}, CrossUnitOp({}), {}ULL, {}ULL}};\n", s,
        stage.operands, stage.sums, stage.loads, stage.constants, stage.stores,
        static_cast<int>(stage.op), std::to_string(stage.reads), std::to_string(stage.writes));
    locations += LocationsOf(Role::kLoad, s, stage.load_locations) +
                 LocationsOf(Role::kConstant, s, stage.constant_locations) +
                 LocationsOf(Role::kStore, s, stage.store_locations);
    work += WorkOf(code, s);
  }
  return Format(kSource, kernel.header, units, code.states(), code.stages.size(), shapes, locations,
                work, kernel.name, kernel.arguments, kernel.launch);
}

}  // namespace

// A thread holds 32 weights of each square of units × units in a matrix. Beyond six squares they
// spill from its registers, which still pays while the spills of a narrow cell stay in the L1
// cache.
std::map<KernelKey, std::string> SourcesOf(const CellCode& code, int units, Precision precision,
                                           int architecture) {
  int squares = 0;
  int tiles = 0;
  bool narrow = true;
  bool only_gemms = true;
  for (const StageCode& stage : code.stages) {
    only_gemms &= stage.op == CrossUnitOp::kGemm;
    if (stage.op != CrossUnitOp::kGemm) continue;
    squares += stage.operands * stage.sums;
    tiles += TileDepth(stage) / 64;
    narrow &= stage.operands <= 4 && stage.sums <= 4;
  }
  std::map<KernelKey, std::string> sources;
  const auto add = [&](const KernelKey& key) {
    sources[key] = SourceOf(code, units, KernelFor(key));
  };
  // Only the grid kernel uses tensor cores, and so only it gains from rounded operands.
  const Precision unrounded = Precision::Of(precision.storage);
  add({KernelPath::kStep, unrounded});
  if (precision.storage != DataType::kFloat32) return sources;

  const auto* limit = std::ranges::lower_bound(kClusterLimits, (units + kWarp - 1) / kWarp);
  constexpr std::array<int, kClusterLimits.size() + 1> kMaxSquares = {12, 12, 6, 4, -1};
  const bool fits_cluster =
      architecture >= 90 && narrow && squares <= kMaxSquares.at(limit - kClusterLimits.begin());
  if (fits_cluster) add({KernelPath::kCluster, unrounded, *limit});
  if (architecture >= 80 && tiles <= 6 && (!fits_cluster || units > 8 * kWarp)) {
    add({KernelPath::kGrid, precision});
    if (narrow && only_gemms) add({KernelPath::kColumn, unrounded});
  }
  return sources;
}

}  // namespace lodflow::recurrent
