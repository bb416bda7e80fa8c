#include "operators/scan/linear_scan.h"

#include <algorithm>

#include "operators/common/archive.h"
#include "platform/cpu/simd.h"
#include "platform/divide_up.h"
#include "platform/error.h"

namespace lodflow::scan {
namespace {

// The struct that cuda/scan_kernel.h takes.
constexpr std::string_view kSource = R"(#include "operators/recurrent/engine/cuda/fast_gate.h"
#include "operators/scan/cuda/scan_kernel.h"
#include "platform/codegen/cuda/runtime_math.h"

namespace lodflow::generated::linear {{

float Sigmoid(float x) {{ return recurrent::Gate(Activation::kSigmoid, x); }}
float Tanh(float x) {{ return recurrent::Gate(Activation::kTanh, x); }}
using generated::Sigmoid, generated::Tanh;

struct Scan {{
  using T = {};
  static constexpr bool kBackward = {};
  static constexpr int kEach = {}, kSegment = {};
{}
}};

}}

template __global__ void lodflow::scan::ScanKernel<lodflow::generated::linear::Scan>(
    const __grid_constant__ lodflow::scan::ScanJob);
)";

// A function that gives row k of a table of numbers, and the number of rows.
template <class Item, class Print>
std::string Table(std::string_view name, const std::vector<Item>& items, const Print& print) {
  std::string rows;
  for (const Item& item : items) rows += Format("{{{}}}, ", print(item));
  return Format(
      "  static constexpr int k{0} = {1};\n"
      "  __forceinline__ static constexpr scan::Numbers {0}(int k) {{\n"
      "    const scan::Numbers table[] = {{{2}{{}}}};\n"
      "    return table[k];\n"
      "  }}\n",
      name, items.size(), rows);
}

std::string FunctionOf(std::string_view name, const Expression& formula) {
  std::vector<std::string> inputs(Expression::kMaxInputs), outputs(formula.results().size());
  for (size_t k = 0; k < inputs.size(); ++k) inputs[k] = Format("in[{}]", k);
  for (size_t k = 0; k < outputs.size(); ++k) outputs[k] = Format("out[{}]", k);
  return Format("  __forceinline__ static void {}(const T* in, T* out) {{\n{}  }}\n", name,
                PrintStatements(formula, inputs, outputs));
}

}  // namespace

template <class Archive>
void Members(Archive& archive, View& view) {
  archive(view.tensor, view.offset, view.strides);
}
template <class Archive>
void Members(Archive& archive, LinearScan::Entry& entry) {
  archive(entry.row, entry.column, entry.compensates);
}
template <class Archive>
void Members(Archive& archive, LinearScan& s) {
  archive(s.sizes, s.loads, s.constants, s.states, s.outputs, s.input_shapes, s.constant_shapes,
          s.state_shapes, s.output_shapes, s.forward.formulas, s.forward.entries,
          s.backward.formulas, s.backward.entries);
}

std::vector<int64_t> Encode(const LinearScan& scan) { return ToWords(scan); }
LinearScan DecodeScan(std::span<const int64_t> words) { return FromWords<LinearScan>(words); }

int LinearScan::ThreadElements() const {
  int each = std::max(16 / static_cast<int>(states.size()), 1);
  while (sizes[kInner] % each != 0) --each;
  return each;
}

int64_t LinearScan::CountOf(const View& view) const {
  int64_t count = 1;
  for (int axis = 0; axis < kAxes; ++axis) count *= view.strides[axis] != 0 ? sizes[axis] : 1;
  return count;
}

std::string SourceOf(const LinearScan& scan, bool backward, DataType type) {
  const LinearScan::Direction& direction = backward ? scan.backward : scan.forward;
  const auto strides = [](const View& view) { return Join(view.strides); };
  const auto place = [](const LinearScan::Entry& e) {
    return Format("{}, {}, {}", e.row, e.column, e.Initial());
  };
  const std::string members =
      Format("  static constexpr int kOuterSize = {}, kInnerSize = {}, kLanesSize = {};\n",
             scan.sizes[kOuter], scan.sizes[kInner], scan.sizes[kLanes]) +
      Table("Loads", scan.loads, strides) + Table("Constants", scan.constants, strides) +
      Table("States", scan.states, strides) + Table("Outputs", scan.outputs, strides) +
      Table("Entries", direction.entries, place) + FunctionOf("Step", direction.step()) +
      FunctionOf("Summary", direction.summary()) + FunctionOf("Advance", scan.advance());
  return Format(kSource, type == DataType::kFloat32 ? "float" : "double", backward,
                scan.ThreadElements(), scan.SegmentLength(), members);
}

PerAxis TileOn(const DeviceContext& device, const LinearScan& scan) {
  if (device.place().is_host()) return {1, scan.sizes[kInner], simd::kTile};
  return {1, scan.ThreadElements(), 32};
}

// Several chunks in a sequence nearly double its work, so they are only as short as it takes to
// keep the device busy.
int64_t ChunkLength(const DeviceContext& device, const LinearScan& scan, int64_t rows,
                    int64_t longest) {
  const int64_t lanes = scan.sizes[kOuter] * scan.sizes[kLanes];
  int64_t length = 0;
  if (device.place().is_host()) {
    const int64_t fair_share = rows * lanes / (int64_t{device.threads} * simd::kTile);
    length = longest <= 2 * fair_share ? longest : std::max<int64_t>(fair_share, 32);
  } else {
    const int64_t threads = scan.GridSize() / scan.ThreadElements();
    const int64_t enough = scan.ThreadElements() > 1 ? 60'000 : 200'000;
    // Phase 2 takes the chunks one by one, and a thread adds up the gradients of constants.
    const auto root = static_cast<int64_t>(std::sqrt(longest));
    length = std::clamp<int64_t>(std::max(rows * threads / enough, root / 2), 32, 1024);
    if (longest <= 2 * length) length = longest;
  }
  constexpr int64_t kLongest = 1 << 20;
  return DivideUp(std::clamp<int64_t>(length, 1, kLongest), scan.SegmentLength()) *
         scan.SegmentLength();
}

}  // namespace lodflow::scan
