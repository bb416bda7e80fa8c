// A linear scan on a GPU, for NVRTC. A thread takes one chunk, one place on the outer axis and on
// that of the lanes, and kEach places on the inner axis. Those are unrolled, and all strides are
// constants, so the compiler reads and computes just once what they have in common.
#pragma once

#include "operators/scan/scan_job.h"

namespace lodflow::scan {

inline constexpr int kScanThreads = 128;

/// Whole warps, or so that a warp has several whole chunks.
constexpr long long PaddedLanes(long long lanes) {
  int power = 1;
  while (power < lanes && power < 32) power *= 2;
  return (lanes + power - 1) / power * power;
}

#ifdef __CUDACC__

/// The strides of a view, or the row, the column and the initial value of an entry.
struct Numbers {
  long long values[kAxes];
  constexpr long long operator[](int k) const { return values[k]; }
};

template <int kCount, class Visit>
__device__ __forceinline__ void Unrolled(const Visit& visit) {
  if constexpr (kCount > 0) {
#pragma unroll
    for (int k = 0; k < kCount; ++k) visit(k);
  }
}

/// `Scan` is what SourceOf prints.
template <class Scan>
class ScanThread {
 public:
  __device__ ScanThread(const ScanJob& job, long long thread)
      : job_(job),
        real_(thread % kPaddedLanes < Scan::kLanesSize),
        lane_(real_ ? thread % kPaddedLanes : Scan::kLanesSize - 1),
        inner_(thread / kPaddedLanes % kInnerTiles * kEach),
        outer_(thread / kPaddedLanes / kInnerTiles % Scan::kOuterSize),
        number_(thread / kPaddedLanes / kInnerTiles / Scan::kOuterSize) {}

  __device__ __forceinline__ void Run() const {
    if (number_ >= job_.chunk_count) return;
    const Chunk chunk = job_.chunks[number_];
    if (job_.phase == Phase::kRun) return RunChunk(chunk);
    if (chunk.after == 0) return;
    if (job_.phase == Phase::kSummarize) return Summarize(chunk);
    if (chunk.before == 0 && !Combine<false>(chunk)) Combine<true>(chunk);
  }

 private:
  using T = typename Scan::T;
  static constexpr int kEach = Scan::kEach, kSegment = Scan::kSegment, kStates = Scan::kStates;
  static constexpr int kPaddedLanes = PaddedLanes(Scan::kLanesSize);
  static constexpr int kInnerTiles = Scan::kInnerSize / kEach;
  static constexpr long long kGrid = 1LL * Scan::kOuterSize * Scan::kInnerSize * Scan::kLanesSize;
  /// A thread with few elements takes a whole segment at once, to have enough loads under way.
  static constexpr bool kUnrolls = kEach * (Scan::kLoads + kStates) <= 8;

  // The inputs of the formulas.
  static constexpr int kFirstCotangent = Scan::kLoads + Scan::kConstants;
  static constexpr int kFirstState = kFirstCotangent + Scan::kOutputs;
  static constexpr int kFirstCarried = kFirstState + kStates;
  static constexpr int kCarried = kStates + Scan::kEntries;
  static constexpr int kStores = Scan::kBackward ? Scan::kLoads : Scan::kOutputs;
  static constexpr int kSums = Scan::kBackward ? Scan::kConstants : 0;

  /// For each of the thread's elements, the carried values and then the entries of a summary.
  using Carried = T[kEach][kCarried];
  using States = T[kEach][kStates];
  using Sums = T[kEach][kSums + 1];

  template <int kCount, class Visit>
  __device__ __forceinline__ static void ForEachValue(const Visit& visit) {
    Unrolled<kEach * kCount>([&](int i) { visit(i / kCount, i % kCount); });
  }

  __device__ __forceinline__ T* At(const Rows& rows, Numbers strides, long long row, int e) const {
    const long long own =
        outer_ * strides[kOuter] + inner_ * strides[kInner] + lane_ * strides[kLanes];
    return static_cast<T*>(rows.data) + row * rows.pitch + own + e * strides[kInner];
  }
  __device__ __forceinline__ T Read(const Rows& rows, Numbers strides, long long row, int e) const {
    return rows.data != nullptr ? __ldg(At(rows, strides, row, e)) : T(0);
  }
  /// In memory that has whole grids.
  __device__ __forceinline__ T* InGrid(void* grids, long long grid, int e) const {
    return static_cast<T*>(grids) + grid * kGrid +
           (1LL * outer_ * Scan::kInnerSize + inner_ + e) * Scan::kLanesSize + lane_;
  }

  __device__ __forceinline__ void ReadInputs(long long row, int e, T* in) const {
    Unrolled<Scan::kLoads>(
        [&](int k) { in[k] = __ldg(At(job_.loads[k], Scan::Loads(k), row, e)); });
    Unrolled<Scan::kConstants>([&](int k) {
      in[Scan::kLoads + k] = __ldg(At(job_.constants[k], Scan::Constants(k), 0, e));
    });
    Unrolled<Scan::kBackward ? Scan::kOutputs : 0>([&](int k) {
      in[kFirstCotangent + k] = Read(job_.cotangents[k], Scan::Outputs(k), row, e);
    });
  }

  // Writes the values of the thread's elements, summed over the axes that the view lacks.
  template <class Value>
  __device__ __forceinline__ void Store(int k, long long row, bool wanted,
                                        const Value& value) const {
    constexpr int kWidth = kPaddedLanes < 32 ? kPaddedLanes : 32;
    const Rows& rows = job_.stores[k];
    const Numbers strides = Scan::kBackward ? Scan::Loads(k) : Scan::Outputs(k);
    long long partial = strides[kOuter] == 0 ? outer_ : 0;
    if (strides[kInner] == 0) partial = partial * kInnerTiles + inner_ / kEach;
    if (strides[kLanes] == 0) partial = partial * (kPaddedLanes / kWidth) + lane_ / kWidth;
    const bool writes =
        wanted && rows.data != nullptr && real_ && (strides[kLanes] != 0 || lane_ % kWidth == 0);
    Unrolled<kEach>([&](int e) {
      if (e > 0 && strides[kInner] == 0) return;
      T sum = value(e);
      if (strides[kInner] == 0) Unrolled<kEach - 1>([&](int other) { sum += value(other + 1); });
      if (strides[kLanes] == 0) {
        const unsigned lanes = ~0U >> (32 - kWidth) << (threadIdx.x % 32 / kWidth * kWidth);
        sum = real_ ? sum : 0;
#pragma unroll
        for (int distance = kWidth / 2; distance > 0; distance /= 2)
          sum += __shfl_xor_sync(lanes, sum, distance);
      }
      if (writes) __stcs(At(rows, strides, row, e) + partial * rows.partial_pitch, sum);
    });
  }

  // Changes nothing unless the step is `real`.
  template <bool kSummarizes>
  __device__ __forceinline__ void Step(long long row, bool real, const States& states,
                                       Carried& carried, Sums& sums) const {
    constexpr int kResults = kSummarizes ? 0 : kStores + kSums;
    constexpr int kKept = kSummarizes ? kCarried : kStates;
    T out[kEach][kResults + kKept];
    Unrolled<kEach>([&](int e) {
      T in[kFirstCarried + kCarried];
      ReadInputs(row, e, in);
      Unrolled<Scan::kBackward ? kStates : 0>([&](int k) { in[kFirstState + k] = states[e][k]; });
      Unrolled<kKept>([&](int k) { in[kFirstCarried + k] = carried[e][k]; });
      kSummarizes ? Scan::Summary(in, out[e]) : Scan::Step(in, out[e]);
    });
    ForEachValue<kKept>(
        [&](int e, int k) { carried[e][k] = real ? out[e][kResults + k] : carried[e][k]; });
    if constexpr (!kSummarizes) {
      Unrolled<kStores>([&](int k) { Store(k, row, real, [&](int e) { return out[e][k]; }); });
      ForEachValue<kSums>([&](int e, int k) { sums[e][k] += real ? out[e][kStores + k] : T(0); });
    }
  }

  // Calls `visit(t, row, real)` for the steps of a segment. If it is unrolled, those past `count`
  // are not real, and have the last one's row.
  template <bool kReversed, class Visit>
  __device__ __forceinline__ void ForEachStep(long long first, int count,
                                              const Visit& visit) const {
    if constexpr (kUnrolls) {
      Unrolled<kSegment>([&](int i) {
        const int t = kReversed ? kSegment - 1 - i : i;
        visit(t, first + min(t, count - 1) * job_.row_step, t < count);
      });
    } else {
#pragma unroll 1
      for (int i = 0; i < count; ++i) {
        const int t = kReversed ? count - 1 - i : i;
        visit(t, first + t * job_.row_step, true);
      }
    }
  }

  // Takes `carried` through a chunk.
  template <bool kSummarizes>
  __device__ __forceinline__ void Walk(const Chunk& chunk, Carried& carried, Sums& sums) const {
    const int segments = (chunk.length + kSegment - 1) / kSegment;
#pragma unroll 1
    for (int i = 0; i < segments; ++i) {
      const int segment = Scan::kBackward ? segments - 1 - i : i;
      const long long first = chunk.row + segment * kSegment * job_.row_step;
      const int count = min(kSegment, chunk.length - segment * kSegment);
      const long long checkpoint = (chunk.checkpoint + segment) * kStates;
      // The compiler drops all this if the formula does not read the states.
      States history[Scan::kBackward ? kSegment : 1];
      if constexpr (Scan::kBackward) {
        States states;
        ForEachValue<kStates>([&](int e, int k) {
          states[e][k] = __ldg(InGrid(job_.checkpoints, checkpoint + k, e));
        });
        ForEachStep<false>(first, count, [&](int t, long long row, bool /*real*/) {
          Unrolled<kEach>([&](int e) {
            T in[kFirstCarried];
            ReadInputs(row, e, in);
            Unrolled<kStates>(
                [&](int k) { in[kFirstState + k] = history[t][e][k] = states[e][k]; });
            Scan::Advance(in, states[e]);
          });
        });
      } else if (!kSummarizes && job_.checkpoints != nullptr && real_) {
        ForEachValue<kStates>(
            [&](int e, int k) { *InGrid(job_.checkpoints, checkpoint + k, e) = carried[e][k]; });
      }
      ForEachStep<Scan::kBackward>(first, count, [&](int t, long long row, bool real) {
        Step<kSummarizes>(row, real, history[Scan::kBackward ? t : 0], carried, sums);
      });
    }
  }

  __device__ __forceinline__ void ReadFirst(const Chunk& chunk, Carried& carried) const {
    ForEachValue<kStates>([&](int e, int k) {
      carried[e][k] = Read(job_.first[k], Scan::States(k), chunk.sequence, e);
    });
  }

  __device__ __forceinline__ void Summarize(const Chunk& chunk) const {
    Carried summary = {};
    Sums unused;
    ForEachValue<Scan::kEntries>(
        [&](int e, int k) { summary[e][kStates + k] = Scan::Entries(k)[2]; });
    Walk<true>(chunk, summary, unused);
    if (!real_) return;
    ForEachValue<kCarried>(
        [&](int e, int k) { *InGrid(job_.summaries, number_ * kCarried + k, e) = summary[e][k]; });
  }

  // Goes along the sequence that starts with this chunk. Unless `kRedoes`, it has no branch to keep
  // the loads from running ahead, and returns false if a summary may not be used.
  template <bool kRedoes>
  __device__ __forceinline__ bool Combine(const Chunk& first) const {
    constexpr int kAhead = kRedoes || !kUnrolls ? 1 : 16;
    Carried carried = {};
    ReadFirst(first, carried);
    bool all_usable = true;
    long long number = number_;
#pragma unroll kAhead
    for (int left = first.after; left > 0; --left) {
      bool usable = true;
      States next;
      const auto summary = [&](int e, int k) {
        return __ldg(InGrid(job_.summaries, number * kCarried + k, e));
      };
      ForEachValue<kStates>([&](int e, int k) { next[e][k] = summary(e, k); });
      ForEachValue<Scan::kEntries>([&](int e, int k) {
        const T entry = summary(e, kStates + k);
        const T limit = LargestEntry(Scan::Entries(k)[0] == Scan::Entries(k)[1]);
        usable &= entry <= limit & entry >= -limit;
        next[e][Scan::Entries(k)[0]] += entry * carried[e][Scan::Entries(k)[1]];
      });
      ForEachValue<kStates>([&](int e, int k) { usable &= next[e][k] - next[e][k] == 0; });
      if (kRedoes && !usable) {
        Sums unused;
        Walk<true>(job_.chunks[number], carried, unused);
      } else {
        ForEachValue<kStates>([&](int e, int k) { carried[e][k] = next[e][k]; });
      }
      all_usable &= usable;
      number += Scan::kBackward ? -1 : 1;
      ForEachValue<kStates>([&](int e, int k) {
        if (real_) *InGrid(job_.starts, number * kStates + k, e) = carried[e][k];
      });
    }
    return all_usable;
  }

  __device__ __forceinline__ void RunChunk(const Chunk& chunk) const {
    Carried carried;
    Sums sums = {};
    if (chunk.before == 0) {
      ReadFirst(chunk, carried);
    } else {
      ForEachValue<kStates>(
          [&](int e, int k) { carried[e][k] = *InGrid(job_.starts, number_ * kStates + k, e); });
    }
    Walk<false>(chunk, carried, sums);
    if (!real_) return;
    ForEachValue<kStates>([&](int e, int k) {
      if (chunk.after == 0 && job_.last[k].data != nullptr)
        *At(job_.last[k], Scan::States(k), chunk.sequence, e) = carried[e][k];
    });
    if (job_.constant_gradients == nullptr) return;
    ForEachValue<kSums>([&](int e, int k) {
      *InGrid(job_.constant_gradients, number_ * kSums + k, e) = sums[e][k];
    });
  }

  const ScanJob& job_;
  const bool real_;  // Else the thread only fills its warp, and repeats the last lane.
  const int lane_;
  const int inner_;
  const int outer_;
  const long long number_;  // Of its chunk.
};

template <class Scan>
__global__ void __launch_bounds__(kScanThreads) ScanKernel(const __grid_constant__ ScanJob job) {
  // The last phase starts with the rows that the first read last, which are still in the cache.
  const long long block = job.phase == Phase::kSummarize ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  ScanThread<Scan>(job, block * kScanThreads + threadIdx.x).Run();
}

#endif

}  // namespace lodflow::scan
