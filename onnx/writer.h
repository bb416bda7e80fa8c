#pragma once

#include <string>

#include "onnx/graph.h"

namespace lodflow::onnx {

/// The bytes of an ONNX file. The tensors must be on the CPU. Throws if they exceed the 2 GB that
/// a protobuf message can hold.
std::string Serialize(const ModelFile& model);

}  // namespace lodflow::onnx
