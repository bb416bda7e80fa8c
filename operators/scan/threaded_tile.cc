// Each line runs by itself, and the code takes a *block* of strips through a segment at a time. If
// the inner axis is long enough, the strips lie along it, so that what does not vary on it stays in
// the L1 cache.
#include "operators/scan/threaded_tile.h"

#include <cmath>

namespace lodflow::scan {
namespace {

struct Block {
  int line;
  int64_t n;
  int column;
  int strips;
};

class ThreadedTile : Tile<float> {
 public:
  ThreadedTile(const TileWork& work, const SegmentCode& code)
      : Tile(work),
        code_(code),
        strip_(simd::StripWidth()),
        along_inner_(Inner() > 1 && Inner() * strip_ >= width_),
        block_strips_(static_cast<int>(std::min<int64_t>(along_inner_ ? Inner() : width_ / strip_,
                                                         simd::ThreadedCode::kMaxStrips))),
        // One more strip spreads the rows of a block over the sets of the cache.
        plane_((block_strips_ + 1) * strip_),
        remembered_(scan_.reused()),
        speculates_(code.speculative_step.has_value()) {
    const int64_t history = job_.backward ? (scan_.SegmentLength() + 1) * remembered_ : 0;
    Allocate(work.allocator, (sums_ + history) * plane_,
             std::ssize(scan_.constants) * pitch_ + strip_);
  }

  void Run() {
    ReadConstants();
    if (!TryToRun()) {
      speculates_ = false;
      TryToRun();
    }
    WriteEnds();
  }

 private:
  // There is a block of scratch for each sum of a segment, and for what it remembers of each step.
  float* SegmentSum(int k) const { return Scratch() + k * plane_; }
  float* History(int t, int k) const { return Scratch() + (sums_ + t * remembered_ + k) * plane_; }

  void ReadConstants() const {
    ForEachLine(static_cast<int>(scan_.constants.size()),
                [&](const Line& line, int64_t n, int k, float* kept) {
                  const View& view = scan_.constants[k];
                  ReadLine(At(job_.constants[k], view, 0, line, n), view.strides[kLanes],
                           kept + (carried_ + sums_) * pitch_);
                });
  }

  // Visits what some steps write of a result, in contiguous rows.
  template <class Visit>
  void ForEachStored(int k, const Line& line, int first, int steps, const Visit& visit) const {
    const PerAxis& strides = stores_[k].strides;
    const auto places = static_cast<int>(strides[kInner] != 0 ? Inner() : 1);
    const bool is_row = strides[kLanes] == 0 && strides[kInner] == 1 && places <= simd::kTile;
    const int count = strides[kLanes] != 0 ? width_ : (is_row ? places : 1);
    for (int step = first; job_.stores[k].data != nullptr && step < first + steps; ++step) {
      float* row = StoreAt(k, line, step, 0);
      for (int n = 0; n < (is_row ? 1 : places); ++n) visit(row + n * strides[kInner], count);
    }
  }

  // Runs a segment of a block, and writes its checkpoint or starts from it.
  void RunBlock(const Block& block, int first, int steps) const {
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
    const auto copy = [&](const float* from, float* to) { std::copy_n(from, strip_, to); };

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
      code_.advance->Run(inputs.data(), outputs.data(), steps, block.strips);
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
    const simd::ThreadedCode& step = speculates_ ? code_.speculative_step.value() : code_.step;
    step.Run(inputs.data(), outputs.data(), steps, block.strips);
    for (int k = 0; k < sums_; ++k) {
      for_strips({SegmentSum(k), 0, strip_}, kept(carried_ + k),
                 [&](const float* from, float* to) { Add(from, to, strip_); });
    }
  }

  // Runs a segment of each line that has it. Returns false if a speculation fails.
  bool RunSegment(int first) const {
    float total = 0;
    for (int i = 0; i < std::ssize(lines_) && first < ChunkOf(lines_[i]).length; ++i) {
      const int steps = StepsFrom(first, lines_[i]);
      for (int k = 0; k < std::ssize(stores_); ++k) {
        if (IsSummed(scan_, stores_[k]))
          ForEachStored(k, lines_[i], first, steps,
                        [](float* row, int count) { std::fill_n(row, count, 0); });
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
                      [&](float* row, int count) { total += Sum(row, count); });
    }
    return !std::isnan(total);
  }

  bool TryToRun() const {
    ReadStarts();
    ClearSums();
    bool succeeds = ForEachSegment([&](int first) { return RunSegment(first); });
    ForEachLine(speculates_ ? carried_ + sums_ : 0,
                [&](const Line& /*line*/, int64_t /*n*/, int k, const float* kept) {
                  if (k < states_ || k >= carried_) succeeds &= !std::isnan(Sum(kept, width_));
                });
    return succeeds;
  }

  const SegmentCode& code_;
  const int strip_;
  const bool along_inner_;
  const int block_strips_;
  const int64_t plane_;
  const int remembered_;  // For each step of a segment: its states, and the values that it reuses.
  bool speculates_;
};

}  // namespace

void RunThreaded(const TileWork& work, const SegmentCode& code) { ThreadedTile(work, code).Run(); }

}  // namespace lodflow::scan
