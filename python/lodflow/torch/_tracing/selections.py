"""Elements that a mask selects, as in `v[fired] -= 1` or `g[x > 0] = 1 / x[x > 0]`.

Their number depends on values, so a program cannot hold them. The step gets all elements instead,
and may only compute on each of them alone, and assign them back through the same mask.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lodflow.torch._tracing.errors import Untraceable
from lodflow.torch._tracing.values import Value


class _Selection(NamedTuple):
    mask: int  # A node.
    inner_axes: int  # Those that the mask does not have.


def is_masking(x: Tensor, index: Any) -> bool:
    is_mask = isinstance(index, Tensor) and index.dtype is torch.bool and index.dim() > 0
    return is_mask and index.shape == x.shape[: index.dim()]


class Selections:
    def __init__(self, value_of: Callable[[Tensor], Value]) -> None:
        self._value_of = value_of
        self._selections: dict[int, _Selection] = {}  # The recorder keeps these tensors alive.

    def _selection(self, x: Tensor, mask: Tensor) -> _Selection:
        return _Selection(self._value_of(mask).node, x.dim() - mask.dim())

    def mark(self, copy: Tensor, mask: Tensor) -> None:
        """The copy stands for its elements at the mask."""
        self.refuse([copy, mask])
        self._selections[id(copy)] = self._selection(copy, mask)

    def check_assignment(self, x: Tensor, mask: Tensor, value: Any) -> None:
        """Checks that `x[mask] = value` is the same as choosing between all elements."""
        self.refuse([x, mask])
        self._check(self._selection(x, mask), [value] if isinstance(value, Tensor) else [])

    def refuse(self, tensors: list[Tensor]) -> None:
        if any(id(tensor) in self._selections for tensor in tensors):
            raise _refusal()

    @contextmanager
    def assigning(self) -> Iterator[None]:
        """Meanwhile, selected elements count as whole tensors."""
        selections, self._selections = self._selections, {}
        try:
            yield
        finally:
            self._selections = selections

    def follow(self, operands: list[Tensor], results: list[Tensor], is_elementwise: bool) -> None:
        """An elementwise operator on selected elements gives the same selection."""
        if not is_elementwise:
            return self.refuse(operands)
        found = [self._selections[id(x)] for x in operands if id(x) in self._selections]
        if found:
            self._check(found[0], operands)
            self._selections |= dict.fromkeys(map(id, results), found[0])

    def _check(self, selection: _Selection, operands: list[Tensor]) -> None:
        for x in operands:
            own = self._selections.get(id(x))
            if own is None and (
                x.dim() > selection.inner_axes or self._value_of(x).axis is not None
            ):
                raise _refusal()
            if own not in (None, selection):
                raise _refusal()


def _refusal() -> Untraceable:
    return Untraceable("it selects elements by a mask, and their number depends on values")
