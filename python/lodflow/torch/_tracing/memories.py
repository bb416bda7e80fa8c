"""Finds the value of a tensor, through views and writes in place.

Views are not recorded one by one. Each element of a tensor's memory is numbered instead, by its
sequence and its column. A view's strides then give the numbers of its elements, and so do operators
such as `cat` and `flip` if they are run on the numbers. That says which columns the result has, and
also whether each sequence has kept to itself.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from torch import Tensor

from lodflow._arrays import Array
from lodflow.torch._tracing.errors import Untraceable, mixes_sequences
from lodflow.torch._tracing.graph import Operand
from lodflow.torch._tracing.trees import flatten, unflatten
from lodflow.torch._tracing.values import StepGraph, Value

Geometry = tuple[tuple[int, ...], tuple[int, ...], int]


def _geometry(tensor: Tensor) -> Geometry:
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())


def layout(tensor: Tensor) -> Geometry:
    """Its geometry in real numbers, of which a complex one has two on a further axis."""
    shape, strides, offset = geometry = _geometry(tensor)
    if not tensor.is_complex():
        return geometry
    return (*shape, 2), (*(2 * stride for stride in strides), 1), 2 * offset


def _storage(tensor: Tensor) -> int:
    return id(tensor.untyped_storage())


def _viewed(whole: Tensor, geometry: Geometry) -> Tensor:
    return whole.clone(memory_format=torch.contiguous_format).as_strided(*geometry)


def _overwritten(whole: Tensor, geometry: Geometry, part: Tensor) -> Tensor:
    copy = whole.clone(memory_format=torch.contiguous_format)
    copy.as_strided(*geometry).copy_(part)
    return copy


def full_shape(value: Value) -> tuple[int, ...]:
    return tuple(n * value.graph.count if k == value.axis else n for k, n in enumerate(value.shape))


def _numbered(value: Value, first: int, width: int) -> Array:
    """For each element, its sequence × `width` + `first` + its column."""
    assert value.axis is not None
    starts = first + width * np.arange(value.graph.count)
    return np.moveaxis(np.add.outer(starts, value.numbers()), 0, value.axis).reshape(
        full_shape(value)
    )


def _located(numbers: Array, width: int, count: int) -> tuple[Array, int]:
    """The columns that those numbers have for every sequence, and the axis of the sequences."""
    for axis, size in enumerate(numbers.shape):
        if size % count or not numbers.size:
            continue
        apart = numbers.reshape(*numbers.shape[:axis], count, -1, *numbers.shape[axis + 1 :])
        apart = np.moveaxis(apart, axis, 0)
        columns = apart[0]
        is_own = columns.min() >= 0 and columns.max() < width
        if is_own and np.array_equal(apart, np.add.outer(width * np.arange(count), columns)):
            return columns, axis
    raise mixes_sequences()


def moved(operator: Callable[..., Tensor], arguments: Any) -> Value:
    """The result of an operator that only copies elements of the values among its arguments."""
    leaves: list[Any] = []
    structure = flatten(arguments, leaves)
    axis = next(x.axis for x in leaves if isinstance(x, Value) and x.axis is not None)
    parts = {k: x.along(axis) for k, x in enumerate(leaves) if isinstance(x, Value)}
    graph = next(iter(parts.values())).graph
    first, width = 0, sum(part.size for part in parts.values())
    for k, part in parts.items():
        leaves[k] = torch.from_numpy(_numbered(part, first, width))
        first += part.size
    args, kwargs = unflatten(structure, leaves)
    whole = Value(graph, graph.joined([part.dense() for part in parts.values()]), (width,), 0)
    return whole.pick(*_located(operator(*args, **kwargs).numpy(), width, graph.count))


@dataclass(eq=False)
class Memory:
    """The memory of a tensor that has rows, which its views share."""

    value: Value
    geometry: Geometry
    is_argument: bool = False

    def _columns(self, view: Tensor) -> tuple[Array, int]:
        def seen(geometry: Geometry) -> Array:
            shape, strides, offset = geometry
            return as_strided(numbers[offset:], shape, [n * numbers.itemsize for n in strides])

        numbers = np.full(view.untyped_storage().nbytes() // view.dtype.to_real().itemsize, -1)
        seen(self.geometry)[...] = _numbered(self.value, 0, self.value.size)
        return _located(seen(layout(view)), self.value.size, self.value.graph.count)

    def read(self, view: Tensor) -> Value:
        is_whole = layout(view) == self.geometry
        return self.value if is_whole else self.value.pick(*self._columns(view))

    def write(self, view: Tensor, part: Value) -> None:
        old, graph = self.value, part.graph
        if layout(view) == self.geometry:
            self.value = part
            return
        columns = np.arange(old.size)
        written, axis = self._columns(view)
        columns[written.reshape(-1)] = old.size + np.arange(part.size)
        both = graph.joined([old.dense(), part.along(axis).dense()])
        whole = Value(graph, both, (old.size + part.size,), 0)
        self.value = whole.pick(columns.reshape(old.shape), old.axis)


class Memories:
    """What is known of each tensor. It has either a Memory, or a node of the prelude."""

    def __init__(self, graph: StepGraph) -> None:
        self._graph = graph
        self.tensors: list[Tensor] = []  # Holding them keeps their identities apart.
        self._storages: list[Any] = []
        self._by_tensor: dict[int, Memory] = {}
        self._by_storage: dict[int, Memory] = {}
        # The prelude has whole tensors, so after a write each view is taken from its owner again.
        self._sources: dict[Any, tuple[int, int]] = {}  # A node, and the number of writes by then.
        self._writes: Counter[int] = Counter()
        self._owners: dict[int, Tensor] = {}  # For the storages that the step has made.

    def _keep(self, tensor: Tensor) -> None:
        self.tensors.append(tensor)
        self._storages.append(tensor.untyped_storage())

    def memory(self, tensor: Tensor) -> Memory | None:
        if tensor.layout is not torch.strided:
            return None
        return self._by_tensor.get(id(tensor)) or self._by_storage.get(_storage(tensor))

    def bind(self, tensor: Tensor, value: Value, is_argument: bool = False) -> None:
        """The tensor has a value of its own, even if it is a view."""
        if full_shape(value) != layout(tensor)[0] or value.axis is None:
            raise mixes_sequences()
        self._keep(tensor)
        shared = self.memory(tensor)
        is_argument |= shared is not None and shared.is_argument
        memory = self._by_tensor[id(tensor)] = Memory(value, layout(tensor), is_argument)
        if not tensor._is_view() or shared is None:
            self._by_storage[_storage(tensor)] = memory

    def alias(self, view: Tensor, memory: Memory) -> None:
        self._keep(view)
        self._by_tensor[id(view)] = memory

    def source(self, tensor: Tensor) -> int | None:
        """A saved tensor comes back as another object, which is then known by its memory."""
        place = _storage(tensor), _geometry(tensor)
        known = self._sources.get(id(tensor)) or self._sources.get(place)
        if known is None or known[1] == self._writes[_storage(tensor)]:
            return None if known is None else known[0]
        owner = self._owners[_storage(tensor)]
        whole = self._sources[id(owner)][0]
        if _geometry(tensor) == _geometry(owner):
            return whole
        if not owner.is_contiguous():
            raise Untraceable("it writes to a tensor that is not contiguous, and has views")
        return self._graph.call(_viewed, Operand(whole), _geometry(tensor), sample=tensor)

    def is_known(self, tensor: Tensor) -> bool:
        return id(tensor) in self._sources

    def bind_source(self, tensor: Tensor, node: int, is_new: bool) -> None:
        self._keep(tensor)
        storage = _storage(tensor)
        if is_new:
            self._owners.setdefault(storage, tensor)
        self._sources[id(tensor)] = known = node, self._writes[storage]
        self._sources.setdefault((storage, _geometry(tensor)), known)

    def write_source(self, view: Tensor, node: int) -> None:
        """The view has been changed in place, and has become that node."""
        owner = self._owners[_storage(view)]
        if _geometry(view) != _geometry(owner):
            if not owner.is_contiguous():
                raise Untraceable("it writes to a part of a tensor that is not contiguous")
            old = Operand(self._sources[id(owner)][0])
            node = self._graph.call(_overwritten, old, _geometry(view), Operand(node), sample=owner)
        self._writes[_storage(view)] += 1
        self.bind_source(owner, node, is_new=False)

    def owner(self, tensor: Tensor) -> Tensor | None:
        """The tensor for which the step made this one's memory, if it did."""
        return self._owners.get(_storage(tensor))

    def promote(self, owner: Tensor, value: Value) -> None:
        """A tensor such as `zeros(B, H)` is about to be given rows."""
        sizes = list(owner.shape)
        if self._graph.count not in sizes:
            raise mixes_sequences()
        rows = value.along(sizes.index(self._graph.count))
        self._by_storage[_storage(owner)] = Memory(rows, layout(owner))
