#pragma once

#include <memory>

#include "platform/device_context.h"

namespace lodflow {

std::unique_ptr<DeviceContext> NewCpuContext();

}  // namespace lodflow
