#include "operators/recurrent/engine/cell_source.h"

#include <algorithm>

#include "framework/program.h"
#include "operators/recurrent/engine/cuda/launch.h"
#include "platform/codegen/expression_code.h"

namespace lodflow::recurrent {
namespace {

constexpr std::string_view kSource = R"(#include "operators/recurrent/engine/cuda/{}.h"
#include "platform/cuda/mma_16bit.h"
{}
namespace lodflow::recurrent {{

struct SizedCell : {} {{
  static constexpr int kUnits = {};
{}}};

template __global__ void {}<SizedCell, {}>(const __grid_constant__ {});

}}
)";

constexpr std::string_view kBindings = R"(  using Narrow = {};
  static constexpr bool kHasStepRows = {};
  __forceinline__ static constexpr Binding BindingOf(int tensor) {{
{}    return {{}};
  }}
)";

// The struct that cell.h describes.
constexpr std::string_view kGeneratedCell =
    R"(#include "operators/recurrent/engine/cuda/fast_gate.h"
#include "platform/codegen/cuda/runtime_math.h"

namespace lodflow::generated::cell {{
using namespace recurrent;

float Sigmoid(float x) {{ return Gate(Activation::kSigmoid, x); }}
float Tanh(float x) {{ return Gate(Activation::kTanh, x); }}
using generated::Sigmoid, generated::Tanh;

struct Cell {{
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

std::string_view NameOf(OperandType type) {
  constexpr std::array<std::string_view, 6> kNames = {
      "cuda::BFloat16", "cuda::Float16", "cuda::Tf32", "cuda::BFloat16x3", "float", "double"};
  return kNames.at(static_cast<size_t>(type));
}

Kernel KernelFor(const KernelKey& key, bool is_gradient) {
  const std::string storage(NameOf(Precision::Of(key.precision.storage).operand));
  const std::string_view operand = NameOf(key.precision.operand);
  const std::string types = Format("{}, {}", storage, operand);
  switch (key.path) {
    case KernelPath::kCluster:
      return {"cluster_kernel", "ClusterKernel", "ClusterLaunch",
              Format("{}, {}", types, key.cluster_limit)};
    case KernelPath::kMma:
      return {"mma_kernel", "MmaKernel", "MmaLaunch",
              Format("{}, {}, {}, {}", operand, key.block_units, key.tiles, is_gradient)};
    case KernelPath::kGrid:
      return {"grid_kernel", "GridKernel", "GridLaunch", types};
    case KernelPath::kColumn:
      return {"column_kernel", "ColumnKernel", "GridLaunch", storage};
    default:
      return {"step_kernel", "StepKernel", "StepLaunch", storage};
  }
}

std::string DefinitionOf(const CellCode& code) {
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
  return Format(kGeneratedCell, code.states(), code.stages.size(), shapes, locations, work);
}

std::string MembersFor(const KernelKey& key, const Specialization& known) {
  if (!known.is_bound) return "";
  std::string bindings;
  for (int t = 0; t < kMaxTensors; ++t) {
    const auto [base, offset, pitch, narrow] = known.bindings.at(t);
    if (pitch == 0) continue;
    bindings += Format("    if (tensor == {}) return {{{}, {}, {}, {}}};\n", t, base, offset, pitch,
                       narrow != 0);
  }
  return Format(kBindings, NameOf(key.precision.operand), known.has_step_rows, bindings) +
         (known.special ? "  static constexpr bool Special() { return true; }\n" : "");
}

Binding BindingOf(const Job& job, int tensor, int base) {
  const Columns &own = job.tensors[tensor], &other = job.tensors[base];
  const auto pitch_bytes = [&](int t) {
    return job.tensors[t].pitch * ((job.narrow_tensors >> t & 1) != 0 ? 2 : SizeOf(job.type));
  };
  const int64_t offset =
      reinterpret_cast<intptr_t>(own.data) - reinterpret_cast<intptr_t>(other.data);
  const bool shares = own.data != nullptr && pitch_bytes(tensor) == pitch_bytes(base) &&
                      std::abs(offset) < pitch_bytes(base);
  return {shares ? base : tensor, shares ? static_cast<int>(offset) : 0,
          own.data != nullptr ? own.pitch : 0, (job.narrow_tensors >> tensor & 1) != 0};
}

}  // namespace

std::string SourceOf(const CellCode& code, const KernelKey& key, const Specialization& known) {
  const Kernel kernel = KernelFor(key, code.is_gradient);
  const bool built_in = !code.name.empty();
  return Format(kSource, kernel.header,
                built_in ? Format("#include \"{}\"\n", code.header) : DefinitionOf(code),
                built_in ? code.name : "generated::cell::Cell", known.units, MembersFor(key, known),
                kernel.name, kernel.arguments, kernel.launch);
}

Specialization SpecializationOf(std::span<const Job> jobs) {
  const Job &first = jobs.front(), &last = jobs.back();
  Specialization known = {.units = first.stages[0].units,
                          .special = first.code->is_special && last.code->is_special,
                          .has_step_rows = first.step_rows != nullptr || last.step_rows != nullptr,
                          .is_bound = true};
  // Only tensors with a row for each step are joined. The others could lie close by chance.
  uint64_t of_steps = 0;
  for (const StageCode& stage : first.code->stages) {
    for (const auto* locations : {&stage.load_locations, &stage.store_locations}) {
      for (const Location location : *locations)
        of_steps |= location.tensor >= 0 ? uint64_t{1} << location.tensor : 0;
    }
  }
  for (int t = 0; t < kMaxTensors; ++t) {
    Binding own = BindingOf(first, t, t);
    if (own.pitch != BindingOf(last, t, t).pitch) own.pitch = Binding::kUnknown;
    for (int base = 0; base < t && own.base == t && own.pitch > 0; ++base) {
      if ((of_steps >> t & of_steps >> base & 1) == 0) continue;
      const Binding a = BindingOf(first, t, base), b = BindingOf(last, t, base);
      if (a.base == b.base && a.offset == b.offset) own = a;
    }
    known.bindings.at(t) = {own.base, own.offset, own.pitch, own.narrow};
  }
  return known;
}

bool SuitsGrid(const CellCode& code) {
  int depth = 0;
  for (const StageCode& stage : code.stages)
    depth += stage.op == CrossUnitOp::kGemm ? TileDepth(stage) : 0;
  return code.is_square && depth <= 384;
}

// A thread holds 32 weights of each square of units × units in a matrix. Beyond six squares they
// spill from its registers, which still pays while the spills of a narrow cell stay in the L1
// cache.
std::map<KernelKey, std::string> SourcesOf(const CellCode& code, int units, Precision precision,
                                           int architecture) {
  int squares = 0;
  bool narrow = true;
  bool only_gemms = true;
  for (const StageCode& stage : code.stages) {
    only_gemms &= stage.op == CrossUnitOp::kGemm;
    if (stage.op != CrossUnitOp::kGemm) continue;
    squares += stage.operands * stage.sums;
    narrow &= stage.operands <= 4 && stage.sums <= 4;
  }
  std::map<KernelKey, std::string> sources;
  const auto add = [&](const KernelKey& key) { sources[key] = SourceOf(code, key, {units}); };
  const Precision unrounded = Precision::Of(precision.storage);
  add({KernelPath::kStep, unrounded});
  if (precision.storage != DataType::kFloat32) return sources;

  const auto* limit = std::ranges::lower_bound(kClusterLimits, (units + kWarp - 1) / kWarp);
  constexpr std::array<int, kClusterLimits.size() + 1> kMaxSquares = {12, 12, 6, 4, -1};
  const bool fits_cluster =
      architecture >= 90 && narrow && squares <= kMaxSquares.at(limit - kClusterLimits.begin());
  if (fits_cluster) add({KernelPath::kCluster, unrounded, *limit});
  if (architecture >= 80 && SuitsGrid(code) && (!fits_cluster || units > 8 * kWarp)) {
    add({KernelPath::kGrid, precision.Rounds() ? kTf32Precision : unrounded});
    if (narrow && only_gemms) add({KernelPath::kColumn, unrounded});
  }
  return sources;
}

}  // namespace lodflow::recurrent
