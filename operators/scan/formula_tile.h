// Runs a tile by evaluating the scan's formulas, which serves every phase, type and layout. The
// lines take their steps together, and the inner axis is a loop inside each segment.
#pragma once

#include <cmath>

#include "operators/scan/tile.h"

namespace lodflow::scan {

template <class T>
class FormulaTile : Tile<T> {
  using Base = Tile<T>;
  using Base::At, Base::ChunkOf, Base::ForEachKept, Base::ForEachLine, Base::InGrid, Base::Inner,
      Base::Kept, Base::ReadLine, Base::ReadStarts, Base::RowOf, Base::StoreAt;
  using Base::carried_, Base::direction_, Base::job_, Base::lines_, Base::pitch_, Base::scan_,
      Base::states_, Base::stores_, Base::sums_, Base::width_;

 public:
  explicit FormulaTile(const TileWork& work)
      : Base(work), history_at_(scan_.first_state() + std::ssize(stores_) + 2 * sums_) {
    const int64_t history = job_.backward ? (scan_.SegmentLength() + 1) * states_ : 0;
    this->Allocate(work.allocator, (history_at_ + history) * pitch_, 0);
  }

  void Summarize() {
    ForEachKept(carried_, [&](int64_t n, int k) {
      std::fill_n(Kept(n, k), pitch_, k < states_ ? 0 : direction_.entries[k - states_].Initial());
    });
    Walk(true);
    ForEachLine(carried_, [&](const Line& line, int64_t n, int k, const T* kept) {
      std::copy_n(kept, width_, InGrid(job_.summaries, line.chunk * carried_ + k, line, n));
    });
  }

  /// For one line, whose chunk is the first of its sequence. `line` is that line, which this moves.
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
    ReadStarts();
    this->ClearSums();
    Walk(false);
    this->WriteEnds();
  }

 private:
  // There is a tile of scratch for each input and each result, for the sums of a segment, and for
  // the states at each of its steps.
  T* TileAt(int64_t index) const { return this->Scratch() + index * pitch_; }
  T* Result(int64_t k) const { return TileAt(scan_.first_state() + k); }
  T* SegmentSum(int k) const { return Result(std::ssize(stores_) + sums_ + k); }
  T* History(int t, int k) const { return TileAt(history_at_ + t * states_ + k); }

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

  // Takes what is carried through the chunks.
  void Walk(bool summarizes) {
    this->ForEachSegment([&](int first) {
      for (int64_t n = 0; n < Inner(); ++n)
        RunSegment(summarizes, first, this->StepsFrom(first, lines_[0]), n);
      return true;
    });
  }

  const int64_t history_at_;
  std::array<const T*, Expression::kMaxInputs> inputs_;
  std::array<T*, Expression::kMaxInputs> outputs_;
};

}  // namespace lodflow::scan
