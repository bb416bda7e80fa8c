#include "framework/scope.h"

namespace lodflow {

const Variable* Scope::FindVar(std::string_view name) const {
  if (const auto found = variables_.find(name); found != variables_.end()) return &found->second;
  return parent_ != nullptr ? parent_->FindVar(name) : nullptr;
}

Scope& Scope::NewScope() {
  Scope& kid = kids_.emplace_back();
  kid.parent_ = this;
  return kid;
}

std::vector<std::string> Scope::LocalNames() const {
  std::vector<std::string> names;
  names.reserve(variables_.size());
  for (const auto& [name, variable] : variables_) names.push_back(name);
  return names;
}

}  // namespace lodflow
