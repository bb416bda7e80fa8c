"""Moves weights between safetensors files and a model, one at a time."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors
from numpy.typing import NDArray

from lodflow._core import Error
from lodflow._model import Model

Array = NDArray[np.float32]


@dataclass(frozen=True)
class Parameter:
    """`shape` is the stored one. lodflow has the transpose of PyTorch's linear layers."""

    shape: tuple[int, ...]
    transposed: bool = False
    is_head: bool = False


class Weights:
    """The stored tensors, by their names without the architecture's prefix, as in "bert."."""

    def __init__(self, folder: Path, files: list[Path], prefix: str) -> None:
        self._places: dict[str, tuple[Path, str]] = {}
        for file in files:
            module = "" if file.parent == folder else f"{file.parent.name}."
            try:
                with safetensors.safe_open(file, "numpy") as opened:
                    keys = opened.keys()
            except safetensors.SafetensorError as error:
                raise Error(f"{file.name} is damaged, or only a Git LFS pointer: {error}") from None
            for key in keys:
                name = re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", key))
                self._places[module + name.removeprefix(f"{prefix}.")] = file, key

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def read(self, name: str, parameter: Parameter) -> Array:
        if name not in self:
            raise Error(f"its weights lack {name}")
        file, key = self._places[name]
        # While a file is open, all of it that has been read counts as memory of the process.
        with safetensors.safe_open(file, "numpy") as opened:
            stored = opened.get_slice(key)
            dtype, shape = stored.get_dtype(), tuple(stored.get_shape())
            if shape != parameter.shape:
                raise Error(f"its {name} is {shape}, but its settings say {parameter.shape}")
            if dtype not in ("F32", "F16", "BF16", "F64"):
                raise Error(f"its {name} is stored as {dtype}, and not as floating-point numbers")
            array = _bfloat16(file, key, shape) if dtype == "BF16" else opened.get_tensor(key)
        values: Array = np.ascontiguousarray(array.T if parameter.transposed else array, np.float32)
        return values


def _bfloat16(file: Path, key: str, shape: tuple[int, ...]) -> Array:
    """NumPy has no such type, so safetensors cannot give it."""
    with file.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        begin, end = header[key]["data_offsets"]
        bits = np.fromfile(stream, "<u2", (end - begin) // 2, offset=begin)
    return (bits.astype(np.uint32) << 16).view(np.float32).reshape(shape)


def write(file: Path, model: Model, parameters: Mapping[str, tuple[str, Parameter]]) -> None:
    """`parameters` has the model's name and the layout for each stored name."""
    from safetensors.numpy import save_file

    tensors = {}
    for key, (name, parameter) in parameters.items():
        values = model.scope[name].numpy()
        tensors[key] = np.ascontiguousarray(values.T if parameter.transposed else values)
    save_file(tensors, file, metadata={"format": "pt"})
