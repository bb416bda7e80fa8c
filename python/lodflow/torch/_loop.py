"""A scan as a plain Python loop. It is the specification of `scan`, and its fallback.

The step always gets a row for every sequence, in the caller's order. A sequence that has ended
repeats its last input, and the results for it are dropped. Its padding would not do, since even a
dropped result can put NaN into the gradients.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from lodflow._core import Error
from lodflow.torch._sequences import sequences_of
from lodflow.torch._tracing.trees import Structure, flatten, leaves_of, paths, unflatten


def by_sequence(flags: Tensor, like: Tensor) -> Tensor:
    """The flags, with further axes so that they stretch over the rows of `like`."""
    return flags.reshape(*flags.shape, *[1] * (like.dim() - flags.dim()))


def _nearest(steps: int, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """For each step and sequence, a step and a sequence that are no padding."""
    sequences = torch.arange(lengths.shape[0], device=lengths.device)
    sequences = torch.where(lengths > 0, sequences, lengths.argmax())
    last = (lengths[sequences] - 1).clamp(min=0)
    return torch.arange(steps, device=lengths.device)[:, None].minimum(last), sequences


def without_padding(x: Tensor, lengths: Any) -> Tensor:
    """A time-major tensor whose padding has been overwritten by other rows."""
    return x[_nearest(x.shape[0], torch.as_tensor(lengths, device=x.device).long())]


class Steps:
    """Inputs of any form as time-major tensors, and back."""

    def __init__(self, inputs: Sequence[Any], lengths: Any) -> None:
        self.running: Tensor | None = None  # For each step and sequence, unless all are.
        self._batch = None
        first = inputs[0]
        if isinstance(first, PackedSequence) or first.is_nested:
            self._batch = sequences_of(first, lengths)
            self.inputs = self._unpacked([self._batch.rows(x) for x in inputs], first)
        elif lengths is None or first.shape[1] == 0:
            self.inputs = list(inputs)
        else:
            lengths = torch.as_tensor(lengths, device=first.device)
            self.running = torch.arange(first.shape[0], device=first.device)[:, None] < lengths
            self.inputs = [without_padding(x, lengths) for x in inputs]

    def _unpacked(self, rows: list[Tensor], first: Any) -> list[Tensor]:
        batch, device = self._batch, rows[0].device
        assert batch is not None
        lengths = torch.as_tensor(batch.lengths, device=device)
        steps = torch.arange(batch.steps, device=device)[:, None]
        if isinstance(first, PackedSequence):
            starts = (first.batch_sizes.cumsum(0) - first.batch_sizes).to(device)
            positions = starts[:, None] + torch.arange(batch.count, device=device)
        else:
            positions = steps + lengths.cumsum(0) - lengths
        positions, lengths = batch.unsorted(positions, 1), batch.unsorted(lengths)
        self.running = steps < lengths
        self._order = positions[self.running].argsort()
        if batch.steps == 0:
            return [x.reshape(0, batch.count, *x.shape[1:]) for x in rows]
        return [x[positions[_nearest(batch.steps, lengths)]] for x in rows]

    def wrap(self, outputs: Tensor) -> Any:
        if self.running is None:
            return outputs
        if outputs.shape[:2] != self.running.shape:
            raise Error(
                _NO_ROWS.format("an output", list(outputs.shape[1:]), self.running.shape[1])
            )
        if self._batch is None:
            return outputs.where(by_sequence(self.running, outputs), outputs.new_zeros(()))
        return self._batch.wrap(outputs[self.running][self._order])


_NO_ROWS = "{} has the shape {}, but needs a row for each of the {} sequences, whose lengths differ"


def python_loop(
    step: Callable[..., Any], state: Any, inputs: Any, lengths: Any, static: Any, reverse: bool
) -> tuple[Any, Any]:
    leaves: list[Any] = []
    structure = flatten(inputs, leaves)
    steps = Steps(leaves, lengths)
    rest = () if static is None else (static,)
    count = steps.inputs[0].shape[0]
    if count == 0:
        # Only a call of the step can tell what its outputs are like.
        rows = [x.new_zeros(x.shape[1:]) for x in steps.inputs]
        output = _pair(step(state, unflatten(structure, rows), *rest))[1]
        return state, _stacked(output, [leaves_of(output)], lambda y: steps.wrap(y[:0]))

    columns = [x.unbind() for x in steps.inputs]
    outputs: list[Any] = [None] * count
    for t in reversed(range(count)) if reverse else range(count):
        rows = [column[t] for column in columns]
        # The step may change a list or a dict that it has been given, or has returned before.
        old = None if steps.running is None else _by_path(state)[1]
        state, output = _pair(step(state, unflatten(structure, rows), *rest))
        outputs[t] = leaves_of(output)
        state = state if steps.running is None else _chosen(steps.running[t], state, old)
    return state, _stacked(output, outputs, steps.wrap)


def _pair(result: Any) -> tuple[Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(
            f"a step must return the pair (state, output), not a {type(result).__name__}"
        )
    return result[0], result[1]


def _by_path(tree: Any) -> tuple[Structure, dict[Any, Any]]:
    leaves: list[Any] = []
    structure = flatten(tree, leaves)
    return structure, dict(zip(paths(structure), leaves, strict=True))


def _chosen(running: Tensor, new: Any, olds: Any) -> Any:
    """The new state of the sequences that are running, and the old one of the others."""
    structure, news = _by_path(new)
    if news.keys() != olds.keys():
        raise Error("where lengths differ, a step must return a state with the parts of the first")
    for x in news.values():
        shape = list(getattr(x, "shape", []))
        if shape[:1] != [running.shape[0]]:
            raise Error(_NO_ROWS.format("a state", shape, running.shape[0]))
    kept = [torch.where(by_sequence(running, x), x, olds[path]) for path, x in news.items()]
    return unflatten(structure, kept)


def _stacked(like: Any, outputs: list[list[Any]], wrap: Callable[[Tensor], Any]) -> Any:
    """`outputs` has the leaves of each step's output, and `like` is one of those outputs."""
    structure, parts = flatten(like, []), list(zip(*outputs, strict=True))
    if not all(isinstance(part[0], Tensor) for part in parts):
        raise TypeError(
            "a step's output must be a tensor or None, or a tuple, list or dict of those"
        )
    return unflatten(structure, [wrap(torch.stack(part)) for part in parts])
