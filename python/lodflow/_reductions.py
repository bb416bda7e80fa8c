"""The methods of Var that work along axes, with NumPy's types and values."""

import builtins
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from lodflow import ops
from lodflow._arithmetic import Type, cast, sample, widened
from lodflow._arrays import HELD
from lodflow._core import Error
from lodflow._functions import maximum
from lodflow._shapes import axes_of, axis_of, ravel

if TYPE_CHECKING:
    from lodflow._program import Var

Axes = int | Sequence[int] | None


def sum(
    x: "Var", axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> "Var":
    """The sum along some axes, by default all."""
    return _reduce(ops.reduce_sum, x, axis, keepdims, _result_type(np.sum, x, dtype))


def prod(
    x: "Var", axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> "Var":
    """The product along some axes, by default all."""
    return _reduce(ops.reduce_prod, x, axis, keepdims, _result_type(np.prod, x, dtype))


def mean(
    x: "Var", axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> "Var":
    """The mean along some axes, by default all."""
    return _reduce(ops.reduce_mean, x, axis, keepdims, _floating_type(np.mean, x, dtype))


def max(x: "Var", axis: Axes = None, *, keepdims: bool = False) -> "Var":
    """The maximum along some axes, by default all. Elements that tie share its gradient."""
    return _reduce(ops.reduce_amax, x, axis, keepdims, sample(x).dtype)


def min(x: "Var", axis: Axes = None, *, keepdims: bool = False) -> "Var":
    """The minimum along some axes, by default all. Elements that tie share its gradient."""
    return _reduce(ops.reduce_amin, x, axis, keepdims, sample(x).dtype)


def any(x: "Var", axis: Axes = None, *, keepdims: bool = False) -> "Var":
    """Whether some element is not 0, along some axes, by default all."""
    return _along(ops.reduce_any, cast(x, "bool"), axis, keepdims)


def all(x: "Var", axis: Axes = None, *, keepdims: bool = False) -> "Var":
    """Whether no element is 0, along some axes, by default all."""
    return _along(ops.reduce_all, cast(x, "bool"), axis, keepdims)


def var(
    x: "Var",
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
) -> "Var":
    """The sum of the squared deviations from the mean, divided by their number less `ddof`."""
    result = _floating_type(np.var, x, dtype)
    return cast(_variance(widened(x, result), axis, ddof, keepdims), result.name)


def std(
    x: "Var",
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
) -> "Var":
    """The square root of `var`. Where all elements are equal, its gradient is 0."""
    result = _floating_type(np.std, x, dtype)
    variance = _variance(widened(x, result), axis, ddof, keepdims)
    # relu changes no value here, but it stops the root's infinite slope at 0.
    return cast(ops.sqrt(ops.relu(variance)), result.name)


def argmax(x: "Var", axis: int | None = None, *, keepdims: bool = False) -> "Var":
    """The index of the first maximum along an axis, or else in the flattened variable."""
    return _search(ops.arg_max, x, axis, keepdims)


def argmin(x: "Var", axis: int | None = None, *, keepdims: bool = False) -> "Var":
    """The index of the first minimum along an axis, or else in the flattened variable."""
    return _search(ops.arg_min, x, axis, keepdims)


def cumsum(x: "Var", axis: int | None = None, dtype: DTypeLike | None = None) -> "Var":
    """Running sums along an axis, or else of the flattened variable."""
    result = _result_type(np.cumsum, x, dtype)
    if axis is None:
        x, axis = ravel(x), 0
    return cast(ops.cumsum(widened(x, result), axis=axis_of(x, axis)), result.name)


def _result_type(function: Callable[..., Any], x: "Var", dtype: DTypeLike | None) -> Type:
    result: Type = function(sample(x), dtype=dtype).dtype
    if dtype is None and result == np.uint64:
        return np.dtype(np.int64)  # No tensor holds uint64, in which NumPy adds up uint8.
    if result not in HELD:
        raise Error(f"no tensor holds {result}")
    return result


def _floating_type(function: Callable[..., Any], x: "Var", dtype: DTypeLike | None) -> Type:
    if dtype is not None and np.dtype(dtype).kind != "f":
        raise Error(f"{function.__name__} takes a floating-point dtype, not {np.dtype(dtype)}")
    return _result_type(function, x, dtype)


def _along(reduction: Callable[..., "Var"], x: "Var", axis: Axes, keepdims: bool) -> "Var":
    axes = axes_of(x, axis)
    return reduction(x, dim=axes, keep_dim=bool(keepdims)) if axes else ops.assign(x)


def _reduce(
    reduction: Callable[..., "Var"], x: "Var", axis: Axes, keepdims: bool, dtype: Type
) -> "Var":
    return cast(_along(reduction, widened(x, dtype), axis, keepdims), dtype.name)


def _variance(x: "Var", axis: Axes, ddof: float, keepdims: bool) -> "Var":
    squares = ops.square(x - mean(x, axis, keepdims=True))
    if ddof == 0:
        return mean(squares, axis, keepdims=keepdims)
    total = sum(squares, axis, keepdims=keepdims)
    sizes = [x.shape[i] for i in axes_of(x, axis)]
    if -1 not in sizes:
        return total / builtins.max(math.prod(sizes) - ddof, 0)
    count = sum(ops.fill_any_like(x, value=1), axis, keepdims=keepdims)
    return total / maximum(count - ddof, 0)


def _search(search: Callable[..., "Var"], x: "Var", axis: int | None, keepdims: bool) -> "Var":
    at = 0 if axis is None else axis_of(x, axis)
    return search(
        widened(x, sample(x).dtype), axis=at, flatten=axis is None, keepdims=bool(keepdims)
    )
