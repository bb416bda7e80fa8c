#pragma once

#include <string>
#include <vector>

namespace lodflow {

struct Optimizer {
  /// "adam", "sgd", "momentum" (with mu 0.9), "adagrad", or "lazy_adam", which leaves alone the
  /// rows of an embedding that a batch does not use. Other constants are the operators' own.
  std::string type = "adam";
  double learning_rate = 0.001;
  /// If all gradients, taken as one vector, are longer than this, a step scales them down to it.
  /// 0 means no limit. A fetched gradient is not clipped.
  double clip_norm = 0;
  /// Parameters that the optimizer leaves alone, besides those with `stop_gradient`.
  std::vector<std::string> frozen;
};

}  // namespace lodflow
