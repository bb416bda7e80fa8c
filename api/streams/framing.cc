#include "api/streams/framing.h"

namespace lodflow {

Framing::Framing(const VarDesc& input, const LoDTensor& given, FirstAxis first_axis)
    : given_(given) {
  LODFLOW_CHECK(given.dtype() == input.dtype, "input '{}' is {}, but is declared as {}", input.name,
                given.dtype(), input.dtype);
  const Dims declared = input.dims.AtLeast1D();
  Dims rows = given.dims().AtLeast1D();
  if (given.NumLevels() == 0) {
    // It is a batch as the model would take it, or else its second axis is the chunks' first.
    const bool is_batch =
        rows.rank() == 1 || (rows.rank() == declared.rank() && declared[0] <= 1 &&
                             (declared[0] == 1 || first_axis != FirstAxis::kTime));
    rows_per_key_ = given.numel() == 1 ? 0 : (is_batch ? 1 : rows[1]);
    if (!is_batch) rows = Dims(std::span(rows.begin() + 1, rows.end()));
  }
  row_bytes_ = rows.Product(1, rows.rank()) * SizeOf(given.dtype());
  const bool fits = Fit(input, rows, first_axis);
  if (given.numel() == 0) {
    if (!fits || rows.rank() == 1) left_out_ = {0, 0};
    return;
  }
  LODFLOW_CHECK(fits, "input '{}' is declared as {}, which chunks of {} do not fit", input.name,
                declared, rows.With(0, kUnknown));
  is_constant_ =
      given.NumLevels() == 0 ? CallsOf(0) == 1 : left_out_.size() > 0 && rows_per_call_ > 1;
  for (int64_t i = 0; is_constant_ && given.NumLevels() > 0 && i < given.NumItems(); ++i)
    is_constant_ = CallsOf(i) == 1;
  for (int64_t i = 0; rows_per_call_ > 1 && i < given.NumItems(); ++i) {
    LODFLOW_CHECK(RowsOf(i).size() % rows_per_call_ == 0,
                  "input '{}' is declared as {}, so a chunk's length must be a multiple of {}, and "
                  "that at position {} is {}",
                  input.name, declared, rows_per_call_, i, RowsOf(i).size());
  }
}

bool Framing::Fit(const VarDesc& input, const Dims& rows, FirstAxis first_axis) {
  const Dims declared = input.dims.AtLeast1D();
  const int missing = declared.rank() - rows.rank();
  const bool time_first = declared[0] > 1 || (declared[0] < 0 && first_axis == FirstAxis::kTime);
  const bool batch_second =
      missing == 1 && time_first && rows.rank() > 1 && MayEqual(declared[1], 1);
  left_out_ = batch_second ? Range{1, 2} : Range{0, std::max(missing, 0)};
  time_axis_ = batch_second ? 0 : std::max(missing, 0);
  for (int axis = 0; axis < rows.rank(); ++axis) {
    while (dims_.rank() >= left_out_.begin && dims_.rank() < left_out_.end) dims_.push_back(1);
    dims_.push_back(axis == 0 ? kUnknown : rows[axis]);
  }
  if (!MayEqual(dims_, declared)) return false;
  const bool is_batch = missing == 0 && first_axis == FirstAxis::kBatch;
  rows_per_call_ = declared[time_axis_] > 0 ? declared[time_axis_] : (is_batch ? 1 : 0);
  return true;
}

Range Framing::RowsOf(int64_t stream) const {
  if (given_.NumLevels() > 0) return given_.lod().Rows(0, {stream, stream + 1});
  if (given_.numel() == 1) return {0, 1};
  return {stream * rows_per_key_, (stream + 1) * rows_per_key_};
}

int64_t Framing::CallsOf(int64_t stream) const {
  const int64_t rows = given_.numel() > 0 ? RowsOf(stream).size() : 0;
  return rows_per_call_ > 0 ? rows / rows_per_call_ : std::min<int64_t>(rows, 1);
}

Range Framing::BytesOf(int64_t stream, int64_t call) const {
  Range rows = RowsOf(stream);
  if (rows_per_call_ > 0 && rows.size() > rows_per_call_)
    rows = {rows.begin + call * rows_per_call_, rows.begin + (call + 1) * rows_per_call_};
  return {rows.begin * row_bytes_, rows.end * row_bytes_};
}

Dims Framing::DimsOf(int64_t stream) const {
  return dims_.With(time_axis_, rows_per_call_ > 0 ? rows_per_call_ : RowsOf(stream).size());
}

Dims Framing::AsChunk(const Dims& output, const Dims& declared) const {
  Dims dims;
  for (int axis = 0; axis < output.rank(); ++axis) {
    const bool left_out = axis >= left_out_.begin && axis < left_out_.end && output[axis] <= 1;
    if (!left_out || output[axis] == 0) dims.push_back(output[axis]);
  }
  const bool has_features = declared.rank() > 1 && declared[declared.rank() - 1] > 0;
  if (has_features && dims.rank() == 1 && output.rank() > 1) return {1, dims[0]};
  return dims.AtLeast1D();
}

}  // namespace lodflow
