#include "tests/support/relative_error.h"

#include <algorithm>
#include <cmath>

namespace lodflow::test {

double RelativeError(const LoDTensor& rounded, const LoDTensor& exact) {
  LODFLOW_CHECK(rounded.dims() == exact.dims(), "the shapes {} and {} differ", rounded.dims(),
                exact.dims());
  const std::vector<float> a = rounded.ToVector<float>();
  const std::vector<double> b = exact.ToVector<double>();
  double difference = 0;
  double magnitude = 0;
  for (size_t i = 0; i < a.size(); ++i) {
    if (std::isfinite(a[i]) != std::isfinite(static_cast<float>(b[i]))) return HUGE_VAL;
    if (!std::isfinite(a[i])) continue;
    difference = std::max(difference, std::abs(a[i] - b[i]));
    magnitude = std::max({magnitude, std::abs(double{a[i]}), std::abs(b[i])});
  }
  return difference == 0 ? 0 : difference / magnitude;
}

}  // namespace lodflow::test
