#pragma once

#include <list>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "framework/variable.h"

namespace lodflow {

/// Variables by name. A scope also sees those of the scopes around it. Variables and child scopes
/// never move, so pointers to them last.
class Scope {
 public:
  Scope() = default;
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;

  /// This scope's own variable, which is created if need be.
  Variable& Var(const std::string& name) { return variables_[name]; }

  /// The nearest variable of that name, or null.
  const Variable* FindVar(std::string_view name) const;
  Variable* FindVar(std::string_view name) {
    return const_cast<Variable*>(std::as_const(*this).FindVar(name));
  }

  /// A child that lives until DropKids.
  Scope& NewScope();
  void DropKids() { kids_.clear(); }

  const Scope* parent() const { return parent_; }
  /// In sorted order.
  std::vector<std::string> LocalNames() const;

 private:
  const Scope* parent_ = nullptr;
  std::map<std::string, Variable, std::less<>> variables_;
  std::list<Scope> kids_;
};

}  // namespace lodflow
