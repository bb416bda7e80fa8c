// float32 routines for one thread, in the widest instruction set that the processor has.
#pragma once

#include <cstdint>

#include "platform/expression.h"

namespace lodflow::simd {

/// The elements that Evaluate takes at a time; few enough for all intermediates to stay in L1.
inline constexpr int kTile = 512;

/// The room for them. A formula with very many takes smaller tiles.
inline constexpr int kRegisterFloats = 64 * kTile;

/// See Expression::Evaluate.
void Evaluate(const Expression& expression, const float* const* inputs, float* const* outputs,
              int64_t count);

/// Rows that lie anywhere in a matrix: the i-th is `positions[i]` pitches after `data`.
template <class T>
struct Rows {
  T* At(int i) const { return data != nullptr ? data + positions[i] * pitch : nullptr; }

  T* data;
  int64_t pitch;
  const int64_t* positions;
};

/// The elements of a tile, for this expression.
int TileOf(const Expression& expression);

/// Evaluate, for several rows that fit in one tile. Starting an instruction costs as much as a
/// hundred of its elements, so narrow rows are gathered side by side.
void EvaluateRows(const Expression& expression, const Rows<const float>* inputs,
                  const Rows<float>* outputs, int rows, int width);

/// out[i] = exp(in[i] - shift). Returns their sum.
float ShiftedExp(const float* in, float shift, float* out, int64_t count);

/// For rows of up to a tile.
void Fill(float value, float* row, int count);
void Add(const float* from, float* to, int count);
float Sum(const float* row, int count);

/// row[i] = activation(row[i] + bias[i]). `bias` may be null.
void Activate(Activation activation, const float* bias, float* row, int64_t count);

}  // namespace lodflow::simd
