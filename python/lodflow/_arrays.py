"""From lists, NumPy and PyTorch to the memory of a tensor: shared where possible, never misread."""

import reprlib
import sys
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from lodflow._core import Error, Tensor, check_lod_level

Array = NDArray[Any]

_TYPES = {"bool", "uint8", "int8", "int32", "int64", "float16", "bfloat16", "float32", "float64"}
HELD = {np.dtype(name) for name in _TYPES - {"bfloat16"}}
_INT64 = np.dtype(np.int64)
_NO_SEQUENCES = (str, bytes, dict, set, frozenset)


def dtype_name(dtype: DTypeLike) -> str:
    return dtype if dtype == "bfloat16" and isinstance(dtype, str) else np.dtype(dtype).name


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_list(value: object) -> bool:
    """Whether `value` is a series of items, as opposed to an array of numbers."""
    if isinstance(value, np.ndarray):
        return value.dtype == object and value.ndim > 0
    return isinstance(value, list | tuple | range) or getattr(value, "num_levels", 0) > 0


def wait_for_torch(place: str) -> None:
    """lodflow has streams of its own, so PyTorch must be done with any memory that they share."""
    torch = sys.modules.get("torch")
    if place != "cpu" and torch is not None and torch.cuda.is_initialized():
        torch.cuda.current_stream(int(place.partition(":")[2] or 0)).synchronize()


def as_array(values: object) -> Array:
    if isinstance(values, np.ndarray) and hasattr(values, "mask") and np.any(values.mask):
        raise Error("a tensor has no mask; fill the masked array, or use from_padded")
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise Error(
            "rows differ in shape; ragged lists need padding, or a higher lod_level"
        ) from error
    if array.dtype.kind not in "biuf":
        raise Error(f"a tensor holds numbers of up to 64 bits, not {reprlib.repr(values)}")
    return array


def converted(array: Array, dtype: str | None) -> Array:
    """`array` in that type, or else in the nearest that a tensor can hold. Integers must fit."""
    if dtype is None:
        native = array.dtype.newbyteorder("=")
        wanted = native if native in HELD else np.dtype(float if native.kind == "f" else np.int64)
    elif dtype == "bfloat16":
        raise Error("NumPy has no bfloat16; give a PyTorch tensor of that type")
    else:
        wanted = np.dtype(dtype)
    if array.dtype == wanted:
        return array
    if array.size > 0 and wanted.kind != "f" and not np.can_cast(array.dtype, wanted):
        if array.dtype.kind == "f":
            raise Error(f"it holds floating-point numbers, but must be {wanted}")
        low, high = (0, 1) if wanted.kind == "b" else (np.iinfo(wanted).min, np.iinfo(wanted).max)
        for value in (int(array.min()), int(array.max())):
            if not low <= value <= high:
                raise Error(f"{value} does not fit in {wanted}")
    return array.astype(wanted)


def integers(values: Any) -> Array:
    """A level of offsets or lengths."""
    if type(values) is np.ndarray and values.ndim == 1 and values.dtype is _INT64:
        return values if values.flags.carray else values.copy()
    array = as_array(values.cpu() if is_torch(values) else values)
    if array.ndim != 1 or (array.size > 0 and array.dtype.kind == "f"):
        raise Error(f"a level of a LoD is a list of integers, not {reprlib.repr(values)}")
    return converted(array, "int64").copy()


def from_array(values: object, dtype: str | None = None) -> Tensor:
    array = converted(as_array(values), dtype)
    return Tensor.borrow(array if array.flags.carray else array.copy())


def from_lists(lists: Any, levels: int | None, dtype: str | None) -> Tensor:
    """Lists whose `levels` depths inside the outermost are sequences, and the rest rows."""
    if not is_list(lists):
        raise Error(f"expected a list, not {reprlib.repr(lists)}")
    sequences: Sequence[Any] = [lists]
    lengths: list[Array] = []
    while _holds_sequences(sequences) if levels is None else len(lengths) < levels:
        if lengths:
            check_lod_level(len(lengths) + 1)  # A list may hold itself.
        sequences = list(chain.from_iterable(sequences))
        try:
            lengths.append(np.fromiter(map(len, sequences), np.int64, len(sequences)))
        except TypeError:
            depth = len(lengths) + 1
            wanted = "unevenly" if levels is None else f"too little for lod_level {levels}"
            raise Error(f"the lists are nested {wanted}: depth {depth} has a non-list") from None
        if odd := [kind for kind in set(map(type, sequences)) if issubclass(kind, _NO_SEQUENCES)]:
            raise Error(f"a sequence is a list or an array, not a {odd[0].__name__}")
    return from_array(_rows(sequences, dtype), dtype).with_lod(lengths, True)


def _holds_sequences(sequences: Sequence[Any]) -> bool:
    first = next((sequence for sequence in sequences if len(sequence)), None)
    return first is not None and is_list(first) and (is_list(first[0]) or np.ndim(first[0]) > 0)


def _rows(sequences: Sequence[Any], dtype: str | None) -> Array:
    if set(map(type, sequences)) <= {list, tuple, range}:
        items = list(chain.from_iterable(sequences))
        rows = as_array(items)
        # NumPy turns integers into floats if only some of them need uint64.
        if rows.dtype == np.float64 and "float" not in (dtype or "") and np.any(rows >= 2.0**63):
            exact = np.array(items, object)
            if set(map(type, exact.flat)) == {int}:
                raise Error(f"{exact.max()} does not fit in int64")
        return rows.astype(np.float32) if dtype is None and rows.dtype == np.float64 else rows
    parts = [as_array(list(part) if is_list(part) else part) for part in sequences if len(part)]
    # An empty list says nothing of the type or shape, but an empty array does.
    parts = parts or [as_array(part) for part in sequences if not is_list(part)][:1]
    if len(shapes := {part.shape[1:] for part in parts}) > 1:
        raise Error(f"rows differ in shape: {' and '.join(map(str, sorted(shapes)))}")
    # NumPy would join uint64 and signed integers as floats.
    parts = [converted(part, None) if part.dtype.kind == "u" else part for part in parts]
    return np.concatenate(parts) if parts else np.zeros(0, np.float32)


def from_torch(tensor: Any, dtype: str | None = None) -> Tensor:
    import torch

    if tensor.is_nested:
        values, offsets = jagged_parts(tensor)
        return from_torch(values, dtype).with_lod([offsets], False)
    if tensor.layout != torch.strided:
        raise Error(f"a PyTorch tensor must be dense or jagged, not {tensor.layout}")
    if tensor.requires_grad or tensor.is_neg():
        tensor = tensor.detach().resolve_neg()
    held, floating = str(tensor.dtype).removeprefix("torch."), tensor.is_floating_point()
    wanted = dtype or (held if held in _TYPES else "float32" if floating else "int64")
    if wanted != held:
        if tensor.is_complex() or (floating and "float" not in wanted):
            raise Error(f"it holds {held}, but must be {wanted}")
        if "float" not in wanted and not np.can_cast(held, wanted):
            return from_array(tensor.cpu(), wanted)  # This checks that the values fit.
        tensor = tensor.to(getattr(torch, wanted))
    return Tensor.borrow(torch.utils.dlpack.to_dlpack(tensor.contiguous()))


def jagged_parts(nested: Any, read: Callable[[Any], Array] = integers) -> tuple[Any, Array]:
    """The rows of a jagged nested tensor, still in PyTorch's graph, and their offsets."""
    import torch

    if nested.layout != torch.jagged or isinstance(nested.shape[1], int):
        raise Error("a nested tensor must have the layout torch.jagged, and be ragged on axis 1")
    values, offsets = nested.values(), read(nested.offsets())
    if nested.lengths() is not None:
        lengths = read(nested.lengths())
        packed = np.concatenate([[0], np.cumsum(lengths)])
        rows = np.arange(packed[-1]) + np.repeat(offsets[: len(lengths)] - packed[:-1], lengths)
        return values[torch.from_numpy(rows)], packed
    if offsets[0] == 0 and offsets[-1] == len(values):
        return values, offsets
    return values[offsets[0] : offsets[-1]], offsets - offsets[0]
