// Dropout of attention's weights. The mask is never stored: the gradient draws it again.
#pragma once

#include "framework/context.h"

namespace lodflow {

/// What a kernel needs. It draws 32 bits for a weight, which takes far less time than 64.
struct WeightDropout {
  LODFLOW_HOST_DEVICE bool drops() const { return threshold > 0; }

  /// `line` numbers the pairs of a query and a head.
  LODFLOW_HOST_DEVICE uint32_t SeedOf(int64_t line) const {
    return static_cast<uint32_t>(random.Bits(line));
  }
  /// For the weight of the key in that row. The mixing is MurmurHash3's finalizer.
  LODFLOW_HOST_DEVICE float FactorOf(uint32_t seed, uint32_t key) const {
    uint32_t bits = seed + key * 0x9e3779b9U;
    bits = (bits ^ bits >> 16) * 0x85ebca6bU;
    bits = (bits ^ bits >> 13) * 0xc2b2ae35U;
    return bits >= threshold ? factor : 0;
  }

  RandomStream random = {};
  uint32_t threshold = 0;
  float factor = 1;
};

/// What an operator declares for it.
class DropoutAttributes {
 public:
  explicit DropoutAttributes(Operator& op)
      : chance_(op.Attr("dropout_prob", 0.0, "The chance that a weight is dropped.")),
        is_test_(op.Attr("is_test", false, "Whether to drop nothing.")) {
    LODFLOW_CHECK(chance_ >= 0 && chance_ < 1, "dropout_prob is {}; it must be from 0 to below 1",
                  chance_);
  }

  bool drops() const { return chance_ > 0 && !is_test_; }

  void InferSeed(Context& ctx, OutputSlot seed) const { ctx.SetShape(seed, DataType::kInt64, {1}); }
  /// The seed stays on the host.
  WeightDropout Draw(Context& ctx, OutputSlot seed) const {
    const RandomStream random = drops() ? ctx.NextRandom() : RandomStream{};
    if (auto* kept = ctx.Output<Tensor>(seed))
      *kept->mutable_data<int64_t>(Place::Cpu()) = static_cast<int64_t>(random.key);
    return With(random);
  }

  InputSlot SeedInput(Operator& gradient) const {
    return gradient.Input("Seed", "From the forward operator.",
                          kHostValue | (drops() ? 0U : kOptional));
  }
  WeightDropout Drawn(Context& ctx, InputSlot seed) const {
    return With({drops() ? static_cast<uint64_t>(ctx.HostValue<int64_t>(seed)) : 0});
  }

 private:
  WeightDropout With(RandomStream random) const {
    if (!drops()) return {};
    return {random, static_cast<uint32_t>(chance_ * 0x1p32), static_cast<float>(1 / (1 - chance_))};
  }

  double chance_;
  bool is_test_;
};

}  // namespace lodflow
