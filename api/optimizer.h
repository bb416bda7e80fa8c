#pragma once

#include <string>

namespace lodflow {

struct Optimizer {
  /// "adam", "sgd", "momentum" (with mu 0.9), "adagrad", or "lazy_adam", which leaves alone the
  /// rows of an embedding that a batch does not use. Other constants are the operators' own.
  std::string type = "adam";
  double learning_rate = 0.001;
};

}  // namespace lodflow
