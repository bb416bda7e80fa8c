#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <stdexcept>

#include "framework/program.h"
#include "platform/memory/buffer.h"
#include "platform/place.h"
#include "platform/precision.h"

namespace lodflow {

/// Ends a run that `Options::should_stop` has stopped. It is no Error, since nothing was wrong.
class Interrupted : public std::runtime_error {
 public:
  Interrupted() : std::runtime_error("the run was interrupted") {}
};

/// When an operator ran. That of a loop or branch spans those of its block.
struct OperatorTime {
  const OpDesc* op;
  std::chrono::steady_clock::time_point start;
  std::chrono::steady_clock::time_point end;
};

struct Options {
  /// Sets `precision` and `int8` from a name: float32, tf32, float16, bfloat16 or int8. For a GPU,
  /// the last means float16.
  void SetPrecision(std::string_view name) {
    int8 = name == "int8";
    precision = ParsePrecision(int8 ? "float16" : name);
  }

  Place place = Place::Cpu();
  /// For work on the CPU. 0 means one for each core that the process may use.
  int threads = 0;
  /// Short for a `precision` of kTf32.
  bool tf32 = false;
  /// False selects the plain path, against which faster ones are tested.
  bool optimize = true;
  uint64_t seed = 0;
  /// Leaves results that a GPU computed in its memory, ready to be fed to another run.
  bool results_on_device = false;
  /// Makes it an error, which names the operator, to produce a NaN. It is slow.
  bool check_nan = false;
  /// A run asks this before each operator, on its own thread, and on true throws Interrupted and
  /// changes nothing. It must be quick, and cannot change the model.
  std::function<bool()> should_stop;
  /// Internal. Is told the times of each run that succeeds. A GPU then waits after each operator.
  std::function<void(std::span<const OperatorTime>)> profile;
  /// Joins the processes that `mpirun` or `srun` has started, to train together. Each takes the GPU
  /// of its rank on its machine. See docs/distributed.md.
  bool distributed = false;
  /// What float32 GEMMs may round their operands to. See docs/precision.md.
  OperandType precision = OperandType::kFloat32;
  /// Quantizes the operands of dense and recurrent layers on the CPU, in runs that compute no
  /// gradient.
  bool int8 = false;
};

/// What may differ between the runs of one model. What is left unset follows the model's Options.
struct RunOptions {
  /// The cudaStream_t on which to queue the work, where null is CUDA's default stream. Feeds on the
  /// GPU then need to be ready only in that stream's order. A run on the CPU ignores it.
  std::optional<void*> stream;
  std::function<bool()> should_stop;
  std::optional<bool> results_on_device;
  /// Draws the run's random numbers from this seed, and leaves the model's random state alone.
  std::optional<uint64_t> seed;
  /// If false, a run on `stream` returns as soon as its work is queued, and its results are ready
  /// in that stream's order. It still waits if it changes the model, if it copies a result to the
  /// host, or if one of its kernels checks values, such as indices.
  bool wait = true;
  /// Provides the memory that the run takes on its place, such as a Buffer::External. It must be
  /// aligned as cudaMalloc's is, or to 64 bytes on the CPU, where any thread may call this.
  std::function<Buffer(int64_t bytes)> allocate;
};

}  // namespace lodflow
