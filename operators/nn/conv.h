// The slots and shapes that convolutions and their gradients share.
#pragma once

#include "framework/context.h"
#include "operators/nn/window.h"

namespace lodflow {

struct ConvGeometry {
  Images in;
  Images out;
  Slide down;
  Slide across;
  int64_t groups;
};

struct ConvBase : Operator {
  /// `axes` is 1 or 2.
  ConvBase(const OpDesc* desc, int axes);

  ConvGeometry Measure(Context& ctx) const;
  Dims OutDims(Context& ctx, const ConvGeometry& g) const;
  AxisSplit AroundChannels(const Dims& dims) const {
    return dims.Around(window.channels_last() ? dims.rank() - 1 : 1);
  }

  InputSlot input;
  InputSlot filter;
  Window window;
  std::vector<int64_t> dilations;
  int groups;
};

struct ConvForward : ConvBase {
  ConvForward(const OpDesc* desc, int axes);

  Independence Independent(Context& /*ctx*/) const override { return RowWise({input}); }
  void InferShape(Context& ctx) const override;

  /// For the CPU. `epilogue`, if any, is applied to each element of the result.
  bool HasFastKernel(Context& ctx) const;
  void RunFastKernel(Context& ctx, const Expression* epilogue) const;

  InputSlot bias;
  OutputSlot output;
};

}  // namespace lodflow
