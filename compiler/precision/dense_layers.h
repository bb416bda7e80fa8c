// What the passes for lower precision share.
#pragma once

#include <optional>

#include "framework/analysis/use_def.h"

namespace lodflow {

/// activation(input · weight + bias) along the last axis, in float32, with parameters that the run
/// leaves alone.
struct DenseLayer {
  std::string input;
  std::string weight;
  Names bias;
  std::string output;
  std::string activation;
  bool transposed = false;
  int64_t depth = 0;
  int64_t width = 0;
  /// The index of a `gelu` after the product that the layer includes.
  std::optional<size_t> gelu;
};

/// Questions about a program's values, for a pass that must leave the `kept` ones as they are.
class Values {
 public:
  Values(const ProgramDesc& program, const NameSet& kept) : use_def(program), kept_(kept) {}

  /// Null unless it is always a float32 tensor of one rank.
  const LoDTensor* Floats(int block, const std::string& name) const;
  /// Whether it has one value for the whole run.
  bool IsStable(const std::string& name) const;
  bool IsConstantParameter(int block, const std::string& name) const;
  /// Whether it is stable, only the operators that read it can see it, and it stops no gradient.
  bool IsTemporary(const std::string& name) const;
  /// The one operator that reads a temporary, if that is in `block` too.
  std::optional<size_t> OnlyReader(int block, const std::string& name) const;

  std::optional<DenseLayer> DenseLayerAt(OpPosition at) const;

  const UseDef use_def;

 private:
  const NameSet& kept_;
};

/// Takes out each dropout that eval mode has made the identity, which would hide a pattern.
void RemoveInactiveDropout(ProgramDesc& program, const NameSet& kept);

}  // namespace lodflow
