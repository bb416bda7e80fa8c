"""Training: the optimizer's steps, epochs and checkpoints."""

import math
import numbers
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import islice
from numbers import Integral
from typing import Any, cast

import numpy as np

from lodflow import _core
from lodflow._batches import for_epoch
from lodflow._core import Error
from lodflow._explain import with_lines
from lodflow._model import Feeds, Model, Name, Path
from lodflow._tensor import LoDTensor

_POSITION_HEADER = b"lodflow.Trainer 1\n"


@dataclass(frozen=True)
class ParameterGroup:
    """Settings of their own for some parameters. Each comes from the first group that has it.

    Args:
        parameters: Names, prefixes such as "encoder.layer.0", or patterns such as "*.bias".
        learning_rate_factor: Their rate is this times the trainer's, and so follows its schedule.
    """

    parameters: Name | Sequence[Name]
    _: KW_ONLY
    learning_rate_factor: float | None = None
    weight_decay: float | None = None


class Trainer:
    """Minimizes the sum of `loss`, in train mode, over every trainable parameter that it needs.

    Args:
        optimizer: "adam", "adamw", "sgd", "momentum", "adagrad", or "lazy_adam", which leaves
            alone the rows of an embedding that a batch does not use.
        clip_norm: If all gradients, taken as one vector, are longer, they are scaled down to this.
        frozen: Parameters to leave as they are, named as in a ParameterGroup.
        weight_decay: As in PyTorch, "adamw" shrinks the parameters by it, and its default is 0.01.
            The others add that share of a parameter to its gradient, and their default is 0.
        betas, epsilon: Those of Adam. The defaults are (0.9, 0.999) and 1e-8.
        groups: Other rates and decays for some parameters.
        assume_separable: Lets gradient accumulation take a loss in which examples may depend on
            each other. An example then sees only those of its own micro-batch.
        fetches: Further values that each step leaves in `results`.
        gradient_norm: Whether each step sets the attribute of that name.

    Attributes:
        steps, epochs: How many have been completed.
        results: The `fetches` of the last step.
        gradient_norm: The length of all its gradients as one vector, before clipping.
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
        weight_decay: float | None = None,
        betas: tuple[float, float] | None = None,
        epsilon: float | None = None,
        groups: ParameterGroup | Sequence[ParameterGroup] = (),
        assume_separable: bool = False,
        fetches: Name | Sequence[Name] = (),
        gradient_norm: bool = False,
    ) -> None:
        if not isinstance(model, Model):
            raise TypeError(f"a Trainer takes a lodflow.Model, not a {type(model).__name__}")
        if not isinstance(optimizer, str):
            hint = f"write learning_rate={optimizer}"
            hint = hint if isinstance(optimizer, numbers.Real) else 'it takes a name such as "adam"'
            raise TypeError(f"the third argument is the optimizer, not {optimizer!r}; {hint}")
        self._model = model
        self._loss = model._variables.name(loss)
        self._optimizer = optimizer
        self._clip_norm = _number("clip_norm", 0 if clip_norm is None else clip_norm)
        self._frozen = model._variables.names(frozen)
        beta1, beta2 = (None, None) if betas is None else betas
        self._settings = (
            _setting("weight_decay", weight_decay),
            _setting("a beta", beta1),
            _setting("a beta", beta2),
            _setting("epsilon", epsilon),
        )
        groups = [groups] if isinstance(groups, ParameterGroup) else groups
        self._groups = [_resolved(group, model) for group in groups]
        self._assume_separable = bool(assume_separable)
        self._fetches = model._variables.names(fetches) + [_core.gradient_norm] * gradient_norm
        self._start(learning_rate, steps=0)
        self.epochs = 0
        self.results: Mapping[str, LoDTensor] = {}
        self.gradient_norm: float | None = None

    def _start(self, learning_rate: float, steps: int) -> None:
        rate = _number("learning_rate", learning_rate)
        groups = [_core.ParameterGroup(*group) for group in self._groups]
        decay, beta1, beta2, epsilon = self._settings
        optimizer = _core.Optimizer(
            self._optimizer,
            rate,
            self._clip_norm,
            self._frozen,
            decay,
            beta1,
            beta2,
            epsilon,
            groups,
            self._assume_separable,
        )
        fetches = [self._loss, *self._fetches]
        self._minimize = self._model._model.minimize(self._loss, optimizer, fetches)
        # The binding counts, since Ctrl-C can come between any two lines of Python.
        self._steps = _core.Counter()
        self._step = self._model._bound(self._minimize, self._steps)
        self.steps = steps

    def __getstate__(self) -> tuple[dict[str, Any], float, int]:
        made = ("_minimize", "_step", "_steps")
        attributes = {name: value for name, value in vars(self).items() if name not in made}
        return attributes, self.learning_rate, self.steps

    def __setstate__(self, state: tuple[dict[str, Any], float, int]) -> None:
        attributes, learning_rate, steps = state
        vars(self).update(attributes)
        self._start(learning_rate, steps)

    @property
    def steps(self) -> int:
        return self._steps.value

    @steps.setter
    def steps(self, count: int) -> None:
        self._steps.value = count

    @property
    def learning_rate(self) -> float:
        """It can be set between any two steps."""
        return self._minimize.learning_rate()

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        self._minimize.set_learning_rate(_number("learning_rate", rate))

    def step(self, feeds: Feeds | Sequence[Feeds] | None = None, /, **more: object) -> float:
        """Learns from one batch, and returns its loss.

        A list of batches gives the step of one batch with all their examples, in less memory. A
        step that fails changes nothing. After Ctrl-C, `steps` tells whether it was taken.
        """
        if isinstance(feeds, list | tuple) and (
            not feeds or any(hasattr(x, "keys") for x in feeds)
        ):
            try:
                results = self._step._accumulate(feeds, more, self._steps)
            except Error as error:
                raise Error(with_lines(str(error), self._model._lines)) from None
        else:
            results = self._step(cast(Feeds | None, feeds), **more)
        if self._fetches:
            kept = {name: results[name] for name in self._fetches}
            if (norm := kept.pop(_core.gradient_norm, None)) is not None:
                self.gradient_norm = norm.numpy().item()
            self.results = kept
        return float(results[self._loss].numpy().sum(dtype=np.float64))

    def epoch(
        self, batches: Iterable[Feeds], progress: bool | None = None, *, accumulate: int = 1
    ) -> float:
        """Takes a step for each batch, or for each `accumulate` of them, and returns the mean loss.

        The examples of a list from `lodflow.batches` are shuffled, unless that was told their
        order. By default it shows a progress bar if standard error is a terminal. Only rank 0 does.
        """
        from tqdm.auto import tqdm

        if isinstance(batches, Mapping):
            raise TypeError("an epoch takes many batches; cut the data with lodflow.batches")
        if not isinstance(accumulate, Integral) or accumulate < 1:
            raise Error(f"accumulate is {accumulate}; it must be an integer of at least 1")
        batches = for_epoch(batches, self.epochs)
        hidden = None if progress is None else not progress
        if self._model.rank > 0:
            hidden = True
        total, count = 0.0, 0
        with tqdm(batches, f"epoch {self.epochs + 1}", leave=False, disable=hidden) as bar:
            left = iter(bar)
            for count, batch in enumerate(left, 1):
                total += self.step(
                    [batch, *islice(left, accumulate - 1)] if accumulate > 1 else batch
                )
                if not math.isfinite(total):
                    where = f"batch {(count - 1) * accumulate + 1} of epoch {self.epochs + 1}"
                    raise Error(f"the loss of {where} is {total}, and its step has been taken")
                bar.set_postfix_str(f"loss {total / count:.4g}", refresh=False)
        if count == 0:
            raise Error("the epoch has no batches; an iterator can be used only once")
        self.epochs += 1
        return total / count

    def save_checkpoint(self, file: Path) -> None:
        """Replaces `file`, in one step, by all that `load_checkpoint` needs."""
        import json

        position = {
            "steps": self.steps,
            "epochs": self.epochs,
            "learning_rate": self.learning_rate,
            "optimizer": self._optimizer,
        }
        if self._model._labels:
            position["labels"] = self._model._labels
        text = _POSITION_HEADER.decode() + json.dumps(position)
        self._model._model.save_checkpoint(os.path.expanduser(file), text)

    def load_checkpoint(self, file: Path) -> None:
        """Restores the parameters, the optimizer, the random state, the rate and the counts.

        The same batches then give the same bits as if training had not stopped. A checkpoint of
        another optimizer is refused. One that no Trainer wrote leaves the rate and the counts.
        """
        import json

        position: dict[str, Any] = {}

        def check(stored: bytes, optimizers: list[str]) -> None:
            if stored.startswith(_POSITION_HEADER):
                position.update(json.loads(stored.removeprefix(_POSITION_HEADER)))
            labels = self._model._labels
            if labels and position.get("labels", labels) != labels:
                raise Error(f"{file} has the labels {position['labels']}, and not {labels}")
            if "optimizer" in position:
                optimizers = [position["optimizer"]]
            elif position.get("steps") and not optimizers:
                optimizers = ["sgd"]  # No other takes steps without keeping something.
            if optimizers and self._optimizer not in optimizers:
                theirs = " and ".join(optimizers)
                raise Error(f"{file} is a checkpoint of {theirs}, not of {self._optimizer}")

        self._model._model.load_checkpoint(os.path.expanduser(file), check)
        if position:
            self.steps, self.epochs = position["steps"], position["epochs"]
            self.learning_rate = position["learning_rate"]


def _number(name: str, value: Any) -> float:
    if not hasattr(value, "__float__"):
        raise TypeError(f"{name} is a number, not {value!r}")
    return float(value)


def _setting(name: str, value: Any) -> float | None:
    return None if value is None else _number(name, value)


def _resolved(group: ParameterGroup, model: Model) -> tuple[list[str], float | None, float | None]:
    if not isinstance(group, ParameterGroup):
        raise TypeError(f"a group is a lodflow.ParameterGroup, not a {type(group).__name__}")
    return (
        model._variables.names(group.parameters),
        _setting("learning_rate_factor", group.learning_rate_factor),
        _setting("weight_decay", group.weight_decay),
    )
