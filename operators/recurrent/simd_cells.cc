#include "operators/recurrent/simd_cells.h"

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "operators/recurrent/simd_cells.cc"
#include <hwy/foreach_target.h>

#include "platform/cpu/simd_math.h"

HWY_BEFORE_NAMESPACE();
namespace lodflow::simd::HWY_NAMESPACE {

// One row. It reads each gate's sum, load and two biases, and then the states.
template <int kGates, int kStates, int kOutputs>
struct CellRow {
  HWY_INLINE CellRow(const Rows<const float>* inputs, const Rows<float>* outputs, int row) {
    for (int k = 0; k < 4 * kGates + kStates; ++k) in[k] = inputs[k].At(row);
    for (int k = 0; k < kOutputs; ++k) out[k] = outputs[k].At(row);
  }

  HWY_INLINE V Load(int k, int j) const {
    return in[k] != nullptr ? hn::LoadU(kTag, in[k] + j) : Splat(0);
  }
  HWY_INLINE V FromInput(int gate, int j) const {
    return hn::Add(Load(kGates + gate, j), Load(2 * kGates + gate, j));
  }
  HWY_INLINE V FromState(int gate, int j) const {
    return hn::Add(Load(gate, j), Load(3 * kGates + gate, j));
  }
  HWY_INLINE V Sum(int gate, int j) const {
    return hn::Add(FromInput(gate, j), FromState(gate, j));
  }
  HWY_INLINE V State(int k, int j) const { return Load(4 * kGates + k, j); }

  HWY_INLINE void Store(int k, int j, V value) const {
    if (out[k] != nullptr) hn::StoreU(value, kTag, out[k] + j);
  }

  const float* in[4 * kGates + kStates];
  float* out[kOutputs];
};

// tanh(c) waits for all the gates. In a loop of its own, many of them are under way at once.
void LstmRows(const Rows<const float>* inputs, const Rows<float>* outputs, int rows, int width) {
  enum { kOut, kI, kF, kG, kO, kOldC, kOldH, kNext, kH, kC, kOutputs };
  for (int row = 0; row < rows; ++row) {
    const CellRow<4, 2, kOutputs> r(inputs, outputs, row);
    for (int j = 0; j < width; j += kLanes) {
      const V i = VectorSigmoid(r.Sum(0, j)), f = VectorSigmoid(r.Sum(1, j));
      const V g = VectorTanh(r.Sum(2, j)), old = r.State(1, j);
      r.Store(kI, j, i);
      r.Store(kF, j, f);
      r.Store(kG, j, g);
      r.Store(kOldC, j, old);
      r.Store(kC, j, hn::MulAdd(f, old, hn::Mul(i, g)));
    }
    for (int j = 0; j < width; j += kLanes) {
      const V o = VectorSigmoid(r.Sum(3, j)), h = hn::Mul(o, VectorTanh(r.State(1, j)));
      r.Store(kO, j, o);
      r.Store(kOldH, j, r.State(0, j));
      for (const int k : {kOut, kNext, kH}) r.Store(k, j, h);
    }
  }
}

void GruRows(const Rows<const float>* inputs, const Rows<float>* outputs, int rows, int width) {
  enum { kOut, kReset, kUpdate, kCandidate, kRecalled, kOldH, kNext, kH, kOutputs };
  for (int row = 0; row < rows; ++row) {
    const CellRow<3, 1, kOutputs> r(inputs, outputs, row);
    for (int j = 0; j < width; j += kLanes) {
      const V reset = VectorSigmoid(r.Sum(0, j)), update = VectorSigmoid(r.Sum(1, j));
      const V recalled = r.FromState(2, j), old = r.State(0, j);
      const V candidate = VectorTanh(hn::MulAdd(reset, recalled, r.FromInput(2, j)));
      const V h = hn::MulAdd(update, hn::Sub(old, candidate), candidate);
      r.Store(kReset, j, reset);
      r.Store(kUpdate, j, update);
      r.Store(kCandidate, j, candidate);
      r.Store(kRecalled, j, recalled);
      r.Store(kOldH, j, old);
      for (const int k : {kOut, kNext, kH}) r.Store(k, j, h);
    }
  }
}

}  // namespace lodflow::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lodflow {
namespace simd {
HWY_EXPORT(LstmRows);
HWY_EXPORT(GruRows);
}  // namespace simd

void recurrent::SimdLstm(const simd::Rows<const float>* inputs, const simd::Rows<float>* outputs,
                         int rows, int width) {
  using namespace simd;
  HWY_DYNAMIC_DISPATCH(LstmRows)(inputs, outputs, rows, width);
}

void recurrent::SimdGru(const simd::Rows<const float>* inputs, const simd::Rows<float>* outputs,
                        int rows, int width) {
  using namespace simd;
  HWY_DYNAMIC_DISPATCH(GruRows)(inputs, outputs, rows, width);
}

}  // namespace lodflow
#endif
