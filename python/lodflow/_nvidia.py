"""Where pip puts NVIDIA's libraries. platform/support/nvidia_libraries.h says why they matter."""

import os
import sys

# CUDA 13 has one folder, and CUDA 12 has one for each library.
_PACKAGES = ("cu13", "cublas", "cuda_nvrtc", "nccl")


def library_folders() -> list[str]:
    """Those that exist, in the order of `sys.path`, which is also the order that PyTorch takes."""
    roots = (os.path.abspath(entry) for entry in sys.path if isinstance(entry, str))
    folders = (f"{root}/nvidia/{package}/lib" for root in roots for package in _PACKAGES)
    return [folder for folder in folders if os.path.isdir(folder)]
