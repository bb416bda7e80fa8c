#pragma once

#include <cstdint>

#include "framework/tensor.h"

namespace lodflow {

/// A tall tensor that is zero but for a few rows, as the gradient of an embedding table is.
///
/// It only ever stands for that dense tensor. While a program is built it looks like one, and an
/// operator that has not asked for the rows (see kSparse) is given one.
struct SelectedRows {
  /// The sum of `values[i]` placed at row `ids[i]`, for each id that is in the table and not
  /// `skip`.
  static SelectedRows Merged(DeviceContext& device, const Tensor& ids, const Tensor& values,
                             const Dims& dims, int64_t skip = -1);
  static SelectedRows Sum(DeviceContext& device, const SelectedRows& a, const SelectedRows& b);

  Dims dims() const { return values.dims().With(0, height); }
  Tensor ToDense(DeviceContext& device) const;

  /// int64 row numbers, none of them twice. Since a GPU cannot tell the host how many there are
  /// without a wait, unused places hold -1, and their values are zeros.
  Tensor ids;
  Tensor values;
  int64_t height = 0;
};

}  // namespace lodflow
