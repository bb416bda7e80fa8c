#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "platform/device_context.h"

namespace lodflow {

/// What the CUDA library provides. It calls SetCudaBackend as it loads.
struct CudaBackend {
  std::unique_ptr<DeviceContext> (*new_context)(int device);
  Allocator::System (*pinned_memory)();
  /// Marks the present end of any stream. The result tells whether the stream has come that far.
  std::function<bool()> (*mark_stream)(DeviceContext& device, void* stream);
  int (*architecture)(const DeviceContext& device);
};
bool SetCudaBackend(const CudaBackend& backend);

/// Owns every DeviceContext, for the life of the process. The first use of a GPU or of pinned
/// memory loads the CUDA library, and throws if there is none or no such GPU.
class DeviceContextPool {
 public:
  struct GiveBack {
    void operator()(DeviceContext* context) const;
  };
  using Lease = std::unique_ptr<DeviceContext, GiveBack>;

  /// While one exists, its thread gets this context, and on a GPU its memory, in place of the
  /// shared ones. So a kernel that calls Tensor::mutable_data or CopyFrom stays on its own stream
  /// and memory.
  class Running {
   public:
    explicit Running(DeviceContext& context);
    Running(const Running&) = delete;
    ~Running();

   private:
    DeviceContext* previous_;
  };

  /// The shared context of a place, for work outside a run.
  static DeviceContext& Get(Place place);
  /// A context, with its own stream and memory, that nobody else uses until the lease ends.
  /// With a caller's `stream`, it is a context that the pool keeps for that stream, since freed
  /// memory is safe to reuse only on the stream that last used it.
  static Lease Acquire(Place place, std::optional<void*> stream = {});
  /// A context on the CPU none of whose memory is in use, so that no other thread will come to its
  /// allocator to free any.
  static Lease AcquireUnused();
  /// The shared allocator of a place.
  static Allocator& AllocatorOf(Place place);
  /// Lets go of GPU memory once another library's cudaStream_t has done the work that it has now.
  static void ReleaseAfter(Buffer buffer, void* stream);
  /// Gives the free memory of the host and of `place` back to the system, but for that of runs that
  /// are under way.
  static void Trim(Place place);
  /// That of the code which a GPU runs, as in 90.
  static int ArchitectureOf(Place place);
  /// Summed over the allocators of all of a place's contexts.
  static Allocator::Stats MemoryOf(Place place);
};

}  // namespace lodflow
