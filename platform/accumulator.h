// The type in which a kernel computes with values of type T. It needs no standard header, so that
// NVRTC can compile it.
#pragma once

namespace lodflow {

template <int kExponentBits>
class HalfFloat;

template <class T>
struct AccumulatorOf {
  using Type = T;
};
/// A 16-bit sum stops growing after a few hundred or thousand terms.
template <int kExponentBits>
struct AccumulatorOf<HalfFloat<kExponentBits>> {
  using Type = float;
};

template <class T>
using Accumulator = typename AccumulatorOf<T>::Type;

}  // namespace lodflow
