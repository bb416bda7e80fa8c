"""The forms in which PyTorch holds a batch of sequences, and how a program takes each."""

import reprlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.weak import WeakIdKeyDictionary

from lodflow import _core, _program, ops
from lodflow._arrays import Array, integers
from lodflow._core import Error
from lodflow._current import current
from lodflow._program import Var

# Two inputs with no elements. The first has the batch's LoD, and the second its leading axes.
OUTLINES = ("batch.sequences", "batch.layout")
# An input that takes a PackedSequence as it lies, with a LoD whose elements are its steps.
STEPS = "batch.steps"


def fetch(result: Var) -> None:
    """Makes a variable the next output. Unlike `output` it adds no operator, whose gradient would
    need a tensor of zeros if the result went unused."""
    builder = current()._builder
    written = builder.program()
    is_listed = result.name in written.outputs() + written.inputs()
    builder.fetch((ops.assign(result) if is_listed else result).name)


class Form(NamedTuple):
    """All that a program depends on of a batch. `layout` is that of `sequence_from_layout`."""

    layout: str

    @property
    def leading_axes(self) -> int:
        return 2 if self.layout.endswith("major") else 1

    def input(self, name: str, row_shape: Sequence[int], dtype: str, full: bool = False) -> Var:
        """Declares an input in this form, and returns its sequences."""
        given = _program.input(name, [-1] * self.leading_axes + [*row_shape], dtype)
        return ops.sequence_from_layout(given, self._outlines()[0], layout=self.layout, full=full)

    def output(self, sequences: Var) -> None:
        fetch(ops.sequence_to_layout(sequences, *self._outlines(), layout=self.layout))

    def _outlines(self) -> list[Var]:
        program = current()
        if OUTLINES[0] not in program._names:
            _program.input(OUTLINES[0], [-1, 0], "bool", lod_level=1)
            _program.input(OUTLINES[1], [-1] * self.leading_axes + [0], "bool")
        return [program._declared(name) for name in OUTLINES]


ROWS, BATCH_MAJOR, TIME_MAJOR, INTERLEAVED = map(
    Form, ["rows", "batch_major", "time_major", "interleaved"]
)


class Sequences:
    """How the sequences of one call lie in its tensors. Subclasses are PyTorch's forms."""

    form: Form
    count: int
    steps: int  # The padded length, or else the longest.
    lengths: Array  # In the order in which the program sees the sequences.
    leading: tuple[int, ...]  # The sizes of the axes that come before a row's own.
    is_full = False  # Whether it is a dense tensor with no padding.
    order: Tensor | None = None  # Each sequence's position in the caller's order, if that differs.

    def rows(self, x: Any) -> Tensor:
        """The plain tensor to feed for `x`, which must have these sequences."""
        raise NotImplementedError

    def wrap(self, rows: Tensor) -> Any:
        """The inverse of `rows`."""
        raise NotImplementedError

    def sorted(self, state: Tensor, dim: int = 0) -> Tensor:
        """An item for each sequence, from the caller's order to that of `lengths`."""
        return state

    def unsorted(self, state: Tensor, dim: int = 0) -> Tensor:
        return state

    def outlines(self, device: torch.device) -> dict[str, _core.Tensor]:
        if self._outlines is None:
            place = str(device)
            self._outlines = {
                OUTLINES[0]: _core.outline((int(self.lengths.sum()), 0), self.lengths, place),
                OUTLINES[1]: _core.outline((*self.leading, 0), None, place),
            }
        return self._outlines

    def steps_outline(self) -> _core.Tensor:
        raise NotImplementedError

    _outlines: dict[str, _core.Tensor] | None = None


def sequences_of(x: Any, lengths: Any = None, batch_first: bool = False) -> Sequences:
    """`x` is a PackedSequence, a jagged tensor, or a dense one that may be padded."""
    if not isinstance(x, Tensor | PackedSequence):
        raise TypeError(f"sequences are a tensor or a PackedSequence, not a {type(x).__name__}")
    if isinstance(x, Tensor) and not x.is_nested:
        return _Padded(x, lengths, batch_first)
    if lengths is not None:
        raise Error("`lengths` is for a padded tensor; a packed or jagged one has its own")
    return _Packed(x) if isinstance(x, PackedSequence) else _Jagged(x)


class _Padded(Sequences):
    def __init__(self, x: Tensor, lengths: Any, batch_first: bool) -> None:
        if x.dim() < 2:
            raise Error(f"the shape {list(x.shape)} needs an axis of steps and one of sequences")
        self.form = BATCH_MAJOR if batch_first else TIME_MAJOR
        self.leading = tuple(x.shape[:2])
        self.steps, self.count = self.leading[::-1] if batch_first else self.leading
        self.is_full = True
        if lengths is None:
            return
        self.lengths = given = _checked_lengths(lengths)
        if len(given) != self.count:
            axis = "0" if batch_first else "1"
            raise Error(
                f"there are {len(given)} lengths, but {self.count} sequences on axis {axis}"
            )
        shortest, longest = (given.min(), given.max()) if self.count else (self.steps, 0)
        if shortest < 0 or longest > self.steps:
            odd = shortest if shortest < 0 else longest
            raise Error(f"a length is {odd}, but must be from 0 to the {self.steps} padded steps")
        self.is_full = bool(shortest == self.steps)

    @cached_property
    def lengths(self) -> Array:  # type: ignore[override]
        return np.full(self.count, self.steps, np.int64)

    def rows(self, x: Any) -> Tensor:
        if not isinstance(x, Tensor) or x.is_nested or x.shape[:2] != self.leading:
            raise Error(f"every input must be a dense tensor whose shape starts {[*self.leading]}")
        return x

    def wrap(self, rows: Tensor) -> Tensor:
        return rows


class _Packed(Sequences):
    form = INTERLEAVED

    def __init__(self, x: PackedSequence) -> None:
        self._x = x
        self.order = x.sorted_indices
        self._running = running = x.batch_sizes.numpy()
        self.steps, self.count = len(running), int(running[0]) if len(running) else 0
        self.leading = (x.data.shape[0],)

    @cached_property
    def lengths(self) -> Array:  # type: ignore[override]
        running = self._running
        if (running[1:] > running[:-1]).any() or running.sum() != self.leading[0]:
            raise Error("a PackedSequence's batch sizes must not grow, and add up to its rows")
        return np.searchsorted(-running, -np.arange(self.count))

    def steps_outline(self) -> _core.Tensor:
        return _core.outline((*self.leading, 0), self._running, "cpu")

    def rows(self, x: Any) -> Tensor:
        if x is not self._x and not (
            isinstance(x, PackedSequence)
            and _same(x.batch_sizes, self._x.batch_sizes)
            and _same(x.sorted_indices, self._x.sorted_indices)
        ):
            raise Error("every input must be a PackedSequence of the same sequences, in one order")
        return x.data

    def wrap(self, rows: Tensor) -> PackedSequence:
        return self._x._replace(data=rows)

    def sorted(self, state: Tensor, dim: int = 0) -> Tensor:
        return _permuted(state, dim, self._x.sorted_indices)

    def unsorted(self, state: Tensor, dim: int = 0) -> Tensor:
        return _permuted(state, dim, self._x.unsorted_indices)


class _Jagged(Sequences):
    form = ROWS

    def __init__(self, x: Any) -> None:
        self._x = x
        starts, self.lengths = _extents(x)
        self.count, self.steps = len(self.lengths), int(self.lengths.max(initial=0))
        self.leading = (int(self.lengths.sum()),)
        self._stored = len(x._values)
        self._used = _used_rows(x, starts, self.lengths)

    def rows(self, x: Any) -> Tensor:
        used = self._used
        if x is not self._x:
            starts, lengths = _extents(x)
            if not np.array_equal(lengths, self.lengths):
                raise Error("every input must be a jagged tensor with the same lengths")
            used = _used_rows(x, starts, lengths)
        return x.values() if used is None else x.values()[used]

    def wrap(self, rows: Tensor) -> Tensor:
        # PyTorch combines two jagged tensors only if they share the very same offsets.
        if self._used is not None:
            rows = rows.new_zeros(self._stored, *rows.shape[1:]).index_copy(0, self._used, rows)
        shortest = int(self.lengths.min(initial=self.steps))
        return torch.nested.nested_tensor_from_jagged(
            rows, self._x.offsets(), self._x.lengths(), min_seqlen=shortest, max_seqlen=self.steps
        )


def _checked_lengths(lengths: Any) -> Array:
    try:
        if "bool" not in str(getattr(lengths, "dtype", "")):  # A mask is no lengths.
            return on_host(lengths)
    except Error:
        pass
    raise Error(f"`lengths` must be one integer for each sequence, not {reprlib.repr(lengths)}")


def _extents(x: Any) -> tuple[Array, Array]:
    """The first row and the length of each sequence of a jagged tensor."""
    if getattr(x, "layout", None) != torch.jagged or x._ragged_idx != 1:
        raise Error("a nested tensor must have the layout torch.jagged, and be ragged on axis 1")
    offsets = on_host(x.offsets())
    return offsets[:-1], np.diff(offsets) if x.lengths() is None else on_host(x.lengths())


def _used_rows(x: Any, starts: Array, lengths: Array) -> Tensor | None:
    """The positions of the rows of a jagged tensor that has gaps."""
    packed = np.cumsum(lengths) - lengths
    if lengths.sum() == len(x._values) and np.array_equal(starts, packed):
        return None
    rows = np.arange(lengths.sum()) + np.repeat(starts - packed, lengths)
    return torch.from_numpy(rows).to(x.device)


_downloads = WeakIdKeyDictionary()


def on_host(values: Any) -> Array:
    """Reading a tensor on a GPU waits for the device, so it is read once while it is unchanged."""
    if not isinstance(values, Tensor) or values.is_cpu or values.is_inference():
        return integers(values)
    version, array = _downloads.get(values, (None, None))
    if version != values._version:
        array = integers(values)
        _downloads[values] = values._version, array
    result: Array = array
    return result


def _same(a: Tensor | None, b: Tensor | None) -> bool:
    return a is b or (a is not None and b is not None and torch.equal(a, b))


def _permuted(state: Tensor, dim: int, order: Tensor | None) -> Tensor:
    return state if order is None else state.index_select(dim, order)
