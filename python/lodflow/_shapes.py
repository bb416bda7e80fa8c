"""The methods of Var that give its elements another shape or order, as NumPy's do.

A result has the LoD if it has the same rows. No tensor is without axes, so where NumPy would give
the shape (), the result has the shape (1,).
"""

import operator
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, SupportsIndex

from lodflow import ops
from lodflow._core import Error

if TYPE_CHECKING:
    from lodflow._program import Var

# The end of a range that leaves nothing out. Fluid refuses attributes of more than 32 bits.
END = 2**31 - 1


def reshape(x: "Var", *shape: int | Sequence[int]) -> "Var":
    """The same elements in another shape, in which one size may be -1.

    A size that only a run knows is -1 in `x.shape`. So that `x.reshape(x.shape[0], -1)` works, a -1
    before another one keeps the size of the same axis of `x`.
    """
    sizes = _integers(shape) or [1]
    if min(sizes) < -1 or 0 in sizes:
        raise Error(f"cannot reshape {x} to {sizes}: a size must be positive, or -1")
    kept = [axis for axis, size in enumerate(sizes) if size == -1][:-1]
    if kept and list(x.shape[: kept[-1] + 1]) != sizes[: kept[-1] + 1]:
        raise Error(f"cannot reshape {x} to {sizes}: only one size can be worked out")
    if 0 not in kept and -1 in (*x.shape[1:], *sizes[1:]):
        x = without_lod(x)  # Only a run could tell whether the rows stay.
    # To the operator, 0 means the size of the same axis of X.
    return ops.reshape(x, shape=[0 if axis in kept else size for axis, size in enumerate(sizes)])


def ravel(x: "Var") -> "Var":
    """All elements, on one axis."""
    return reshape(x, -1)


def squeeze(x: "Var", axis: int | Sequence[int] | None = None) -> "Var":
    """Removes these axes, which must have the size 1; by default, all that are declared so."""
    axes = [i for i, size in enumerate(x.shape) if size == 1] if axis is None else axes_of(x, axis)
    sizes = {x.shape[i] for i in axes}
    if not sizes <= {1, -1}:
        raise Error(f"cannot squeeze the axes {axes} of {x}, since their sizes are not all 1")
    if -1 in sizes:
        # Unlike `squeeze`, this operator fails if the size turns out to be another.
        count = len(axes)
        return ops.slice(x, axes=axes, starts=[0] * count, ends=[END] * count, decrease_axis=axes)
    return ops.squeeze(x, axes=axes) if axes else x


def unsqueeze(x: "Var", axes: Sequence[int]) -> "Var":
    """Inserts axes of size 1, at these ascending positions of the result."""
    return ops.unsqueeze(without_lod(x) if 0 in axes else x, axes=axes) if axes else x


def transpose(x: "Var", *axes: int | Sequence[int] | None) -> "Var":
    """Puts the axes in this order, by default the reverse one."""
    same = list(range(x.ndim))
    reverses = not axes or (len(axes) == 1 and axes[0] is None)
    order = same[::-1] if reverses else axes_of(x, _integers(axes))
    if len(order) != x.ndim:
        raise Error(f"the order {order} does not name each axis of {x}")
    return x if order == same else ops.transpose(x, axis=order)


def swapaxes(x: "Var", axis1: int, axis2: int) -> "Var":
    """Exchanges two axes."""
    order = list(range(x.ndim))
    a, b = axis_of(x, axis1), axis_of(x, axis2)
    order[a], order[b] = b, a
    return transpose(x, order)


def without_lod(x: "Var") -> "Var":
    """A view has the LoD whenever it fits, and it may fit other rows by chance."""
    return ops.slice(x, axes=[0], starts=[0], ends=[END]) if x.lod_level else x


def axis_of(x: "Var", axis: SupportsIndex) -> int:
    at = operator.index(axis)
    if not -x.ndim <= at < x.ndim:
        raise Error(f"{x} has no axis {at}")
    return at % x.ndim


def axes_of(x: "Var", axis: int | Sequence[int] | None) -> list[int]:
    """None stands for all."""
    axes = [axis_of(x, at) for at in (range(x.ndim) if axis is None else _integers([axis]))]
    if len(set(axes)) < len(axes):
        raise Error(f"{axis} names an axis of {x} twice")
    return axes


def _integers(arguments: Sequence[Any]) -> list[int]:
    """NumPy takes integers either as one sequence or as an argument each."""
    if len(arguments) == 1 and isinstance(arguments[0], Iterable):
        arguments = list(arguments[0])
    return [operator.index(argument) for argument in arguments]
