// Loops with one kind of body, in one launch. See platform/grouped_for_each.h.
#pragma once

#include <cstddef>
#include <vector>

#include "platform/device_context.h"

namespace lodflow::cuda {

/// A kernel's argument, which may take 4 KB.
struct LoopGroup {
  static constexpr int kThreads = 256;
  static constexpr int kBlockIterations = 4 * kThreads;
  static constexpr int kMostLoops = 64;

  /// For each loop, the block after its last one.
  unsigned ends[kMostLoops];
  /// Its number of iterations and its body.
  alignas(16) std::byte loops[4096 - sizeof(ends)];
};

struct Loop {
  void (*kernel)(LoopGroup);
  int wave;
  int64_t count;
  std::span<const std::byte> bytes;
};

class LoopQueue {
 public:
  void Add(const Loop& loop);
  /// Launches or drops all that were added.
  void Release(DeviceContext& device, bool launch);

 private:
  struct Launch {
    void (*kernel)(LoopGroup);
    int wave;
    int size = 0;
    LoopGroup group;
  };

  std::vector<Launch> launches_;
};

/// Launches a loop, or inside a GroupedLaunch holds it back.
void Queue(DeviceContext& device, const Loop& loop);

}  // namespace lodflow::cuda
