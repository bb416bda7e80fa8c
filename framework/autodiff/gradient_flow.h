// Activity analysis, as automatic differentiation calls it.
#pragma once

#include <map>
#include <string>

#include "framework/autodiff/backward.h"

namespace lodflow {

/// Which variables a gradient passes through, on its way from the loss to what a request asks for.
class GradientFlow {
 public:
  /// Throws if the request names something that has no gradient.
  GradientFlow(const ProgramDesc& program, const BackwardRequest& request);

  /// The floating variables that depend on a requested one, and on which the loss depends.
  const NameSet& active() const { return active_; }
  /// Whether `stop_gradient` keeps a variable's gradient from the operator that writes it.
  bool Stops(const std::string& name) const { return stops_.contains(name); }
  /// Whether the variable is fed or persistable.
  bool HasInitialValue(const std::string& name) const { return initial_.contains(name); }
  bool IsArray(const std::string& name) const { return arrays_.contains(name); }
  int OwnerOf(const std::string& name) const;

 private:
  void CheckDifferentiable(const std::string& name) const;

  std::map<std::string, int> owners_;
  NameSet floats_;
  NameSet arrays_;
  NameSet initial_;
  NameSet stops_;
  NameSet active_;
};

}  // namespace lodflow
