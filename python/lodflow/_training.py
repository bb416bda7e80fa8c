"""Training: the optimizer's steps, epochs, checkpoints and batches."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from lodflow._core import Error
from lodflow._model import Feeds, Model, Name, Path, name_of, names_of

_POSITION_HEADER = b"lodflow.Trainer 1\n"


class Trainer:
    """Minimizes the sum of `loss`, in train mode, over every trainable parameter that it needs.

    Args:
        optimizer: "adam", "sgd", "momentum", "adagrad", or "lazy_adam", which leaves alone the
            rows of an embedding that a batch does not use.
        clip_norm: If all gradients, taken as one vector, are longer, they are scaled down to this.
        frozen: Parameters to leave as they are.

    Attributes:
        steps, epochs: How many have been completed.
    """

    def __init__(
        self,
        model: Model,
        loss: Name,
        optimizer: str = "adam",
        learning_rate: float = 0.001,
        *,
        clip_norm: float | None = None,
        frozen: Name | Sequence[Name] = (),
    ) -> None:
        self._model = model._model
        self._minimize = self._model.minimize(
            name_of(loss), optimizer, learning_rate, clip_norm or 0, names_of(frozen)
        )
        self._step = model._bound(self._minimize)
        self.steps = 0
        self.epochs = 0

    @property
    def learning_rate(self) -> float:
        """It can be set between any two steps."""
        return self._minimize.learning_rate()

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        self._minimize.set_learning_rate(rate)

    def step(self, feeds: Feeds | None = None, /, **more: object) -> float:
        """Learns from one batch, and returns its loss. A step that raises changes nothing."""
        (loss,) = self._step(feeds, **more).values()
        self.steps += 1
        return float(loss.numpy().sum(dtype=np.float64))

    def epoch(self, batches: Iterable[Feeds], progress: bool | None = None) -> float:
        """Takes a step for each batch, and returns the mean loss.

        By default it shows a progress bar if standard error is a terminal. Only rank 0 does.
        """
        from tqdm.auto import tqdm

        hidden = None if progress is None else not progress
        if self._model.rank > 0:
            hidden = True
        total, count = 0.0, 0
        with tqdm(batches, f"epoch {self.epochs + 1}", leave=False, disable=hidden) as bar:
            for count, batch in enumerate(bar, 1):
                total += self.step(batch)
                bar.set_postfix_str(f"loss {total / count:.4g}", refresh=False)
        if count == 0:
            raise Error("the epoch has no batches; an iterator can be used only once")
        self.epochs += 1
        return total / count

    def save_checkpoint(self, file: Path) -> None:
        """Replaces `file`, in one step, by all that `load_checkpoint` needs."""
        import json

        position = {"steps": self.steps, "epochs": self.epochs, "learning_rate": self.learning_rate}
        self._model.save_checkpoint(file, _POSITION_HEADER.decode() + json.dumps(position))

    def load_checkpoint(self, file: Path) -> None:
        """Restores the parameters, the optimizer, the random state, the rate and the counts.

        The same batches then give the same bits as if training had not stopped. A checkpoint
        that no Trainer wrote leaves the rate and the counts as they are.
        """
        import json

        stored = self._model.load_checkpoint(file)
        if stored.startswith(_POSITION_HEADER):
            position = json.loads(stored.removeprefix(_POSITION_HEADER))
            self.steps, self.epochs = position["steps"], position["epochs"]
            self.learning_rate = position["learning_rate"]


def batches(
    data: Mapping[str, Sequence[Any]],
    max_tokens: int,
    *,
    seed: int | None = None,
    length: Callable[[Any], int] = len,
) -> list[dict[str, list[Any]]]:
    """Cuts examples into batches of up to `max_tokens` tokens; a longer example is alone in one.

    `data` has a list of all examples for each input. `length` counts the tokens of an example, in
    the first of those. With a `seed` the examples are shuffled. They are never sorted by length,
    since there is no padding to save.
    """
    counts = {name: len(examples) for name, examples in data.items()}
    if len(set(counts.values())) != 1:
        raise Error(f"each input needs equally many examples, but they have {counts}")
    if max_tokens < 1:
        raise Error(f"max_tokens is {max_tokens}, but must be positive")
    lengths = [length(example) for example in next(iter(data.values()))]
    order = list(range(len(lengths)))
    if seed is not None:
        # The legacy generator is the one whose stream NumPy promises not to change.
        np.random.RandomState(seed).shuffle(order)

    starts: list[int] = []
    tokens = 0
    for position, example in enumerate(order):
        if not starts or tokens + lengths[example] > max_tokens:
            starts.append(position)
            tokens = 0
        tokens += lengths[example]
    return [
        {name: [examples[i] for i in order[begin:end]] for name, examples in data.items()}
        for begin, end in pairwise([*starts, len(order)])
    ]
