// A thread's piece of a linear scan on a CPU. Its elements lie along the axis of the lanes. If that
// is short, a tile has several *lines*, each of another chunk or place on the outer axis.
#pragma once

#include <algorithm>
#include <numeric>
#include <span>

#include "framework/runtime/stopping.h"
#include "operators/scan/linear_scan.h"
#include "platform/cpu/simd.h"

namespace lodflow::scan {

struct Line {
  int64_t chunk;
  int64_t outer;
};

/// Some lines, longest first, and a slice of the lanes.
struct TileWork {
  Allocator& allocator;
  const LinearScan& scan;
  const ScanJob& job;
  std::span<const Line> lines;
  int64_t slice;
  StopSignal& stop;
};

using simd::Add, simd::Fill, simd::Sum;
inline void Fill(double value, double* row, int count) { std::fill_n(row, count, value); }
inline void Add(const double* from, double* to, int count) {
  std::transform(from, from + count, to, to, std::plus<>());
}
inline double Sum(const double* row, int count) { return std::accumulate(row, row + count, 0.0); }

/// Where a tile's values lie, and what it carries from step to step. FormulaTile and ThreadedTile
/// take the steps.
template <class T>
class Tile {
 protected:
  explicit Tile(const TileWork& work)
      : scan_(work.scan),
        job_(work.job),
        direction_(job_.backward ? scan_.backward : scan_.forward),
        lines_(work.lines),
        stop_(work.stop),
        slice_(work.slice),
        width_(static_cast<int>(std::min<int64_t>(simd::kTile, scan_.sizes[kLanes] - Lane()))),
        states_(static_cast<int>(scan_.states.size())),
        carried_(states_ + static_cast<int>(direction_.entries.size())),
        stores_(job_.backward ? scan_.loads : scan_.outputs),
        sums_(job_.backward ? static_cast<int>(scan_.constants.size()) : 0),
        pitch_((std::ssize(lines_) * width_ + 15) / 16 * 16) {}

  /// The memory starts with `scratch` elements. Then each place on the inner axis keeps a tile for
  /// what is carried and for each sum, and `more` elements.
  void Allocate(Allocator& allocator, int64_t scratch, int64_t more) {
    kept_pitch_ = (carried_ + sums_) * pitch_ + more;
    memory_ = allocator.Allocate((scratch + Inner() * kept_pitch_) * sizeof(T));
    kept_ = Scratch() + scratch;
  }
  T* Scratch() const { return memory_.data<T>(); }
  T* Kept(int64_t n, int k) const { return kept_ + n * kept_pitch_ + k * pitch_; }

  int64_t Inner() const { return scan_.sizes[kInner]; }
  int64_t Lane() const { return slice_ * simd::kTile; }
  const Chunk& ChunkOf(const Line& line) const { return job_.chunks[line.chunk]; }

  template <class Visit>
  void ForEachKept(int count, const Visit& visit) const {
    for (int64_t n = 0; n < Inner(); ++n) {
      for (int k = 0; k < count; ++k) visit(n, k);
    }
  }
  template <class Visit>
  void ForEachLine(int count, const Visit& visit) const {
    ForEachKept(count, [&](int64_t n, int k) {
      for (size_t i = 0; i < lines_.size(); ++i) visit(lines_[i], n, k, Kept(n, k) + i * width_);
    });
  }

  T* At(const Rows& rows, const View& view, int64_t row, const Line& line, int64_t n) const {
    return static_cast<T*>(rows.data) + row * rows.pitch + line.outer * view.strides[kOuter] +
           n * view.strides[kInner] + Lane() * view.strides[kLanes];
  }
  T* InGrid(void* grids, int64_t grid, const Line& line, int64_t n) const {
    return static_cast<T*>(grids) + grid * scan_.GridSize() +
           (line.outer * Inner() + n) * scan_.sizes[kLanes] + Lane();
  }
  int64_t RowOf(const Line& line, int step) const {
    return ChunkOf(line).row + step * job_.row_step;
  }

  /// Where a line writes a result, or its part of a sum over several lines or slices.
  T* StoreAt(int k, const Line& line, int step, int64_t n) const {
    const View& view = stores_[k];
    const int64_t slices = (scan_.sizes[kLanes] + simd::kTile - 1) / simd::kTile;
    int64_t partial = view.strides[kOuter] == 0 ? line.outer : 0;
    if (view.strides[kLanes] == 0) partial = partial * slices + slice_;
    return At(job_.stores[k], view, RowOf(line, step), line, n) +
           partial * job_.stores[k].partial_pitch;
  }

  void ReadLine(const T* from, int64_t stride, T* to) const {
    if (stride == 0) return Fill(*from, to, width_);
    if (stride == 1) return void(std::copy_n(from, width_, to));
    for (int j = 0; j < width_; ++j) to[j] = from[j * stride];
  }

  void ReadStarts() const {
    ForEachLine(states_, [&](const Line& line, int64_t n, int k, T* kept) {
      const View& view = scan_.states[k];
      if (ChunkOf(line).before > 0) {
        ReadLine(InGrid(job_.starts, line.chunk * states_ + k, line, n), 1, kept);
      } else if (job_.first[k].data != nullptr) {
        ReadLine(At(job_.first[k], view, ChunkOf(line).sequence, line, n), view.strides[kLanes],
                 kept);
      } else {
        std::fill_n(kept, width_, 0);
      }
    });
  }

  void ClearSums() const {
    ForEachKept(sums_, [&](int64_t n, int k) { std::fill_n(Kept(n, carried_ + k), pitch_, 0); });
  }

  /// Writes the last states, and the gradients of the constants.
  void WriteEnds() const {
    ForEachLine(states_, [&](const Line& line, int64_t n, int k, const T* kept) {
      if (ChunkOf(line).after > 0 || job_.last[k].data == nullptr) return;
      const View& view = scan_.states[k];
      T* to = At(job_.last[k], view, ChunkOf(line).sequence, line, n);
      for (int j = 0; j < width_; ++j) to[j * view.strides[kLanes]] = kept[j];
    });
    if (job_.constant_gradients == nullptr) return;
    ForEachLine(sums_, [&](const Line& line, int64_t n, int k, const T* kept) {
      std::copy_n(kept + carried_ * pitch_, width_,
                  InGrid(job_.constant_gradients, line.chunk * sums_ + k, line, n));
    });
  }

  /// Visits the first step of each segment in the job's order, for as long as `visit` returns true.
  template <class Visit>
  bool ForEachSegment(const Visit& visit) const {
    const int each = scan_.SegmentLength();
    const int segments = (ChunkOf(lines_[0]).length + each - 1) / each;
    for (int i = 0; i < segments; ++i) {
      stop_.Check();
      if (!visit((job_.backward ? segments - 1 - i : i) * each)) return false;
    }
    return true;
  }
  int StepsFrom(int first, const Line& line) const {
    return std::min(scan_.SegmentLength(), ChunkOf(line).length - first);
  }

  const LinearScan& scan_;
  const ScanJob& job_;
  const LinearScan::Direction& direction_;
  const std::span<const Line> lines_;
  StopSignal& stop_;
  const int64_t slice_;
  const int width_;
  const int states_;
  const int carried_;  ///< With the entries of a summary.
  const std::vector<View>& stores_;
  const int sums_;  ///< The gradients of constants.
  const int64_t pitch_;
  int64_t kept_pitch_ = 0;

 private:
  Buffer memory_;
  T* kept_ = nullptr;
};

}  // namespace lodflow::scan
