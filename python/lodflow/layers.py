"""The usual layers of sequence models.

A layer declares its parameters when it is first called, from the width of its input, and shares
them between its calls. They are named after the layer, as in "linear_0.weight".
"""

import math

from lodflow import ops
from lodflow._core import Error
from lodflow._current import current
from lodflow._program import Initializer, Var, gaussian, parameter, uniform

__all__ = ["CRF", "GRU", "LSTM", "Attention", "Embedding", "Linear", "dropout"]


def dropout(x: Var, rate: float) -> Var:
    """In training, zeroes that share of the elements and scales up the rest. Else it is `x`."""
    return ops.dropout(x, dropout_prob=rate, dropout_implementation="upscale_in_train")


class _Layer:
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
        current()._name_of(x)
        if "float" not in x.dtype or len(x.shape) < 2:
            raise Error(f"{self.name} takes floating-point rows, not {x}")
        return x @ self._parameter(role, [x.shape[-1], width], x.dtype)


class Embedding(_Layer):
    """Replaces each id below `count` by a row of the parameter `weight`."""

    def __init__(self, count: int, width: int, name: str | None = None) -> None:
        super().__init__(name)
        self._shape = [count, width]

    def __call__(self, ids: Var) -> Var:
        table = self._parameter("weight", self._shape, "float32", gaussian(self._shape[1] ** -0.5))
        column = len(ids.shape) > 1 and ids.shape[-1] == 1
        return ops.lookup_table(table, ids) if column else ops.lookup_table_v2(table, ids)


class Linear(_Layer):
    """x @ weight + bias."""

    def __init__(self, width: int, bias: bool = True, name: str | None = None) -> None:
        super().__init__(name)
        self._width = width
        self._bias = bias

    def __call__(self, x: Var) -> Var:
        y = self._project("weight", x, self._width)
        return y + self._parameter("bias", [self._width], x.dtype) if self._bias else y


class _Recurrent(_Layer):
    _GATES: int

    def __init__(
        self,
        width: int,
        *,
        reverse: bool = False,
        bidirectional: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        self._width = width
        self._reversals = [False, True] if bidirectional else [reverse]

    def _operands(self, x: Var, reverse: bool) -> tuple[Var, Var, Var]:
        """The projected input, the recurrent weight and the bias."""
        prefix, gates = "reverse_" if reverse else "", self._GATES * self._width
        initial = uniform(1 / math.sqrt(self._width))
        return (
            self._project(prefix + "input_weight", x, gates),
            self._parameter(prefix + "weight", [self._width, gates], x.dtype, initial),
            self._parameter(prefix + "bias", [1, gates], x.dtype, 0),
        )

    def _only_direction(self) -> bool:
        if len(self._reversals) > 1:
            raise Error(f"{self.name} is bidirectional, so it takes no state")
        return self._reversals[0]

    def _directions(self, initial: object) -> list[bool]:
        return self._reversals if initial is None else [self._only_direction()]


def _side_by_side(outputs: list[Var]) -> Var:
    return ops.concat(outputs, axis=1) if len(outputs) > 1 else outputs[0]


class LSTM(_Recurrent):
    """An LSTM along each sequence. If it is bidirectional, its output is twice as wide."""

    _GATES = 4

    def __call__(self, x: Var, initial: tuple[Var, Var] | None = None) -> Var:
        """`initial` is the first output and cell state of each sequence, by default zeros."""
        h, c = initial or (None, None)
        outputs = [
            ops.lstm(*self._operands(x, reverse), h, c, is_reverse=reverse, use_peepholes=False)
            for reverse in self._directions(initial)
        ]
        return _side_by_side(outputs)

    def step(self, state: tuple[Var, Var], x: Var) -> tuple[tuple[Var, Var], Var]:
        """One step for each row, with the same parameters, as `scan` takes it."""
        h, c = state
        projected, weight, bias = self._operands(x, self._only_direction())
        candidate, admit, keep, show = (h @ weight + projected + bias).split(4)
        c = ops.sigmoid(keep) * c + ops.sigmoid(admit) * ops.tanh(candidate)
        h = ops.sigmoid(show) * ops.tanh(c)
        return (h, c), h


class GRU(_Recurrent):
    """A GRU along each sequence. If it is bidirectional, its output is twice as wide."""

    _GATES = 3

    def __call__(self, x: Var, initial: Var | None = None) -> Var:
        """`initial` is the first state of each sequence, by default zeros."""
        outputs = []
        for reverse in self._directions(initial):
            projected, weight, bias = self._operands(x, reverse)
            outputs.append(ops.gru(projected, weight, initial, bias, is_reverse=reverse))
        return _side_by_side(outputs)

    def step(self, state: Var, x: Var) -> tuple[Var, Var]:
        """One step for each row, with the same parameters, as `scan` takes it."""
        projected, weight, bias = self._operands(x, self._only_direction())
        h = ops.gru_unit(projected, state, weight, bias)
        return h, h


class CRF(_Layer):
    """A linear-chain conditional random field, over a score for each tag at each step."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)

    def loss(self, scores: Var, tags: Var) -> Var:
        """The negative log-likelihood of each sequence's tags."""
        return ops.linear_chain_crf(scores, self._transition(scores), tags)

    def decode(self, scores: Var) -> Var:
        """The best tags."""
        return ops.crf_decoding(scores, self._transition(scores))

    def _transition(self, scores: Var) -> Var:
        tags = scores.shape[-1]
        return self._parameter("transition", [tags + 2, tags], scores.dtype, 0)


class Attention(_Layer):
    """Multi-head attention of each sequence of queries over its own sequence in `memory`."""

    def __init__(
        self, width: int, heads: int = 1, causal: bool = False, name: str | None = None
    ) -> None:
        super().__init__(name)
        self._width = width
        self._heads = heads
        self._causal = causal

    def __call__(self, queries: Var, memory: Var | None = None) -> Var:
        """Without a `memory`, the queries attend to themselves."""
        memory = queries if memory is None else memory
        mixed = ops.sequence_attention(
            self._project("query", queries, self._width),
            self._project("key", memory, self._width),
            self._project("value", memory, self._width),
            num_heads=self._heads,
            causal=self._causal,
        )
        return self._project("output", mixed, self._width)
