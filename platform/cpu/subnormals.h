#pragma once

#include <cstdint>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace lodflow {

/// While it lives, this thread takes subnormal numbers for zeros, as operands and as results. A
/// decaying state or moment ends among them, and many CPUs are a hundred times slower there.
class FlushSubnormals {
 public:
  /// False keeps them, for code of the caller's that runs inside a run.
  explicit FlushSubnormals(bool flush = true) { Write(flush ? saved_ | kFlush : saved_ & ~kFlush); }
  FlushSubnormals(const FlushSubnormals&) = delete;
  FlushSubnormals& operator=(const FlushSubnormals&) = delete;
  ~FlushSubnormals() { Write(saved_); }

 private:
#ifdef __x86_64__
  static constexpr uint64_t kFlush = 0x8040;  // FTZ and DAZ, in MXCSR.
  static uint64_t Read() { return _mm_getcsr(); }
  static void Write(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#else
  static constexpr uint64_t kFlush = 1 << 24;  // FZ, in AArch64's FPCR.
  static uint64_t Read() {
    uint64_t mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void Write(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#endif

  uint64_t saved_ = Read();
};

}  // namespace lodflow
