#include "tests/support/gradients.h"

#include <numeric>

#include "tests/support/tensors.h"

namespace lodflow::test {

Batch FiniteDifferences(const ProgramDesc& program, const Batch& feeds, const std::string& loss,
                        const Names& variables) {
  constexpr double kStep = 1e-6;
  const Function forward = Model(program, {.optimize = false}).Run({loss});
  Batch gradients;
  for (const std::string& name : variables) {
    const LoDTensor& x = feeds.at(name);
    const auto loss_at = [&](size_t i, double step) {
      std::vector<double> values = ToDoubles(x);
      values[i] += step;
      Batch moved = feeds;
      moved[name] = FromDoubles(values, kFloat64, x.dims(), x.lod());
      const std::vector<double> terms = ToDoubles(forward(moved)[loss]);
      return std::accumulate(terms.begin(), terms.end(), 0.0);
    };
    std::vector<double> slopes(x.numel());
    for (size_t i = 0; i < slopes.size(); ++i) {
      slopes[i] = (loss_at(i, kStep) - loss_at(i, -kStep)) / (2 * kStep);
    }
    gradients[GradientName(name)] = FromDoubles(slopes, kFloat64, x.dims(), x.lod());
  }
  return gradients;
}

Names RealFeeds(const Batch& feeds) {
  Names names;
  for (const auto& [name, tensor] : feeds) {
    if (tensor.dtype() == kFloat64) names.push_back(name);
  }
  return names;
}

Names NamesOf(const Batch& batch) {
  Names names;
  for (const auto& [name, tensor] : batch) names.push_back(name);
  return names;
}

Batch WithReal(DataType real, Batch batch) {
  for (const std::string& name : RealFeeds(batch)) batch[name] = As(real, batch[name]);
  return batch;
}

}  // namespace lodflow::test
