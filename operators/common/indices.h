#pragma once

#include "framework/context.h"
#include "platform/host_device.h"

namespace lodflow {

/// The values of an int32 or int64 input, for a kernel to capture.
class Indices {
 public:
  static void Check(Context& ctx, InputSlot slot) {
    if (ctx.TypeOf(slot) != DataType::kInt32) ctx.ExpectType(slot, DataType::kInt64);
  }

  Indices(Context& ctx, InputSlot slot)
      : data_(ctx.ReadBytes(slot)), wide_(ctx.TypeOf(slot) == DataType::kInt64) {}

  LODFLOW_HOST_DEVICE int64_t operator[](int64_t i) const {
    return wide_ ? static_cast<const int64_t*>(data_)[i] : static_cast<const int32_t*>(data_)[i];
  }

 private:
  const void* data_;
  bool wide_;
};

}  // namespace lodflow
