"""The layers that all architectures share. Their parameters have the names of transformers."""

from collections.abc import Callable

import numpy as np

from lodflow import layers, ops
from lodflow._program import Var, parameter
from lodflow.encoders._files import Settings
from lodflow.encoders._weights import Parameter

_ACTIVATIONS: dict[str, Callable[[Var], Var]] = {
    "gelu": ops.gelu,
    "gelu_new": lambda x: ops.gelu(x, approximate=True),
    "gelu_pytorch_tanh": lambda x: ops.gelu(x, approximate=True),
    "relu": ops.relu,
    "silu": lambda x: x * ops.sigmoid(x),
    "swish": lambda x: x * ops.sigmoid(x),
}


class Network:
    """Adds layers to the current program, and notes their parameters."""

    def __init__(self, config: Settings) -> None:
        self.config = config
        self.parameters: dict[str, Parameter] = {}
        self.in_head = False
        self.dropout_rate: float | None = None  # If set, it overrules all of the settings.

    def parameter(self, name: str, *shape: int, transposed: bool = False) -> Var:
        self.parameters[name] = Parameter(shape, transposed, self.in_head)
        return parameter(name, shape[::-1] if transposed else shape, 0)

    def embedding(self, name: str, ids: Var, count: int, width: int) -> Var:
        return ops.lookup_table(self.parameter(f"{name}.weight", count, width), ids)

    def linear(self, name: str, x: Var, width: int, bias: bool = True) -> Var:
        y = x @ self.parameter(f"{name}.weight", width, x.shape[1], transposed=True)
        return y + self.parameter(f"{name}.bias", width) if bias else y

    def norm(self, name: str, x: Var, epsilon: float, bias: bool = True) -> Var:
        gain = self.parameter(f"{name}.weight", x.shape[1])
        offset = self.parameter(f"{name}.bias", x.shape[1]) if bias else None
        return ops.layer_norm(x, gain, offset, epsilon=epsilon)

    def activate(self, x: Var, setting: str) -> Var:
        return _ACTIVATIONS[self.config.choice(setting, _ACTIVATIONS, "gelu")](x)

    def rate(self, setting: str, default: float) -> float:
        return self.config.get(setting, default) if self.dropout_rate is None else self.dropout_rate

    def dropout(self, x: Var, setting: str, default: float) -> Var:
        rate = self.rate(setting, default)
        return layers.dropout(x, rate) if rate else x


class Rotation:
    """Rotary position embeddings, which turn column i of a head with column i + width / 2."""

    def __init__(self, positions: Var, head_width: int, base: float) -> None:
        exponents = np.arange(0, head_width, 2, dtype=np.float32) / np.float32(head_width)
        speeds = (1 / (np.float64(base) ** exponents).astype(np.float32))[None]
        angles = positions.astype("float32") * speeds
        self._cos, self._sin = ops.cos(angles), ops.sin(angles)

    def __call__(self, x: Var) -> Var:
        return ops.rotary_embedding(x, self._cos, self._sin)


def bucketed_bias(table: Var) -> Var:
    """A position bias from 32 buckets, as in T5: 16 for each direction, of which 8 are exact."""
    distances = np.arange(-128, 129)
    apart = np.abs(distances)
    logarithmic = np.minimum(2 + np.floor(np.log2(np.maximum(apart, 1) ** 2)), 15)
    buckets = np.where(apart < 8, apart, logarithmic) + 16 * (distances > 0)
    bias: Var = table.T @ (np.arange(32)[:, None] == buckets).astype(np.float32)
    return bias
