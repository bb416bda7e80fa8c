"""Examples, cut into batches: in their own order for inference, and shuffled for training."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np

from lodflow._core import Error

Batch = dict[str, list[Any]]


class _Unshuffled(Batch):
    """A batch whose examples training may deal out anew, together with those of its fellows."""

    lengths: list[int]
    max_tokens: int


def batches(
    data: Mapping[str, Sequence[Any]],
    max_tokens: int,
    *,
    seed: int | None = None,
    shuffle: bool | None = None,
    length: Callable[[Any], int] = len,
) -> list[Batch]:
    """Cuts examples into batches of up to `max_tokens` tokens; a longer example is alone in one.

    The list has the examples in their own order, so that a model's results line up with them.
    `Trainer.epoch` shuffles them, in another way in each epoch. They are never sorted by length,
    since there is no padding to save.

    Args:
        data: For each input, all the examples. These are paired by position.
        seed: Shuffles the list itself, and `Trainer.epoch` then keeps that order.
        shuffle: False keeps the order in training too, and True shuffles the list itself too.
        length: Counts the tokens of an example, in the first input.
    """
    if not hasattr(data, "items"):
        raise TypeError(f"data maps each input's name to its examples; it is no {_kind(data)}")
    columns = {name: _by_position(name, examples) for name, examples in data.items()}
    counts = {name: len(examples) for name, examples in columns.items()}
    if len(set(counts.values())) != 1:
        raise Error(f"each input needs equally many examples, but they have {counts}")
    if max_tokens < 1:
        raise Error(f"max_tokens is {max_tokens}, but must be positive")
    if seed is not None and shuffle is False:
        raise Error("a seed shuffles the examples, so it cannot go with shuffle=False")
    name, first = next(iter(columns.items()))
    if length is len and len(first) > 0 and not hasattr(first[0], "__len__"):
        raise Error(f"'{name}' has no sequences to measure; put an input first that has some")
    lengths = [length(first[i]) for i in range(len(first))]

    in_order = seed is None and not shuffle
    order = range(len(lengths)) if in_order else _permutation(len(lengths), seed or 0)
    cut = _cut(columns, lengths, order, max_tokens)
    return [dict(batch) if seed is not None or shuffle is False else batch for batch in cut]


def for_epoch(given: Iterable[Mapping[Any, object]], epoch: int) -> Iterable[Mapping[Any, object]]:
    """Shuffles what `batches` has left to training. Batches of any other origin are kept as given.

    The order follows from the epoch alone, so it is the same on all ranks, and after resuming.
    """
    listed = getattr(given, "iterable", given)  # A progress bar of tqdm's has its list there.
    if not isinstance(listed, list | tuple) or not listed:
        return given
    ours = [batch for batch in listed if isinstance(batch, _Unshuffled)]
    if len(ours) < len(listed):
        return given
    if not all(_holds_examples(batch, ours[0].keys()) for batch in ours):
        return [ours[i] for i in _permutation(len(ours), epoch)]
    columns = {name: list(chain.from_iterable(batch[name] for batch in ours)) for name in ours[0]}
    lengths = list(chain.from_iterable(batch.lengths for batch in ours))
    max_tokens = min(batch.max_tokens for batch in ours)
    return _cut(columns, lengths, _permutation(len(lengths), epoch), max_tokens)


def _holds_examples(batch: _Unshuffled, names: object) -> bool:
    """False once the caller has added something that belongs to the batch as a whole."""
    lists = all(type(part) is list and len(part) == len(batch.lengths) for part in batch.values())
    return lists and batch.keys() == names


def _kind(value: object) -> str:
    return type(value).__name__


def _by_position(name: str, examples: Any) -> Any:
    if isinstance(examples, str | bytes | Mapping) or not hasattr(examples, "__getitem__"):
        raise Error(f"the examples of '{name}' must be a list or an array, not a {_kind(examples)}")
    return (
        examples.to_numpy() if hasattr(examples, "iloc") else examples
    )  # pandas indexes by label.


def _permutation(count: int, seed: int) -> list[int]:
    order = list(range(count))
    # The legacy generator is the one whose stream NumPy promises not to change.
    np.random.RandomState(seed).shuffle(order)
    return order


def _cut(
    columns: Mapping[str, Any], lengths: list[int], order: Sequence[int], max_tokens: int
) -> list[_Unshuffled]:
    starts: list[int] = []
    tokens = 0
    for position, example in enumerate(order):
        if not starts or tokens + lengths[example] > max_tokens:
            starts.append(position)
            tokens = 0
        tokens += lengths[example]

    def batch_of(chosen: Sequence[int]) -> _Unshuffled:
        batch = _Unshuffled({name: [column[i] for i in chosen] for name, column in columns.items()})
        batch.lengths, batch.max_tokens = [lengths[i] for i in chosen], max_tokens
        return batch

    return [batch_of(order[begin:end]) for begin, end in pairwise([*starts, len(order)])]
