#include "tests/support/allocations.h"

#include <malloc.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <new>

using lodflow::test::allocations;

namespace {

bool Fails() {
  const bool fails = allocations.left >= 0 && allocations.left-- == 0;
  allocations.exhausted |= fails;
  return fails;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
void* operator new(size_t bytes) {
  void* memory = Fails() ? nullptr : std::malloc(bytes);
  return memory != nullptr ? memory : throw std::bad_alloc();
}
void* operator new(size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  return std::malloc(bytes);
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t /*bytes*/) noexcept { std::free(memory); }

extern "C" int posix_memalign(void** memory, size_t alignment, size_t bytes) noexcept {
  *memory = Fails() || allocations.exhausted ? nullptr : memalign(alignment, bytes);
  if (*memory == nullptr) return ENOMEM;
  if (allocations.poisoned) std::memset(*memory, 0xff, bytes);
  return 0;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
