"""The usual layers of sequence models.

A layer declares its parameters when it is first called, from the width of its input, and shares
them between its calls. They are named after the layer, as in "linear_0.weight".
"""

from lodflow import ops
from lodflow._layer_base import Layer, dropout
from lodflow._program import Var, gaussian
from lodflow._recurrent import GRU, LSTM, RNN

__all__ = ["CRF", "GRU", "LSTM", "RNN", "Attention", "Embedding", "Linear", "dropout"]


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
