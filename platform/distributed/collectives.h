// What the MPI and NCCL libraries give to the core.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "platform/device_context.h"
#include "platform/memory/buffer.h"

namespace lodflow {

/// Exchanges of memory on one kind of device, which are queued like its other work. Every rank must
/// make the same calls in the same order.
class Collectives {
 public:
  virtual ~Collectives() = default;

  /// Replaces `count` numbers by their sums over all ranks.
  virtual void Sum(DeviceContext& device, DataType type, void* data, int64_t count) = 0;
  /// As Sum, while the device goes on with other work. The sums are there after FinishSums.
  virtual void StartSum(DeviceContext& device, DataType type, Buffer data, int64_t count) = 0;
  virtual void FinishSums(DeviceContext& device) = 0;

  virtual void Broadcast(DeviceContext& device, void* data, int64_t bytes, int root) = 0;
  /// Rank r has the bytes from `offsets[r]` to `offsets[r + 1]` of `all`, and gets the others.
  virtual void Gather(DeviceContext& device, std::byte* all, std::span<const int64_t> offsets) = 0;
};

/// The processes that one `mpirun` or `srun` has started.
struct Launch {
  int rank = 0;
  int size = 1;
  /// The same, among those on this machine.
  int local_rank = 0;
  int local_size = 1;
  /// The lowest rank on this machine.
  int first_local = 0;

  std::unique_ptr<Collectives> host;
  /// Leaves the job, with all other ranks.
  void (*finish)() = nullptr;
  /// Ends every process.
  void (*abort)(int status) = nullptr;
};

/// Each library calls its function as it loads.
bool SetMpiBackend(Launch (*join)());
bool SetNcclBackend(std::unique_ptr<Collectives> (*connect)(const Launch&, DeviceContext& gpu));

}  // namespace lodflow
