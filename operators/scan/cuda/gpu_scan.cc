// Compiles and launches scan_kernel.h.
#include "operators/scan/cuda/scan_kernel.h"
#include "operators/scan/linear_scan.h"
#include "platform/codegen/cuda/runtime_kernels.h"
#include "platform/cuda/check.h"

namespace lodflow::scan {

const void* KernelFor(const DeviceContext& device, const LinearScan& scan, bool backward,
                      DataType type) {
  const KernelSource source = {SourceOf(scan, backward, type)};
  return RuntimeKernels({&source, 1}, device.place().device)[0];
}

void RunOnGpu(DeviceContext& device, const LinearScan& scan, const void* kernel, ScanJob job) {
  const int64_t threads = job.chunk_count * scan.sizes[kOuter] * scan.sizes[kInner] /
                          scan.ThreadElements() * PaddedLanes(scan.sizes[kLanes]);
  const cudaLaunchConfig_t config = {dim3((threads + kScanThreads - 1) / kScanThreads),
                                     dim3(kScanThreads), 0,
                                     static_cast<cudaStream_t>(device.stream())};
  for (const Phase phase : {Phase::kSummarize, Phase::kCombine, Phase::kRun}) {
    if (phase != Phase::kRun && job.summaries == nullptr) continue;
    job.phase = phase;
    void* argument = &job;
    CheckCuda(cudaLaunchKernelExC(&config, kernel, &argument), "launch a scan");
  }
}

}  // namespace lodflow::scan
