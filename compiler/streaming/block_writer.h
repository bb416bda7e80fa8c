#pragma once

#include <string>

#include "compiler/analysis/properties.h"
#include "framework/analysis/inference.h"

namespace lodflow {

/// For a pass that writes block 0 anew, and needs the shapes of what it has written.
class BlockWriter {
 public:
  /// Takes the operators out of the block.
  explicit BlockWriter(ProgramDesc& program);

  ProgramDesc& program() const { return program_; }
  const Ops& old_ops() const { return old_ops_; }
  /// Whether a variable is one of `results`, or an old operator reads it.
  NameSet UsedWith(const Names& results) const;

  /// A new variable, with a name like `hint`. An abstract value makes it an input.
  std::string NewVariable(const std::string& hint);
  std::string NewVariable(const std::string& hint, const LoDTensor& abstract);
  const LoDTensor& ShapeOf(const std::string& name);

  void Add(OpDesc op);
  /// Adds a built-in operator, and returns a new variable for each of its `outputs` slots.
  Names EmitAll(std::string_view type, std::vector<Slot> inputs, OpDesc::Attributes attrs,
                const Names& outputs);
  std::string Emit(std::string_view type, std::vector<Slot> inputs, OpDesc::Attributes attrs = {},
                   const std::string& output = "Out");
  /// A view with these dims, of which one may be kUnknown.
  std::string Reshape(const std::string& name, const Dims& dims);

  /// Messages about the operators that are emitted from now on name this one.
  void StandFor(const OpDesc& op) { where_ = op.Where(); }

 private:
  ProgramDesc& program_;
  ShapeInference inference_;
  const Ops old_ops_;
  std::string where_;
  int variables_ = 0;
};

/// A shape as an attribute.
inline std::vector<int64_t> SizesOf(const Dims& dims) { return {dims.begin(), dims.end()}; }

}  // namespace lodflow
