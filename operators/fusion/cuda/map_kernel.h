// What the host and the kernel of a GeneratedMap share. NVRTC has no standard headers.
#pragma once

namespace lodflow::generated {

struct MapLaunch {
  static constexpr int kMaxOperands = 8;
  static constexpr int kMaxAxes = 9;

  /// As Operand, with its Broadcast.
  struct Input {
    const void* data;
    int rank;
    bool first_stretched;
    long long sizes[kMaxAxes];
  };

  Input inputs[kMaxOperands];
  /// Null for a result that is not wanted.
  void* outputs[kMaxOperands];
  long long count;
  /// Whether no input is stretched.
  bool plain;
};

#ifdef __CUDACC__

/// As Broadcast::Source.
__device__ inline long long SourceOf(const MapLaunch::Input& input, unsigned long long i) {
  unsigned long long source = 0;
  unsigned long long stride = 1;
  bool stretched = input.first_stretched;
#pragma unroll 1
  for (int axis = 0; axis + 1 < input.rank; ++axis, stretched = !stretched) {
    const unsigned long long size = input.sizes[axis];
    const unsigned long long outer = i / size;
    if (!stretched) {
      source += (i - outer * size) * stride;
      stride *= size;
    }
    i = outer;
  }
  return stretched ? source : source + i * stride;
}

/// Calls formula(in, out) for each element, where in(k) reads input k.
template <class T, int kInputs, int kOutputs, class Formula>
__device__ void ForEachElement(const MapLaunch& launch, const Formula& formula) {
  const long long stride = 1LL * gridDim.x * blockDim.x;
#pragma unroll 1
  for (long long i = 1LL * blockIdx.x * blockDim.x + threadIdx.x; i < launch.count; i += stride) {
    // All places come first, so that no branch stands between the loads.
    long long at[kInputs];
#pragma unroll
    for (int k = 0; k < kInputs; ++k) at[k] = i;
    if (!launch.plain) {
#pragma unroll
      for (int k = 0; k < kInputs; ++k) at[k] = SourceOf(launch.inputs[k], i);
    }
    T out[kOutputs];
    formula([&](int k) { return static_cast<const T*>(launch.inputs[k].data)[at[k]]; }, out);
#pragma unroll
    for (int k = 0; k < kOutputs; ++k) {
      if (launch.outputs[k] != nullptr) static_cast<T*>(launch.outputs[k])[i] = out[k];
    }
  }
}

#endif

}  // namespace lodflow::generated
