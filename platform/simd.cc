#include "platform/simd.h"

#include <algorithm>
#include <cstring>
#include <limits>

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "platform/simd.cc"
#include <hwy/foreach_target.h>

#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace lodflow::simd::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

using Tag = hn::CappedTag<float, 16>;
using V = hn::Vec<Tag>;
constexpr Tag kTag;
constexpr int kLanes = static_cast<int>(hn::MaxLanes(Tag()));
constexpr float kInfinity = std::numeric_limits<float>::infinity();

HWY_INLINE V Splat(float value) { return hn::Set(kTag, value); }
HWY_INLINE V KeepNan(V x, V y) { return hn::IfThenElse(hn::Eq(x, x), y, x); }

// Highway's functions cover a finite range. These give the C library's results beyond it.

HWY_INLINE V VectorExp(V x) {
  return KeepNan(x, hn::Exp(kTag, hn::Clamp(x, Splat(-110), Splat(100))));
}

HWY_INLINE V VectorTanh(V x) {
  return KeepNan(x, hn::Tanh(kTag, hn::Clamp(x, Splat(-20), Splat(20))));
}

HWY_INLINE V VectorSigmoid(V x) {
  return hn::Div(Splat(1), hn::Add(Splat(1), VectorExp(hn::Neg(x))));
}

HWY_INLINE V VectorLog(V x) {
  V y = hn::IfThenElse(hn::Lt(x, Splat(kInfinity)), hn::Log(kTag, x), x);
  y = hn::IfThenElse(hn::Eq(x, Splat(0)), Splat(-kInfinity), y);
  return hn::IfThenElse(hn::Lt(x, Splat(0)), Splat(std::numeric_limits<float>::quiet_NaN()), y);
}

// A constant is stored as a single vector, and read with a mask of 0.
struct Operand {
  const float* data;
  int mask;

  V operator[](int i) const { return hn::LoadU(kTag, data + (i & mask)); }
  float Lane(int i) const { return data[i & mask]; }
};

// `count` is a whole number of vectors.
HWY_INLINE void Apply(Opcode opcode, Operand a, Operand b, Operand c, float* out, int count) {
#define LODFLOW_VECTORS(Name, value)                                          \
  case Opcode::Name:                                                          \
    for (int i = 0; i < count; i += kLanes) hn::StoreU(value, kTag, out + i); \
    break
#define LODFLOW_SCALARS(Name, value)                  \
  case Opcode::Name:                                  \
    for (int i = 0; i < count; ++i) out[i] = (value); \
    break
  switch (opcode) {
    LODFLOW_VECTORS(kAdd, hn::Add(a[i], b[i]));
    LODFLOW_VECTORS(kSubtract, hn::Sub(a[i], b[i]));
    LODFLOW_VECTORS(kMultiply, hn::Mul(a[i], b[i]));
    LODFLOW_VECTORS(kDivide, hn::Div(a[i], b[i]));
    LODFLOW_VECTORS(kMax, hn::IfThenElse(hn::Lt(a[i], b[i]), b[i], a[i]));
    LODFLOW_VECTORS(kMin, hn::IfThenElse(hn::Lt(b[i], a[i]), b[i], a[i]));
    LODFLOW_VECTORS(kLess, hn::IfThenElseZero(hn::Lt(a[i], b[i]), Splat(1)));
    LODFLOW_VECTORS(kSelect, hn::IfThenElse(hn::Eq(a[i], Splat(0)), c[i], b[i]));
    LODFLOW_VECTORS(kAbs, hn::Abs(a[i]));
    LODFLOW_VECTORS(kSqrt, hn::Sqrt(a[i]));
    LODFLOW_VECTORS(kExp, VectorExp(a[i]));
    LODFLOW_VECTORS(kLog, VectorLog(a[i]));
    LODFLOW_VECTORS(kTanh, VectorTanh(a[i]));
    LODFLOW_VECTORS(kSigmoid, VectorSigmoid(a[i]));
    LODFLOW_SCALARS(kPow, std::pow(a.Lane(i), b.Lane(i)));
    LODFLOW_SCALARS(kLog1p, std::log1p(a.Lane(i)));
    LODFLOW_SCALARS(kErf, std::erf(a.Lane(i)));
    case Opcode::kInput:
    case Opcode::kConstant:
      break;
  }
#undef LODFLOW_VECTORS
#undef LODFLOW_SCALARS
}

// A ragged tile is padded in scratch memory, so an element gets the same bits wherever it lies.
void EvaluateTile(const Expression& expression, const float* const* inputs, float* const* outputs,
                  int64_t first, int count) {
  HWY_ALIGN float registers[Expression::kMostRegisters * kTile];
  std::array<Operand, Expression::kMostInstructions> values;
  const int padded = (count + kLanes - 1) / kLanes * kLanes;
  const int size = static_cast<int>(expression.instructions().size());
  const bool direct = expression.results().size() == 1 && padded == count && outputs[0] != nullptr;
  for (int n = 0; n < size; ++n) {
    const auto& [opcode, operands, constant, target] = expression.instructions()[n];
    float* result = registers + target * padded;
    const float* input = opcode == Opcode::kInput ? inputs[operands[0]] : nullptr;
    if (opcode > Opcode::kConstant) {
      if (direct && n + 1 == size) result = outputs[0] + first;
      Apply(opcode, values[operands[0]], values[operands[1]], values[operands[2]], result, padded);
      values[n] = {result, -1};
    } else if (input == nullptr) {
      hn::StoreU(Splat(static_cast<float>(constant)), kTag, result);
      values[n] = {result, 0};
    } else if (padded == count) {
      values[n] = {input + first, -1};
    } else {
      hn::StoreU(Splat(1), kTag, result + padded - kLanes);
      std::memcpy(result, input + first, count * sizeof(float));
      values[n] = {result, -1};
    }
  }
  for (const int n : expression.results()) {
    float* out = *outputs++;
    if (out == nullptr || values[n].data == out + first) continue;
    if (values[n].mask == 0) {
      std::fill_n(out + first, count, values[n].Lane(0));
    } else {
      std::memcpy(out + first, values[n].data, count * sizeof(float));
    }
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
HWY_EXPORT(ShiftedExpRow);
HWY_EXPORT(ActivateRow);

void Evaluate(const Expression& expression, const float* const* inputs, float* const* outputs,
              int64_t count) {
  for (int64_t first = 0; first < count; first += kTile) {
    const int size = static_cast<int>(std::min<int64_t>(kTile, count - first));
    HWY_DYNAMIC_DISPATCH(EvaluateTile)(expression, inputs, outputs, first, size);
  }
}

float ShiftedExp(const float* in, float shift, float* out, int64_t count) {
  return HWY_DYNAMIC_DISPATCH(ShiftedExpRow)(in, shift, out, count);
}

void Activate(Activation activation, const float* bias, float* row, int64_t count) {
  HWY_DYNAMIC_DISPATCH(ActivateRow)(activation, bias, row, count);
}

}  // namespace lodflow::simd
#endif
