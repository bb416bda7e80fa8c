#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "framework/optimizer.h"
#include "framework/program.h"

namespace lodflow {

/// What a caller wants of a program.
struct Goal {
  Names fetches;
  /// If there is one, any `x@GRAD` among the fetches is the gradient of its sum.
  std::string loss;
  /// If there is one, each run takes a step that minimizes the loss.
  std::optional<Optimizer> optimizer;
  /// What the run writes to parameters, or is fed for them, ends with the run.
  bool read_only = false;
  /// If there are any, the program is split in two. The forward part computes the fetches. The
  /// backward part takes their gradients, and computes those of these variables.
  Names pull_back_to;
};

/// The operator between the two parts of a split program; see compiler/training/split.h.
inline constexpr std::string_view kSuspend = "@suspend";

}  // namespace lodflow
