#pragma once

#include <map>

#include "compiler/loops/loops.h"
#include "framework/analysis/inference.h"
#include "onnx/export/value.h"

namespace lodflow::onnx::exporting {

/// Follows a program, and keeps the value that stands for each variable. It goes on after a
/// refusal, so that one message can list them all.
class Translator {
 public:
  /// `program` is an InferenceProgram.
  Translator(Emitter& g, const ProgramDesc& program, const Batch& parameters);

  Emitter& emitter() const { return g_; }
  const ProgramDesc& program() const { return program_; }

  void TranslateBlock(int block);

  /// A variable's type and shape at this point, with no wires.
  Value Describe(int block, const std::string& name);
  int LevelsOf(int block, const std::string& name);
  /// Whether it has no axes. Its value in the graph has the shape [1] all the same.
  bool IsScalar(int block, const std::string& name);
  /// The variable keeps `sequences` only if it has a LoD.
  void Define(int block, const std::string& name, WireView wire, const Sequences& sequences = {});
  const Value& Find(const std::string& name) const;
  /// Whether an operator or the caller reads a variable.
  bool IsRead(const std::string& name) const { return read_.contains(name); }

  /// Records something that cannot be exported.
  void Refuse(std::string what);
  /// Throws if there was any.
  void CheckNothingIsRefused() const;

 private:
  void RaiseScans(const ProgramDesc& written);
  void Translate(int block, const OpDesc& op);
  bool TranslateDecomposition(int block, const OpDesc& op);
  void PassOver(int block, const OpDesc& op, const std::string& reason);
  std::string ObstacleOf(const OpDesc& op) const;
  const LoDTensor* ShapeOf(int block, const std::string& name);

  Emitter& g_;
  ProgramDesc program_;
  ShapeInference shapes_;
  std::vector<LoopReport> loops_;
  std::map<std::string, Value> values_;
  NameSet read_;
  NameSet refused_;
};

}  // namespace lodflow::onnx::exporting
