#pragma once

#include "framework/lod_tensor.h"
#include "framework/program.h"

namespace lodflow::test {

/// Small values for each input of an imported program, with `size` on each axis that varies.
inline Batch FeedsFor(const ProgramDesc& program, int64_t size) {
  Batch feeds;
  for (const std::string& name : program.Feeds()) {
    const VarDesc& var = *program.FindVar(name);
    Dims dims = var.dims;
    for (int axis = 0; axis < dims.rank(); ++axis)
      dims[axis] = dims[axis] == kUnknown ? size : dims[axis];
    LODFLOW_CHECK(dims.Product() <= 1 << 16, "'{}' is too large for a test", name);
    LoDTensor& tensor = feeds[name] = LoDTensor(Tensor(var.dtype, dims));
    VisitType(var.dtype, [&]<class T>(T) {
      T* values = tensor.mutable_data<T>(Place::Cpu());
      for (int64_t i = 0; i < tensor.numel(); ++i)
        values[i] = Convert<T>(IsFloat(var.dtype) ? static_cast<double>(i * 7 % 11 - 5) / 4
                                                  : static_cast<double>((i + 1) % 2));
    });
  }
  return feeds;
}

}  // namespace lodflow::test
