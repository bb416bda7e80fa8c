"""A process has one libnccl.so.2, and PyTorch may need a newer one than the system's."""

import ctypes
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path


def prefer_pips_nccl() -> None:
    """Loads the library of the package `nvidia.nccl`, if there is one. lodflow then uses it too."""
    with suppress(ModuleNotFoundError):
        package = find_spec("nvidia.nccl")
        for folder in (package and package.submodule_search_locations) or ():
            for library in Path(folder).glob("lib/libnccl.so.2"):
                ctypes.CDLL(str(library))
