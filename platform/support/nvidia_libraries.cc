#include "platform/support/nvidia_libraries.h"

#include <dlfcn.h>

#include <string>
#include <string_view>
#include <utility>

#include "platform/error.h"
#include "platform/support/library.h"

namespace lodflow {
namespace {

std::vector<std::filesystem::path> nvidia_folders;

// Loads the first of pip's libraries whose name starts with `prefix`, unless the process has one of
// that name. The system's loader then gives it to all who ask for that name.
void PreferPips(std::string_view prefix) {
  for (const std::filesystem::path& folder : nvidia_folders) {
    std::error_code unreadable;
    for (const auto& file : std::filesystem::directory_iterator(folder, unreadable)) {
      const std::string name = file.path().filename();
      if (!name.starts_with(prefix)) continue;
      if (dlopen(name.c_str(), RTLD_LAZY | RTLD_NOLOAD) == nullptr) LoadLibrary(file.path());
      return;
    }
  }
}

}  // namespace

void SetNvidiaFolders(std::vector<std::filesystem::path> folders) {
  nvidia_folders = std::move(folders);
}

void LoadCudaBackend() {
  try {
    // Each comes before the library that needs it, which might otherwise find another version.
    for (const char* library : {"cublasLt", "cublas", "nvrtc-builtins", "nvrtc"})
      PreferPips(Format("lib{}.so.{}", library, LODFLOW_CUDA_MAJOR));
    LoadLibrary("liblodflow_cuda.so");
  } catch (const Error& error) {
    const std::string_view cause = error.what();
    LODFLOW_CHECK(!cause.starts_with("cannot load liblodflow_cuda.so"),
                  "CUDA is not available (`make` builds it when nvcc is on the PATH): {}", cause);
    Fail(
        "CUDA is not available (it needs the cuBLAS and NVRTC of CUDA {0}; install that toolkit, "
        "or run `pip install 'lodflow[cuda{0}]'`): {1}",
        LODFLOW_CUDA_MAJOR, cause);
  }
}

void LoadNcclBackend() {
  Within("NCCL is not available (lodflow needs it when it is built and when it runs)", [] {
    PreferPips("libnccl.so.2");
    LoadLibrary("liblodflow_nccl.so");
  });
}

}  // namespace lodflow
