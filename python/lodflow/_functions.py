"""The functions of `lodflow.ops`, and the methods of Var, that are made of several operators."""

import operator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from lodflow import _arithmetic, ops
from lodflow._arithmetic import cast, is_var, sample, widened
from lodflow._arrays import dtype_name
from lodflow._core import Error
from lodflow._current import current

if TYPE_CHECKING:
    from lodflow._program import Value, Var


def maximum(x: "Value", y: "Value") -> "Var":
    """The larger of two variables, or of one and a number or an array, as in NumPy."""
    return _extreme(np.maximum, x, y)


def minimum(x: "Value", y: "Value") -> "Var":
    """The smaller of two variables, or of one and a number or an array, as in NumPy."""
    return _extreme(np.minimum, x, y)


def rms_norm(x: "Var", weight: "Value | None" = None, *, epsilon: float | None = None) -> "Var":
    """x / √(mean(x²) + epsilon) × weight, where the mean is along the last axis.

    As in PyTorch, `epsilon` is by default the machine epsilon of the type that this is computed in.
    """
    current()._name_of(x)
    if "float" not in x.dtype:
        raise Error(f"rms_norm takes floating-point numbers, not {x}")
    wide = widened(x, sample(x).dtype)
    if epsilon is None:
        epsilon = float(np.finfo(wide.dtype).eps)
    scale = ops.rsqrt(ops.square(wide).mean(-1, keepdims=True) + epsilon)
    normed = cast(wide * scale, x.dtype)
    return normed if weight is None else normed * weight


def astype(x: "Var", dtype: DTypeLike) -> "Var":
    """A copy in another type."""
    name = dtype_name(dtype)
    return ops.assign(x) if name == x.dtype else cast(x, name)


def clip(x: "Var", min: "Value | None" = None, max: "Value | None" = None) -> "Var":
    """Limits the elements to bounds, each of which may be None. The slope at a bound is 0."""
    if sample(x).dtype.kind in "iu":
        # As in NumPy, a Python integer that is too wide for the type is no bound.
        limits = np.iinfo(x.dtype)
        min = None if isinstance(min, int) and min <= limits.min else min
        max = None if isinstance(max, int) and max >= limits.max else max
    if min is None and max is None:
        return ops.assign(x)
    raised = x if min is None else maximum(x, min)
    return raised if max is None else minimum(raised, max)


def round(x: "Var", decimals: int = 0) -> "Var":
    """Rounds to some decimal places. Halves go to the even neighbour."""
    decimals = operator.index(decimals)
    dtype = np.round(sample(x), decimals).dtype
    if dtype.kind != "f" and decimals >= 0:
        return ops.assign(x)
    real = cast(x, dtype.name if dtype.kind == "f" else "float64")

    def nearest(values: "Var") -> "Var":
        return cast(ops.rint(widened(values, np.dtype(real.dtype))), real.dtype)

    if decimals == 0:
        return nearest(real)
    unit = 10.0 ** abs(decimals)
    rounded = nearest(real * unit) / unit if decimals > 0 else nearest(real / unit) * unit
    return cast(rounded, dtype.name)


def _extreme(ufunc: np.ufunc, x: Any, y: Any) -> "Var":
    if not is_var(x) and not is_var(y):
        raise TypeError(f"ops.{ufunc.__name__} needs a variable, but has {x!r} and {y!r}")
    result: Var = _arithmetic.arithmetic(ufunc, x, y)
    return result
