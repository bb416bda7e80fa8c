#include "platform/codegen/cuda/runtime_kernels.h"

#include <future>
#include <map>
#include <mutex>
#include <tuple>

#include "platform/cuda/check.h"
#include "platform/cuda/primitives.h"

namespace lodflow {
namespace {

// A library belongs to no context, so its kernel serves every GPU of the architecture.
const void* Load(const std::string& code) {
  cudaLibrary_t library = nullptr;
  CheckCuda(cudaLibraryLoadData(&library, code.data(), nullptr, nullptr, 0, nullptr, nullptr, 0),
            "load a generated kernel");
  unsigned count = 0;
  CheckCuda(cudaLibraryGetKernelCount(&count, library), "count generated kernels");
  LODFLOW_CHECK(count == 1, "a generated source has {} kernels instead of one", count);
  cudaKernel_t kernel = nullptr;
  CheckCuda(cudaLibraryEnumerateKernels(&kernel, 1, library), "find a generated kernel");
  return kernel;
}

struct Entry {
  /// Held while compiling, so that a source is compiled once and holds up no other.
  std::mutex mutex;
  std::string code;
  const void* kernel = nullptr;
};

Entry& EntryFor(const KernelSource& source, int architecture) {
  static std::mutex mutex;
  static std::map<std::tuple<int, bool, std::string>, Entry> entries;
  const std::lock_guard lock(mutex);
  return entries[{architecture, source.contract, source.text}];
}

}  // namespace

std::vector<const void*> RuntimeKernels(std::span<const KernelSource> sources, int device) {
  const int architecture = cuda::DeviceArchitecture(device);
  int major = 0;
  CheckCuda(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device),
            "describe the GPU");
  const bool as_ptx = major != architecture / 10;
  std::vector<std::future<Entry*>> compiled;
  for (const KernelSource& source : sources) {
    const auto where = compiled.empty() ? std::launch::deferred : std::launch::async;
    compiled.push_back(std::async(where, [&source, architecture, as_ptx] {
      Entry& entry = EntryFor(source, architecture);
      const std::lock_guard lock(entry.mutex);
      if (entry.code.empty()) entry.code = CompileKernel(source, architecture, as_ptx);
      return &entry;
    }));
  }
  std::vector<const void*> kernels;
  for (std::future<Entry*>& future : compiled) {
    Entry& entry = *future.get();
    const std::lock_guard lock(entry.mutex);
    if (entry.kernel == nullptr) entry.kernel = Load(entry.code);
    kernels.push_back(entry.kernel);
  }
  return kernels;
}

}  // namespace lodflow
