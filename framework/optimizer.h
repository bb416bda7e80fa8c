#pragma once

#include <optional>
#include <string>
#include <vector>

namespace lodflow {

/// Each of these is a parameter's name, a prefix of names up to a dot, such as "encoder.layer.0",
/// or a pattern with wildcards, such as "*.bias".
using ParameterPatterns = std::vector<std::string>;

/// Settings of their own for some parameters. Each comes from the first group that has it.
struct ParameterGroup {
  ParameterPatterns parameters;
  /// Their rate is this times the optimizer's, and so follows its schedule.
  std::optional<double> learning_rate_factor;
  std::optional<double> weight_decay;
};

struct Optimizer {
  /// "adam", "adamw", "sgd", "momentum" (with mu 0.9), "adagrad", or "lazy_adam", which leaves
  /// alone the rows of an embedding that a batch does not use.
  std::string type = "adam";
  double learning_rate = 0.001;
  /// If all gradients, taken as one vector, are longer than this, a step scales them down to it.
  /// 0 means no limit. A fetched gradient is not clipped.
  double clip_norm = 0;
  /// Parameters that the optimizer leaves alone, besides those with `stop_gradient`.
  ParameterPatterns frozen;
  /// As in PyTorch, "adamw" shrinks the parameters by it, and its default is 0.01. The others add
  /// that share of a parameter to its gradient, and their default is 0.
  std::optional<double> weight_decay;
  /// For the kinds of Adam. The defaults are 0.9, 0.999 and 1e-8. Adagrad has an epsilon of 1e-6.
  std::optional<double> beta1, beta2, epsilon;
  std::vector<ParameterGroup> groups;
  /// Lets Function::Accumulate take a loss in which examples may depend on each other. An example
  /// then sees only those of its own micro-batch.
  bool assume_separable = false;
};

/// A step can fetch this: the length of all gradients as one vector, before clipping.
inline constexpr const char* kGradientNorm = "@gradient_norm";

}  // namespace lodflow
