"""Follows the step's use of the batch size.

Two traces at different batch sizes show where the size ends up as a number. They cannot show a
branch such as `if x.shape[0] == 1`, so the sizes that the step reads report when they are tested.
"""

from collections.abc import Callable
from typing import Any

import torch


class Sizes:
    def __init__(self, count: int) -> None:
        self._count = count
        self.is_tested = False

    def watched(self, result: Any) -> Any:
        """A size or a shape, as the step gets it."""
        if isinstance(result, torch.Size):
            return torch.Size(map(self.watched, result))
        if result == 0 or result % self._count:
            return result
        size = _Size(result)
        size.sizes = self
        return size


def _arithmetic(method: Callable[..., Any]) -> Any:
    def apply(size: "_Size", *others: Any) -> Any:
        result = method(size, *others)
        if type(result) is not int:
            return result
        derived = _Size(result)
        derived.sizes = size.sizes
        return derived

    return apply


def _comparison(method: Callable[..., Any]) -> Any:
    def apply(size: "_Size", other: Any) -> Any:
        # Checks that two sizes agree, or that one is positive, come out alike for every batch.
        is_alike = int.__eq__(size, other) is True if type(other) is _Size else other == 0
        size.sizes.is_tested |= is_alike is not True or int.__mod__(size, size.sizes._count) != 0
        return method(size, other)

    return apply


def _test(method: Callable[..., Any]) -> Any:
    def apply(size: "_Size", *others: Any) -> Any:
        size.sizes.is_tested = True
        return method(size, *others)

    return apply


class _Size(int):
    sizes: Sizes

    def __bool__(self) -> bool:
        return bool(self != 0)


for _wrapper, _names in [
    (_arithmetic, "add radd sub rsub mul rmul neg"),
    (_comparison, "eq ne lt le gt ge"),
    (_test, "floordiv rfloordiv mod rmod divmod truediv rtruediv and rshift pow int float hash"),
]:
    for _name in _names.split():
        setattr(_Size, f"__{_name}__", _wrapper(getattr(int, f"__{_name}__")))
