#pragma once

#include <string>
#include <string_view>

#include "api/model.h"

namespace lodflow::test {

/// A program, with all that it takes to run it. This is the input of the target `runs`.
struct Trial {
  /// For the last two, the loss is the first fetch.
  enum class Goal : uint8_t { kPredict, kEvaluate, kDifferentiate, kMinimize };

  static Trial Parse(std::string_view bytes);
  std::string Serialize() const;

  /// Gives the fetches, and for a goal with a loss the gradients or new values of floating feeds.
  Batch Run(const Model& model) const;
  /// Values of any variables, on the plain path.
  Batch Values(const Names& names) const;

  /// Sets a feed, and declares it so. Sizes that were declared as unknown stay that way.
  void Feed(const std::string& name, const LoDTensor& value);
  /// A name that no variable's name starts with.
  std::string NewName() const;

  ProgramDesc program;
  /// Parameters are fed too.
  Batch feeds;
  Names fetches;
  Goal goal = Goal::kPredict;
  std::string optimizer = "sgd";
};

std::string ToString(const Trial& trial);

}  // namespace lodflow::test
