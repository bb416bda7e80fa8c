// A loop over the rows of a batch that tells each row its sequence. Work is shared out by rows, so
// one long sequence does not hold up the rest.
#pragma once

#include "operators/sequence/layout.h"
#include "platform/for_each.h"

namespace lodflow {
inline namespace LODFLOW_TARGET {

/// Columns [first, last) of one row, in a sequence of the rows [begin, end).
struct Position {
  int64_t row;
  int64_t sequence;
  int64_t begin, end;
  int64_t first, last;
};

template <class Body>
struct PositionBody {
  Sequences sequences;
  int64_t columns;
  Body body;

  LODFLOW_DEVICE void operator()(int64_t i) const {
    const int64_t row = i / columns;
    const int64_t column = i - row * columns;
    const int64_t s = sequences.Holding(row);
    body(Position{row, s, sequences.offsets[s], sequences.offsets[s + 1], column, column + 1});
  }
};

/// Calls `body(position)` to cover `columns` columns of every row: whole rows on the CPU, single
/// elements on the GPU. An element costs about `cost` simple operations.
template <class Body>
void ForEachPosition(DeviceContext& device, const LoD& lod, int64_t columns, int64_t cost,
                     const Body& body) {
  const Sequences sequences = SequencesOn(device, lod);
#ifdef __CUDACC__
  ForEach(device, lod.NumRows() * columns, PositionBody<Body>{sequences, columns, body});
#else
  ParallelFor(device.threads, lod.NumRows(), columns * cost, [&](int64_t begin, int64_t end) {
    const Body local = body;
    for (int64_t row = begin, s = sequences.Holding(begin); row < end; ++row) {
      while (sequences.offsets[s + 1] <= row) ++s;
      local(Position{row, s, sequences.offsets[s], sequences.offsets[s + 1], 0, columns});
    }
  });
#endif
}

/// The number of elements in a row of an input.
inline int64_t RowWidth(Context& ctx, InputSlot slot) { return ctx.DimsOf(slot).Around(0).inner; }

}  // namespace LODFLOW_TARGET
}  // namespace lodflow
