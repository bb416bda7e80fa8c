// Predicated loads and stores, and the other helpers that the engine's kernels have in common. A
// step is one warp's chain of instructions, with few other warps to hide its latency, so memory is
// reached without branches.
#pragma once

#include "operators/recurrent/engine/cuda/launch.h"
#include "platform/accumulator.h"

namespace lodflow::recurrent {

/// Calls `visit(k)` for each k < kCount, unrolled, so that arrays indexed by it stay in registers.
template <int kCount, class Visit>
__device__ __forceinline__ void Repeat(const Visit& visit) {
  if constexpr (kCount > 0) {
#pragma unroll
    for (int k = 0; k < kCount; ++k) visit(k);
  }
}

template <class Cell, int kStage>
inline constexpr Stage kShapeOf = Cell::Shape(kStage % Cell::kStages);

/// As an int, which keeps the arithmetic on shared addresses in 32 bits.
template <class T>
inline constexpr int kBytes = sizeof(T);

/// The size of an array for so many values, which may be none.
constexpr int AtLeastOne(int count) { return count > 0 ? count : 1; }

/// A value's tensor, and its first column there.
struct Located {
  /// The same for the unit so many further on. Its address then differs by a constant.
  __device__ Located After(int units) const {
    return {columns, first + units, narrow, offset, absent};
  }

  Columns columns;
  int first;
  /// As in Binding. Only the functions of this file that take a Located know of them.
  bool narrow = false;
  int offset = 0;
  bool absent = false;
};

template <class Cell, int kStage>
__device__ __forceinline__ Located Locate(const Recurrence& job, Role role, int k) {
  const Location location = LocationOf<Cell, kStage>(role, k);
  if constexpr (requires { Cell::BindingOf(0); }) {
    const Binding known = Cell::BindingOf(location.tensor);
    if (known.pitch == 0) return {.absent = true};
    Columns columns = job.tensors[known.base];
    if (known.pitch != Binding::kUnknown) columns.pitch = known.pitch;
    return {columns, location.chunk * Cell::kUnits, known.narrow, known.offset};
  } else if constexpr (requires { Cell::kUnits; }) {
    if (location.tensor < 0) return {};
    return {job.tensors[location.tensor], location.chunk * Cell::kUnits};
  } else {
    return {job.tensors[location.tensor], 0};
  }
}

/// How a stage that reduces combines two values. NaN is the largest.
template <CrossUnitOp kOp, class T>
__device__ T Combined(T a, T b) {
  return kOp == CrossUnitOp::kSum ? a + b : (a < b || b != b ? b : a);
}
template <CrossUnitOp kOp, class T>
__device__ T Neutral() {
  return kOp == CrossUnitOp::kSum ? T(0) : -T(__int_as_float(0x7f800000));
}
template <CrossUnitOp kOp, class T>
__device__ T OverWarp(T value) {
  Repeat<5>([&](int k) { value = Combined<kOp>(value, __shfl_xor_sync(~0U, value, 1 << k)); });
  return value;
}

template <class Cell>
__device__ const Cell& CellOf(const Recurrence& job) {
  return *reinterpret_cast<const Cell*>(job.cell);
}

/// Calls `visit(cell)`, with options that the compiler can see if they are the usual ones.
template <class Cell, class Visit>
__device__ __forceinline__ void WithCell(const Cell& cell, const Visit& visit) {
  if constexpr (requires { cell.Special(); }) {
    if (__builtin_expect(cell.Special(), 1)) return visit(Cell{cell.Specialized()});
  }
  visit(cell);
}

template <int kStage, class Cell, class T>
__device__ __forceinline__ void RunCell(const Cell& cell, const Unit<T>& unit) {
  WithCell(cell, [&](const Cell& known) { known.template Run<kStage>(unit); });
}

template <class T, class Row>
__device__ T* AddressOf(const Columns& columns, Row row, int column) {
  return static_cast<T*>(columns.data) + (static_cast<long long>(row) * columns.pitch + column);
}

/// 0, unless `wanted`.
template <class T>
__device__ T LoadIf(bool wanted, const T* from) {
  T value = 0;
  if constexpr (sizeof(T) == 4) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.f32 %0, [%1]; }"
                 : "+f"(value)
                 : "l"(from), "r"(static_cast<int>(wanted)));
  } else if (wanted) {
    value = *from;
  }
  return value;
}

template <class T>
__device__ void StoreIf(bool wanted, T* to, T value) {
  if constexpr (sizeof(T) == 4) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.f32 [%0], %1; }" ::"l"(to),
                 "f"(value), "r"(static_cast<int>(wanted)));
  } else if (wanted) {
    *to = value;
  }
}

__device__ inline void StoreVec4If(bool wanted, float* to, const float* v) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.v4.f32 [%0], {%1, %2, %3, %4}; }" ::"l"(
          to),
      "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3]), "r"(static_cast<int>(wanted)));
}

template <class T, class Row>
__device__ T Load(const Columns& columns, Row row, int column, bool wanted) {
  return LoadIf(wanted & (columns.pitch != 0), AddressOf<T>(columns, row, column));
}

template <class T, class Row>
__device__ void Store(const Columns& columns, Row row, int column, bool wanted, T value) {
  StoreIf(wanted & (columns.pitch != 0), AddressOf<T>(columns, row, column), value);
}

template <class T, class Row>
__device__ __forceinline__ void* AddressOfValue(const Located& at, Row row, int unit) {
  const int size = at.narrow ? 2 : kBytes<T>;
  char* own = static_cast<char*>(at.columns.data) + static_cast<long long>(unit) * size;
  return own + row * (static_cast<long long>(at.columns.pitch) * size) +
         (at.offset + at.first * size);
}

/// A value as it was loaded. Widening it at once would wait for the load.
template <class T, class Row>
__device__ __forceinline__ T LoadRaw(const Located& at, Row row, int unit, bool wanted) {
  const void* from = AddressOfValue<T>(at, row, unit);
  if (at.absent) return 0;
  wanted &= at.columns.pitch != 0;
  if (!at.narrow) return LoadIf(wanted, static_cast<const T*>(from));
  unsigned bits = 0;
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.u16 %0, [%1]; }"
               : "+r"(bits)
               : "l"(from), "r"(static_cast<int>(wanted)));
  return __uint_as_float(bits);
}

template <class Cell, class T>
__device__ __forceinline__ T Widened(const Located& at, T raw) {
  if constexpr (requires { Cell::Narrow::Widen(0); }) {
    if (at.narrow) return Cell::Narrow::Widen(__float_as_uint(raw));
  }
  return raw;
}

template <class Cell, class T, class Row>
__device__ __forceinline__ void StoreValue(const Located& at, Row row, int unit, bool wanted,
                                           T value) {
  if (at.absent) return;
  void* to = AddressOfValue<T>(at, row, unit);
  wanted &= at.columns.pitch != 0;
  if constexpr (requires { Cell::Narrow::Rounded(0.F); }) {
    if (at.narrow) {
      asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.b16 [%0], %1; }" ::"l"(to),
                   "h"(Cell::Narrow::Rounded(value)), "r"(static_cast<int>(wanted)));
      return;
    }
  }
  StoreIf(wanted, static_cast<T*>(to), value);
}

/// Makes what LoadRaw gave for a stage's loads ready for the cell.
template <class Cell, int kStage, class T>
__device__ __forceinline__ void WidenLoads(const Recurrence& job, T* loads) {
  Repeat<kShapeOf<Cell, kStage>.loads>([&](int k) {
    loads[k] = Widened<Cell>(Locate<Cell, kStage>(job, Role::kLoad, k), loads[k]);
  });
}

__device__ inline void Prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/// The same value, which the compiler must now keep in a register. It would else read a constant or
/// a special register again in every step, and wait for it. The whole warp must call this.
template <class T>
__device__ T KeepInRegister(T value) {
  return __shfl_sync(~0U, value, threadIdx.x % kWarp);
}

/// The address of the block's dynamic shared memory.
__device__ inline unsigned SharedMemory() {
  extern __shared__ float4 recurrent_memory[];
  return KeepInRegister<unsigned>(__cvta_generic_to_shared(recurrent_memory));
}

template <int kCount>
__device__ void LoadShared(unsigned address, float* v) {
  if constexpr (kCount == 4) {
    asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(v[0]), "=f"(v[1]), "=f"(v[2]), "=f"(v[3])
                 : "r"(address));
  } else if constexpr (kCount == 2) {
    asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(v[0]), "=f"(v[1]) : "r"(address));
  } else {
    asm volatile("ld.shared.f32 %0, [%1];" : "=f"(v[0]) : "r"(address));
  }
}

__device__ inline void StoreShared(unsigned address, float4 v) {
  asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(address), "f"(v.x), "f"(v.y),
               "f"(v.z), "f"(v.w));
}

}  // namespace lodflow::recurrent
