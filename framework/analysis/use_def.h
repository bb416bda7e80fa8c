// Use-def analysis: which operators write and read each variable, and what it may hold.
#pragma once

#include <compare>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "framework/analysis/blocks.h"
#include "framework/analysis/inference.h"

namespace lodflow {

/// Where an operator stands in a program.
struct OpPosition {
  int block;
  size_t index;

  auto operator<=>(const OpPosition&) const = default;
};

/// Describes a program as it was when the analysis was made. Make another after an edit.
class UseDef {
 public:
  /// Covers the operators of `root` and of the blocks inside it. The program must outlive this.
  explicit UseDef(const ProgramDesc& program, int root = 0);

  const ProgramDesc& program() const { return program_; }
  const OpDesc& OpAt(OpPosition at) const { return program_.blocks[at.block].ops[at.index]; }
  /// The operator that runs a block. Nothing for the root, and for a block that is not covered.
  std::optional<OpPosition> RunnerOf(int block) const { return blocks_[block].runner; }

  // The next three look at all blocks, and take a name to mean one variable (MakeNamesUnique).

  /// The operators that write or read a variable, once for each time that they name it.
  const std::vector<OpPosition>& Writers(const std::string& name) const;
  const std::vector<OpPosition>& Readers(const std::string& name) const;
  /// Whether a gradient of the variable is read. One that is not set takes its shape from it.
  bool IsGradientRead(const std::string& name) const { return gradients_read_.contains(name); }

  // The next four look at one block, in which an operator stands for all that its sub-block does.

  const Access& AccessAt(OpPosition at) const { return blocks_[at.block].accesses[at.index]; }
  /// The indices of the operators that read a variable, in order.
  std::vector<size_t> ReadersIn(int block, const std::string& name) const;
  /// The index of the last operator before `at` that may write a variable. `at` may be the end of
  /// its block.
  std::optional<size_t> ReachingDefinition(const std::string& name, OpPosition at) const;
  /// Whether none of the operators in [begin, end) may write a variable.
  bool IsUnchanged(const std::string& name, int block, size_t begin, size_t end) const;

  /// An abstract value for all that a variable holds during a run. The first call of either infers
  /// the shapes of the whole program, which must still be valid then.
  const Variable& ValueOf(int block, const std::string& name) const;
  /// Whether a variable takes several types or ranks, of which its abstract value shows only one.
  bool IsMixed(int block, const std::string& name) const;

 private:
  template <class Item>
  using ByName = std::unordered_map<std::string, std::vector<Item>>;
  struct Block {
    std::optional<OpPosition> runner;
    std::vector<Access> accesses;
    ByName<size_t> writers;
  };

  void Index(int block);
  ShapeInference& Shapes() const;

  const ProgramDesc& program_;
  std::vector<Block> blocks_;
  ByName<OpPosition> writers_;
  ByName<OpPosition> readers_;
  NameSet gradients_read_;
  mutable std::unique_ptr<ShapeInference> shapes_;
};

/// Keeps an analysis for as long as its program does not change. It finds that out by comparing the
/// program with a copy, which costs far less than inferring shapes, and which a pass cannot forget.
class UseDefCache {
 public:
  /// The analysis is of the copy, so the caller may edit `program` while it still asks questions.
  std::shared_ptr<const UseDef> For(const ProgramDesc& program);

 private:
  std::shared_ptr<const UseDef> latest_;
};

}  // namespace lodflow
