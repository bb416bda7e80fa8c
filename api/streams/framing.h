#pragma once

#include "framework/lod_tensor.h"
#include "framework/program.h"

namespace lodflow {

/// How the chunks of one input of a dense model become single calls. For an input that is declared
/// as [1, 1, 257]:
///
///   a chunk of [1, 1, 257]   is one call
///              [3, 1, 257]   is three
///              [3, 257]      is three too, and their outputs leave out the first axis as well
///
/// A chunk goes into one call whole if the model lets its first axis have any size.
class Framing {
 public:
  /// What an open first axis of the model's inputs is.
  enum class FirstAxis : uint8_t { kNotKnown, kBatch, kTime };

  /// `given` has a sequence or a row for each key, or is one number for all.
  Framing(const VarDesc& input, const LoDTensor& given, FirstAxis first_axis);

  const LoDTensor& given() const { return given_; }
  /// Whether each key has one row, or one item with no axis for frames. It serves all its calls.
  bool IsConstant() const { return is_constant_; }
  int64_t CallsOf(int64_t stream) const;

  /// The bytes of `given` that a call takes.
  Range BytesOf(int64_t stream, int64_t call) const;
  Dims DimsOf(int64_t stream) const;
  /// An output of a call, without the axes that this input's chunks leave out. An output whose last
  /// size is `declared` keeps an axis for its frames.
  Dims AsChunk(const Dims& output, const Dims& declared) const;

 private:
  Range RowsOf(int64_t stream) const;
  bool Fit(const VarDesc& input, const Dims& rows, FirstAxis first_axis);

  const LoDTensor& given_;
  int64_t rows_per_key_ = 0;  // Of a plain tensor. With 0, all keys have its only row.
  int64_t row_bytes_ = 0;
  int64_t rows_per_call_ = 0;  // 0 stands for the whole chunk.
  Dims dims_;
  int time_axis_ = 0;
  bool is_constant_ = false;
  Range left_out_ = {0, 0};
};

}  // namespace lodflow
