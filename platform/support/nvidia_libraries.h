// Loads the parts of lodflow that need NVIDIA's libraries, which come from a toolkit or from pip.
//
// A process has one library of each name, and whoever asks first chooses it for all. PyTorch needs
// the versions that pip installed with it, while any version serves lodflow. So pip's are
// preferred.
#pragma once

#include <filesystem>
#include <vector>

namespace lodflow {

/// Names the folders in which pip has put NVIDIA's libraries, the preferred one first. Call it
/// before any thread asks for a GPU. It loads nothing.
void SetNvidiaFolders(std::vector<std::filesystem::path> folders);

/// Loads liblodflow_cuda.so, with cuBLAS and NVRTC. The CUDA runtime is linked into it.
void LoadCudaBackend();

/// Loads liblodflow_nccl.so, with NCCL.
void LoadNcclBackend();

}  // namespace lodflow
