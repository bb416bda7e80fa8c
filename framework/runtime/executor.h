#pragma once

#include <cstdint>

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "framework/options.h"
#include "framework/program.h"
#include "framework/runtime/execution.h"
#include "framework/scope.h"
#include "platform/support/fair_shared_mutex.h"

namespace lodflow {

/// All that one run leaves to the next.
struct ModelState {
  Batch tensors;
  uint64_t seed = 0;
  /// How many runs have drawn random numbers.
  uint64_t random_runs = 0;
};

/// Holds a model's persistable variables, and runs programs on them from any number of threads.
///
/// A run works on variables of its own, and commits at its end: if it throws, nothing has changed.
/// Runs that change a persistable variable or draw random numbers take turns; others overlap.
/// Inside `Options::should_stop`, the model can be read and run as it was before that run.
class Executor {
 public:
  explicit Executor(const Options& options);

  const Options& options() const { return options_; }

  /// Resolves names, attributes and kernels. The program must be verified, with unique names and no
  /// feed or fetch operators. `feeds` is sorted. The persistable variables that `own` has are kept
  /// there, apart from the model's. What a `read_only` run writes or is fed ends with that run.
  std::shared_ptr<PreparedProgram> Prepare(const ProgramDesc& program, const Names& feeds,
                                           const Names& fetches, Scope* own = nullptr,
                                           bool read_only = false);

  /// `feeds` has the names that the program was prepared for. Each `rank` draws other random
  /// numbers.
  Pullback Run(std::shared_ptr<PreparedProgram> program, const Batch& feeds,
               std::vector<LoDTensor>& results, const RunOptions& options = {}, int rank = 0);
  /// Runs a `read_only` program with the random numbers of the next Run, which it leaves to that.
  /// The results stay on the device.
  void DryRun(std::shared_ptr<PreparedProgram> program, const Batch& feeds,
              std::vector<LoDTensor>& results, int rank);
  /// The first half of Run. The executor must live as long as `program` does.
  Execution Start(std::shared_ptr<PreparedProgram> program, const Batch& feeds,
                  const RunOptions& options);

  /// Copies on the CPU of those of these persistable tensors that are set, all from one moment.
  Batch Get(const Names& names) const;
  /// The same as views, on the model's place. They keep their values, and must not be written.
  Batch View(const Names& names) const;
  bool Has(const std::string& name) const;
  /// Sets persistable tensors, the model's or those of `own`, to copies of these.
  void Set(Batch values, Scope* own = nullptr);
  /// The same for those of the model's that are still unset.
  void SetDefaults(Batch values);

  /// From one moment, with tensors as View gives them.
  ModelState Snapshot() const;
  /// Sets the random state and these tensors at one moment, and leaves other variables alone.
  void Restore(ModelState state);
  /// The persistable variables that are set.
  Names Kept() const;
  /// Whether Set or Restore has changed the model's tensors since this was last asked.
  bool TakeEdited() { return edited_.exchange(false); }
  /// Counts the changes of the model. Asking takes no lock.
  uint64_t version() const { return version_; }

 private:
  friend class Execution;
  class Turn;
  /// Once the variables are gone, it gives what the allocators have cached back to the system.
  struct CachedMemory {
    ~CachedMemory();
    Place place;
  };

  Pullback Finish(Execution& run, std::vector<LoDTensor>& results);
  Pullback Commit(Execution& run, std::vector<LoDTensor>& results);
  RandomStream RandomFor(const RunOptions& options, int rank) const;
  Batch Views(const Names& names) const;
  Names KeptNames() const;
  void Upload(Batch& values) const;

  Options options_;
  CachedMemory cached_;
  mutable FairSharedMutex mutex_;  // Guards the variables' values, and the random state.
  mutable Mutex scope_mutex_;      // Guards which variables there are.
  Scope scope_;
  uint64_t seed_;
  uint64_t random_runs_ = 0;
  std::atomic<uint64_t> version_ = 0;
  std::atomic<bool> edited_ = true;
};

}  // namespace lodflow
