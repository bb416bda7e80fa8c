// A *rank* is one of the processes that train a model together. They run the same code, and so
// reach the same exchanges in the same order.
#pragma once

#include <functional>
#include <mutex>
#include <string>

#include "platform/distributed/collectives.h"
#include "platform/memory/pooled.h"

namespace lodflow {

class ProcessGroup {
 public:
  using Numbers = PooledVector<int64_t>;

  /// What the ranks do together.
  enum class Task : uint8_t { kStep, kSave, kRead, kExit };

  /// Until Join, the process is alone, and an exchange changes nothing.
  static ProcessGroup& Get();
  /// Loads MPI, once. If the process then exits with a failure, all ranks end.
  static ProcessGroup& Join();

  int rank() const { return launch_.rank; }
  int size() const { return launch_.size; }
  int local_rank() const { return launch_.local_rank; }
  /// This rank's part of the cores that it may use: each is divided among the ranks that share it.
  int threads() const { return threads_; }

  /// MPI for the CPU, and NCCL for a GPU.
  Collectives& On(DeviceContext& device);

  /// The numbers of each rank, which may differ in count.
  PooledVector<Numbers> Exchange(std::span<const int64_t> mine);
  /// The text of rank 0.
  std::string Broadcast(std::string text);

  /// Waits for all ranks, and does `work` if they have come for the same task with the same digest
  /// of its input. If `work` throws, others may be left waiting inside theirs. So every later task
  /// throws too, and the job ends with this process.
  void InLockstep(Task task, uint64_t digest, const std::function<void()>& work);
  /// A task that rank 0 does while the others wait.
  void OnFirst(Task task, const std::function<void()>& work);

 private:
  ProcessGroup();
  int DivideCores();
  void Meet(Task task, uint64_t digest);
  void Leave(int status);

  Launch launch_;
  int threads_ = 1;
  std::unique_ptr<Collectives> gpu_;
  Place gpu_place_;
  std::mutex mutex_;
  std::string failure_;
};

}  // namespace lodflow
