// What each variable is computed from, by which two programs can be compared.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "framework/program.h"

namespace lodflow {

/// The forward operators of all blocks, as a graph over names. The program need not be verified,
/// and must outlive this.
class Lineage {
 public:
  using Operators = std::vector<const OpDesc*>;

  explicit Lineage(const ProgramDesc& program);

  const Operators& Readers(const std::string& name) const;
  /// None for a parameter, whose value comes from outside the run.
  const Operators& Writers(const std::string& name) const;
  /// These variables, and all that they are computed from.
  NameSet Sources(Names names) const;
  /// Whether the program reads the variable before it has computed it.
  bool Needs(const std::string& name) const { return needed_.contains(name); }

 private:
  std::map<std::string, Operators> readers_;
  std::map<std::string, Operators> writers_;
  NameSet needed_;
};

/// Whether `program` has the variable `name` of `source`, and computes it in the same way, as a
/// model does that was saved or exported from `source`.
bool HasVariableOf(const ProgramDesc& program, const ProgramDesc& source, const std::string& name);

}  // namespace lodflow
