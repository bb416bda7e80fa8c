"""LoDTensor: a batch of sequences, as rows and offsets."""

import operator
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from lodflow import _arrays
from lodflow._arrays import Array
from lodflow._core import Error, Tensor, VarDesc

Levels = Sequence[Sequence[int] | Array] | Array
Lengths = Levels | Sequence[int]

_SHOWN = 3  # The items that repr shows at each end of a long list.

# DLPack's numbers for devices and streams.
_CPU, _CUDA = 1, 2
_NO_STREAM, _LEGACY_STREAM, _PER_THREAD_STREAM = -1, 1, 2


class LoDTensor(NDArrayOperatorsMixin):
    """A batch of sequences: a tensor of rows, and for each level the offsets that divide them.

    >>> LoDTensor([[0, 3, 3, 5]], np.arange(5))
    LoDTensor([[0, 1, 2], [], [3, 4]], dtype=int64, shape=(5,), lod_level=1)

    The rows share the memory of a NumPy array or PyTorch tensor that is contiguous, writable and
    of a type that lodflow has. Any other is converted.

    Python's operators and NumPy's functions work on the rows, and give NumPy arrays.
    """

    # `_detached` says that the rows have left PyTorch's graph, which wants a gradient for them.
    __slots__ = ("_detached", "_tensor")

    def __init__(self, lod: Levels = (), tensor: object = ()) -> None:
        self._tensor = _rows_of(tensor)
        self._detached = wants_gradient(tensor)
        self.set_lod(lod)

    @classmethod
    def from_lengths(cls, lengths: Lengths, tensor: object) -> "LoDTensor":
        """Divides rows by a list of lengths, or by one such list for each level."""
        return wrap(_rows_of(tensor).with_lod(_levels(lengths), True), wants_gradient(tensor))

    @classmethod
    def from_lists(
        cls, lists: Sequence[Any], lod_level: int | None = None, dtype: DTypeLike | None = None
    ) -> "LoDTensor":
        """Copies nested lists of numbers or of arrays, each array being one sequence of rows.

        By default every list but the outermost is a sequence, and Python's floats become float32.
        With a lower `lod_level`, the innermost lists make up the rows.
        """
        if lod_level is not None and lod_level < 0:
            raise Error(f"lod_level is {lod_level}, but cannot be negative")
        name = None if dtype is None else _arrays.dtype_name(dtype)
        return wrap(_arrays.from_lists(lists, lod_level, name), wants_gradient(lists))

    @classmethod
    def from_padded(cls, padded: object, lengths: Lengths) -> "LoDTensor":
        """The inverse of `to_padded`, given a list of lengths, or one such list for each level."""
        array = wrap(_rows_of(padded)).numpy()
        levels = _levels(lengths) or [np.zeros(0, np.int64)]
        needed = _padded_shape(levels)
        fits = array.ndim >= len(needed) and all(map(operator.le, needed, array.shape))
        if not fits or needed[0] != len(array):
            raise Error(f"the lengths need the shape {needed}, but the array has {array.shape}")
        rows = np.empty((max(levels[-1].sum(), 0), *array.shape[len(needed) :]), array.dtype)
        tensor = cls.from_lengths(levels, rows)  # This checks the lengths, before they index.
        rows[:] = array[_padded_index(levels)]
        tensor._detached = wants_gradient(padded)
        return tensor

    @classmethod
    def from_torch(cls, tensor: object) -> "LoDTensor":
        """A view of a PyTorch tensor, on its device. A jagged nested tensor gives one level."""
        if not _arrays.is_torch(tensor):
            raise TypeError(f"expected a PyTorch tensor, not {type(tensor).__name__}")
        return wrap(_arrays.from_torch(tensor), wants_gradient(tensor))

    @property
    def lod(self) -> list[list[int]]:
        """The offsets of each level, outermost first."""
        return self._tensor.lod

    @property
    def lengths(self) -> list[list[int]]:
        """The lengths of the sequences of each level."""
        return [[end - begin for begin, end in pairwise(level)] for level in self.lod]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the rows, all together."""
        return tuple(self._tensor.shape)

    @property
    def dtype(self) -> str:
        return self._tensor.dtype

    @property
    def place(self) -> str:
        """Where the rows are: "cpu" or "cuda:N"."""
        return self._tensor.place

    @property
    def num_levels(self) -> int:
        return self._tensor.num_levels

    def num_elements(self, level: int = 0) -> int:
        """The number of sequences of a level."""
        return self._tensor.num_elements(level)

    def set_lod(self, lod: Levels) -> None:
        """Replaces the offsets, which must fit the rows. `[]` makes this a plain tensor."""
        self._tensor = self._tensor.with_lod([_arrays.integers(level) for level in lod], False)

    def set_tensor(self, tensor: object) -> None:
        """Replaces the rows, which must fit the offsets."""
        self._tensor = self._tensor.with_rows(_rows_of(tensor))
        self._detached = wants_gradient(tensor)

    def slice_levels(self, begin: int, end: int) -> "LoDTensor":
        """A view of all rows, divided only by the levels from `begin` up to `end`."""
        return self._derived(self._tensor.slice_levels(begin, end))

    def slice_in_level(self, level: int, begin: int, end: int) -> "LoDTensor":
        """A view of some sequences of a level, without the levels above it."""
        return self._derived(self._tensor.slice_in_level(level, begin, end))

    def __len__(self) -> int:
        """The number of items: top-level sequences, or rows if there are no levels."""
        return self.num_elements() if self.num_levels else self.shape[0]

    def __getitem__(self, index: int | slice) -> "LoDTensor":
        """A view of a range of items, or of what one item holds, which has one level less."""
        if isinstance(index, bool) or not isinstance(index, int | np.integer | slice):
            raise TypeError(f"a LoDTensor takes an integer or a slice, not {index!r}; see numpy()")
        try:
            chosen = range(len(self))[index]
        except IndexError:
            raise IndexError(f"there is no item {index} among {len(self)}") from None
        if isinstance(chosen, range):
            if chosen.step != 1:
                raise IndexError("a slice of a LoDTensor cannot have a step")
            return self._derived(self._items(chosen.start, chosen.start + len(chosen)))
        item = self._items(chosen, chosen + 1)
        if item.num_levels == 0:
            return self._derived(item.reshape(item.shape[1:] or [1]))
        if item.num_levels == 1:
            return self._derived(item.with_lod([], False))
        return self._derived(item.slice_levels(1, item.num_levels))

    def _derived(self, tensor: Tensor) -> "LoDTensor":
        return wrap(tensor, self._detached)

    def _items(self, begin: int, end: int) -> Tensor:
        if self.num_levels:
            return self._tensor.slice_in_level(0, begin, end)
        return self._tensor.slice_rows(begin, end)

    def __iter__(self) -> Iterator["LoDTensor"]:
        return (self[index] for index in range(len(self)))

    def __contains__(self, value: object) -> bool:
        return value in self.numpy()

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def to(self, place: str) -> "LoDTensor":
        """A copy on "cpu", "cuda" or "cuda:N"."""
        _arrays.wait_for_torch(self.place)
        _arrays.wait_for_torch(place)
        return self._derived(self._tensor.copy(place))

    def numpy(self) -> Array:
        """The rows: a view, unless they are on a GPU, or are bfloat16 and so become float32."""
        tensor = self._tensor if self.place == "cpu" else self.to("cpu")._tensor
        return (tensor.bfloat16_to_float32() if tensor.dtype == "bfloat16" else tensor).numpy()

    def tolist(self) -> list[Any]:
        """Nested lists, as a model takes them. A last axis of size 1 is left out."""
        items: list[Any] = list(self._squeezed().tolist())
        for level in reversed(self.lod):
            items = [items[begin:end] for begin, end in pairwise(level)]
        return items

    def item(self) -> Any:
        """The only element, as a Python number."""
        return self.numpy().item()

    def to_padded(self, value: float = 0) -> Array:
        """A copy with an axis for the items, one for each level, and then those of a row."""
        rows = self.numpy()
        levels = [np.diff(level) for level in self.lod]
        if not levels:
            return rows.copy()
        filler = _arrays.converted(_arrays.as_array(value), rows.dtype.name)
        padded = np.full(_padded_shape(levels) + rows.shape[1:], filler)
        padded[_padded_index(levels)] = rows
        return padded

    def to_torch(self) -> Any:
        """A PyTorch view, on the same device. One level gives a jagged nested tensor."""
        import torch

        if self.num_levels > 1:
            raise Error(
                f"a jagged tensor has one level, not {self.num_levels}; choose it with slice_levels"
            )
        rows = torch.from_dlpack(self)
        if self.num_levels == 0:
            return rows
        offsets = torch.tensor(self.lod[0], device=rows.device)
        return torch.nested.nested_tensor_from_jagged(rows, offsets)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        rows = self.numpy()
        array = np.asarray(rows, dtype)
        if copy is False and (self.place != "cpu" or self.dtype != array.dtype.name):
            raise ValueError(f"{self.dtype} on {self.place} has no view as NumPy's {array.dtype}")
        return array.copy() if copy else array

    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, /, *inputs: Any, **options: Any) -> Any:
        outputs = options.get("out", ())
        tensors = [x for x in (*inputs, *outputs) if isinstance(x, LoDTensor) and x.num_levels]
        if ufunc.signature is None and any(x.lod != tensors[0].lod for x in tensors[1:]):
            raise Error(f"the sequences of {' and '.join(map(repr, tensors))} do not line up")

        def rows(value: Any, written: bool = False) -> Any:
            if not isinstance(value, LoDTensor):
                return value
            return value.__array__(copy=False if written else None)

        arrays = [rows(x, written=method == "at" and i == 0) for i, x in enumerate(inputs)]
        options = {name: rows(value) for name, value in options.items()}
        if outputs:
            options["out"] = tuple(rows(x, written=True) for x in outputs)
        result = getattr(ufunc, method)(*arrays, **options)
        return outputs[0] if len(outputs) == 1 else result

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        place = self.place if dl_device is None else _place_of(*dl_device)
        if copy is False and place != self.place:
            raise BufferError(f"rows on {self.place} cannot be on {place} without a copy")
        copied = bool(copy) or place != self.place
        tensor = self.to(place)._tensor if copied else self._tensor
        if stream == _NO_STREAM:
            return tensor.dlpack(None, max_version, copied)
        if tensor.is_borrowed:
            _arrays.wait_for_torch(place)
        # Another thread may let go of the rows, and the legacy stream waits for each thread's own.
        stream = _LEGACY_STREAM if stream in (None, 0, _PER_THREAD_STREAM) else stream
        return tensor.dlpack(stream, max_version, copied)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (_CPU, 0) if self.place == "cpu" else (_CUDA, int(self.place.partition(":")[2]))

    def __getstate__(self) -> bytes:
        _arrays.wait_for_torch(self.place)
        return self._tensor.to_bytes()

    def __setstate__(self, state: bytes) -> None:
        self._tensor = Tensor.from_bytes(state)
        self._detached = False

    def __repr__(self) -> str:
        values = _abridged(self._squeezed(), self.lod, range(len(self)))
        text = f"LoDTensor({values}, dtype={self.dtype}, shape={self.shape}"
        text += f", lod_level={self.num_levels}" if self.num_levels else ""
        return text + (")" if self.place == "cpu" else f", place={self.place})")

    def _squeezed(self) -> Array:
        rows = self.numpy()
        return rows[..., 0] if rows.ndim > 1 and rows.shape[-1] == 1 else rows


def wrap(tensor: Tensor, detached: bool = False) -> LoDTensor:
    wrapped = object.__new__(LoDTensor)
    wrapped._tensor = tensor
    wrapped._detached = detached
    return wrapped


def wants_gradient(value: object) -> bool:
    """Whether PyTorch wants one for a tensor, or for a LoDTensor that is alone or in a list."""
    if isinstance(value, list | tuple):
        return any(x._detached for x in value if type(x) is LoDTensor)
    return (
        value._detached if isinstance(value, LoDTensor) else getattr(value, "requires_grad", False)
    )


def _place_of(kind: int, index: int) -> str:
    if kind not in (_CPU, _CUDA):
        raise BufferError(f"rows can be on the CPU or a CUDA GPU, not on a device of type {kind}")
    return "cpu" if kind == _CPU else f"cuda:{index}"


def conform(value: object, var: VarDesc, place: str) -> Tensor:
    """`value` as a run on `place` can take it for `var`, which also says how lists are nested."""
    if isinstance(value, LoDTensor) and value._tensor.suits(var, place):
        return value._tensor
    dtype = var.dtype
    if isinstance(value, LoDTensor):
        tensor = value._tensor
        if tensor.dtype != dtype:
            tensor = tensor.with_rows(_arrays.from_array(value.numpy(), dtype))
    elif _arrays.is_torch(value):
        tensor = _arrays.from_torch(value, dtype)
    elif _arrays.is_list(value):
        tensor = _arrays.from_lists(value, var.lod_level, dtype)
    else:
        tensor = _arrays.from_array(value, dtype)
    if tensor.place not in ("cpu", place):
        tensor = wrap(tensor).to("cpu")._tensor

    shape, declared = tensor.shape, var.shape
    if len(shape) == len(declared):
        return tensor
    if shape == [0]:
        return tensor.reshape([0, *(max(size, 0) for size in declared[1:])])
    if len(shape) == len(declared) - 1 and declared[-1] == 1:
        return tensor.reshape([*shape, 1])
    if declared and len(shape) == len(declared) + 1 and shape[-1] == 1:
        return tensor.reshape(shape[:-1])
    return tensor


def _rows_of(tensor: object) -> Tensor:
    if isinstance(tensor, LoDTensor):
        return tensor._tensor
    if _arrays.is_torch(tensor):
        return _arrays.from_torch(tensor)
    if _arrays.is_list(tensor):
        return _arrays.from_lists(tensor, 0, None)
    return _arrays.from_array(tensor)


def _levels(lengths: Any) -> list[Array]:
    if hasattr(lengths, "ndim"):
        flat = lengths.ndim == 1
    else:
        flat = len(lengths) > 0 and not getattr(lengths[0], "ndim", hasattr(lengths[0], "__len__"))
    return [_arrays.integers(level) for level in ([lengths] if flat else lengths)]


def _padded_shape(levels: list[Array]) -> tuple[int, ...]:
    return (len(levels[0]), *(int(lengths.max(initial=0)) for lengths in levels))


def _padded_index(levels: list[Array]) -> tuple[Array, ...]:
    """Where each row lies in the padded array."""
    index: tuple[Array, ...] = (np.arange(len(levels[0])),)
    for lengths in levels:
        starts = np.repeat(np.cumsum(lengths) - lengths, lengths)
        index = (*(np.repeat(axis, lengths) for axis in index), np.arange(len(starts)) - starts)
    return index


def _abridged(rows: Array, lod: list[list[int]], items: range) -> str:
    def show(index: int) -> str:
        if lod:
            return _abridged(rows, lod[1:], range(lod[0][index], lod[0][index + 1]))
        if rows.ndim > 1:
            return _abridged(rows[index], [], range(rows.shape[1]))
        return f"{rows[index]:.5g}" if rows.dtype.kind == "f" else str(rows[index])

    if len(items) <= 4 * _SHOWN:
        return f"[{', '.join(map(show, items))}]"
    return f"[{', '.join([*map(show, items[:_SHOWN]), '...', *map(show, items[-_SHOWN:])])}]"
