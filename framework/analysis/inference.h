// Shapes, types and LoD depths at build time, from the operators' own InferShape.
#pragma once

#include <map>
#include <string>
#include <utility>

#include "framework/program.h"
#include "framework/variable.h"

namespace lodflow {

/// The abstract value for a declaration; unset if that does not say enough.
Variable AbstractValue(const VarDesc& var);

/// An abstract value for either of two: sizes on which they differ become kUnknown.
LoDTensor EitherOf(const LoDTensor& a, const LoDTensor& b);
Variable EitherOf(const Variable& a, const Variable& b);

/// Throws unless `tensor` has the declared type and shape, and without `any_lod` its LoD depth.
void CheckAgainstDeclaration(const LoDTensor& tensor, const VarDesc& var, bool any_lod = false);

/// Follows a program whose variables are all declared, if only by name. Declared shapes count only
/// for what is read before it is written: files often declare results wrongly.
class ShapeInference {
 public:
  explicit ShapeInference(const ProgramDesc& program)
      : program_(program), fluids_(program.IsFluids()) {}

  void InferBlock(int block);
  void InferOp(int block, const OpDesc& desc);

  /// The abstract value for a variable's value at this point.
  const Variable& Current(int block, const std::string& name) { return Find(block, name).current; }
  /// One for all the values it has had. It has a floating type if any of them has.
  const Variable& Overall(int block, const std::string& name);
  /// Whether those are tensors of several types or ranks, so that it fits only some of them.
  bool IsMixed(int block, const std::string& name) { return Find(block, name).mixed; }

  /// From here on, the variable holds this, as if an operator had written it.
  void Assume(int block, const std::string& name, const LoDTensor& abstract);
  /// From here on, these variables may hold any of the values that they have had.
  void Widen(int block, const NameSet& names);

  /// Infers the whole program, and gives every declaration that lacks a type the inferred one.
  static void FillDeclarations(ProgramDesc& program);

 private:
  struct Entry {
    Variable current;
    Variable overall;
    bool mixed = false;

    void AddCurrentToOverall();
  };

  Entry& Find(int block, const std::string& name);
  Variable ValueToRead(int block, const std::string& name);
  void InferSubBlock(int block, int sub_block);

  const ProgramDesc& program_;
  bool fluids_;
  int64_t rounds_left_ = 0;
  std::map<std::pair<int, std::string>, Entry> entries_;
};

/// The message of an operator's error, with where it was and what its inputs held.
std::string Explain(const std::string& message, const OpDesc& desc,
                    const std::vector<std::pair<std::string, std::string>>& inputs);

}  // namespace lodflow
