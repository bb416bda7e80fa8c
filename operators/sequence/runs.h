// For kernels that walk down the rows of sequences.
#pragma once

#include <span>

#include "framework/context.h"
#include "platform/for_each.h"

namespace lodflow {
inline namespace LODFLOW_TARGET {

/// Runs of rows, each of which is work for one thread or warp.
struct Runs {
  const int64_t* offsets;
  int64_t count;
  int64_t rows;
};

/// Sequences cut into pieces, so that a long one does not hold up the rest.
struct Pieces {
  static constexpr int64_t kMostRows = 256;

  static bool Needed(std::span<const int64_t> offsets) {
    int64_t signs = 0;
    for (size_t i = 1; i < offsets.size(); ++i)
      signs |= 2 * kMostRows - (offsets[i] - offsets[i - 1]);
    return signs < 0;
  }

  Pieces(Context& ctx, std::span<const int64_t> offsets) {
    PooledVector<int64_t> starts;
    PooledVector<int64_t> firsts;
    PooledVector<int64_t> sequences;
    for (int64_t i = 0; i + 1 < std::ssize(offsets); ++i) {
      firsts.push_back(std::ssize(starts));
      for (int64_t row = offsets[i]; row < offsets[i + 1]; row += kMostRows) starts.push_back(row);
      sequences.resize(starts.size(), i);
    }
    const int64_t count = std::ssize(starts);
    firsts.push_back(count);
    starts.push_back(offsets.back());
    rows = {ctx.Upload(starts), count, offsets.back()};
    of_sequences = {ctx.Upload(firsts), std::ssize(offsets) - 1, count};
    owners = ctx.Upload(sequences);
  }

  Runs rows;
  Runs of_sequences;  // Its "rows" are pieces.
  const int64_t* owners;
};

/// Some columns of one run.
struct Strip {
  int64_t run;
  int64_t length;
  int64_t pitch;
  int64_t in_x;    // The position of its first element in X.
  int64_t in_out;  // And that of its result in Out.
  int width;
};

template <class Body>
struct StripOfRun {
  const int64_t* offsets;
  int64_t pitch;
  Body body;

  LODFLOW_DEVICE void operator()(int64_t run, int64_t column, int width) const {
    const int64_t row = offsets[run];
    body(Strip{run, offsets[run + 1] - row, pitch, row * pitch + column, run * pitch + column,
               width});
  }
};

template <class Body>
void ForEachStripOf(DeviceContext& device, Runs runs, int64_t pitch, Body body) {
  ForEachStrip(device, runs.count, pitch, 1 + runs.rows / (runs.count + 1),
               StripOfRun<Body>{runs.offsets, pitch, body});
}

}  // namespace LODFLOW_TARGET
}  // namespace lodflow
