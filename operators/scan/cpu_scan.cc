// A linear scan on a CPU. Each phase is cut into tiles (tile.h), which the threads share.
#include <algorithm>

#include "operators/scan/formula_tile.h"
#include "operators/scan/threaded_tile.h"
#include "platform/cpu/threads.h"
#include "platform/memory/pooled.h"

namespace lodflow::scan {
namespace {

// The lines of the chunks that a phase takes, longest first.
PooledVector<Line> LinesFor(Phase phase, const LinearScan& scan, const ScanJob& job) {
  PooledVector<Line> lines;
  for (int64_t number = 0; number < job.chunk_count; ++number) {
    const Chunk& chunk = job.chunks[number];
    if ((phase != Phase::kRun && chunk.after == 0) ||
        (phase == Phase::kCombine && chunk.before > 0))
      continue;
    for (int64_t outer = 0; outer < scan.sizes[kOuter]; ++outer) lines.push_back({number, outer});
  }
  std::ranges::sort(lines, {}, [&](const Line& line) {
    return std::tuple(-job.chunks[line.chunk].length, line.chunk, line.outer);
  });
  return lines;
}

template <class T>
void RunPhase(DeviceContext& device, const LinearScan& scan, const ScanJob& job, Phase phase) {
  const PooledVector<Line> lines = LinesFor(phase, scan, job);
  if (lines.empty()) return;
  const int64_t lanes = scan.sizes[kLanes], slices = (lanes + simd::kTile - 1) / simd::kTile;
  const int64_t share = (std::ssize(lines) + device.threads - 1) / device.threads;
  const int64_t each =
      phase == Phase::kCombine ? 1 : std::clamp<int64_t>(simd::kTile / lanes, 1, share);
  const int64_t tiles = (std::ssize(lines) + each - 1) / each * slices;
  const Chunk& longest = job.chunks[lines[0].chunk];
  const int64_t cost = 4 * each * std::min<int64_t>(lanes, simd::kTile) * scan.sizes[kInner] *
                       (phase == Phase::kCombine ? longest.after : longest.length);
  const std::optional<SegmentCode> code =
      std::is_same_v<T, float> && phase == Phase::kRun ? SegmentCode::For(scan, job) : std::nullopt;
  // Tiles differ in length, so each thread takes the longest that is left.
  std::atomic<int64_t> next = 0;
  StopSignal stop;
  ParallelFor(device.threads, tiles, cost, [&](int64_t /*begin*/, int64_t /*end*/) {
    for (int64_t i = next++; i < tiles; i = next++) {
      const int64_t first = i / slices * each;
      std::span<const Line> own =
          std::span(lines).subspan(first, std::min(each, std::ssize(lines) - first));
      Line moving = own[0];
      if (phase == Phase::kCombine) own = {&moving, 1};
      const TileWork work = {device.allocator(), scan, job, own, i % slices, stop};
      if (phase == Phase::kSummarize) FormulaTile<T>(work).Summarize();
      if (phase == Phase::kCombine) FormulaTile<T>(work).Combine(moving);
      if (phase == Phase::kRun) code ? RunThreaded(work, *code) : FormulaTile<T>(work).Run();
    }
  });
}

}  // namespace

void RunOnCpu(DeviceContext& device, const LinearScan& scan, DataType type, const ScanJob& job) {
  VisitAmong<float, double>(type, [&]<class T>(T) {
    for (const Phase phase : {Phase::kSummarize, Phase::kCombine, Phase::kRun})
      RunPhase<T>(device, scan, job, phase);
  });
}

}  // namespace lodflow::scan
