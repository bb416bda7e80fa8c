// How threads share the lines that run along one axis of a tensor. See simd_lines.h.
#pragma once

#include <algorithm>
#include <cstdint>

#include "platform/cpu/threads.h"
#include "platform/device_context.h"

namespace lodflow::simd {

/// Lines that lie side by side are taken in strips of this many.
inline constexpr int64_t kColumnsAtOnce = 256;

inline int64_t StripsOf(int64_t columns) { return (columns + kColumnsAtOnce - 1) / kColumnsAtOnce; }

/// Calls `run(arguments..., axis, begin, end)` on ranges of parts. A part is a row, or a strip.
template <class Run, class... Arguments>
void ForEachPart(int threads, AxisSplit axis, Run run, const Arguments&... arguments) {
  ParallelFor(threads, axis.outer * StripsOf(axis.inner),
              axis.count * std::min(axis.inner, kColumnsAtOnce) * 2,
              [&](int64_t begin, int64_t end) { run(arguments..., axis, begin, end); });
}

/// Cuts each channel into blocks, so that threads can share even a few channels. A piece is a
/// channel's `inner` neighbours, or if the channels come last, a strip of at most kRows rows.
struct ChannelPieces {
  static constexpr int64_t kRows = 64;

  bool last() const { return channels.inner == 1; }
  int64_t blocks() const { return last() ? (channels.outer + kRows - 1) / kRows : channels.outer; }

  /// Calls `run(arguments..., *this, begin, end)` on ranges of pieces.
  template <class Run, class... Arguments>
  void ForEach(int threads, Run run, const Arguments&... arguments) const {
    ParallelFor(threads, blocks() * (last() ? StripsOf(channels.count) : channels.count),
                last() ? kRows * std::min(channels.count, kColumnsAtOnce) : channels.inner,
                [&](int64_t begin, int64_t end) { run(arguments..., *this, begin, end); });
  }

  AxisSplit channels;
};

}  // namespace lodflow::simd
