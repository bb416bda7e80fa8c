#include "operators/scan/segment_code.h"

#include <algorithm>

namespace lodflow::scan {
namespace {

using simd::ThreadedCode;
using Output = ThreadedCode::Output;
using Shape = ThreadedCode::Shape;

// Fewer would not repay the few microseconds that the code takes to write.
bool HasEnoughElements(const LinearScan& scan, const ScanJob& job) {
  int64_t steps = 0;
  for (const Chunk& chunk : std::span(job.chunks, job.chunk_count)) steps += chunk.length;
  return steps * scan.GridSize() >= 1 << 14;
}

Shape ShapeOf(const Rows& rows, const View& view) {
  if (rows.data == nullptr) return Shape::kNone;
  return view.strides[kLanes] == 0 ? Shape::kScalar : Shape::kRow;
}

PooledVector<Shape> InputsOf(const LinearScan& scan, const ScanJob& job) {
  PooledVector<Shape> inputs;
  const auto add = [&](const Rows* rows, const std::vector<View>& views) {
    for (const View& view : views) inputs.push_back(ShapeOf(*rows++, view));
  };
  add(job.loads, scan.loads);
  // A tile gathers these once.
  inputs.resize(scan.first_cotangent(), Shape::kRow);
  add(job.cotangents, scan.outputs);
  inputs.resize(scan.first_entry() + scan.reused(), Shape::kRow);
  return inputs;
}

PooledVector<Output> OutputsOf(const LinearScan& scan, const ScanJob& job) {
  PooledVector<Output> outputs;
  const Rows* rows = job.stores;
  for (const View& view : job.backward ? scan.loads : scan.outputs)
    outputs.push_back({ShapeOf(*rows++, view), IsSummed(scan, view)});
  if (job.backward) {
    outputs.resize(scan.first_cotangent(),
                   {job.constant_gradients != nullptr ? Shape::kRow : Shape::kNone, true});
  }
  for (int input = scan.first_carried(); input < scan.first_entry(); ++input)
    outputs.push_back({Shape::kRow, false, input});
  return outputs;
}

}  // namespace

std::optional<SegmentCode> SegmentCode::For(const LinearScan& scan, const ScanJob& job) {
  const auto is_strided = [](const View& view) { return view.strides[kLanes] > 1; };
  const Expression& step = job.backward ? scan.reusing_step() : scan.forward.step();
  if (!HasEnoughElements(scan, job) || scan.sizes[kLanes] % simd::StripWidth() != 0 ||
      std::ranges::any_of(scan.loads, is_strided) ||
      std::ranges::any_of(scan.outputs, is_strided) || !ThreadedCode::Takes(step) ||
      (job.backward && !ThreadedCode::Takes(scan.saving_advance())))
    return std::nullopt;
  const PooledVector<Shape> inputs = InputsOf(scan, job);
  SegmentCode code = {{step, inputs, OutputsOf(scan, job)}};
  if (job.backward) {
    code.speculative_step.emplace(step, inputs, OutputsOf(scan, job), true);
    code.advance.emplace(scan.saving_advance(), inputs,
                         PooledVector<Output>(scan.reused(), {Shape::kRow}));
  }
  return code;
}

}  // namespace lodflow::scan
