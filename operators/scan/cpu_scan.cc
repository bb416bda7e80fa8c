// A linear scan on a CPU. The formulas run on SIMD tiles, whose elements lie along the axis of the
// lanes. If that is short, a tile has several *lines*, each of another chunk or place on the outer
// axis, which take their steps together. The inner axis is a loop inside each segment.
//
// Where it can, the last phase runs each line's segments as threaded code (segment_code.h) instead.
// That takes a *block* of strips through a segment at a time. If the inner axis is long enough, the
// strips lie along it, so that what does not vary on it stays in the L1 cache.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "framework/runtime/stopping.h"
#include "operators/scan/linear_scan.h"
#include "operators/scan/segment_code.h"
#include "platform/cpu/simd.h"
#include "platform/cpu/threads.h"
#include "platform/memory/pooled.h"

namespace lodflow::scan {
namespace {

struct Line {
  int64_t chunk;
  int64_t outer;
};

struct Block {
  int line;
  int64_t n;
  int column;
  int strips;
};

using simd::Add, simd::Fill, simd::Sum;
void Fill(double value, double* row, int count) { std::fill_n(row, count, value); }
void Add(const double* from, double* to, int count) {
  std::transform(from, from + count, to, to, std::plus<>());
}
double Sum(const double* row, int count) { return std::accumulate(row, row + count, 0.0); }

// Some lines, longest first, and a slice of the lanes.
template <class T>
class Tile {
 public:
  Tile(Allocator& allocator, const LinearScan& scan, const ScanJob& job, const SegmentCode* code,
       std::span<const Line> lines, int64_t slice, StopSignal& stop)
      : scan_(scan),
        direction_(job.backward ? scan.backward : scan.forward),
        job_(job),
        code_(code),
        lines_(lines),
        stop_(stop),
        slice_(slice),
        width_(static_cast<int>(std::min<int64_t>(simd::kTile, scan.sizes[kLanes] - Lane()))),
        states_(static_cast<int>(scan.states.size())),
        carried_(states_ + static_cast<int>(direction_.entries.size())),
        stores_(job.backward ? scan.loads : scan.outputs),
        sums_(job.backward ? static_cast<int>(scan.constants.size()) : 0),
        pitch_((std::ssize(lines) * width_ + 15) / 16 * 16),
        strip_(simd::StripWidth()),
        along_inner_(Inner() > 1 && Inner() * strip_ >= width_),
        block_strips_(static_cast<int>(std::min<int64_t>(along_inner_ ? Inner() : width_ / strip_,
                                                         simd::ThreadedCode::kMaxStrips))),
        // One more strip spreads the rows of a block over the sets of the cache.
        plane_(code != nullptr ? (block_strips_ + 1) * strip_ : pitch_),
        kept_pitch_(code != nullptr
                        ? (carried_ + sums_ + std::ssize(scan.constants)) * pitch_ + strip_
                        : (carried_ + sums_) * pitch_),
        results_at_(scan.first_state()),
        history_at_(results_at_ + std::ssize(stores_) + 2 * sums_),
        remembered_(code != nullptr ? scan.reused() : states_),
        kept_at_(history_at_ + (job.backward ? (scan.SegmentLength() + 1) * remembered_ : 0)),
        memory_(allocator.Allocate((kept_at_ * plane_ + Inner() * kept_pitch_) * sizeof(T))) {}

  void Summarize() {
    ForEachKept(carried_, [&](int64_t n, int k) {
      const auto* entry = k < states_ ? nullptr : &direction_.entries[k - states_];
      std::fill_n(Kept(n, k), pitch_, entry != nullptr && entry->row == entry->column ? 1 : 0);
    });
    Walk(true);
    ForEachLine(carried_, [&](const Line& line, int64_t n, int k, const T* kept) {
      std::copy_n(kept, width_, InGrid(job_.summaries, line.chunk * carried_ + k, line, n));
    });
  }

  // For one line, whose chunk is the first of its sequence. `line` is that line, which this moves.
  void Combine(Line& line) {
    ReadStarts();
    for (int left = ChunkOf(line).after; left > 0; --left) {
      const int64_t next = line.chunk + (job_.backward ? -1 : 1);
      bool usable = true;
      for (int64_t n = 0; n < Inner(); ++n) usable &= Apply(line, n, next);
      if (!usable) Walk(true);
      ForEachKept(states_, [&](int64_t n, int k) {
        T* start = InGrid(job_.starts, next * states_ + k, line, n);
        usable ? std::copy_n(start, width_, Kept(n, k)) : std::copy_n(Kept(n, k), width_, start);
      });
      line.chunk = next;
    }
  }

  void Run() {
    if (code_ != nullptr) ReadConstants();
    speculates_ = code_ != nullptr && code_->speculative_step;
    if (!TryToRun()) {
      speculates_ = false;
      TryToRun();
    }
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

 private:
  int64_t Inner() const { return scan_.sizes[kInner]; }
  int64_t Lane() const { return slice_ * simd::kTile; }
  const Chunk& ChunkOf(const Line& line) const { return job_.chunks[line.chunk]; }

  // The memory has a plane for each input and each result, for the sums of a segment, and for the
  // states at each of its steps. A plane holds a tile, or a block for threaded code. Then come the
  // tiles that are kept for each place on the inner axis.
  T* TileAt(int64_t index) const { return memory_.data<T>() + index * plane_; }
  T* History(int t, int k) const { return TileAt(history_at_ + t * remembered_ + k); }
  T* Kept(int64_t n, int k) const { return TileAt(kept_at_) + n * kept_pitch_ + k * pitch_; }
  T* Result(int64_t k) const { return TileAt(results_at_ + k); }
  T* SegmentSum(int k) const { return Result(std::ssize(stores_) + sums_ + k); }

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

  void ReadConstants() const {
    ForEachLine(static_cast<int>(scan_.constants.size()),
                [&](const Line& line, int64_t n, int k, T* kept) {
                  const View& view = scan_.constants[k];
                  ReadLine(At(job_.constants[k], view, 0, line, n), view.strides[kLanes],
                           kept + (carried_ + sums_) * pitch_);
                });
  }

  // Writes the start of the next chunk from a summary, and returns whether it may be used.
  bool Apply(const Line& line, int64_t n, int64_t next) const {
    const auto summary = [&](int k) {
      return InGrid(job_.summaries, line.chunk * carried_ + k, line, n);
    };
    const auto start = [&](int k) { return InGrid(job_.starts, next * states_ + k, line, n); };
    bool usable = true;
    for (int k = 0; k < states_; ++k) std::copy_n(summary(k), width_, start(k));
    for (int k = states_; k < carried_; ++k) {
      const LinearScan::Entry place = direction_.entries[k - states_];
      const T *entry = summary(k), *from = Kept(n, place.column);
      T* to = start(place.row);
      for (int j = 0; j < width_; ++j) {
        to[j] += entry[j] * from[j];
        usable &=
            std::abs(entry[j]) <= LargestEntry(place.row == place.column) && std::isfinite(to[j]);
      }
    }
    return usable;
  }

  // Points an input of the formulas at the values of the first `count` lines.
  void Gather(int input, const Rows& rows, const View& view, int count, int step, int64_t n) {
    inputs_[input] = nullptr;
    if (rows.data == nullptr) return;
    const auto line_at = [&](int i) {
      return At(rows, view, RowOf(lines_[i], step), lines_[i], n);
    };
    if (count == 1 && view.strides[kLanes] == 1) {
      inputs_[input] = line_at(0);
      return;
    }
    inputs_[input] = TileAt(input);
    for (int i = 0; i < count; ++i)
      ReadLine(line_at(i), view.strides[kLanes], TileAt(input) + i * width_);
  }

  // Evaluates a formula for the lines that have this step, whose number it returns. The formula
  // must have its constants and the places of its results.
  int Evaluate(const Expression& formula, int step, int t, int64_t n) {
    const auto count = static_cast<int>(
        std::ranges::partition_point(
            lines_, [&](const Line& line) { return step < ChunkOf(line).length; }) -
        lines_.begin());
    for (int k = 0; k < std::ssize(scan_.loads); ++k) {
      if (formula.Reads(k)) Gather(k, job_.loads[k], scan_.loads[k], count, step, n);
    }
    for (int k = 0, input = scan_.first_cotangent(); input < scan_.first_state(); ++k, ++input) {
      if (formula.Reads(input)) Gather(input, job_.cotangents[k], scan_.outputs[k], count, step, n);
    }
    for (int k = 0; job_.backward && k < states_; ++k)
      inputs_[scan_.first_state() + k] = History(t, k);
    formula.Evaluate(inputs_.data(), outputs_.data(), int64_t{count} * width_);
    return count;
  }

  // Whether a formula can write a result straight to its tensor.
  bool IsDirect(const View& view) const {
    return lines_.size() == 1 && view.strides[kLanes] == 1 &&
           (view.strides[kInner] != 0 || Inner() == 1);
  }

  // Where a line writes a result, or its part of a sum over several lines or slices.
  T* StoreAt(int k, const Line& line, int step, int64_t n) const {
    const View& view = stores_[k];
    const int64_t slices = (scan_.sizes[kLanes] + simd::kTile - 1) / simd::kTile;
    int64_t partial = view.strides[kOuter] == 0 ? line.outer : 0;
    if (view.strides[kLanes] == 0) partial = partial * slices + slice_;
    return At(job_.stores[k], view, RowOf(line, step), line, n) +
           partial * job_.stores[k].partial_pitch;
  }

  // Writes a result, summed over the axes that its view lacks.
  void Scatter(int k, int count, int step, int64_t n) const {
    const View& view = stores_[k];
    const int64_t stride = view.strides[kLanes];
    const bool adds = n > 0 && view.strides[kInner] == 0;
    for (int i = 0; i < count; ++i) {
      T* to = StoreAt(k, lines_[i], step, n);
      const T* from = Result(k) + i * width_;
      if (stride == 0) {
        *to = Sum(from, width_) + (adds ? *to : 0);
      } else if (stride == 1) {
        adds ? Add(from, to, width_) : void(std::copy_n(from, width_, to));
      } else {
        for (int j = 0; j < width_; ++j) to[j * stride] = adds ? to[j * stride] + from[j] : from[j];
      }
    }
  }

  void RunStep(int step, int t, int64_t n) {
    const auto stores = static_cast<int>(stores_.size());
    for (int k = 0; k < stores; ++k) {
      const Rows& rows = job_.stores[k];
      outputs_[k] = rows.data == nullptr ? nullptr : Result(k);
      if (rows.data != nullptr && IsDirect(stores_[k]) && rows.partial_pitch == 0)
        outputs_[k] = At(rows, stores_[k], RowOf(lines_[0], step), lines_[0], n);
    }
    const bool sums = job_.constant_gradients != nullptr;
    for (int k = 0; k < sums_; ++k) outputs_[stores + k] = sums ? Result(stores + k) : nullptr;
    for (int k = 0; k < states_; ++k) outputs_[stores + sums_ + k] = Kept(n, k);
    const int count = Evaluate(direction_.step(), step, t, n);
    for (int k = 0; k < stores; ++k) {
      if (outputs_[k] == Result(k)) Scatter(k, count, step, n);
    }
    for (int k = 0; sums && k < sums_; ++k) Add(Result(stores + k), SegmentSum(k), count * width_);
  }

  // Writes the states at the start of a segment, or reads them.
  void Checkpoint(int first, int64_t n) const {
    for (size_t i = 0; i < lines_.size() && first < ChunkOf(lines_[i]).length; ++i) {
      const int64_t segment = ChunkOf(lines_[i]).checkpoint + first / scan_.SegmentLength();
      for (int k = 0; k < states_; ++k) {
        T* saved = InGrid(job_.checkpoints, segment * states_ + k, lines_[i], n);
        job_.backward ? std::copy_n(saved, width_, History(0, k) + i * width_)
                      : std::copy_n(Kept(n, k) + i * width_, width_, saved);
      }
    }
  }

  // Computes the states of a segment's steps from its checkpoint.
  void Advance(int first, int steps, int64_t n) {
    for (int t = 0; t + 1 < steps; ++t) {
      for (int k = 0; k < states_; ++k) outputs_[k] = History(t + 1, k);
      Evaluate(scan_.advance(), first + t, t, n);
    }
  }

  // Visits what some steps write of a result, in contiguous rows.
  template <class Visit>
  void ForEachStored(int k, const Line& line, int first, int steps, const Visit& visit) const {
    const PerAxis& strides = stores_[k].strides;
    const auto places = static_cast<int>(strides[kInner] != 0 ? Inner() : 1);
    const bool is_row = strides[kLanes] == 0 && strides[kInner] == 1 && places <= simd::kTile;
    const int count = strides[kLanes] != 0 ? width_ : (is_row ? places : 1);
    for (int step = first; job_.stores[k].data != nullptr && step < first + steps; ++step) {
      T* row = StoreAt(k, line, step, 0);
      for (int n = 0; n < (is_row ? 1 : places); ++n) visit(row + n * strides[kInner], count);
    }
  }

  // Runs a segment of a block, with its Checkpoint and Advance.
  void RunBlock(const Block& block, int first, int steps) const requires std::is_same_v<T, float> {
    using Place = simd::ThreadedCode::Place;
    const Line& line = lines_[block.line];
    const auto in_tensor = [&](const Rows& rows, const View& view, const auto& address) {
      if (rows.data == nullptr) return Place{};
      return Place{address() + block.column * view.strides[kLanes], job_.row_step * rows.pitch,
                   along_inner_ ? view.strides[kInner] : strip_ * view.strides[kLanes], true};
    };
    const auto read = [&](const Rows& rows, const View& view) {
      return in_tensor(rows, view,
                       [&] { return At(rows, view, RowOf(line, first), line, block.n); });
    };
    const auto kept = [&](int k) {
      return Place{Kept(block.n, k) + block.line * width_ + block.column, 0,
                   along_inner_ ? kept_pitch_ : strip_};
    };
    const auto history = [&](int t, int k) {
      return Place{History(t, k), remembered_ * plane_, strip_};
    };
    const auto for_strips = [&](const Place& from, const Place& to, const auto& visit) {
      for (int i = 0; i < block.strips; ++i)
        visit(from.data + i * from.pitch, to.data + i * to.pitch);
    };
    const auto copy = [&](const T* from, T* to) { std::copy_n(from, strip_, to); };

    const int64_t segment = ChunkOf(line).checkpoint + first / scan_.SegmentLength();
    for (int k = 0; job_.checkpoints != nullptr && k < states_; ++k) {
      const Place saved = {
          InGrid(job_.checkpoints, segment * states_ + k, line, block.n) + block.column, 0,
          along_inner_ ? scan_.sizes[kLanes] : strip_};
      job_.backward ? for_strips(saved, history(0, k), copy) : for_strips(kept(k), saved, copy);
    }

    std::array<Place, Expression::kMaxInputs> inputs, outputs;
    Place* input = inputs.data();
    for (size_t k = 0; k < scan_.loads.size(); ++k) *input++ = read(job_.loads[k], scan_.loads[k]);
    for (int k = 0; k < std::ssize(scan_.constants); ++k) *input++ = kept(carried_ + sums_ + k);
    for (size_t k = 0; k < scan_.outputs.size(); ++k)
      *input++ = read(job_.cotangents[k], scan_.outputs[k]);
    for (int k = 0; k < states_; ++k) *input++ = job_.backward ? history(0, k) : Place{};
    for (int k = 0; k < states_; ++k) *input++ = kept(k);
    if (job_.backward) {
      for (int k = 0; k < remembered_; ++k) outputs[k] = history(k < states_, k);
      code_->advance->Run(inputs.data(), outputs.data(), steps, block.strips);
      input = std::copy_n(outputs.begin(), remembered_, input);
    }

    Place* output = outputs.data();
    for (int k = 0; k < std::ssize(stores_); ++k)
      *output++ =
          in_tensor(job_.stores[k], stores_[k], [&] { return StoreAt(k, line, first, block.n); });
    for (int k = 0; k < sums_; ++k) {
      std::fill_n(SegmentSum(k), block.strips * strip_, 0);
      *output++ = {SegmentSum(k), 0, strip_};
    }
    for (int k = 0; k < states_; ++k) *output++ = kept(k);
    const auto reverse = [&](Place& at) {
      at.data += (steps - 1) * at.stride;
      at.stride = -at.stride;
    };
    if (job_.backward) {
      std::for_each(inputs.data(), input, reverse);
      std::for_each(outputs.data(), output, reverse);
    }
    const simd::ThreadedCode& step = speculates_ ? code_->speculative_step.value() : code_->step;
    step.Run(inputs.data(), outputs.data(), steps, block.strips);
    for (int k = 0; k < sums_; ++k) {
      for_strips({SegmentSum(k), 0, strip_}, kept(carried_ + k),
                 [&](const T* from, T* to) { Add(from, to, strip_); });
    }
  }

  // Runs a segment of each line that has it as threaded code. See Walk for the result.
  bool RunCode(int first) const requires std::is_same_v<T, float> {
    T total = 0;
    for (int i = 0; i < std::ssize(lines_) && first < ChunkOf(lines_[i]).length; ++i) {
      const int steps = std::min(scan_.SegmentLength(), ChunkOf(lines_[i]).length - first);
      for (int k = 0; k < std::ssize(stores_); ++k) {
        if (IsSummed(scan_, stores_[k]))
          ForEachStored(k, lines_[i], first, steps,
                        [](T* row, int count) { std::fill_n(row, count, 0); });
      }
      for (int column = 0; column < width_; column += strip_ * (along_inner_ ? 1 : block_strips_)) {
        for (int64_t n = 0; n < Inner(); n += along_inner_ ? block_strips_ : 1) {
          const int64_t left = along_inner_ ? Inner() - n : (width_ - column) / strip_;
          RunBlock({i, n, column, static_cast<int>(std::min<int64_t>(left, block_strips_))}, first,
                   steps);
        }
      }
      for (int k = 0; speculates_ && k < std::ssize(stores_); ++k)
        ForEachStored(k, lines_[i], first, steps,
                      [&](T* row, int count) { total += Sum(row, count); });
    }
    return !std::isnan(total);
  }

  void RunSegment(bool summarizes, int first, int steps, int64_t n) {
    for (int k = 0; k < std::ssize(scan_.constants); ++k) {
      Gather(scan_.first_constant() + k, job_.constants[k], scan_.constants[k],
             static_cast<int>(lines_.size()), 0, n);
    }
    for (int k = 0; k < carried_; ++k) inputs_[scan_.first_carried() + k] = Kept(n, k);
    const Expression& formula = summarizes ? direction_.summary() : direction_.step();
    bool needs_checkpoint = !job_.backward && !summarizes && job_.checkpoints != nullptr;
    for (int k = 0; k < states_; ++k) needs_checkpoint |= formula.Reads(scan_.first_state() + k);
    if (needs_checkpoint) Checkpoint(first, n);
    if (needs_checkpoint && job_.backward) Advance(first, steps, n);
    // Adding up a segment by itself keeps the rounding error of a long chunk small.
    for (int k = 0; !summarizes && k < sums_; ++k) std::fill_n(SegmentSum(k), pitch_, 0);
    for (int k = 0; summarizes && k < carried_; ++k) outputs_[k] = Kept(n, k);
    for (int i = 0; i < steps; ++i) {
      const int t = job_.backward ? steps - 1 - i : i;
      summarizes ? void(Evaluate(formula, first + t, t, n)) : RunStep(first + t, t, n);
    }
    for (int k = 0; !summarizes && k < sums_; ++k)
      Add(SegmentSum(k), Kept(n, carried_ + k), static_cast<int>(pitch_));
  }

  // Takes what is carried through the chunks. Returns false if a speculation fails.
  bool Walk(bool summarizes) {
    const int length = ChunkOf(lines_[0]).length, each = scan_.SegmentLength();
    const int segments = (length + each - 1) / each;
    for (int i = 0; i < segments; ++i) {
      stop_.Check();
      const int first = (job_.backward ? segments - 1 - i : i) * each;
      if constexpr (std::is_same_v<T, float>) {
        if (code_ != nullptr && !RunCode(first)) return false;
      }
      for (int64_t n = 0; code_ == nullptr && n < Inner(); ++n)
        RunSegment(summarizes, first, std::min(each, length - first), n);
    }
    return true;
  }

  bool TryToRun() {
    ReadStarts();
    ForEachKept(sums_, [&](int64_t n, int k) { std::fill_n(Kept(n, carried_ + k), pitch_, 0); });
    bool succeeds = Walk(false);
    ForEachLine(speculates_ ? carried_ + sums_ : 0,
                [&](const Line& /*line*/, int64_t /*n*/, int k, const T* kept) {
                  if (k < states_ || k >= carried_) succeeds &= !std::isnan(Sum(kept, width_));
                });
    return succeeds;
  }

  const LinearScan& scan_;
  const LinearScan::Direction& direction_;
  const ScanJob& job_;
  const SegmentCode* const code_;
  const std::span<const Line> lines_;
  StopSignal& stop_;
  const int64_t slice_;
  const int width_;
  const int states_;
  const int carried_;  // With the entries of a summary.
  const std::vector<View>& stores_;
  const int sums_;  // The gradients of constants.
  const int64_t pitch_;
  const int strip_;
  const bool along_inner_;
  const int block_strips_;
  const int64_t plane_, kept_pitch_;
  const int64_t results_at_, history_at_;
  const int remembered_;  // For each step of a segment: its states, and the values that it reuses.
  const int64_t kept_at_;
  const Buffer memory_;
  bool speculates_ = false;
  std::array<const T*, Expression::kMaxInputs> inputs_;
  std::array<T*, Expression::kMaxInputs> outputs_;
};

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
      Tile<T> tile(device.allocator(), scan, job, code ? &*code : nullptr, own, i % slices, stop);
      if (phase == Phase::kSummarize) tile.Summarize();
      if (phase == Phase::kCombine) tile.Combine(moving);
      if (phase == Phase::kRun) tile.Run();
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
