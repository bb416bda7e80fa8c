#include "platform/cpu/pow.h"

#include "platform/cpu/threads.h"

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "platform/cpu/pow.cc"
#include <hwy/foreach_target.h>

#include "platform/cpu/simd_lines.h"
#include "platform/cpu/simd_powers.h"

HWY_BEFORE_NAMESPACE();
namespace lodflow::simd::HWY_NAMESPACE {
namespace {

template <class Visit>
HWY_INLINE void VisitPower(float exponent, const Visit& visit) {
  if (!VisitUsualPower(exponent, visit))
    visit([=](V x) HWY_ATTR { return VectorPow(x, Splat(exponent)); });
}

HWY_FLATTEN void PowRange(const float* x, float exponent, float* y, int64_t begin, int64_t end) {
  VisitPower(exponent, [=](const auto power) HWY_ATTR {
    Row{begin, end - begin}.ForEach([=](At at) HWY_ATTR { at.Store(power(at.Load(x)), y); });
  });
}

HWY_FLATTEN void PowGradRange(const float* x, float factor, float exponent, const float* dy,
                              float* dx, int64_t begin, int64_t end) {
  VisitPower(exponent, [=](const auto power) HWY_ATTR {
    Row{begin, end - begin}.ForEach([=](At at) HWY_ATTR {
      at.Store(MulNoNan(at.Load(dy), hn::Mul(Splat(factor), power(at.Load(x)))), dx);
    });
  });
}

}  // namespace
}  // namespace lodflow::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lodflow::simd {

HWY_EXPORT(PowRange);
HWY_EXPORT(PowGradRange);

void Pow(int threads, const float* x, float exponent, float* y, int64_t count) {
  ParallelFor(threads, count, 1, [&](int64_t begin, int64_t end) {
    HWY_DYNAMIC_DISPATCH(PowRange)(x, exponent, y, begin, end);
  });
}

void PowGrad(int threads, const float* x, float factor, float exponent, const float* dy, float* dx,
             int64_t count) {
  ParallelFor(threads, count, 2, [&](int64_t begin, int64_t end) {
    HWY_DYNAMIC_DISPATCH(PowGradRange)(x, factor, exponent, dy, dx, begin, end);
  });
}

}  // namespace lodflow::simd
#endif
