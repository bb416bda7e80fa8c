// The two functions that lodflow calls in Highway's library. conda-forge's builds of that need the
// libgcc of GCC 12, which manylinux_2_28 does not promise.
#include <hwy/targets.h>

int64_t hwy::SupportedTargets() {
  __builtin_cpu_init();
  int64_t targets = HWY_SCALAR | HWY_EMU128 | HWY_SSE2;
  if (__builtin_cpu_supports("ssse3")) targets |= HWY_SSSE3;
  if (!__builtin_cpu_supports("aes") || !__builtin_cpu_supports("pclmul")) return targets;
  if (__builtin_cpu_supports("x86-64-v2")) targets |= HWY_SSE4;
  if (__builtin_cpu_supports("x86-64-v3")) targets |= HWY_AVX2;
  if (__builtin_cpu_supports("x86-64-v4")) targets |= HWY_AVX3;
  return targets;
}

hwy::ChosenTarget& hwy::GetChosenTarget() {
  static ChosenTarget chosen;
  return chosen;
}
