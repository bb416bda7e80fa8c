// Sharding propagation, as in SPMD partitioners. If a batch is cut into shards and the program runs
// on each, this forward dataflow analysis finds what each variable then holds. Ranks and
// micro-batches both cut a batch so.
#pragma once

#include <map>

#include "compiler/analysis/properties.h"
#include "framework/analysis/inference.h"

namespace lodflow {

/// How what a run on one shard has of a variable relates to what a run on the whole batch has.
struct Sharding {
  enum Kind : uint8_t {
    kReplicated,
    kRows,    ///< Its own rows. Those of all shards, one after another, are the whole.
    kSorted,  ///< Its own rows in the order of a rank table, as in the steps of a dynamic RNN.
    kFilled,  ///< Its own number of equal rows, which fit either order.
    kOwn,     ///< Something that changes with the cut, such as the length of its longest sequence.
  };

  static Sharding OwnSince(const OpDesc& op) { return {kOwn, op.Where()}; }
  bool IsShard() const { return kind != kReplicated && kind != kOwn; }

  Kind kind = kReplicated;
  /// The operator that made it kOwn, or that made a kReplicated out of the rows of all shards.
  std::string cause;
};

enum class Cut : uint8_t {
  /// Anywhere between two sequences, as for ranks. Each shard has its examples on axis 0.
  kAnywhere,
  /// Where the user has cut it, as for micro-batches. The examples may move to another axis.
  kGiven,
};

/// It is shown the operators of block 0 in order, and describes the moment after the last of them.
class ShardingAnalysis {
 public:
  /// The program has unique names, and must outlive this.
  ShardingAnalysis(const ProgramDesc& program, const Names& sharded_feeds, Cut cut);

  Sharding Of(const std::string& name) const;
  bool IsTensor(const std::string& name) { return inference_.Overall(0, name).Holds<Tensor>(); }
  LoDTensor ShapeOf(int block, const std::string& name);
  Properties PropertiesOf(int block, const OpDesc& op);

  /// What the results of an operator without a block are if it runs on each shard. Nothing if it is
  /// not batch-separable, and so would need the rows of the others.
  std::optional<Sharding> Locally(int block, const OpDesc& op);
  /// Goes past an operator whose results are `held`.
  void Record(const OpDesc& op, const Sharding& held);
  /// Goes past an operator that runs on each shard alone.
  void Follow(int block, const OpDesc& op);

 private:
  bool HasBatchOnOtherAxis(int block, const OpDesc& op);
  std::optional<Sharding> ThroughSteps(const OpDesc& op) const;
  void FollowBlock(const OpDesc& op);
  bool RunsAlike(const OpDesc& op) const;

  const ProgramDesc& program_;
  const Cut cut_;
  ShapeInference inference_;
  std::map<std::string, Sharding> held_;
};

}  // namespace lodflow
