#include "platform/cpu/simd.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <limits>

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "platform/cpu/simd.cc"
#include <hwy/foreach_target.h>

#include "platform/cpu/simd_math.h"

HWY_BEFORE_NAMESPACE();
namespace lodflow::simd::HWY_NAMESPACE {

// A tile is some whole vectors and then a last one, which in a tensor may overlap them. So every
// element is computed in a full vector, and gets the same bits wherever it lies. A constant is
// stored as a single vector, and read with a mask of 0.
struct Operand {
  const float* data;
  const float* last;
  int mask;

  const float* At(int i, int whole) const {
    return i < whole ? data + (i & mask) : last + (i - whole);
  }
};

// `out` gets `whole` elements and a vector.
HWY_INLINE void Apply(Opcode opcode, Operand x, Operand y, Operand z, float* out, int whole) {
#define LODFLOW_VECTORS(Name, value)                                                              \
  case Opcode::Name: {                                                                            \
    const auto step = [](const float* pa, const float* pb, const float* pc, float* to) HWY_ATTR { \
      [[maybe_unused]] const V a = hn::LoadU(kTag, pa), b = hn::LoadU(kTag, pb),                  \
                               c = hn::LoadU(kTag, pc);                                           \
      hn::StoreU(value, kTag, to);                                                                \
    };                                                                                            \
    for (int i = 0; i < whole; i += kLanes) {                                                     \
      step(x.data + (i & x.mask), y.data + (i & y.mask), z.data + (i & z.mask), out + i);         \
    }                                                                                             \
    step(x.last, y.last, z.last, out + whole);                                                    \
  } break
#define LODFLOW_SCALARS(Name, value)                                         \
  case Opcode::Name:                                                         \
    for (int i = 0; i < whole + kLanes; ++i) {                               \
      [[maybe_unused]] const float a = *x.At(i, whole), b = *y.At(i, whole); \
      out[i] = (value);                                                      \
    }                                                                        \
    break
  switch (opcode) {
    LODFLOW_VECTORS(kAdd, hn::Add(a, b));
    LODFLOW_VECTORS(kSubtract, hn::Sub(a, b));
    LODFLOW_VECTORS(kMultiply, hn::Mul(a, b));
    LODFLOW_VECTORS(kMultiplyNoNan, hn::Mul(a, hn::IfThenZeroElse(hn::Eq(a, Splat(0)), b)));
    LODFLOW_VECTORS(kDivide, hn::Div(a, b));
    LODFLOW_VECTORS(kMax, KeepNan(b, hn::IfThenElse(hn::Lt(a, b), b, a)));
    LODFLOW_VECTORS(kMin, KeepNan(b, hn::IfThenElse(hn::Lt(b, a), b, a)));
    LODFLOW_VECTORS(kLess, hn::IfThenElseZero(hn::Lt(a, b), Splat(1)));
    LODFLOW_VECTORS(kSelect, hn::IfThenElse(hn::Eq(a, Splat(0)), c, b));
    LODFLOW_VECTORS(kAbs, hn::Abs(a));
    LODFLOW_VECTORS(kSqrt, hn::Sqrt(a));
    LODFLOW_VECTORS(kExp, VectorExp(a));
    LODFLOW_VECTORS(kLog, VectorLog(a));
    LODFLOW_VECTORS(kTanh, VectorTanh(a));
    LODFLOW_VECTORS(kSigmoid, VectorSigmoid(a));
    LODFLOW_VECTORS(kErf, VectorErf(a));
    LODFLOW_SCALARS(kPow, std::pow(a, b));
    LODFLOW_SCALARS(kLog1p, std::log1p(a));
    LODFLOW_SCALARS(kSin, std::sin(a));
    LODFLOW_SCALARS(kCos, std::cos(a));
    LODFLOW_SCALARS(kAtan, std::atan(a));
    LODFLOW_SCALARS(kRint, std::rint(a));
    LODFLOW_SCALARS(kFloor, std::floor(a));
    LODFLOW_SCALARS(kCeil, std::ceil(a));
    LODFLOW_SCALARS(kRound, std::round(a));
    case Opcode::kInput:
    case Opcode::kConstant:
      break;
  }
#undef LODFLOW_VECTORS
#undef LODFLOW_SCALARS
}

// The registers of a tile with `whole` elements and a last vector, and where each value is.
struct Tile {
  // `input(k, memory)` gives input k, or null data. It may put it in `memory`.
  template <class Input>
  HWY_INLINE void Run(const Expression& expression, int whole, float* last_result,
                      const Input& input) {
    const int size = static_cast<int>(expression.instructions().size());
    for (int n = 0; n < size; ++n) {
      const auto& [opcode, operands, constant, target] = expression.instructions()[n];
      float* result = registers + target * (whole + kLanes);
      if (opcode > Opcode::kConstant) {
        if (last_result != nullptr && n + 1 == size) result = last_result;
        Apply(opcode, values[operands[0]], values[operands[1]], values[operands[2]], result, whole);
        values[n] = {result, result + whole, -1};
        continue;
      }
      values[n] = opcode == Opcode::kInput ? input(operands[0], result) : Operand{};
      if (values[n].data != nullptr) continue;
      hn::StoreU(Splat(static_cast<float>(constant)), kTag, result);
      values[n] = {result, result, 0};
    }
  }

  HWY_ALIGN float registers[kRegisterFloats];
  std::array<Operand, Expression::kMaxInstructions> values;
};

void EvaluateTile(const Expression& expression, const float* const* inputs, float* const* outputs,
                  int64_t first, int count) {
  Tile tile;
  const int whole = (count - 1) / kLanes * kLanes;
  const bool direct =
      expression.results().size() == 1 && whole + kLanes == count && outputs[0] != nullptr;
  tile.Run(expression, whole, direct ? outputs[0] + first : nullptr,
           [&](int k, float* memory) HWY_ATTR -> Operand {
             if (inputs[k] == nullptr) return {};
             const float* from = inputs[k] + first;
             if (count >= kLanes) return {from, from + count - kLanes, -1};
             hn::StoreU(Splat(1), kTag, memory);
             std::memcpy(memory, from, count * sizeof(float));
             return {memory, memory, -1};
           });
  for (const int n : expression.results()) {
    const Operand value = tile.values[n];
    float* out = *outputs++;
    if (out == nullptr || value.data == (out += first)) continue;
    for (int i = 0; i < whole; i += kLanes) {
      hn::StoreU(hn::LoadU(kTag, value.data + (i & value.mask)), kTag, out + i);
    }
    if (count >= kLanes) {
      hn::StoreU(hn::LoadU(kTag, value.last), kTag, out + count - kLanes);
    } else {
      std::memcpy(out, value.last, count * sizeof(float));
    }
  }
}

// The last vector may overlap the one before. With a mask of 0, `from` is a single vector.
HWY_INLINE void CopyRow(const float* from, int mask, int width, float* to) {
  if (width < kLanes) {
    for (int i = 0; i < width; ++i) to[i] = from[i];
    return;
  }
  for (int i = 0; i < width - kLanes; i += kLanes)
    hn::StoreU(hn::LoadU(kTag, from + (i & mask)), kTag, to + i);
  hn::StoreU(hn::LoadU(kTag, from + ((width - kLanes) & mask)), kTag, to + width - kLanes);
}

void EvaluateRowTile(const Expression& expression, const Rows<const float>* inputs,
                     const Rows<float>* outputs, int rows, int width) {
  Tile tile;
  const int whole = (rows * width - 1) / kLanes * kLanes;
  const bool wraps = width >= kLanes && std::has_single_bit(static_cast<unsigned>(width));
  tile.Run(expression, whole, nullptr, [&](int k, float* memory) HWY_ATTR -> Operand {
    const auto [data, pitch, positions] = inputs[k];
    if (data == nullptr) return {};
    // A row that all share, such as a bias, is read where it lies if a mask can repeat it.
    if (pitch == 0 && wraps) return {data, data + width - kLanes, width - 1};
    hn::StoreU(Splat(1), kTag, memory + whole);
    for (int i = 0; i < rows; ++i)
      CopyRow(data + positions[i] * pitch, -1, width, memory + i * width);
    return {memory, memory + whole, -1};
  });
  for (const int n : expression.results()) {
    const Operand value = tile.values[n];
    const auto [data, pitch, positions] = *outputs++;
    for (int i = 0; data != nullptr && i < rows; ++i)
      CopyRow(value.data + (i * width & value.mask), value.mask, width,
              data + positions[i] * pitch);
  }
}

float ShiftedExpRow(const float* in, float shift, float* out, int64_t count) {
  V sum = Splat(0);
  const auto step = [&](const float* from, float* to) HWY_ATTR {
    const V value = VectorExp(hn::Sub(hn::LoadU(kTag, from), Splat(shift)));
    hn::StoreU(value, kTag, to);
    sum = hn::Add(sum, value);
  };
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) step(in + i, out + i);
  if (i < count) {
    std::array<float, kLanes> tail;
    tail.fill(-kInfinity);
    std::copy(in + i, in + count, tail.begin());
    step(tail.data(), tail.data());
    std::copy_n(tail.begin(), count - i, out + i);
  }
  return hn::GetLane(hn::SumOfLanes(kTag, sum));
}

void ActivateRow(Activation activation, const float* bias, float* row, int64_t count) {
  const auto step = [&](const float* add, float* at) HWY_ATTR {
    V x = hn::LoadU(kTag, at);
    if (bias != nullptr) x = hn::Add(x, hn::LoadU(kTag, add));
    if (activation == Activation::kSigmoid) x = VectorSigmoid(x);
    if (activation == Activation::kTanh) x = VectorTanh(x);
    if (activation == Activation::kRelu) x = hn::IfThenZeroElse(hn::Lt(x, Splat(0)), x);
    hn::StoreU(x, kTag, at);
  };
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) step(bias != nullptr ? bias + i : bias, row + i);
  if (i < count) {
    std::array<float, kLanes> add = {};
    std::array<float, kLanes> tail = {};
    if (bias != nullptr) std::copy(bias + i, bias + count, add.begin());
    std::copy(row + i, row + count, tail.begin());
    step(add.data(), tail.data());
    std::copy_n(tail.begin(), count - i, row + i);
  }
}

}  // namespace lodflow::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lodflow::simd {

HWY_EXPORT(EvaluateTile);
HWY_EXPORT(EvaluateRowTile);
HWY_EXPORT(ShiftedExpRow);
HWY_EXPORT(ActivateRow);

int TileOf(const Expression& expression) {
  int tile = kTile;
  while (tile * expression.registers() > kRegisterFloats) tile /= 2;
  return tile;
}

void EvaluateRows(const Expression& expression, const Rows<const float>* inputs,
                  const Rows<float>* outputs, int rows, int width) {
  HWY_DYNAMIC_DISPATCH(EvaluateRowTile)(expression, inputs, outputs, rows, width);
}

void Evaluate(const Expression& expression, const float* const* inputs, float* const* outputs,
              int64_t count) {
  const int tile = TileOf(expression);
  for (int64_t first = 0; first < count; first += tile) {
    const int size = static_cast<int>(std::min<int64_t>(tile, count - first));
    HWY_DYNAMIC_DISPATCH(EvaluateTile)(expression, inputs, outputs, first, size);
  }
}

float ShiftedExp(const float* in, float shift, float* out, int64_t count) {
  // The sums of tiles are added in double, so that rounding does not grow with `count`.
  double total = 0;
  for (int64_t first = 0; first < count; first += kTile) {
    const int64_t size = std::min<int64_t>(kTile, count - first);
    total += HWY_DYNAMIC_DISPATCH(ShiftedExpRow)(in + first, shift, out + first, size);
  }
  return static_cast<float>(total);
}

void Activate(Activation activation, const float* bias, float* row, int64_t count) {
  HWY_DYNAMIC_DISPATCH(ActivateRow)(activation, bias, row, count);
}

}  // namespace lodflow::simd
#endif
