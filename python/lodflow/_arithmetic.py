"""Python's operators on variables, with NumPy's types and values.

Each function takes two operands, of which at least one is a variable. The other may be a number, a
list or an array.
"""

import numbers
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from lodflow import ops
from lodflow._arrays import HELD, Array, as_array
from lodflow._core import Error
from lodflow._current import current

if TYPE_CHECKING:
    from lodflow._program import Var

Type = np.dtype[Any]

# The operators have kernels for 32 and 64 bits. NumPy, too, computes float16 by way of float32.
_COMPUTED_AS = {"bool": "int32", "uint8": "int32", "int8": "int32", "float16": "float32"}

_OPERATORS: dict[np.ufunc, str] = {
    np.add: "elementwise_add",
    np.subtract: "elementwise_sub",
    np.multiply: "elementwise_mul",
    np.true_divide: "elementwise_div",
    np.less: "less_than",
    np.less_equal: "less_equal",
    np.greater: "greater_than",
    np.greater_equal: "greater_equal",
    np.equal: "equal",
    np.not_equal: "not_equal",
    np.bitwise_and: "logical_and",
    np.bitwise_or: "logical_or",
    np.bitwise_xor: "logical_xor",
}


class Operand:
    """The base of Var, by which these functions tell a variable from a constant."""


def arithmetic(ufunc: np.ufunc, a: Any, b: Any) -> Any:
    """+ - * / // % ** @, maximum and minimum."""
    a, b = _operands(a, b)
    if any(is_var(x) and "float" in x.dtype for x in (a, b)):
        # Or else `x / np.sqrt(width)` would turn the rest of a model into float64.
        a, b = (x.item() if isinstance(x, np.ndarray) and x.ndim == 0 else x for x in (a, b))
    dtype = _result_type(ufunc, a, b)
    compute = _COMPOSED.get(ufunc, lambda x, y: _elementary(ufunc, x, y))
    return cast(compute(widened(a, dtype), widened(b, dtype)), dtype.name)


def comparison(ufunc: np.ufunc, a: Any, b: Any) -> Any:
    a, b = _operands(a, b)
    dtype = _result_type(np.add, a, b)
    return _apply(_OPERATORS[ufunc], widened(a, dtype), widened(b, dtype))


def logic(ufunc: np.ufunc, a: Any, b: Any) -> Any:
    """& | and ^."""
    a, b = _operands(a, b)
    if _result_type(ufunc, a, b).kind != "b":
        raise Error(f"& | ^ and ~ take bool, not {a} and {b}; put each comparison in parentheses")
    return _apply(_OPERATORS[ufunc], *(x if is_var(x) else np.asarray(x) for x in (a, b)))


def positive(x: Any) -> Any:
    np.positive(sample(x))  # This refuses bool.
    return ops.assign(x)


def negative(x: Any) -> Any:
    dtype = np.negative(sample(x)).dtype
    return cast(ops.scale(widened(x, dtype), scale=-1), dtype.name)


def absolute(x: Any) -> Any:
    dtype = sample(x).dtype
    x = widened(x, dtype)
    return cast(ops.abs(x) if dtype.kind == "f" else ops.elementwise_max(x, -x), dtype.name)


def detached(x: Any) -> Any:
    constant = ops.assign(x)
    current()._builder.stop_gradient(constant.name)
    return constant


def is_var(value: object) -> bool:
    return isinstance(value, Operand)


def _operands(a: Any, b: Any) -> tuple[Any, Any]:
    def checked(x: Any) -> Any:
        if is_var(x):
            current()._name_of(x)
            return x
        if isinstance(x, np.ndarray | np.generic | list | tuple):
            return as_array(x)
        if isinstance(x, numbers.Real):
            return x if isinstance(x, int) else float(x)
        raise TypeError(f"cannot combine a variable with a {type(x).__name__}")

    return checked(a), checked(b)


def sample(x: Any) -> Any:
    """What NumPy needs to know of an operand to choose a type."""
    if not is_var(x) and np.ndim(x) == 0:
        return x
    if is_var(x) and x.dtype == "bfloat16":
        raise Error(f"there is no arithmetic in bfloat16; cast {x} first")
    return np.ones(1, x.dtype)


def _result_type(ufunc: np.ufunc, a: Any, b: Any) -> Type:
    """NumPy's answer, or its refusal."""
    with np.errstate(all="ignore"):
        dtype: Type = ufunc(sample(a), sample(b)).dtype
    if dtype not in HELD:
        raise Error(f"{a} and {b} give {dtype}, which no tensor holds; cast one of them")
    return dtype


def cast(x: "Var", dtype: str) -> "Var":
    return x if x.dtype == dtype else ops.cast(x, out_dtype=dtype)


def widened(x: Any, dtype: Type) -> Any:
    """A variable or an array, in the type in which `dtype` is computed."""
    wide = _COMPUTED_AS.get(dtype.name, dtype.name)
    return cast(x, wide) if is_var(x) else np.asarray(x, dtype).astype(wide)


def _constant(array: Array) -> Any:
    shape, dtype = list(array.shape) or [1], array.dtype.name
    if array.size == 0:
        return ops.fill_constant(shape=shape, dtype=dtype)
    if array.size == 1 and array.dtype.kind == "i":
        # The attribute `value` is a double, which would round a large integer.
        return ops.fill_constant(shape=shape, dtype=dtype, str_value=str(array.item()))
    if array.size == 1:
        return ops.fill_constant(shape=shape, dtype=dtype, value=float(array.item()))
    values = "fp32_values" if array.dtype.kind == "f" else f"{dtype}_values"
    flat: Any = array.ravel().astype(float if array.dtype.kind == "f" else np.int64)
    return ops.assign_value(shape=shape, dtype=dtype, **{values: flat})


def variable(x: Any) -> Any:
    return x if is_var(x) else _constant(x)


def _apply(operator: str, a: Any, b: Any) -> Any:
    """An operator that broadcasts. The result has the sequences of whichever operand has some."""
    a, b = variable(a), variable(b)
    for x, other in ((a, b), (b, a)):
        if x.lod_level and len(x.shape) < len(other.shape):
            raise Error(f"{other} has more axes than {x}, whose rows would leave the first axis")
    result = getattr(ops, operator)(a, b)
    return ops.lod_reset(result, b) if b.lod_level and not result.lod_level else result


def _elementary(ufunc: np.ufunc, a: Any, b: Any) -> Any:
    x, number = (a, b) if is_var(a) else (b, a)
    # `scale` needs no tensor for the number, but it cannot divide, and its attributes are doubles.
    lone = not is_var(number) and number.ndim == 0
    if not lone or ufunc is np.true_divide or (number.dtype.kind == "i" and _is_large(number)):
        return _apply(_OPERATORS[ufunc], a, b)
    value = float(number)
    if ufunc is np.multiply:
        return ops.scale(x, scale=value)
    if ufunc is np.add:
        return ops.scale(x, bias=value)
    return ops.scale(x, bias=-value) if x is a else ops.scale(x, scale=-1, bias=value)


def _is_large(number: Array) -> bool:
    return abs(int(number)) >= 2**31


def _power(a: Any, b: Any) -> Any:
    if "float" not in str(a.dtype):
        b = variable(b)
        # An integer has no negative power, so that ends the run, as a division by zero.
        return _apply("elementwise_pow", a, ops.elementwise_div(b, cast(b >= 0, b.dtype)))
    if is_var(b) or b.ndim > 0:
        return _apply("elementwise_pow", a, b)
    if b == 2:
        return ops.square(a)
    return ops.sqrt(a) if b == 0.5 else ops.pow(a, factor=float(b))


def _floors_lower(rest: Any, b: Any) -> Any:
    """Whether a quotient that was rounded towards zero, and left `rest`, is above its floor."""
    return (rest != 0) & ((rest < 0) ^ (b < 0))


def _remainder(a: Any, b: Any) -> Any:
    b = variable(b)
    rest = _apply("elementwise_mod", a, b)
    return rest if "float" in rest.dtype else rest + b * _floors_lower(rest, b)


def _floor_divide(a: Any, b: Any) -> Any:
    a, b = variable(a), variable(b)
    if "float" not in a.dtype:
        rest = _apply("elementwise_mod", a, b)
        return _apply("elementwise_floordiv", a, b) - _floors_lower(rest, b)
    # The floor of a rounded a / b may be one too high, as for 1 // 0.1. The remainder is exact.
    a, b = detached(a), detached(b)
    rest = abs(a) % abs(b) * ops.sign(a)
    nearly = (a - rest) / b - _floors_lower(rest, b)
    whole = ops.floor(nearly)
    quotient = a / b
    by_zero = (b == 0) & (abs(quotient) > 0)
    return ops.where(quotient, whole + (nearly - whole > 0.5), by_zero)


def _product(a: Any, b: Any) -> Any:
    a, b = variable(a), variable(b)
    if "float" not in a.dtype:
        raise Error(f"@ takes floating-point operands, not {a} and {b}; cast them first")
    if len(b.shape) == 2 and len(a.shape) >= 2:
        return ops.mul(a, b, x_num_col_dims=len(a.shape) - 1)
    result = ops.matmul_v2(a, b)
    keeps_rows = len(b.shape) >= max(len(a.shape), 3)
    lost = b.lod_level and keeps_rows and not result.lod_level
    return ops.lod_reset(result, b) if lost else result


_COMPOSED: dict[np.ufunc, Any] = {
    np.maximum: partial(_apply, "elementwise_max"),
    np.minimum: partial(_apply, "elementwise_min"),
    np.power: _power,
    np.remainder: _remainder,
    np.floor_divide: _floor_divide,
    np.matmul: _product,
}
