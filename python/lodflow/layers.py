"""The usual layers of sequence models.

A layer declares its parameters when it is first called, from the width of its input, and shares
them between its calls. They are named after the layer, as in "linear_0.weight".
"""

import operator

from lodflow import ops
from lodflow._core import Error
from lodflow._current import current
from lodflow._layer_base import Layer, dropout
from lodflow._program import Var, gaussian, uniform
from lodflow._recurrent import GRU, LSTM, RNN

__all__ = [
    "CRF",
    "GRU",
    "LSTM",
    "RNN",
    "Attention",
    "Conv1d",
    "Embedding",
    "Linear",
    "cross_entropy",
    "dropout",
]


class Embedding(Layer):
    """Replaces each id below `count` by a row of the parameter `weight`."""

    def __init__(self, count: int, width: int, name: str | None = None) -> None:
        super().__init__(name)
        self._shape = [count, width]

    def __call__(self, ids: Var) -> Var:
        table = self._parameter("weight", self._shape, "float32", gaussian(self._shape[1] ** -0.5))
        column = len(ids.shape) > 1 and ids.shape[-1] == 1
        return ops.lookup_table(table, ids) if column else ops.lookup_table_v2(table, ids)


class Linear(Layer):
    """x @ weight + bias."""

    def __init__(self, width: int, bias: bool = True, name: str | None = None) -> None:
        super().__init__(name)
        self._width = width
        self._bias = bias

    def __call__(self, x: Var) -> Var:
        y = self._project("weight", x, self._width)
        return y + self._parameter("bias", [self._width], x.dtype) if self._bias else y


class Conv1d(Layer):
    """A convolution along each sequence, padded with zeros so that it has a row for each `stride`.

    A `causal` one sees no later row. Any other is centred, as with PyTorch's padding="same". The
    columns of the input and of the result are cut into `groups`, which are convolved apart.
    """

    def __init__(
        self,
        width: int,
        kernel_size: int,
        *,
        causal: bool = False,
        stride: int = 1,
        dilation: int = 1,
        groups: int = 1,
        bias: bool = True,
        name: str | None = None,
    ) -> None:
        sizes = {"kernel_size": kernel_size, "stride": stride, "dilation": dilation}
        for option, size in (sizes | {"width": width, "groups": groups}).items():
            if operator.index(size) < 1:
                raise Error(f"{option} is {size}; it must be at least 1")
        super().__init__(name)
        self._width = width
        self._kernel_size = kernel_size
        self._bias = bias
        reach = (kernel_size - 1) * dilation
        before = reach if causal else reach // 2
        self._paddings = [before, reach - before]
        self._stride, self._dilation, self._groups = stride, dilation, groups

    def __call__(self, x: Var) -> Var:
        self._expect_rows(x)
        channels, rest = divmod(x.shape[-1], self._groups)
        if rest or self._width % self._groups:
            raise Error(
                f"{self.name} goes from {x.shape[-1]} columns to {self._width}, which do not both "
                f"make {self._groups} equal groups"
            )
        initial = uniform((self._kernel_size * channels) ** -0.5)
        y = ops.sequence_conv1d(
            x,
            self._parameter("weight", [self._kernel_size, channels, self._width], x.dtype, initial),
            stride=self._stride,
            dilation=self._dilation,
            groups=self._groups,
            paddings=self._paddings,
        )
        return y + self._parameter("bias", [self._width], x.dtype, 0) if self._bias else y


class CRF(Layer):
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


class Attention(Layer):
    """Multi-head attention of each sequence of queries over its own sequence in `memory`.

    With a `window`, a query sees only the keys that are fewer rows than that from its own.
    """

    def __init__(
        self,
        width: int,
        heads: int = 1,
        causal: bool = False,
        name: str | None = None,
        *,
        window: int | None = None,
    ) -> None:
        if window is not None and window < 1:
            raise Error(f"window is {window}; it must be at least 1")
        super().__init__(name)
        self._window = window or 0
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
            window=self._window,
        )
        return self._project("output", mixed, self._width)


def cross_entropy(scores: Var, labels: Var, ignore_index: int = -100) -> Var:
    """The mean of -log softmax(scores)[label] over the rows whose label is not `ignore_index`.

    It is 0 if all are ignored. The classes are on the last axis of the scores, which the labels
    lack or have with the size 1.
    """
    program = current()
    names = program._name_of(scores), program._name_of(labels)
    return program._variable(program._builder.cross_entropy(*names, operator.index(ignore_index)))
