"""A scenario is a function that builds a Fluid program and returns its results:

@scenario()
def pooling(s):
    return layers.sequence_pool(s.floats([3], LENGTHS), "max")
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable, List, Sequence, Union

import numpy as np
from paddle import fluid
from paddle.fluid.framework import Variable

from tensors import Tensor

# A number of rows, or the lengths of each LoD level.
Rows = Union[int, List[List[int]]]
Results = Union[Variable, Sequence[Variable]]

LENGTHS = [[3, 1, 4, 2]]
WITH_EMPTY = [[0, 3, 0, 1, 4, 0]]
NESTED = [[2, 1, 3], [2, 3, 1, 4, 1, 2]]


class Inputs:
    """Declares the inputs of a program, and draws their values."""

    def __init__(self) -> None:
        self.random = np.random.RandomState(0)
        self.draws: dict[str, Callable[[], Tensor]] = {}

    def floats(
        self, width: list[int], rows: Rows = 4, low: float = -1, high: float = 1
    ) -> Variable:
        """An input whose gradient is checked. `width` is the shape of a row."""
        variable = self._declare(
            width, rows, "float32", lambda n: self.random.uniform(low, high, n)
        )
        variable.stop_gradient = False
        return variable

    def targets(self, width: list[int], rows: Rows = 4) -> Variable:
        """Values in [0, 1), with no gradient."""
        return self._declare(width, rows, "float32", lambda n: self.random.uniform(0, 1, n))

    def ids(
        self, limit: int, rows: Rows = 4, width: Sequence[int] = (1,), dtype: str = "int64"
    ) -> Variable:
        return self._declare(width, rows, dtype, lambda n: self.random.randint(0, limit, n))

    def given(self, values: list, lengths: Rows = 0, dtype: str = "int64") -> Variable:
        array = np.array(values)
        return self._declare(array.shape[1:], lengths or len(array), dtype, lambda _: array)

    def draw(self) -> dict[str, Tensor]:
        return {name: draw() for name, draw in self.draws.items()}

    def _declare(self, width: Sequence[int], rows: Rows, dtype: str, values: Callable) -> Variable:
        name = f"x{len(self.draws)}"
        lod = [] if isinstance(rows, int) else [np.cumsum([0, *level]).tolist() for level in rows]
        shape = [lod[-1][-1] if lod else rows, *width]
        self.draws[name] = lambda: Tensor(values(shape).astype(dtype), lod)
        return fluid.data(name, [-1, *width], dtype, lod_level=len(lod))


@dataclass
class Scenario:
    build: Callable[[Inputs], Results]
    # "serialized": Fluid's gradient operators are saved, and Fluid's results from them expected.
    # "corrected": they are saved, but Fluid runs them wrongly, so finite differences are expected.
    # "differences": they cannot say enough, so only lodflow's own backward pass is checked.
    # "none".
    gradients: str = "serialized"
    # Makes the optimizer of a program that trains for a few steps on its first result.
    optimizer: Callable[[], fluid.optimizer.Optimizer] | None = None
    # Whether to try save_inference_model.
    inference: bool = True
    # Relative to the largest value of a tensor.
    tolerance: float = 1e-4


SCENARIOS: dict[str, Scenario] = {}


def add(name: str, build: Callable[[Inputs], Results], **options: object) -> None:
    assert name not in SCENARIOS, name
    SCENARIOS[name] = Scenario(build, **options)


def scenario(**options: object) -> Callable:
    def register(build: Callable) -> Callable:
        add(build.__name__, build, **options)
        return build

    return register


def parameter(*shape: int, trainable: bool = True) -> Variable:
    return fluid.layers.create_parameter(
        shape, "float32", attr=fluid.ParamAttr(trainable=trainable)
    )


def operator(kind: str, inputs: dict, outputs: dict[str, str], **attrs: object) -> list[Variable]:
    """Appends an operator that `layers` cannot spell. `outputs` gives each slot's type."""
    helper = fluid.layer_helper.LayerHelper(kind)
    made = {slot: helper.create_variable_for_type_inference(t) for slot, t in outputs.items()}
    helper.append_op(type=kind, inputs=inputs, outputs=made, attrs=attrs)
    return list(made.values())
