"""A scenario makes a Paddle 2 model, which is a layer or a function, and names its inputs:

add("lstm", lambda: nn.LSTM(3, 4), floats("batch", "steps", 3))
function("pooling", lambda x: x.max(axis=1), floats("batch", "steps", 3))
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable

import numpy as np

# The sizes of the named axes, in each batch.
SIZES = [{"batch": 3, "steps": 5}, {"batch": 1, "steps": 2}, {"batch": 2, "steps": 4}]


@dataclass
class Input:
    shape: tuple[int | str, ...]
    dtype: str
    values: Callable[[np.random.RandomState, list[int], dict[str, int]], np.ndarray]

    def declared(self) -> list[int]:
        return [-1 if isinstance(size, str) else size for size in self.shape]

    def draw(self, random: np.random.RandomState, sizes: dict[str, int]) -> np.ndarray:
        shape = [sizes.get(size, size) for size in self.shape]
        return np.array(self.values(random, shape, sizes), self.dtype)


def floats(*shape: int | str, dtype: str = "float32") -> Input:
    return Input(shape, dtype, lambda random, shape, _: random.uniform(-2, 2, shape))


def ids(limit: int, *shape: int | str, dtype: str = "int64", low: int = 0) -> Input:
    return Input(shape, dtype, lambda random, shape, _: random.randint(low, limit, shape))


def lengths(dtype: str = "int64", low: int = 1, spare: int = 0) -> Input:
    """One for each of a batch. `spare` steps are padding in all of its sequences."""
    return Input(
        ("batch",),
        dtype,
        lambda random, shape, sizes: random.randint(low, sizes["steps"] + 1 - spare, shape),
    )


def given(values: object, dtype: str = "int64") -> Input:
    return Input(np.shape(values), dtype, lambda *_: np.array(values))


@dataclass
class Scenario:
    make: Callable[[], Callable]
    inputs: tuple[Input, ...]
    # "jit" is paddle.jit.save, and "static" is save_inference_model.
    exporters: tuple[str, ...] = ("jit", "static")
    # Part of the message, if lodflow must refuse the model.
    refusal: str = ""


SCENARIOS: dict[str, Scenario] = {}


def add(name: str, make: Callable[[], Callable], *inputs: Input, **options: object) -> None:
    assert name not in SCENARIOS, name
    SCENARIOS[name] = Scenario(make, inputs, **options)


def function(name: str, model: Callable, *inputs: Input, **options: object) -> None:
    """Adds a model with no parameters, for which both exporters write the same operators."""
    add(name, lambda: model, *inputs, **{"exporters": ("static",), **options})
