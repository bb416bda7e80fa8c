#pragma once

#include "framework/lod_tensor.h"
#include "platform/device_context.h"

namespace lodflow {

/// One stream's part of a larger tensor.
struct StreamItem {
  Buffer memory;
  const std::byte* data = nullptr;
  Dims dims;
};

/// The outputs of a dense model's single calls, which become one sequence for each stream.
class CallOutputs {
 public:
  /// `first_calls` is that of FramedInputs, and must outlive this.
  CallOutputs(std::span<const int64_t> first_calls, int64_t fetches)
      : first_calls_(first_calls), fetches_(fetches), items_(first_calls.back() * fetches) {}

  StreamItem& At(int64_t stream, int64_t call, int k) {
    return items_[(first_calls_[stream] + call) * fetches_ + k];
  }
  /// Of the first call. They are not set if there is none.
  Dims FirstDims(int k) const { return items_.empty() ? Dims() : items_[k].dims; }

  /// The outputs of each stream's calls, one after another. `dims` gives the shape of their rows.
  LoDTensor Collect(int k, const std::string& name, DataType dtype, Dims dims,
                    DeviceContext& device) const;

 private:
  std::span<const int64_t> first_calls_;
  int64_t fetches_;
  PooledVector<StreamItem> items_;  // [call, fetch]
};

}  // namespace lodflow
