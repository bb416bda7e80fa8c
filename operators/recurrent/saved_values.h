// What a layer saves of each step for its gradient.
#pragma once

#include <algorithm>

#include "framework/context.h"
#include "operators/recurrent/engine/engine.h"

namespace lodflow::recurrent {

/// A row has `gates` chunks with a value for each unit. If `narrow`, they are in 16 bits, two to a
/// float. Then come `operands` chunks for the weights' gradient, and `more` columns.
struct SavedValues {
  int64_t Width() const {
    if (units == kUnknown || more == kUnknown) return kUnknown;
    return OperandColumn() + operands * units + more;
  }
  /// GEMMs are faster on rows that are aligned to 16 bytes.
  int64_t OperandColumn() const { return narrow ? (gates * units + 7) / 8 * 4 : gates * units; }
  int chunks() const { return gates + operands; }

  template <class T>
  Columns Operand(const Blocks<T>& rows) const {
    return Blocks<T>{rows.data + OperandColumn(), units, rows.pitch}[0];
  }

  /// Puts a chunk in one of the job's places, unless `rows` has no data.
  template <class T>
  void BindChunk(Job& job, const Blocks<T>& rows, int chunk, Columns& to) const {
    if (!narrow || rows.data == nullptr) {
      to = rows[chunk];
    } else if (chunk == gates) {
      to = Operand(rows);
    } else {
      to = Blocks<uint16_t>{reinterpret_cast<const uint16_t*>(rows.data), units,
                            2 * rows.pitch}[chunk];
      job.narrow_tensors |= uint64_t{1} << (&to - job.tensors);
    }
  }
  /// The same for the first `count` chunks.
  template <class T>
  void Bind(Job& job, const Blocks<T>& rows, Columns* to, int count) const {
    for (int k = 0; k < count; ++k) BindChunk(job, rows, k, to[k]);
  }

  /// For a forward operator's InferShape. Values are narrow only where the kernels for them are the
  /// fastest, which takes enough units, and enough sequences in an average step. `sequences()`
  /// gives the batch's LoD.
  template <class Sequences>
  SavedValues Chosen(Context& ctx, InputSlot weight, const Sequences& sequences) const {
    if (units < 96 || !MayBeNarrow(ctx, weight)) return *this;
    const LoD lod = sequences();
    const std::span<const int64_t> offsets = lod.last();
    int64_t longest = 0;
    for (size_t i = 1; i < offsets.size(); ++i)
      longest = std::max(longest, offsets[i] - offsets[i - 1]);
    return {gates, operands, units, more,
            lod.NumRows() >= std::max(24 * longest, (1 << 18) / units)};
  }
  /// What was chosen for a tensor that has so many such rows side by side. It may be null.
  SavedValues AsIn(Context& ctx, InputSlot weight, const Tensor* saved, int count = 1) const {
    return {gates, operands, units, more,
            saved != nullptr && MayBeNarrow(ctx, weight) && saved->dims().back() < count * Width()};
  }
  bool MayBeNarrow(Context& ctx, InputSlot weight) const {
    return !ctx.building() && more == 0 && ctx.TypeOf(weight) == DataType::kFloat32 &&
           !ctx.Input<Tensor>(weight).place().is_host() &&
           ctx.device().PrecisionOf(DataType::kFloat32).RoundsTo16Bits();
  }

  int gates;
  int operands;
  int64_t units;
  int64_t more = 0;
  bool narrow = false;
};

}  // namespace lodflow::recurrent
