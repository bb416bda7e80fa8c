"""What the layers share."""

from lodflow import ops
from lodflow._core import Error
from lodflow._current import current
from lodflow._program import Initializer, Var, parameter


def dropout(x: Var, rate: float) -> Var:
    """In training, zeroes that share of the elements and scales up the rest. Else it is `x`."""
    return ops.dropout(x, dropout_prob=rate, dropout_implementation="upscale_in_train")


class Layer:
    """It declares a parameter for a role when it first needs that, and then shares it."""

    def __init__(self, name: str | None) -> None:
        if name is None:
            kind, counts = type(self).__name__.lower(), current()._layers
            name = f"{kind}_{counts[kind]}"
            counts[kind] += 1
        self.name = name
        self._parameters: dict[str, Var] = {}

    def _parameter(
        self, role: str, shape: list[int], dtype: str, initial: Initializer | float | None = None
    ) -> Var:
        if role not in self._parameters:
            self._parameters[role] = parameter(f"{self.name}.{role}", shape, initial, dtype)
        return self._parameters[role]

    def _project(self, role: str, x: Var, width: int) -> Var:
        self._expect_rows(x)
        return x @ self._parameter(role, [x.shape[-1], width], x.dtype)

    def _expect_rows(self, x: Var) -> None:
        current()._name_of(x)
        if "float" not in x.dtype or x.ndim < 2:
            raise Error(f"{self.name} takes floating-point rows, not {x}")
