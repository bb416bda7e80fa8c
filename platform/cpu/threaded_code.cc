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

struct Slot {
  HWY_INLINE float* At(int64_t strip) const { return data + strip * pitch; }

  float* data;
  int64_t pitch;
};

enum class Load { kNothing, kRow, kScalar };

template <size_t>
using Vector = V;

// Each handler ends with a tail call of the next, whose arguments are the accumulator.
template <size_t... kEach>
struct Handlers {
  using Handler = void (*)(const Instruction*, const Slot*, int64_t, Vector<kEach>...);

  static HWY_INLINE void Start(const Instruction* at, const Slot* slots, int64_t strip) {
    reinterpret_cast<Handler>(at->handler)(at, slots, strip, (void(kEach), Splat(0))...);
  }

  template <Operation kOperation, Load kLoad, bool kStores>
  static HWY_FLATTEN void Execute(const Instruction* at, const Slot* slots, int64_t strip,
                                  Vector<kEach>... a) {
    if constexpr (kLoad != Load::kNothing) {
      const float* from = slots[at->load].At(strip);
      ((a = kLoad == Load::kRow ? hn::LoadU(kTag, from + kEach * kLanes) : Splat(*from)), ...);
    }
    float* const b = slots[at->operands[0]].At(strip);
    const float* const c = slots[at->operands[1]].At(strip);
    if constexpr (kOperation == Operation::kExp) {
      ExpOfAll(a...);
    } else if constexpr (kOperation == Operation::kSum) {
      *b += hn::GetLane(hn::SumOfLanes(kTag, Sum(a...)));
    } else {
      ((a = Apply<kOperation>(a, hn::LoadU(kTag, b + kEach * kLanes),
                              hn::LoadU(kTag, c + kEach * kLanes))),
       ...);
    }
    if constexpr (kStores) {
      float* to = slots[at->store].At(strip);
      (hn::StoreU(a, kTag, to + kEach * kLanes), ...);
    }
    if constexpr (kOperation != Operation::kReturn)
      reinterpret_cast<Handler>(at[1].handler)(at + 1, slots, strip, a...);
  }

  template <Operation kOperation, bool kStores>
  static Handler WithLoadOf(const Instruction& instruction) {
    if (instruction.load == ThreadedCode::kNoSlot)
      return Execute<kOperation, Load::kNothing, kStores>;
    return instruction.broadcasts ? Execute<kOperation, Load::kScalar, kStores>
                                  : Execute<kOperation, Load::kRow, kStores>;
  }

  template <int kCode = 0>
  static Handler For(const Instruction& instruction) {
    constexpr auto kOperation = static_cast<Operation>(kCode);
    if constexpr (kOperation != Operation::kReturn) {
      if (instruction.operation != kOperation) return For<kCode + 1>(instruction);
    }
    return instruction.store == ThreadedCode::kNoSlot ? WithLoadOf<kOperation, false>(instruction)
                                                      : WithLoadOf<kOperation, true>(instruction);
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

HWY_INLINE void PrefetchStrip(const float* strip) {
  for (int i = 0; i < kStrip; i += kCacheLine) __builtin_prefetch(strip + i);
}

void RunSteps(const ThreadedCode::Program& program, const ThreadedCode::Place* inputs,
              const ThreadedCode::Place* outputs, int steps, int strips) {
  alignas(64) float temporaries[ThreadedCode::kMaxSlots][kStrip];
  Slot slots[ThreadedCode::kMaxSlots], ahead[ThreadedCode::kMaxSlots];
  for (int slot = 0; slot < program.slots; ++slot) slots[slot] = {temporaries[slot], 0};
  for (const auto [slot, value] : program.constants) FillStrip(value, temporaries[slot]);
  for (int step = 0; step < steps; ++step) {
    int prefetched = 0;
    for (const Port& port : program.ports) {
      const auto [data, stride, pitch, cold] = (port.is_output ? outputs : inputs)[port.number];
      slots[port.slot] = {data + step * stride, pitch};
      if (!cold) continue;
      const Slot next = {data + (step + 1) * stride, pitch};
      pitch < kStrip ? PrefetchStrip(next.data) : void(ahead[prefetched++] = next);
    }
    for (int strip = 0; strip < strips; ++strip) {
      for (int k = 0; k < prefetched; ++k) PrefetchStrip(ahead[k].At(strip));
      Machine::Start(program.instructions.data(), slots, strip);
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

void ThreadedCode::Run(const Place* inputs, const Place* outputs, int steps, int strips) const {
  HWY_DYNAMIC_DISPATCH(RunSteps)(program_, inputs, outputs, steps, strips);
}

}  // namespace lodflow::simd
#endif
