#include "platform/cuda/loop_queue.h"

#include <algorithm>
#include <cstring>

#include "platform/cuda/check.h"

namespace lodflow::cuda {

void LoopQueue::Add(const Loop& loop) {
  const size_t most =
      std::min<size_t>(LoopGroup::kMostLoops, sizeof(LoopGroup::loops) / loop.bytes.size());
  auto open = std::ranges::find_if(launches_, [&](const Launch& launch) {
    return launch.kernel == loop.kernel && launch.wave == loop.wave &&
           std::cmp_less(launch.size, most);
  });
  if (open == launches_.end()) open = launches_.insert(open, {loop.kernel, loop.wave});
  const int k = open->size++;
  const auto blocks = static_cast<unsigned>((loop.count - 1) / LoopGroup::kBlockIterations + 1);
  open->group.ends[k] = (k > 0 ? open->group.ends[k - 1] : 0) + blocks;
  std::memcpy(open->group.loops + k * loop.bytes.size(), loop.bytes.data(), loop.bytes.size());
}

void LoopQueue::Release(DeviceContext& device, bool launch) {
  cudaError_t status = cudaSuccess;
  for (int wave = 0; !launches_.empty(); ++wave) {
    for (Launch& each : launches_) {
      if (!launch || each.wave != wave || status != cudaSuccess) continue;
      void* arguments[] = {&each.group};
      status = cudaLaunchKernel(reinterpret_cast<void*>(each.kernel),
                                each.group.ends[each.size - 1], LoopGroup::kThreads, arguments, 0,
                                static_cast<cudaStream_t>(device.stream()));
    }
    std::erase_if(launches_, [&](const Launch& each) { return each.wave == wave; });
  }
  CheckCuda(status, "launch a kernel");
}

}  // namespace lodflow::cuda
