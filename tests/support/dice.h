#pragma once

#include <initializer_list>
#include <iterator>

#include "platform/random.h"

namespace lodflow::test {

/// Choices that follow from a seed, with any standard library.
class Dice {
 public:
  explicit Dice(uint64_t seed) : stream_(RandomStream{0}.Fork(seed)) {}

  /// Both ends are included.
  int64_t Between(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(stream_.Bits(thrown_++) % (high - low + 1));
  }
  bool OneIn(int n) { return Between(1, n) == 1; }

  template <class Items>
  auto Among(const Items& items) {
    return std::data(items)[Between(0, std::ssize(items) - 1)];
  }
  template <class T>
  T Among(std::initializer_list<T> items) {
    return Among<std::initializer_list<T>>(items);
  }

 private:
  RandomStream stream_;
  uint64_t thrown_ = 0;
};

}  // namespace lodflow::test
