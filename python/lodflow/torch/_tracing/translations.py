"""PyTorch's operators in terms of values, with PyTorch's gradients at their bends and ties.

The keys are the names of ATen's operators, and each function takes that operator's arguments. Views
are not here, and neither are operators that only move elements; see memories.py. A bool is 1 or 0.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch

from lodflow.torch._tracing.errors import Untraceable, mixes_sequences
from lodflow.torch._tracing.values import (
    MAX_PARTS,
    Value,
    aligned,
    combine,
    product,
    where,
    with_slopes,
)

Translation = Callable[..., Any]
Dims = int | Sequence[int] | None


def _mapping(op: str) -> Translation:
    return lambda x: x.map(op)


def _extreme(op: str, x: Any, y: Any, share: float) -> Value:
    """The "max" or "min". On a tie, x gets that share of the gradient, and y the rest."""
    if share == 0.5:
        return 0.5 * combine(op, x, y) + 0.5 * combine(op, y, x)
    return combine(op, y, x) if share else combine(op, x, y)


@cache
def share_at_bound(is_tensor: bool) -> float:
    """The slope of `clamp` at a bound. It differs between PyTorch's releases, so this asks."""
    zero = torch.zeros((), device="cpu")
    with torch.enable_grad():
        clamped: Any = zero.clone().requires_grad_().clamp(min=zero if is_tensor else 0.0)
    slopes = clamped.grad_fn(zero + 1)
    return float(slopes[0] if isinstance(slopes, tuple) else slopes)


def _clamp(x: Value, min: Any = None, max: Any = None) -> Value:
    for op, bound in ("max", min), ("min", max):
        if bound is not None:
            x = _extreme(op, x, bound, share_at_bound(isinstance(bound, Value)))
    return x


def _hardtanh(x: Value, low: float = -1, high: float = 1) -> Value:
    return combine("min", combine("max", x, low), high)


def _power(x: Any, y: Any) -> Value:
    if isinstance(y, Value) or y not in (-2, -1, -0.5, 0.5, 1, 2, 3, 4):
        return combine("pow", x, y)
    if abs(y) == 0.5:
        return x.map("sqrt" if y > 0 else "rsqrt")  # type: ignore[no-any-return]
    result: Value = math.prod([x] * int(abs(y)))
    return result if y > 0 else 1 / result


def _trunc(x: Value) -> Value:
    return where(x < 0, x.map("ceil"), x.map("floor"))


def _round(x: Value, decimals: int = 0) -> Value:
    """Halves go to the even number."""
    x = x * 10.0**decimals
    away = x.map("round")
    return where((away - x).map("abs").equals(0.5), 2 * (x / 2).map("round"), away) / 10.0**decimals


def _divide(x: Any, y: Any, rounding_mode: str | None = None) -> Value:
    quotient = combine("div", x, y)
    if rounding_mode is None:
        return quotient
    return quotient.map("floor") if rounding_mode == "floor" else _trunc(quotient)


def _lerp(x: Value, y: Value, weight: Any) -> Value:
    """Each half is measured from its own end, so that weights of 0 and 1 are exact."""
    near, far = x + weight * (y - x), y - (y - x) * (1 - weight)
    return (
        where(weight < 0.5, near, far) if isinstance(weight, Value) else (near, far)[weight >= 0.5]
    )


def _logaddexp(x: Value, y: Value) -> Value:
    gap = where(x.equals(y), 0, x - y)  # Two infinities have no difference.
    value = combine("max", x, y) + (-gap.map("abs")).map("exp").map("log1p")
    return with_slopes(value, (x, (x - y).map("sigmoid")), (y, (y - x).map("sigmoid")))


def _elu(x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    return where(x > 0, x, (x * input_scale).map("expm1") * alpha) * scale


def _softplus(x: Value, beta: float = 1, threshold: float = 20) -> Value:
    return x.map("softplus", (("beta", float(beta)), ("threshold", float(threshold))))


def _logit(x: Value, eps: float | None = None) -> Value:
    if eps is not None:
        x = combine("min", 1 - eps, combine("max", eps, x))
    return (x / (1 - x)).map("log")


def _atan(x: Value) -> Value:
    """Three halvings of the angle leave a tangent below 0.1, whose series is short."""
    size = x.detach().map("abs")
    t = combine("min", size, 1 / size)
    for _ in range(3):
        t = t / (1 + (1 + t * t).map("sqrt"))
    series: Any = 0
    for k in range(8, -1, -1):
        series = 1 / (2 * k + 1) - t * t * series
    angle = where(size > 1, math.pi / 2 - 8 * t * series, 8 * t * series)
    return with_slopes(angle * x.map("sign"), (x, 1 / (1 + x * x)))


def _nan_to_num(x: Value, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Value:
    """The recorder gives the bounds, which depend on the type."""
    x = where(x.equals(x), x, nan or 0)
    return where(x.equals(math.inf), posinf, where(x.equals(-math.inf), neginf, x))


def _truth(x: Any) -> Any:
    if not isinstance(x, Value):
        return float(bool(x))
    return x if x.graph[x.node].op == "indicator" else x.equals(0) < 1


def _squared_error(x: Value, y: Value, reduction: int = 1) -> Value:
    if reduction != 0:
        raise mixes_sequences()
    return (x - y) * (x - y)


def _masked_fill(x: Value, mask: Value, value: Any) -> Value:
    return where(mask < 1, x, value)


# Their operands are broadcast together.
POINTWISE: dict[str, Translation] = {
    **{
        name: _mapping(name)
        for name in "abs ceil cos erf exp expm1 floor log log1p relu rsqrt sigmoid silu sin sqrt "
        "tanh".split()
    },
    "add": lambda x, y, alpha=1: x + y * alpha,
    "sub": lambda x, y, alpha=1: x - y * alpha,
    "rsub": lambda x, y, alpha=1: y - x * alpha,
    "mul": lambda x, y: x * y,
    "div": _divide,
    "floor_divide": lambda x, y: _divide(x, y, "floor"),
    "remainder": lambda x, y: x - y * _divide(x, y, "floor"),
    "fmod": lambda x, y: x - y * _divide(x, y, "trunc"),
    "neg": lambda x: -x,
    "reciprocal": lambda x: 1 / x,
    "pow": _power,
    "addcmul": lambda x, y, z, value=1: x + y * z * value,
    "addcdiv": lambda x, y, z, value=1: x + y / z * value,
    "lerp": _lerp,
    "exp2": lambda x: combine("pow", 2, x),
    "log2": lambda x: x.map("log") / math.log(2),
    "log10": lambda x: x.map("log") / math.log(10),
    "logaddexp": _logaddexp,
    "logit": _logit,
    "xlogy": lambda x, y: where(x.equals(0) * y.equals(y), 0, x * y.map("log")),
    "tan": lambda x: x.map("sin") / x.map("cos"),
    "atan": _atan,
    "sinh": lambda x: (x.map("expm1") - (-x).map("expm1")) / 2,
    "cosh": lambda x: (x.map("exp") + (-x).map("exp")) / 2,
    "atanh": lambda x: (x.map("log1p") - (-x).map("log1p")) / 2,
    "sign": lambda x: with_slopes((x > 0) - (x < 0), (x, 0)),
    "sgn": lambda x: with_slopes((x > 0) - (x < 0), (x, 0)),
    "heaviside": lambda x, at_zero: where(x.equals(0), at_zero, x > 0),
    "round": _round,
    "trunc": _trunc,
    "frac": lambda x: x - _trunc(x),
    "maximum": lambda x, y: _extreme("max", x, y, 0.5),
    "minimum": lambda x, y: _extreme("min", x, y, 0.5),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, max: _clamp(x, None, max),
    "nan_to_num": _nan_to_num,
    "hardtanh": _hardtanh,
    "hardsigmoid": lambda x: _hardtanh(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * _hardtanh(x + 3, 0, 6) / 6,
    "hardshrink": lambda x, limit=0.5: where(x.map("abs") <= limit, 0, x),
    "softshrink": lambda x, limit=0.5: where(x.map("abs") <= limit, 0, x - limit * x.map("sign")),
    "threshold": lambda x, threshold, value: where(x <= threshold, value, x),
    "leaky_relu": lambda x, slope=0.01: x.map("leaky_relu", (("alpha", float(slope)),)),
    "_prelu_kernel": lambda x, slope: where(x > 0, x, x * slope),
    "elu": _elu,
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    "gelu": lambda x, approximate="none": x.map("gelu", (("approximate", approximate == "tanh"),)),
    "softplus": _softplus,
    "mish": lambda x: x * _softplus(x).map("tanh"),
    "log_sigmoid_forward": lambda x: (x.map("logsigmoid"), None),
    "lt": lambda x, y: x < y,
    "le": lambda x, y: x <= y,
    "gt": lambda x, y: x > y,
    "ge": lambda x, y: x >= y,
    "eq": lambda x, y: x.equals(y),
    "ne": lambda x, y: x.equals(y) < 1,
    "isnan": lambda x: x.equals(x) < 1,
    "isinf": lambda x: x.map("abs").equals(math.inf),
    "logical_not": lambda x: x.equals(0),
    "logical_and": lambda x, y: _truth(x) * _truth(y),
    "logical_or": lambda x, y: _truth(x) + _truth(y) > 0,
    "logical_xor": lambda x, y: (_truth(x) + _truth(y)).equals(1),
    "mse_loss": _squared_error,
    "where": where,
    "masked_fill": _masked_fill,
    "clone": lambda x, memory_format=None: x,
    "copy": lambda x, source, non_blocking=False: x.graph.literal(0, x.shape, x.axis) + source,
    "fill": lambda x, value: x.graph.literal(0, x.shape, x.axis) + value,
    "zero": lambda x: x.graph.literal(0, x.shape, x.axis),
    "_to_copy": lambda x, **options: x,
}


def converted(x: Value, source: torch.dtype, target: torch.dtype) -> Value:
    """The numbers that a tensor of another type would hold."""
    if source in (target, torch.bool) or target.is_floating_point:
        return x
    if target is torch.bool:
        return _truth(x)  # type: ignore[no-any-return]
    return _trunc(x.detach()) if source.is_floating_point else x


def _without(x: Value, dims: Dims, total: Value, keepdim: bool) -> Value:
    """A reduction of x, in the shape that `keepdim` asks for."""
    if keepdim or total.axis is None:
        return total
    axes = x.axes(dims)
    shape = tuple(size for k, size in enumerate(total.shape) if k not in axes)
    return replace(total, shape=shape, axis=total.axis - sum(k < total.axis for k in axes))


def _reduction(function: Callable[..., Value]) -> Translation:
    def translation(x: Value, dim: Dims = None, keepdim: bool = False, **options: Any) -> Value:
        options.pop("dtype", None)
        return _without(x, dim, function(x, dim, **options), keepdim)

    return translation


def _count(x: Value, dims: Dims) -> int:
    return math.prod(x.shape[axis] for axis in x.axes(dims))


def _mean(x: Value, dims: Dims) -> Value:
    return x.reduced("sum", dims) / _count(x, dims)


def _variance(x: Value, dims: Dims, correction: float | None = None) -> Value:
    deviation = x - _mean(x, dims)
    freedom = max(_count(x, dims) - (1 if correction is None else correction), 0)
    return (deviation * deviation).reduced("sum", dims) / freedom


def root(x: Value) -> Value:
    """A square root whose slope at 0 is 0, as for a norm."""
    return where(x.equals(0), 0, x.map("sqrt"))


def _largest(x: Value, dims: Dims) -> Value:
    return x.detach().reduced("largest", dims)


def _chosen(x: Value, dims: Dims, top: Value, weights: Value) -> Value:
    """`top`, whose gradient goes to the elements of x by those weights."""
    if not x.graph[x.node].has_gradient:
        return top
    return top + combine("slope", x, weights).reduced("sum", dims)


def _amax(x: Value, dims: Dims) -> Value:
    """Equal elements share the gradient."""
    top = _largest(x, dims)
    ties = x.equals(top)
    return _chosen(x, dims, top, ties / ties.reduced("sum", dims))


def _positions(x: Value, dim: int) -> Value:
    """0, 1, 2 and so on along an axis."""
    (axis,) = x.axes(dim)
    numbers = torch.arange(x.shape[axis], dtype=torch.float32, device=x.graph.device)
    numbers = numbers.reshape(-1, *[1] * (len(x.shape) - axis - 1))
    return Value(x.graph, x.graph.constant(numbers), tuple(numbers.shape))


def _argmax(x: Value, dim: Any) -> Value:
    """The first of equal elements, or the first NaN."""
    size = _count(x, dim)
    candidates = x.equals(_largest(x, dim)) + (x.equals(x) < 1)
    return size - _largest(candidates * (size - _positions(x, dim)), dim)


def _max(x: Value, dim: Any = None, keepdim: bool = False) -> tuple[Value, Value]:
    index = _argmax(x, dim)
    top = _chosen(x, dim, _largest(x, dim), index.equals(_positions(x, dim)))
    return _without(x, dim, top, keepdim), _without(x, dim, index, keepdim)


def _min(x: Value, dim: Any = None, keepdim: bool = False) -> tuple[Value, Value]:
    top, index = _max(-x, dim, keepdim)
    return -top, index


def _logsumexp(x: Value, dims: Dims) -> Value:
    top = _largest(x, dims)
    shift = where(top.map("abs").equals(math.inf), 0, top)
    return (x - shift).map("exp").reduced("sum", dims).map("log") + shift


def _norm(x: Value, ord: Any = 2, dim: Dims = None, keepdim: bool = False, **options: Any) -> Value:
    if ord == 2:
        norm = root((x * x).reduced("sum", dim))
    elif ord == math.inf:
        norm = _amax(x.map("abs"), dim)
    elif ord >= 1:
        total = _power(x.map("abs"), ord).reduced("sum", dim)
        norm = where(total.equals(0), 0, _power(total, 1 / ord))
    else:
        raise Untraceable(f"it takes a norm of order {ord}")
    return _without(x, dim, norm, keepdim)


def _softmax(op: str) -> Translation:
    def translation(x: Value, dim: int, half_to_float: bool = False) -> Value:
        outer, count, inner = x.around(x.axes(dim)[0])
        if inner == 1 and not 1 < outer <= MAX_PARTS:
            return replace(x, node=x.graph.compute(op, [x.dense()], x.size, (outer, count)))
        shifted = x - _largest(x, dim)
        powers = shifted.map("exp")
        total = powers.reduced("sum", dim)
        return powers / total if op == "softmax" else shifted - total.map("log")

    return translation


def _standardized(x: Value, axes: Sequence[int], eps: float) -> Value:
    """The axes are the last ones."""
    count = _count(x, axes)
    if 1 < x.size // count <= MAX_PARTS:
        return (x - _mean(x, axes)) * (_variance(x, axes, 0) + eps).map("rsqrt")
    return replace(x, node=x.graph.compute("layer_norm", [x.dense()], x.size, (count, eps)))


def _affine(x: Value, weight: Value | None, bias: Value | None, shape: Sequence[int]) -> Value:
    def laid_out(value: Value) -> Value:
        return value if value.shape == tuple(shape) else value.through(torch.reshape, tuple(shape))

    x = x if weight is None else x * laid_out(weight)
    return x if bias is None else x + laid_out(bias)


def _layer_norm(x: Value, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    return _affine(_standardized(x, range(-len(shape), 0), eps), weight, bias, shape), None, None


def _per_channel(x: Value) -> tuple[int, ...]:
    return (x.shape[x.axes(1)[0]], *[1] * (len(x.shape) - 2))


def _group_norm(x: Value, weight: Any, bias: Any, *sizes: Any) -> Any:
    *_, groups, eps = sizes
    grouped = x.along(0).reshaped((x.shape[0], groups, x.size // x.shape[0] // groups))
    standard = _standardized(grouped, [-1], eps).reshaped(x.shape)
    return _affine(standard, weight, bias, _per_channel(x)), None, None


def _glu(x: Value, dim: int = -1) -> Value:
    first, second = (x.pick(half, x.axis) for half in np.split(x.numbers(), 2, x.axes(dim)[0]))
    return first * second.map("sigmoid")


def _cumsum(x: Value, dim: int, **options: Any) -> Value:
    return replace(x, node=x.graph.compute("cumsum", [x.dense()], x.size, x.around(x.axes(dim)[0])))


def _add_product(z: Value, x: Value, y: Value, beta: float = 1, alpha: float = 1) -> Value:
    x, y = (x.along(0), y) if x.axis is None and y.axis is None else (x, y)
    result, z = aligned([product(x, y) * alpha, z])
    return result + z * beta if beta else result  # type: ignore[no-any-return]


def _matrix_by_vector(x: Value, y: Value) -> Value:
    return product(x, y.through(torch.unsqueeze, 1)).reshaped(x.shape[:1])


def _scatter(x: Value, dim: int, index: Value, value: Any) -> Value:
    """Only one element of each line, as for the result of an argmax."""
    x, index = aligned([x, index])
    if isinstance(value, Value) or index.shape != x.reduced("sum", dim).shape:
        raise Untraceable("it scatters more than one number")
    return where(index.equals(_positions(x, dim)), value, x)


def _pad(x: Value, paddings: Sequence[int], value: float = 0) -> Value:
    if x.axis is None or len(paddings) > 2 * (len(x.shape) - x.axis - 1):
        raise mixes_sequences()
    both = x.graph.joined([x.dense(), x.graph.literal(value, [1], 0).dense()])
    columns = torch.constant_pad_nd(torch.from_numpy(x.numbers()), paddings, x.size)
    return Value(x.graph, both, (x.size + 1,), 0).pick(columns.numpy(), x.axis)


OTHERS: dict[str, Translation] = {
    "mm": product,
    "bmm": product,
    "mv": _matrix_by_vector,
    "addmm": _add_product,
    "baddbmm": _add_product,
    "sum": _reduction(lambda x, dims: x.reduced("sum", dims)),
    "mean": _reduction(_mean),
    "amax": _reduction(_amax),
    "amin": _reduction(lambda x, dims: -_amax(-x, dims)),
    "argmax": _reduction(_argmax),
    "argmin": _reduction(lambda x, dim: _argmax(-x, dim)),
    "any": _reduction(lambda x, dims: _truth(x).reduced("sum", dims) > 0),
    "all": _reduction(lambda x, dims: x.equals(0).reduced("sum", dims) < 1),
    "logsumexp": _reduction(_logsumexp),
    "var": _reduction(_variance),
    "std": _reduction(lambda x, dims, **options: root(_variance(x, dims, **options))),
    "var_mean": lambda x, dim=None, keepdim=False, **options: (
        OTHERS["var"](x, dim, keepdim, **options),
        OTHERS["mean"](x, dim, keepdim),
    ),
    "max": _max,
    "min": _min,
    "linalg_vector_norm": _norm,
    "_softmax": _softmax("softmax"),
    "_log_softmax": _softmax("log_softmax"),
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    "glu": _glu,
    "cumsum": _cumsum,
    "scatter": _scatter,
    "constant_pad_nd": _pad,
}


def _bernoulli(x: Value, p: Any) -> Value:
    if isinstance(p, Value):
        return x.graph.noise(x, "uniform_") < p
    return x.graph.noise(x, "bernoulli_", p)


def _dropout(x: Value, p: float, train: bool | None) -> tuple[Value, Value | None]:
    if train is False:
        return x, None
    kept = _bernoulli(x, 1 - p)
    return x * (kept * (1 / (1 - p) if p < 1 else 0)), kept


def _multinomial(x: Value, samples: int, replacement: bool = False) -> Value:
    """The winner of a race of exponential clocks, with the probabilities as their rates."""
    if samples != 1:
        raise Untraceable("it draws several samples from one distribution")
    return _argmax(x / x.graph.noise(x, "exponential_"), -1)


def _drawing(method: str) -> Translation:
    return lambda x, *parameters: x.graph.noise(x, method, *parameters)


# Their first argument is a tensor with the shape of the noise, which the recorder adds if need be.
RANDOM: dict[str, Translation] = {
    "rand": _drawing("uniform_"),
    "rand_like": _drawing("uniform_"),
    "uniform": _drawing("uniform_"),
    "randn": _drawing("normal_"),
    "randn_like": _drawing("normal_"),
    "exponential": _drawing("exponential_"),
    "cauchy": _drawing("cauchy_"),
    "log_normal": _drawing("log_normal_"),
    "normal": lambda x, mean=0, std=1: (x.graph.noise(x, "normal_") * std + mean).detach(),
    "bernoulli": _bernoulli,
    "multinomial": _multinomial,
    "native_dropout": _dropout,
}
