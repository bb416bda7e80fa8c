// Dead code elimination, by mark and sweep. With y as the only root:
//
//   a = exp(x)
//   b = log(x)      =>      a = exp(x)
//   y = tanh(a)             y = tanh(a)
#pragma once

#include <set>
#include <string>
#include <utility>
#include <vector>

#include "framework/analysis/use_def.h"

namespace lodflow {

/// The operators that lead to some variables, the roots.
class LiveOperators {
 public:
  /// Which writers of a variable a use of it keeps alive.
  enum class Keep {
    /// All of them, in any block. That is safe before backward is appended, which may ask for the
    /// gradient of a value that is overwritten later. An operator is also live if anything in its
    /// sub-block is. Names must be unique.
    kAllWriters,
    /// Only those whose value may reach the use. This judges the operators of block 0, each with
    /// its whole sub-block, and the roots are used at the end of that block.
    kReachingDefinitions,
  };

  /// `use_def` must outlive this.
  LiveOperators(const UseDef& use_def, const NameSet& roots, Keep keep = Keep::kAllWriters);

  bool Contains(OpPosition at) const { return live_.contains(at); }
  /// Whether a variable is a root, or a live operator uses it.
  bool Needs(const std::string& name) const;
  /// Removes the other operators from a block of the analysed program, and from those inside it
  /// that were judged. The analysis is then out of date.
  void Sweep(ProgramDesc& program, int block = 0) const;

 private:
  // A variable, and the index in block 0 before which it is used. With kAllWriters that is 0.
  using Use = std::pair<std::string, size_t>;

  void Need(const std::string& name, size_t before);
  void Mark(OpPosition at);
  void MarkWriters(const Use& use);

  const UseDef& use_def_;
  const Keep keep_;
  std::set<OpPosition> live_;
  std::set<Use> uses_;
  std::vector<Use> worklist_;
};

/// Removes the operators that lead neither to one of `roots` nor to a persistable variable. A plan
/// leaves those out too, but only after a pass may have merged them with others. Names must be
/// unique.
void RemoveDeadOperators(ProgramDesc& program, const NameSet& roots);

}  // namespace lodflow
