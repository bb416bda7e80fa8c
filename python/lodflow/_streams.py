"""Live streams: a model that takes its sequences a chunk at a time."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, ValuesView
from typing import Any, NoReturn

import numpy as np

from lodflow import _arrays, _core
from lodflow._core import Error
from lodflow._tensor import LoDTensor, conform, wrap

Key = str | int


class Streams:
    """The open streams of a model, by key. `Model.streams` makes one.

    A key is a string, or an integer, which stands for its digits. A call that fails changes no
    stream. Calls release the GIL, and those of different threads run side by side.
    """

    def __init__(self, streams: _core.Streams, name: Callable[[object], str], place: str) -> None:
        self._streams = streams
        self._name = name
        self._place = place
        self._inputs = streams.inputs
        self._fetches = streams.fetches

    @property
    def inputs(self) -> list[str]:
        return [var.name for var in self._inputs]

    @property
    def outputs(self) -> list[str]:
        return list(self._fetches)

    def __call__(
        self, keys: Iterable[Key], feeds: Mapping[Any, object] | None = None, /, **more: object
    ) -> dict[str, LoDTensor]:
        """Gives each stream its next chunk. A new key opens a stream.

        An input is a list with a chunk for each key, and a result has a sequence for each.
        """
        if feeds is not None or self._place != "cpu":
            more = self._ready(feeds, more)
        results = self._streams.call(self, keys, more, False)
        return {name: wrap(results[k]) for k, name in enumerate(self._fetches)}

    def close(
        self, keys: Iterable[Key], feeds: Mapping[Any, object] | None = None, /, **more: object
    ) -> dict[str, LoDTensor]:
        """Ends streams, after any last chunks, and gives the rows that look-ahead has held back."""
        results = self._streams.call(self, keys, self._ready(feeds, more), True)
        return dict(zip(self._fetches, map(wrap, results), strict=True))

    def reset(self, keys: Iterable[Key]) -> None:
        """Takes open streams back to their start. Rows that they held back are dropped."""
        self._streams.reset(self._texts(keys))

    def save(self, key: Key) -> bytes:
        """A stream's state, which `restore` takes in any process that streams the same model."""
        return self._streams.save(_text(key))

    def restore(self, key: Key, saved: bytes) -> None:
        """Opens a stream with a saved state, or replaces the state that it has."""
        if not isinstance(saved, bytes | bytearray | memoryview):
            raise TypeError(f"expected the bytes that save gave, not a {type(saved).__name__}")
        self._streams.restore(_text(key), bytes(saved))

    def explain(self) -> str:
        """What a stream keeps, and for an ONNX model how the calls so far were batched."""
        return self._streams.explain()

    def __len__(self) -> int:
        return self._streams.size()

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[str]:
        """The keys of the open streams, sorted."""
        return iter(self._streams.keys())

    def __contains__(self, key: Key) -> bool:
        return self._streams.contains(_text(key))

    def __repr__(self) -> str:
        return f"Streams(inputs={self.inputs}, outputs={self.outputs}, open={len(self)})"

    def __reduce__(self) -> NoReturn:
        raise TypeError("Streams cannot be copied or pickled; use save and restore for each key")

    @staticmethod
    def _texts(keys: Iterable[Key]) -> list[str]:
        if isinstance(keys, str | bytes | set | frozenset) or not hasattr(keys, "__iter__"):
            raise TypeError(f"expected a list of keys, not {keys!r}")
        return list(map(_text, keys))

    def _ready(
        self, feeds: Mapping[Any, object] | None, more: dict[str, object]
    ) -> dict[str, object]:
        if feeds is not None:
            if not hasattr(feeds, "keys"):
                inputs, given = ", ".join(self.inputs), type(feeds).__name__
                raise TypeError(
                    f"give the inputs ({inputs}) by name or in a dict, not as a {given}"
                )
            more = {self._name(key): value for key, value in feeds.items()} | more
        _arrays.wait_for_torch(self._place)
        return more

    def _conform(self, value: Any, position: int) -> _core.Tensor:
        var = self._inputs[position]
        value = list(value) if isinstance(value, ValuesView) else value
        try:
            if all(other.lod_level == 0 for other in self._inputs):
                return _for_dense_model(value, var, self._place)
            if var.lod_level > 0 and _is_list_of_rows(value, var):
                value = np.stack(value)
            if var.lod_level > 0 and _is_stack_of_chunks(value, var):
                value = list(value)
            return conform(value, var, self._place)
        except Error as error:
            raise Error(f"input '{var.name}': {error}") from None


def _text(key: Key) -> str:
    if isinstance(key, str):
        key.encode()  # A lone surrogate has no UTF-8.
        return key
    if not hasattr(key, "__index__"):
        raise TypeError(f"a key is a string or an integer, not a {type(key).__name__}")
    return str(operator.index(key))


def _is_list_of_rows(value: Any, var: _core.VarDesc) -> bool:
    if not isinstance(value, list) or not value or var.shape[1:] in ([], [1]):
        return False
    return all(isinstance(x, np.ndarray) and list(x.shape) == var.shape[1:] for x in value)


def _is_stack_of_chunks(value: Any, var: _core.VarDesc) -> bool:
    """Whether an array has an axis for the keys and one for time, and not a row for each key."""
    if isinstance(value, LoDTensor) or getattr(value, "is_nested", False):
        return False
    row = var.shape[1:-1] if var.shape[1:] == [1] else var.shape[1:]
    return bool(getattr(value, "ndim", 0) >= len(row) + 2)


def _for_dense_model(value: Any, var: _core.VarDesc, place: str) -> _core.Tensor:
    """The chunks keep their own axes, since those say how they are cut into calls."""
    if isinstance(value, LoDTensor):
        tensor = value._tensor
        if tensor.dtype != var.dtype:
            tensor = tensor.with_rows(_arrays.from_array(value.numpy(), var.dtype))
    elif _arrays.is_torch(value):
        tensor = _arrays.from_torch(value, var.dtype)
    elif not _arrays.is_list(value):
        tensor = _arrays.from_array(value, var.dtype)
    elif len(value) > 0 and not _arrays.is_list(value[0]) and np.ndim(value[0]) == 0:
        tensor = _arrays.from_lists(value, 0, var.dtype)
    else:
        shapes = {tuple(chunk.shape) for chunk in value if getattr(chunk, "ndim", 0) > 1}
        if len({shape[1:] for shape in shapes}) > 1:
            raise Error(
                f"its chunks have the shapes {sorted(shapes)}, but may differ only in their first "
                "size. If time comes next, leave out the batch axis, as x[0] does; or else give "
                "each length a call of its own"
            )
        tensor = _arrays.from_lists(value, 1, var.dtype)
    return tensor if tensor.place in ("cpu", place) else wrap(tensor).to("cpu")._tensor
