#pragma once

#include <cstdint>

#include <memory>
#include <shared_mutex>
#include <span>
#include <string>

#include "framework/program.h"
#include "framework/scope.h"

namespace lodflow {

struct Options {
  Place place = Place::Cpu();
  /// For work on the CPU. 0 means one for each core.
  int threads = 0;
  /// Lets float32 products on a GPU round their operands to 10 bits.
  bool tf32 = false;
  /// False selects the plain path, against which faster ones are tested.
  bool optimize = true;
  uint64_t seed = 0;
  /// Leaves results that a GPU computed in its memory, ready to be fed to another run.
  bool results_on_device = false;
};

class PreparedProgram;

/// Holds a model's persistable variables, and runs programs on them from any number of threads.
///
/// A run works on variables of its own, and commits at its end: if it throws, nothing has changed.
/// Runs that change a persistable variable or draw random numbers take turns; others overlap.
class Executor {
 public:
  explicit Executor(const Options& options);

  const Options& options() const { return options_; }

  /// Resolves names, attributes and kernels. The program must be verified, with unique names and no
  /// feed or fetch operators. `feeds` is sorted.
  std::shared_ptr<PreparedProgram> Prepare(const ProgramDesc& program, const Names& feeds,
                                           const Names& fetches);

  /// `feeds` has the names that the program was prepared for. The results are on the host.
  void Run(PreparedProgram& program, const Batch& feeds, std::span<LoDTensor> results);

  /// Copies on the CPU of those of these persistable tensors that are set, all from one moment.
  Batch Get(const Names& names) const;
  bool Has(const std::string& name) const;
  /// Sets persistable tensors to copies of these.
  void Set(const Batch& values);

 private:
  Options options_;
  mutable std::shared_mutex mutex_;
  Scope scope_;
  uint64_t random_runs_ = 0;
};

}  // namespace lodflow
