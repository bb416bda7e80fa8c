#pragma once

namespace lodflow {

/// The activations that products and recurrent cells have built in. The values are Fluid's.
enum class Activation : unsigned char { kIdentity, kSigmoid, kTanh, kRelu };

}  // namespace lodflow
