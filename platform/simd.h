// float32 routines for one thread, in the widest instruction set that the processor has.
#pragma once

#include <array>
#include <cstdint>

#include "platform/expression.h"

namespace lodflow::simd {

/// The most elements that Evaluate takes at once; few enough for all intermediates to stay in L1.
inline constexpr int kTile = 512;

using Inputs = std::array<const float*, Expression::kMostInputs>;

/// out[i] = expression(inputs[0][i], inputs[1][i], ...) for i < count <= kTile.
void Evaluate(const Expression& expression, const Inputs& inputs, float* out, int count);

/// out[i] = exp(in[i] - shift). Returns their sum.
float ShiftedExp(const float* in, float shift, float* out, int64_t count);

/// row[i] = activation(row[i] + bias[i]). `bias` may be null.
void Activate(Activation activation, const float* bias, float* row, int64_t count);

}  // namespace lodflow::simd
