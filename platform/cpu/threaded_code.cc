#include "platform/cpu/threaded_code.h"

#include <utility>

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "platform/cpu/threaded_code.cc"
#include <hwy/foreach_target.h>

#include "platform/cpu/simd_groups.h"

HWY_BEFORE_NAMESPACE();
namespace lodflow::simd::HWY_NAMESPACE {
namespace {

using Instruction = ThreadedCode::Instruction;
using Operation = ThreadedCode::Operation;
using Port = ThreadedCode::Port;

// As many as the calling conventions pass in registers.
constexpr int kVectors = 8;
constexpr int kStrip = kVectors * kLanes;
constexpr int kCacheLine = 64 / sizeof(float);

// b, unless a is 0.
HWY_INLINE V Unless(V a, V b) { return hn::IfThenZeroElse(hn::Eq(a, Splat(0)), b); }

HWY_INLINE void ExpOfFour(V& a, V& b, V& c, V& d) {
  V group[] = {a, b, c, d};
  Exp(group);
  a = group[0], b = group[1], c = group[2], d = group[3];
}

HWY_INLINE void ExpOfAll(V& a, V& b, V& c, V& d, V& e, V& f, V& g, V& h) {
  ExpOfFour(a, b, c, d);
  ExpOfFour(e, f, g, h);
}

HWY_INLINE V Sum(V a, V b, V c, V d, V e, V f, V g, V h) {
  return ((a + b) + (c + d)) + ((e + f) + (g + h));
}

template <Operation kOperation>
HWY_INLINE V Apply(V a, V b, V c) {
  using enum Operation;
  if constexpr (kOperation == kAdd) return hn::Add(a, b);
  if constexpr (kOperation == kMultiply) return hn::Mul(a, b);
  if constexpr (kOperation == kSubtract) return hn::Sub(a, b);
  if constexpr (kOperation == kSubtractFrom) return hn::Sub(b, a);
  if constexpr (kOperation == kMultiplyNoNan) return MulNoNan(a, b);
  if constexpr (kOperation == kMultiplyNoNanSwapped) return MulNoNan(b, a);
  if constexpr (kOperation == kDivide) return hn::Div(a, b);
  if constexpr (kOperation == kDivideInto) return hn::Div(b, a);
  if constexpr (kOperation == kLess) return hn::IfThenElseZero(hn::Lt(a, b), Splat(1));
  if constexpr (kOperation == kGreater) return hn::IfThenElseZero(hn::Lt(b, a), Splat(1));
  if constexpr (kOperation == kMultiplyAdd) return hn::MulAdd(a, b, c);
  if constexpr (kOperation == kMultiplyNoNanAdd) return hn::MulAdd(a, Unless(a, b), c);
  if constexpr (kOperation == kMultiplyNoNanSwappedAdd) return hn::MulAdd(b, Unless(b, a), c);
  if constexpr (kOperation == kSelect) return hn::IfThenElse(hn::Eq(a, Splat(0)), c, b);
  if constexpr (kOperation == kSqrt) return hn::Sqrt(a);
  if constexpr (kOperation == kSigmoid) return VectorSigmoid(a);
  if constexpr (kOperation == kTanh) return VectorTanh(a);
  return a;
}

// A row moves on with each strip, and a temporary, whose mask is 0, stays.
struct Slot {
  HWY_INLINE float* At(int64_t column) const { return data + (column & mask); }

  float* data;
  int64_t mask;
};

template <size_t>
using Vector = V;

// Each handler ends with a tail call of the next, whose arguments are the accumulator.
template <size_t... kEach>
struct Handlers {
  using Handler = void (*)(const Instruction*, const Slot*, int64_t, Vector<kEach>...);

  static HWY_INLINE void Start(const Instruction* at, const Slot* slots, int64_t column) {
    reinterpret_cast<Handler>(at->handler)(at, slots, column, (void(kEach), Splat(0))...);
  }

  template <Operation kOperation, bool kLoads, bool kStores>
  static HWY_FLATTEN void Execute(const Instruction* at, const Slot* slots, int64_t column,
                                  Vector<kEach>... a) {
    if constexpr (kLoads) {
      const float* from = slots[at->load].At(column);
      ((a = hn::LoadU(kTag, from + kEach * kLanes)), ...);
    }
    float* const b = slots[at->operands[0]].At(column);
    const float* const c = slots[at->operands[1]].At(column);
    if constexpr (kOperation == Operation::kExp) {
      ExpOfAll(a...);
    } else if constexpr (kOperation == Operation::kSum) {
      hn::StoreU(hn::LoadU(kTag, b) + Sum(a...), kTag, b);
    } else {
      ((a = Apply<kOperation>(a, hn::LoadU(kTag, b + kEach * kLanes),
                              hn::LoadU(kTag, c + kEach * kLanes))),
       ...);
    }
    if constexpr (kStores) {
      float* to = slots[at->store].At(column);
      (hn::StoreU(a, kTag, to + kEach * kLanes), ...);
    }
    if constexpr (kOperation != Operation::kReturn)
      reinterpret_cast<Handler>(at[1].handler)(at + 1, slots, column, a...);
  }

  template <int kCode = 0>
  static Handler For(const Instruction& instruction) {
    constexpr auto kOperation = static_cast<Operation>(kCode);
    if constexpr (kOperation != Operation::kReturn) {
      if (instruction.operation != kOperation) return For<kCode + 1>(instruction);
    }
    const bool stores = instruction.store != ThreadedCode::kNoSlot;
    if (instruction.load == ThreadedCode::kNoSlot)
      return stores ? Execute<kOperation, false, true> : Execute<kOperation, false, false>;
    return stores ? Execute<kOperation, true, true> : Execute<kOperation, true, false>;
  }
};
using Machine = Handlers<0, 1, 2, 3, 4, 5, 6, 7>;

void Link(ThreadedCode::Program& program) {
  for (Instruction& instruction : program.instructions)
    instruction.handler = reinterpret_cast<void (*)()>(Machine::For(instruction));
}

HWY_INLINE void FillStrip(float value, float* strip) {
  for (int i = 0; i < kStrip; i += kLanes) hn::Store(Splat(value), kTag, strip + i);
}

void RunSteps(const ThreadedCode::Program& program, const ThreadedCode::Place* inputs,
              const ThreadedCode::Place* outputs, int steps, int width, bool prefetches) {
  HWY_ALIGN float temporaries[ThreadedCode::kMaxSlots][kStrip];
  Slot slots[ThreadedCode::kMaxSlots];
  for (int slot = 0; slot < program.slots; ++slot) slots[slot] = {temporaries[slot], 0};
  for (const auto [slot, value] : program.constants) FillStrip(value, temporaries[slot]);
  for (int step = 0; step < steps; ++step) {
    const auto place = [&](const Port& port) {
      return (port.is_output ? outputs : inputs)[port.number];
    };
    const auto address = [&](const Port& port) {
      return place(port).data + step * place(port).stride;
    };
    for (const Port& port : program.rows) slots[port.slot] = {address(port), -1};
    for (const Port& port : program.scalars)
      FillStrip(port.is_output ? 0 : *address(port), temporaries[port.slot]);
    for (int column = 0; column < width; column += kStrip) {
      for (size_t k = 0; prefetches && k < program.rows.size(); ++k) {
        const Port& port = program.rows[k];
        const float* next = address(port) + place(port).stride + column;
        for (int i = 0; place(port).stride != 0 && i < kStrip; i += kCacheLine)
          __builtin_prefetch(next + i);
      }
      Machine::Start(program.instructions.data(), slots, column);
    }
    for (const Port& port : program.scalars) {
      if (!port.is_output) continue;
      const float sum = hn::GetLane(hn::SumOfLanes(kTag, hn::Load(kTag, temporaries[port.slot])));
      *address(port) = port.adds ? *address(port) + sum : sum;
    }
  }
}

int Width() { return kStrip; }

}  // namespace
}  // namespace lodflow::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lodflow::simd {

HWY_EXPORT(Link);
HWY_EXPORT(RunSteps);
HWY_EXPORT(Width);

int StripWidth() { return HWY_DYNAMIC_DISPATCH(Width)(); }

ThreadedCode::ThreadedCode(const Expression& expression, std::span<const Shape> inputs,
                           std::span<const Output> outputs)
    : program_(SelectInstructions(expression, inputs, outputs)) {
  HWY_DYNAMIC_DISPATCH(Link)(program_);
}

void ThreadedCode::Run(const Place* inputs, const Place* outputs, int steps, int width,
                       bool prefetches) const {
  HWY_DYNAMIC_DISPATCH(RunSteps)(program_, inputs, outputs, steps, width, prefetches);
}

}  // namespace lodflow::simd
#endif
