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
using Place = ThreadedCode::Place;
using Port = ThreadedCode::Port;

// As many as the calling conventions pass in registers.
constexpr int kVectors = 8;
constexpr int kStrip = kVectors * kLanes;
constexpr int kCacheLine = 64 / sizeof(float);

// b, unless a is 0.
HWY_INLINE V Unless(V a, V b) { return hn::IfThenZeroElse(hn::Eq(a, Splat(0)), b); }

// As integers, the sizes of NaNs are the largest.
template <class... Vectors>
HWY_INLINE bool AreModerate(Vectors... x) {
  auto size = BitsOf(Splat(0));
  ((size = hn::Max(size, BitsOf(hn::Abs(x)))), ...);
  return hn::AllTrue(kTag, hn::Lt(hn::BitCast(kTag, size), Splat(87)));
}

// ModerateExp with a shorter reduction. With FMA, its error is less than that of rounding x.
HWY_INLINE void ExpOfProducts(V (&x)[4]) {
  constexpr float kSeries[] = {0.000153264613F,
                               0.00133908063F,
                               0.00961850584F,
                               0.0555035993F,
                               0.240226477F,
                               0.693147182F,
                               1};
  const V rounder = Splat(0x1.8p23F), log2e = Splat(std::numbers::log2e_v<float>);
  V rounded[4];
  for (int k = 0; k < 4; ++k) rounded[k] = hn::MulAdd(x[k], log2e, rounder);
  for (int k = 0; k < 4; ++k) x[k] = hn::MulAdd(x[k], log2e, rounder - rounded[k]);
  Polynomials(x, kSeries);
  for (int k = 0; k < 4; ++k)
    x[k] = hn::BitCast(kTag, hn::Add(BitsOf(x[k]), hn::ShiftLeft<23>(BitsOf(rounded[k]))));
}

// Eight at once would not fit in AVX2's registers.
template <bool kOfProducts>
HWY_INLINE void ModerateExpOfAll(V& a, V& b, V& c, V& d, V& e, V& f, V& g, V& h) {
  V low[] = {a, b, c, d}, high[] = {e, f, g, h};
  kOfProducts ? ExpOfProducts(low) : ModerateExp(low);
  kOfProducts ? ExpOfProducts(high) : ModerateExp(high);
  a = low[0], b = low[1], c = low[2], d = low[3], e = high[0], f = high[1], g = high[2],
  h = high[3];
}

HWY_INLINE V Sum(V a, V b, V c, V d, V e, V f, V g, V h) {
  return ((a + b) + (c + d)) + ((e + f) + (g + h));
}

template <Operation kOperation>
HWY_INLINE V Apply(V a, V b, V c) {
  using enum ThreadedCode::Operation;
  if constexpr (kOperation == kAdd) return hn::Add(a, b);
  if constexpr (kOperation == kMultiply || kOperation == kMultiplySum || kOperation == kMultiplyExp)
    return hn::Mul(a, b);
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
  if constexpr (kOperation == kMultiplyTwice) return hn::Mul(hn::Mul(a, b), c);
  if constexpr (kOperation == kSelect) return hn::IfThenElse(hn::Eq(a, Splat(0)), c, b);
  if constexpr (kOperation == kSqrt) return hn::Sqrt(a);
  if constexpr (kOperation == kSigmoid) return VectorSigmoid(a);
  if constexpr (kOperation == kTanh) return VectorTanh(a);
  return a;
}

enum Role { kLoaded, kFirst, kSecond, kStored, kRoles };

// An instruction with the addresses of its slots, which saves each handler from looking them up.
struct Bound {
  HWY_INLINE float* Address(Role role, int64_t strip) const {
    return data[role] + strip * pitches[role];
  }

  void (*handler)();
  float* data[kRoles];
  int64_t pitches[kRoles];
  int64_t strides[kRoles];
};

enum class Load { kNothing, kRow, kScalar };

template <size_t>
using Vector = V;

// Each handler ends with a tail call of the next, whose arguments are the accumulator.
template <size_t... kEach>
struct Handlers {
  using Handler = void (*)(const Bound*, int64_t, Vector<kEach>...);

  static HWY_INLINE void Start(const Bound* at, int64_t strip) {
    reinterpret_cast<Handler>(at->handler)(at, strip, (void(kEach), Splat(0))...);
  }

  template <bool kStores>
  static HWY_INLINE void Finish(const Bound* at, int64_t strip, Vector<kEach>... a) {
    if constexpr (kStores) {
      float* to = at->Address(kStored, strip);
      (hn::StoreU(a, kTag, to + kEach * kLanes), ...);
    }
    reinterpret_cast<Handler>(at[1].handler)(at + 1, strip, a...);
  }

  template <bool kStores>
  static HWY_NOINLINE void FinishWithAnyExp(const Bound* at, int64_t strip, Vector<kEach>... a) {
    V group[] = {a...};
    Exp(group);
    Finish<kStores>(at, strip, group[kEach]...);
  }

  template <Operation kOperation, Load kLoad, bool kStores>
  static HWY_FLATTEN void Execute(const Bound* at, int64_t strip, Vector<kEach>... a) {
    using enum ThreadedCode::Operation;
    const float* from = at->Address(kLoaded, strip);
    const V scalar = kLoad == Load::kScalar ? Splat(*from) : Splat(0);
    const auto loaded = [&](size_t k) HWY_ATTR {
      return kLoad == Load::kRow ? hn::LoadU(kTag, from + k * kLanes) : scalar;
    };
    float* const b = at->Address(kFirst, strip);
    float* const c = at->Address(kSecond, strip);
    const auto vector = [](const float* of, size_t k)
                            HWY_ATTR { return hn::LoadU(kTag, of + k * kLanes); };
    if constexpr (kOperation == kAddProducts) {
      ((a = hn::MulAdd(a, vector(b, kEach), loaded(kEach) * vector(c, kEach))), ...);
    } else if constexpr (kOperation == kStoreProduct) {
      (hn::StoreU(a * loaded(kEach), kTag, b + kEach * kLanes), ...);
    } else if constexpr (kOperation == kAccumulateProduct) {
      (hn::StoreU(hn::MulAdd(a, loaded(kEach), vector(b, kEach)), kTag, b + kEach * kLanes), ...);
    } else if constexpr (kOperation == kSumProduct) {
      hn::Store(Sum(a * loaded(kEach)...), kTag, b);
    } else {
      ((a = Apply<kOperation>(kLoad == Load::kNothing ? a : loaded(kEach), vector(b, kEach),
                              vector(c, kEach))),
       ...);
    }
    if constexpr (kOperation == kSum || kOperation == kMultiplySum)
      hn::Store(Sum(a...), kTag, kOperation == kSum ? b : c);
    if constexpr (kOperation == kExp || kOperation == kMultiplyExp) {
      if (HWY_UNLIKELY(!AreModerate(a...))) return FinishWithAnyExp<kStores>(at, strip, a...);
      ModerateExpOfAll<kOperation == kMultiplyExp && HWY_NATIVE_FMA != 0>(a...);
    }
    if constexpr (kOperation != kReturn) Finish<kStores>(at, strip, a...);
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

HWY_INLINE void AddSums(const float* vectors, int count, float* to, int64_t pitch) {
  V sum = Splat(0);
  for (int i = 0; i < count; ++i) {
    const V vector = hn::Load(kTag, vectors + i * kLanes);
    sum = pitch == 0 ? sum + vector : vector;
    if (pitch != 0 || i + 1 == count) to[i * pitch] += hn::GetLane(hn::SumOfLanes(kTag, sum));
  }
}

void Bind(const Instruction& instruction, const Place* slots, Bound& bound) {
  const int used[kRoles] = {instruction.load, instruction.operands[0], instruction.operands[1],
                            instruction.store};
  bound.handler = instruction.handler;
  for (int role = 0; role < kRoles; ++role) {
    const Place& place = used[role] != ThreadedCode::kNoSlot ? slots[used[role]] : slots[0];
    bound.data[role] = place.data;
    bound.pitches[role] = place.pitch;
    bound.strides[role] = place.stride;
  }
}

void RunSteps(const ThreadedCode::Program& program, const Place* inputs, const Place* outputs,
              int steps, int strips) {
  alignas(64) float temporaries[ThreadedCode::kMaxSlots][kStrip];
  alignas(64) float sums[ThreadedCode::kMaxSlots][ThreadedCode::kMaxStrips * kLanes];
  Place slots[ThreadedCode::kMaxSlots], cold[ThreadedCode::kMaxSlots];
  for (int slot = 0; slot < program.slots; ++slot) slots[slot] = {temporaries[slot]};
  for (const auto [slot, value] : program.constants) FillStrip(value, slots[slot].data);
  for (const Port& port : program.sums) slots[port.slot] = {sums[port.slot], 0, kLanes};
  // Rows are prefetched a step ahead, and come first. What all strips share is so small that it can
  // be prefetched for the next call.
  int moving = 0, still = ThreadedCode::kMaxSlots;
  for (const Port& port : program.ports) {
    const Place& place = slots[port.slot] = (port.is_output ? outputs : inputs)[port.number];
    if (place.cold) cold[place.pitch >= kStrip ? moving++ : --still] = place;
  }
  Bound room[ThreadedCode::kMaxInstructions];
  const std::span code(room, program.instructions.size());
  for (size_t i = 0; i < code.size(); ++i) Bind(program.instructions[i], slots, code[i]);

  for (int step = 0; step < steps; ++step) {
    const auto after = [&](int k, int distance) {
      return cold[k].data + (step + distance) * cold[k].stride;
    };
    for (int k = still; k < ThreadedCode::kMaxSlots; ++k) PrefetchStrip(after(k, steps));
    for (int strip = 0; strip < strips; ++strip) {
      for (int k = 0; k < moving; ++k) PrefetchStrip(after(k, 1) + strip * cold[k].pitch);
      Machine::Start(code.data(), strip);
    }
    for (const Port& port : program.sums) {
      const Place& place = outputs[port.number];
      AddSums(slots[port.slot].data, strips, place.data + step * place.stride, place.pitch);
    }
    for (Bound& bound : code) {
      for (int role = 0; role < kRoles; ++role) bound.data[role] += bound.strides[role];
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
                           std::span<const Output> outputs, bool speculates)
    : program_(SelectInstructions(expression, inputs, outputs, speculates)) {
  HWY_DYNAMIC_DISPATCH(Link)(program_);
}

void ThreadedCode::Run(const Place* inputs, const Place* outputs, int steps, int strips) const {
  HWY_DYNAMIC_DISPATCH(RunSteps)(program_, inputs, outputs, steps, strips);
}

}  // namespace lodflow::simd
#endif
