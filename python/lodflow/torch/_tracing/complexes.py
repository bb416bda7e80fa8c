"""Complex numbers, which a program has as *pairs*: with both parts on a last axis of size 2."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from operator import mul
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lodflow.torch._tracing.errors import Untraceable
from lodflow.torch._tracing.memories import moved
from lodflow.torch._tracing.translations import OTHERS, root
from lodflow.torch._tracing.trees import flatten, unflatten
from lodflow.torch._tracing.values import Value, aligned, product, where


def as_pairs(z: Tensor) -> Tensor:
    return torch.view_as_real(z.resolve_conj())


@dataclass(frozen=True)
class Complex:
    """Each part is a value or a number. `imag` is None for a real operand."""

    real: Any
    imag: Any = None

    @staticmethod
    def of(x: Any) -> "Complex":
        if isinstance(x, complex):
            return Complex(x.real, x.imag)
        return x if isinstance(x, Complex) else Complex(x)

    @staticmethod
    def from_pairs(pairs: Value) -> "Complex":
        if pairs.in_prelude:
            return Complex(*(pairs.through(torch.select, -1, k) for k in range(2)))
        return Complex(*(pairs.pick(pairs.numbers()[..., k], pairs.axis) for k in range(2)))

    def pairs(self) -> Value:
        graph = self.real.graph
        imag = self.imag if isinstance(self.imag, Value) else graph.literal(self.imag or 0)
        parts = aligned([self.real, imag])
        shape = np.broadcast_shapes(*(x.shape for x in parts))
        axis = next(x.axis + len(shape) - len(x.shape) for x in parts if x.axis is not None)
        zeros = _zeros(graph.literal(0, shape, axis))
        both = graph.joined([(x if x.shape == shape else zeros + x).dense() for x in parts])
        return Value(graph, graph.swapped(both, 2, 1), (*shape, 2), axis)

    def conjugate(self) -> "Complex":
        return Complex(self.real, -self.imag)

    def __add__(self, other: Any) -> "Complex":
        other = Complex.of(other)
        return Complex(self.real + other.real, _plus(self.imag, other.imag))

    def __mul__(self, other: Any) -> "Complex":
        return self if other == 1 else _bilinear(mul, self, other)

    def __truediv__(self, other: Any) -> "Complex":
        other = Complex.of(other)
        if other.imag is None:
            return Complex(*(None if x is None else x / other.real for x in self))
        # Scaling the divisor keeps its square from overflowing.
        scale = sum(x.detach().map("abs") if isinstance(x, Value) else abs(x) for x in other)
        unit: Complex = other / scale
        divisor = Complex(unit.real * other.real + unit.imag * other.imag)
        return self * unit.conjugate() / divisor

    def __iter__(self) -> Any:
        return iter((self.real, self.imag))


def _zeros(like: Value) -> Value:
    """With a column for each element, so that it stretches whatever is added to it."""
    return replace(like, node=like.graph.literal(0, like.shape, like.axis).dense())


def _plus(x: Any, y: Any) -> Any:
    return y if x is None else x if y is None else x + y


def _narrowed(x: Any) -> Complex:
    """Without an imaginary part that is known to be zeros, as after `x.to(torch.complex64)`."""
    real, imag = Complex.of(x)
    is_zero = isinstance(imag, Value) and imag.graph[imag.node][:3] == ("fill", (), 0)
    return Complex(real, None if is_zero else imag)


def _bilinear(multiply: Callable[[Any, Any], Any], x: Any, y: Any) -> Complex:
    (a, b), (c, d) = _narrowed(x), _narrowed(y)
    real = multiply(a, c) if b is None or d is None else multiply(a, c) - multiply(b, d)
    terms = [None if p is None or q is None else multiply(p, q) for p, q in ((a, d), (b, c))]
    return Complex(real, _plus(*terms))


def _by_parts(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Complex:
    """For a function that is linear in its complex arguments, and has no others to add to them."""
    leaves: list[Any] = []
    structure = flatten((args, kwargs), leaves)

    def of(part: str) -> Any:
        chosen = [getattr(x, part) if isinstance(x, Complex) else x for x in leaves]
        positional, named = unflatten(structure, chosen)
        return function(*positional, **named)

    return Complex(of("real"), of("imag"))


def _widened(x: Any) -> Complex:
    """With an imaginary part, which may be zeros."""
    real, imag = Complex.of(x)
    zeros = real.graph.literal(0, real.shape, real.axis) if isinstance(real, Value) else 0
    return Complex(real, zeros if imag is None else imag)


def _polar(size: Value, angle: Value) -> Complex:
    return Complex(size * angle.map("cos"), size * angle.map("sin"))


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": lambda x, y, alpha=1: Complex.of(x) + Complex.of(y) * alpha,
    "sub": lambda x, y, alpha=1: Complex.of(x) + Complex.of(y) * -alpha,
    "rsub": lambda x, y, alpha=1: Complex.of(y) + Complex.of(x) * -alpha,
    "mul": lambda x, y: Complex.of(x) * y,
    "div": lambda x, y: Complex.of(x) / y,
    "addcmul": lambda x, y, z, value=1: Complex.of(x) + Complex.of(y) * z * value,
    "neg": lambda z: z * -1,
    "reciprocal": lambda z: Complex(1) / z,
    "exp": lambda z: _polar(z.real.map("exp"), z.imag),
    "abs": lambda z: root(z.real * z.real + z.imag * z.imag),
    "_conj_physical": Complex.conjugate,
    "complex": Complex,
    "polar": _polar,
    "clone": lambda z, memory_format=None: z,
    "copy": lambda x, source, non_blocking=False: Complex(_zeros(Complex.of(x).real)) + source,
    "_to_copy": lambda x, **options: x,
    "where": lambda mask, x, y: _by_parts(where, mask, _widened(x), _widened(y)),
    "sum": lambda x, *args, **options: _by_parts(OTHERS["sum"], _widened(x), *args, **options),
    "mean": lambda x, *args, **options: _by_parts(OTHERS["mean"], _widened(x), *args, **options),
    "mm": partial(_bilinear, product),
    "bmm": partial(_bilinear, product),
    "mv": partial(_bilinear, OTHERS["mv"]),
    "addmm": lambda z, x, y, beta=1, alpha=1: _bilinear(product, x, y) * alpha + z * beta,
}


def translated(operator: Any, name: str, values: Any, dtype: torch.dtype) -> Value:
    """The result, of that type, of an operator that takes or gives complex numbers."""
    args, kwargs = values
    if name in ("cat", "stack", "flip", "roll", "repeat"):
        first = [*map(_widened, args[0])] if isinstance(args[0], list | tuple) else args[0]
        result = _by_parts(lambda *a, **k: moved(operator, (a, k)), first, *args[1:], **kwargs)
    elif name in _ARITHMETIC and (dtype.is_complex or dtype.is_floating_point):
        result = Complex.of(_ARITHMETIC[name](*args, **kwargs))
    else:
        raise Untraceable(f"it uses `aten::{name}`, which has no translation for complex numbers")
    value: Value = result.pairs() if dtype.is_complex else result.real
    return value
