// Kernels that are generated while a program runs, and compiled by NVRTC.
#pragma once

#include <span>
#include <string>
#include <vector>

namespace lodflow {

/// C++20, in which functions are __device__ by default. It defines or explicitly instantiates
/// exactly one __global__ function, and may include the headers that cmake/nvrtc.cmake lists.
struct KernelSource {
  std::string text;
  /// Whether a product and a sum may become one instruction, which rounds only once.
  bool contract = true;
};

/// Machine code for an architecture such as 90, or PTX if that is asked for or the architecture is
/// too new for NVRTC. It comes from the disk cache if it can, and needs no GPU.
std::string CompileKernel(const KernelSource& source, int architecture, bool as_ptx = false);

/// For each source, what cudaLaunchKernelExC takes as its function. Equal text gives the same
/// handle, which lasts as long as the process. New sources are compiled side by side.
std::vector<const void*> RuntimeKernels(std::span<const KernelSource> sources, int device);

}  // namespace lodflow
