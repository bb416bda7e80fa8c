#include "platform/cpu/simd.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <iterator>
#include <limits>
#include <numeric>

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "platform/cpu/simd.cc"
#include <hwy/foreach_target.h>

#include "platform/cpu/simd_groups.h"
#include "platform/cpu/simd_math.h"
#include "platform/cpu/simd_periodic.h"
#include "platform/cpu/simd_powers.h"

HWY_BEFORE_NAMESPACE();
namespace lodflow::simd::HWY_NAMESPACE {

// A tile is some whole vectors and then a last one, which in a tensor may overlap them. So every
// element is computed in a full vector, and gets the same bits wherever it lies. A constant is
// stored as a single vector, and read with a mask of 0.
struct Operand {
  const float* data;
  const float* last;
  int64_t mask;
};

// Where the next tile lies in a few of the tensors. Only the first and the last instruction touch
// memory, and would wait for it. So the slow functions in between prefetch.
struct NextTile {
  void Add(const float* tile) {
    if (count < std::ssize(tiles)) tiles[count++] = tile;
  }

  std::array<const float*, 4> tiles;
  int count = 0;
};

// One instruction on one tile. `out` gets `whole` elements and a vector.
struct Pass {
  Operand x, y, z;
  float* out;
  int64_t whole;
};

template <bool kPrefetch, class Function>
HWY_INLINE void Map(Pass pass, const NextTile& next, const Function& function) {
  const auto step = [&](const float* a, const float* b, const float* c, int64_t i) HWY_ATTR {
    const V result = function(hn::LoadU(kTag, a), hn::LoadU(kTag, b), hn::LoadU(kTag, c));
    hn::StoreU(result, kTag, pass.out + i);
  };
  const auto& [x, y, z, out, whole] = pass;
  const auto tiles = next.tiles;
  int64_t i = 0;
  // The masks and the loop itself cost more than a fast function does.
  if (!kPrefetch && (x.mask & y.mask & z.mask) == -1) {
    for (; i + 2 * kLanes <= whole; i += 2 * kLanes) {
      step(x.data + i, y.data + i, z.data + i, i);
      step(x.data + i + kLanes, y.data + i + kLanes, z.data + i + kLanes, i + kLanes);
    }
  }
  for (; i < whole; i += kLanes) {
    if (kPrefetch) {
      for (const float* tile : tiles) __builtin_prefetch(tile + i);
    }
    step(x.data + (i & x.mask), y.data + (i & y.mask), z.data + (i & z.mask), i);
  }
  step(x.last, y.last, z.last, whole);
}

#define LODFLOW_MAP(prefetch, value) \
  Map<prefetch>(pass, next,          \
                [](V a, [[maybe_unused]] V b, [[maybe_unused]] V c) HWY_ATTR { return value; })

HWY_FLATTEN HWY_NOINLINE void ApplyPow(Pass pass, const NextTile& next) {
  const auto apply = [&](const auto power) HWY_ATTR {
    Map<false>(pass, next, [=](V a, V /*b*/, V /*c*/) HWY_ATTR { return power(a); });
  };
  if (pass.y.mask != 0 || !VisitUsualPower(*pass.y.data, apply)) LODFLOW_MAP(true, VectorPow(a, b));
}

// Whether instruction n is an erf that serves only for 0.5 + 0.5 × erf, which the next two compute.
// That is Φ(√2 x), as in gelu, and costs less than erf alone.
HWY_INLINE bool StartsPhi(const Expression& expression, int n) {
  const std::vector<Expression::Instruction>& code = expression.instructions();
  const auto is_half_and = [&](int at, Opcode opcode) {
    const Expression::Instruction& half = code[code[at].operands[0]];
    return code[at].opcode == opcode && code[at].operands[1] == at - 1 &&
           half.opcode == Opcode::kConstant && half.constant == 0.5;
  };
  if (code[n].opcode != Opcode::kErf || n + 2 >= std::ssize(code) ||
      !is_half_and(n + 1, Opcode::kMultiply) || !is_half_and(n + 2, Opcode::kAdd))
    return false;
  const auto is_inside = [&](int value) { return value == n || value == n + 1; };
  return std::ranges::none_of(expression.results(), is_inside) &&
         std::none_of(code.begin() + n + 3, code.end(), [&](const Expression::Instruction& later) {
           return later.opcode != Opcode::kInput && std::ranges::any_of(later.operands, is_inside);
         });
}

// Map, for a function of one operand from simd_groups.h. The result may replace the operand.
template <class Function>
HWY_INLINE void MapGroups(Pass pass, const NextTile& next, const Function& function) {
  const auto tiles = next.tiles;
  const auto step = [&]<int kCount>(V(&group)[kCount], const float* from, int64_t i) HWY_ATTR {
    for (int k = 0; k < kCount; ++k) group[k] = hn::LoadU(kTag, from + k * kLanes);
    for (int64_t line = 0; line < kCount * kLanes; line += 16) {
      for (const float* tile : tiles) __builtin_prefetch(tile + i + line);
    }
    function(group);
    for (int k = 0; k < kCount; ++k) hn::StoreU(group[k], kTag, pass.out + i + k * kLanes);
  };
  const Operand x = pass.x;
  int64_t i = 0;
  for (V four[4]; x.mask == -1 && i + 4 * kLanes <= pass.whole; i += 4 * kLanes)
    step(four, x.data + i, i);
  for (V one[1]; i <= pass.whole; i += kLanes)
    step(one, i < pass.whole ? x.data + (i & x.mask) : x.last, i);
}

HWY_FLATTEN HWY_NOINLINE void ApplyExp(Pass pass, const NextTile& next) {
  MapGroups(pass, next, [](auto& group) HWY_ATTR { Exp(group); });
}

HWY_FLATTEN HWY_NOINLINE void ApplyPhi(Pass pass, const NextTile& next) {
  MapGroups(pass, next, [](auto& group) HWY_ATTR {
    for (V& x : group) x = hn::Mul(x, Splat(std::numbers::sqrt2_v<float>));
    Phi(group);
  });
}

HWY_INLINE void Apply(Opcode opcode, Pass pass, const NextTile& next) {
#define LODFLOW_FAST(Name, value) \
  case Opcode::Name:              \
    return LODFLOW_MAP(false, value)
#define LODFLOW_SLOW(Name, value) \
  case Opcode::Name:              \
    return LODFLOW_MAP(true, value)
  switch (opcode) {
    LODFLOW_FAST(kAdd, hn::Add(a, b));
    LODFLOW_FAST(kSubtract, hn::Sub(a, b));
    LODFLOW_FAST(kMultiply, hn::Mul(a, b));
    LODFLOW_FAST(kMultiplyNoNan, MulNoNan(a, b));
    LODFLOW_FAST(kDivide, hn::Div(a, b));
    LODFLOW_FAST(kMax, KeepNan(b, hn::IfThenElse(hn::Lt(a, b), b, a)));
    LODFLOW_FAST(kMin, KeepNan(b, hn::IfThenElse(hn::Lt(b, a), b, a)));
    LODFLOW_FAST(kLess, hn::IfThenElseZero(hn::Lt(a, b), Splat(1)));
    LODFLOW_FAST(kSelect, hn::IfThenElse(hn::Eq(a, Splat(0)), c, b));
    LODFLOW_FAST(kAbs, hn::Abs(a));
    LODFLOW_FAST(kSqrt, hn::Sqrt(a));
    LODFLOW_SLOW(kLog, VectorLog(a));
    LODFLOW_SLOW(kTanh, VectorTanh(a));
    LODFLOW_SLOW(kSigmoid, VectorSigmoid(a));
    LODFLOW_SLOW(kErf, VectorErf(a));
    LODFLOW_SLOW(kLog1p, VectorLog1p(a));
    LODFLOW_SLOW(kSin, VectorSin(a));
    LODFLOW_SLOW(kCos, VectorCos(a));
    LODFLOW_SLOW(kAtan, VectorAtan(a));
    LODFLOW_FAST(kRint, VectorRint(a));
    LODFLOW_FAST(kFloor, VectorFloor(a));
    LODFLOW_FAST(kCeil, VectorCeil(a));
    LODFLOW_FAST(kRound, VectorRound(a));
    case Opcode::kExp:
      return ApplyExp(pass, next);
    case Opcode::kPow:
      return ApplyPow(pass, next);
    case Opcode::kInput:
    case Opcode::kConstant:
      break;
  }
#undef LODFLOW_FAST
#undef LODFLOW_SLOW
}
#undef LODFLOW_MAP

// The registers of a tile with `whole` elements and a last vector, and where each value is.
struct Tile {
  // `input(k, memory)` gives input k, or null data. It may put it in `memory`. `destination(n)`
  // gives the memory for the result of instruction n, or null for its register.
  template <class Input, class Destination>
  HWY_INLINE void Run(const Expression& expression, int whole, const Destination& destination,
                      const Input& input) {
    const int size = static_cast<int>(expression.instructions().size());
    for (int n = 0; n < size; ++n) {
      const auto& [opcode, operands, constant, target] = expression.instructions()[n];
      float* result = registers + target * (whole + kLanes);
      if (opcode == Opcode::kErf && values[operands[0]].mask == -1 && StartsPhi(expression, n)) {
        n += 2;
        result = registers + expression.instructions()[n].target * (whole + kLanes);
        ApplyPhi({values[operands[0]], {}, {}, result, whole}, next);
        values[n] = {result, result + whole, -1};
        continue;
      }
      if (opcode > Opcode::kConstant) {
        if (float* own = destination(n)) result = own;
        Apply(opcode,
              {values[operands[0]], values[operands[1]], values[operands[2]], result, whole}, next);
        values[n] = {result, result + whole, -1};
        continue;
      }
      values[n] = opcode == Opcode::kInput ? input(operands[0], result) : Operand{};
      if (values[n].data != nullptr) continue;
      hn::StoreU(Splat(static_cast<float>(constant)), kTag, result);
      values[n] = {result, result, 0};
    }
  }

  NextTile next = {{registers, registers, registers, registers}};
  HWY_ALIGN float registers[kRegisterFloats];
  std::array<Operand, Expression::kMaxInstructions> values;
};

// Whether an output may be written early, since it overlaps no input and no other output.
HWY_INLINE bool StandsApart(const Expression& expression, const float* const* inputs,
                            float* const* outputs, int output, int count) {
  const auto overlaps = [&](const float* other) {
    return std::abs(std::bit_cast<intptr_t>(other) - std::bit_cast<intptr_t>(outputs[output])) <
           count * static_cast<intptr_t>(sizeof(float));
  };
  for (const Expression::Instruction& instruction : expression.instructions()) {
    if (instruction.opcode == Opcode::kInput && overlaps(inputs[instruction.operands[0]]))
      return false;
  }
  return std::count_if(outputs, outputs + expression.results().size(), overlaps) == 1;
}

HWY_FLATTEN void EvaluateTile(const Expression& expression, const float* const* inputs,
                              float* const* outputs, int64_t first, int count) {
  Tile tile;
  const int whole = (count - 1) / kLanes * kLanes;
  // In a long tile, it pays to find the results that need no copy.
  std::array<float*, Expression::kMaxInstructions> direct;
  std::fill_n(direct.begin(), expression.instructions().size(), nullptr);
  const std::vector<int>& results = expression.results();
  const bool single = results.size() == 1;
  for (int k = 0; whole + kLanes == count && (single || count == kTile) && k < std::ssize(results);
       ++k) {
    if (outputs[k] != nullptr && (single || StandsApart(expression, inputs, outputs, k, count)))
      direct[results[k]] = outputs[k] + first;
  }
  if (single && outputs[0] != nullptr) tile.next.Add(outputs[0] + first + count);
  tile.Run(
      expression, whole, [&](int n) { return direct[n]; },
      [&](int k, float* memory) HWY_ATTR -> Operand {
        if (inputs[k] == nullptr) return {};
        const float* from = inputs[k] + first;
        tile.next.Add(from + count);
        if (count >= kLanes) return {from, from + count - kLanes, -1};
        hn::StoreU(Splat(1), kTag, memory);
        std::memcpy(memory, from, count * sizeof(float));
        return {memory, memory, -1};
      });
  for (const int n : results) {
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

HWY_FLATTEN void EvaluateRowTile(const Expression& expression, const Rows<const float>* inputs,
                                 const Rows<float>* outputs, int rows, int width) {
  Tile tile;
  const int whole = (rows * width - 1) / kLanes * kLanes;
  const bool wraps = width >= kLanes && std::has_single_bit(static_cast<unsigned>(width));
  const auto in_registers = [](int /*n*/) -> float* { return nullptr; };
  tile.Run(expression, whole, in_registers, [&](int k, float* memory) HWY_ATTR -> Operand {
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

void FillRow(float value, float* row, int count) { std::fill_n(row, count, value); }

void AddRow(const float* from, float* to, int count) {
  std::transform(from, from + count, to, to, std::plus<>());
}

float SumRow(const float* row, int count) {
  V sums[4] = {Splat(0), Splat(0), Splat(0), Splat(0)};
  int i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
    for (int k = 0; k < 4; ++k) sums[k] = hn::Add(sums[k], hn::LoadU(kTag, row + i + k * kLanes));
  }
  const V all = hn::Add(hn::Add(sums[0], sums[1]), hn::Add(sums[2], sums[3]));
  return std::accumulate(row + i, row + count, hn::GetLane(hn::SumOfLanes(kTag, all)));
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
HWY_EXPORT(FillRow);
HWY_EXPORT(AddRow);
HWY_EXPORT(SumRow);
HWY_EXPORT(ActivateRow);

namespace {

// Such an expression has no intermediates to keep in L1, and at most four registers.
bool IsOneOperation(const Expression& expression) {
  const auto& instructions = expression.instructions();
  return expression.results().size() == 1 &&
         std::ssize(instructions) <= Expression::Arity(instructions.back().opcode) + 1 &&
         std::all_of(instructions.begin(), instructions.end() - 1, [](const auto& instruction) {
           return instruction.opcode <= Opcode::kConstant;
         });
}

}  // namespace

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
  const int tile =
      count > kTile && IsOneOperation(expression) ? kRegisterFloats / 4 : TileOf(expression);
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

void Fill(float value, float* row, int count) { HWY_DYNAMIC_DISPATCH(FillRow)(value, row, count); }
void Add(const float* from, float* to, int count) { HWY_DYNAMIC_DISPATCH(AddRow)(from, to, count); }
float Sum(const float* row, int count) { return HWY_DYNAMIC_DISPATCH(SumRow)(row, count); }

void Activate(Activation activation, const float* bias, float* row, int64_t count) {
  HWY_DYNAMIC_DISPATCH(ActivateRow)(activation, bias, row, count);
}

}  // namespace lodflow::simd
#endif
