// The first and last states of a recurrent layer. The engine wants them in the order of its
// sequences, which a PackedSequence has sorted, while the caller has them in the original one.
#pragma once

#include <array>
#include <limits>
#include <span>

#include "framework/context.h"
#include "platform/for_each.h"

namespace lodflow::recurrent {
inline namespace LODFLOW_TARGET {

/// At most two states, each [directions, N, D].
template <class T>
class OrderedStates {
 public:
  using Pointers = std::array<T*, 2>;
  static constexpr T kNan = std::numeric_limits<T>::quiet_NaN();

  /// Sequence i has row `order[i]` of each state, or row i without that input. Any state may be
  /// absent or unwanted. An order that is no permutation is a fault. If it is `trusted`, a GPU
  /// gives NaN for the states instead, which takes no wait.
  OrderedStates(Context& ctx, const Dims& dims, InputSlot order, bool trusted,
                std::span<const InputSlot> from, std::span<const OutputSlot> to)
      : device_(ctx.device()), dims_(dims), order_(ctx.ReadIfAny<int64_t>(order)) {
    Pointers given = {};
    int present = 0;
    for (size_t k = 0; k < from.size(); ++k) {
      first_[k] = given[k] = const_cast<T*>(ctx.ReadIfAny<T>(from[k]));
      last_[k] = results_[k] = ctx.Write<T>(to[k]);
      present += (first_[k] != nullptr) + (last_[k] != nullptr);
    }
    if (order_ == nullptr || present == 0) return;
    if (!kOnGpu || !trusted)
      faults_ = ctx.Faults("Order must have each of {1} rows once, and fails at {0}");
    inverse_ = ctx.Scratch<int64_t>(dims[1]);
    T* memory = ctx.Scratch<T>(present * dims.Product());
    for (Pointers* states : {&first_, &last_}) {
      for (T*& state : *states) {
        if (state != nullptr) state = std::exchange(memory, memory + dims.Product());
      }
    }
    Sort(given);
  }

  /// In the engine's order, or null.
  const T* First(int k, int direction) const { return At(first_[k], direction); }
  T* Last(int k, int direction) const { return At(last_[k], direction); }

  /// For sequences that take no step, which the engine leaves out.
  void CopyFirstToLast() const {
    for (int k = 0; k < 2; ++k) {
      const CopyRange all = {reinterpret_cast<std::byte*>(last_[k]),
                             reinterpret_cast<const std::byte*>(first_[k]),
                             dims_.Product() * SizeOf(kTypeOf<T>)};
      if (last_[k] != nullptr) device_.CopyRanges({&all, 1});
    }
  }

  /// Hands out the last states.
  void Finish() const {
    if (inverse_ != nullptr) Unsort();
  }

  // These are public because nvcc allows no device lambda in a private function.

  void Sort(Pointers given) const {
    const Pointers to = first_;
    const int64_t* order = order_;
    int64_t* inverse = inverse_;
    const FaultReporter faults = faults_;
    const int64_t count = dims_[1], width = to == Pointers{} ? 1 : dims_[2];
    ForEach(
        device_, to == Pointers{} ? count : dims_.Product(), LODFLOW_LAMBDA(int64_t own) {
          const int64_t i = own / width % count, row = order[i];
          const bool valid = row >= 0 && row < count;
          if (!valid && faults.fault != nullptr) faults.Raise(row, count);
          if (valid && own == i * width) inverse[row] = i;
          for (int k = 0; k < 2; ++k) {
            if (to[k] != nullptr) to[k][own] = valid ? given[k][own + (row - i) * width] : kNan;
          }
        });
  }

  // A row that the order leaves out has anything in the inverse.
  void Unsort() const {
    const Pointers from = last_, to = results_;
    if (to == Pointers{}) return;
    const int64_t *order = order_, *inverse = inverse_;
    const FaultReporter faults = faults_;
    const int64_t count = dims_[1], width = dims_[2];
    ForEach(
        device_, dims_.Product(), LODFLOW_LAMBDA(int64_t theirs) {
          const int64_t row = theirs / width % count, i = inverse[row];
          const bool valid = i >= 0 && i < count && order[i] == row;
          if (!valid && faults.fault != nullptr) faults.Raise(row, count);
          for (int k = 0; k < 2; ++k) {
            if (to[k] != nullptr)
              to[k][theirs] = valid ? from[k][theirs + (i - row) * width] : kNan;
          }
        });
  }

 private:
  T* At(T* states, int direction) const {
    return states != nullptr ? states + direction * dims_[1] * dims_[2] : nullptr;
  }

  DeviceContext& device_;
  Dims dims_;
  const int64_t* order_;
  int64_t* inverse_ = nullptr;
  FaultReporter faults_ = {};
  Pointers first_ = {};
  Pointers last_ = {};
  Pointers results_ = {};
};

}  // namespace LODFLOW_TARGET
}  // namespace lodflow::recurrent
