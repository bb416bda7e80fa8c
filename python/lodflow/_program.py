"""Programs under construction, and their variables."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import Token
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from lodflow import _arithmetic, _core, _functions, _indexing, _reductions, _shapes, ops
from lodflow._arrays import Array, dtype_name
from lodflow._core import Attribute, Error
from lodflow._current import as_list, building, current
from lodflow._explain import Explanation, explain
from lodflow._lines import Lines


class Program:
    """A model's computation. Inputs, parameters and operators are added to it inside `with`.

    Each operator is checked as it is added, so a mistake raises at the line that made it.
    """

    def __init__(self) -> None:
        self._builder = _core.Builder()
        self._lines = Lines()
        self._builder.observe(self._lines.note)
        self._identity = os.urandom(16)  # Its copies and models have it too.
        self._names: set[str] = set()
        self._layers: Counter[str] = Counter()
        self._blocks = [_Block(per_sequence=False)]
        self._entries: list[Token[Program]] = []

    def __enter__(self) -> "Program":
        self._entries.append(building.set(self))
        return self

    def __exit__(self, *exception: object) -> None:
        building.reset(self._entries.pop())

    def __str__(self) -> str:
        """The program in protobuf's text form, as a .pbtxt file holds it."""
        return self._builder.program().text()

    def explain(self, fetches: "str | Var | Sequence[str | Var]" = ()) -> Explanation:
        """Which path each loop takes and why, as `Model.explain` tells it."""
        names = [x if isinstance(x, str) else self._name_of(x) for x in as_list(fetches)]
        return explain(self._builder.program(), self._lines, names)

    def __getstate__(self) -> dict[str, Any]:
        if len(self._blocks) > 1:
            raise Error("a program cannot be copied from inside one of its loops")
        written = self._builder.program().to_bytes(), self._builder.startup().to_bytes()
        own = {name: getattr(self, name).copy() for name in ("_names", "_layers", "_blocks")}
        return vars(self) | own | {"_builder": written, "_entries": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._builder = _core.Builder(*map(_core.ProgramDesc.from_bytes, state["_builder"]))
        self._lines = state.get("_lines", Lines()).copy()
        self._builder.observe(self._lines.note)

    def _claim(self, name: str) -> str:
        if name in self._names or name.endswith(".tmp") or "@" in name:
            why = "is taken" if name in self._names else "has a form that lodflow keeps for itself"
            raise Error(f"the name '{name}' {why}")
        return name

    def _declared(self, name: str) -> "Var":
        self._names.add(name)
        return Var(self, name, self._blocks[0])

    def _variable(self, name: str) -> "Var":
        return Var(self, name, self._blocks[-1])

    def _name_of(self, var: object) -> str:
        """The name of a variable that an operator may use here."""
        if not isinstance(var, Var):
            raise TypeError(f"expected a variable of the program, not {type(var).__name__}")
        if var._program is not self:
            raise Error(f"{var} belongs to another program")
        if var._block not in self._blocks:
            raise Error(f"{var} was made inside a loop, and does not exist outside it")
        inner = self._blocks[self._blocks.index(var._block) + 1 :]
        if any(block.per_sequence for block in inner) and var._tensor and var.shape[0] < 0:
            raise Error(
                f"{var} comes from outside the scan, and its rows are not those of a step; "
                "pass it in `inputs` or `static`"
            )
        return var.name

    @contextmanager
    def _nested(self, per_sequence: bool) -> Iterator[None]:
        self._blocks.append(_Block(per_sequence))
        try:
            yield
        finally:
            self._blocks.pop()


class _Block:
    def __init__(self, per_sequence: bool) -> None:
        self.per_sequence = per_sequence  # Whether its rows are the running sequences, by length.


class _Description(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    lod_level: int


Value: TypeAlias = "Var | float | Array | np.generic | Sequence[Any]"
_Operator = Callable[["Var", Value], "Var"]


def _both_ways(kind: Callable[..., Any], ufunc: np.ufunc) -> tuple[_Operator, _Operator]:
    return lambda x, other: kind(ufunc, x, other), lambda x, other: kind(ufunc, other, x)


class Var(_arithmetic.Operand):
    """A variable of a program. It has a shape and a type, but no value until a model runs.

    Its operators, methods and indexing add to the program what NumPy's would compute, with the
    same types. What keeps the rows keeps their LoD.
    """

    __array_ufunc__ = None  # Makes NumPy's scalars and arrays defer to the operators below.

    def __init__(self, program: Program, name: str, block: _Block) -> None:
        self.name = name
        self._program = program
        self._block = block
        var = program._builder.describe(name)
        self._tensor = (
            None if var is None else _Description(tuple(var.shape), var.dtype, var.lod_level)
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """A size that is known only in a run is -1."""
        return self._described().shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> str:
        return self._described().dtype

    @property
    def lod_level(self) -> int:
        return self._described().lod_level

    def _described(self) -> _Description:
        if self._tensor is None:
            raise Error(f"{self} is not a tensor")
        return self._tensor

    def __repr__(self) -> str:
        if self._tensor is None:
            return f"Var({self.name!r})"
        return f"Var({self.name!r}, {self.dtype} {list(self.shape)}, lod_level={self.lod_level})"

    def __bool__(self) -> NoReturn:
        raise TypeError(f"{self} has no value while the program is built; choose with ops.where")

    def __array__(self, *arguments: object, **options: object) -> NoReturn:
        raise TypeError(f"{self} has no value for NumPy to work on; use its methods, or ops")

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        """Without this, `np.sum(x)` would call the method, with arguments that only arrays take."""
        if function in (np.shape, np.ndim):
            return getattr(self, function.__name__)
        return self.__array__()

    def __iter__(self) -> NoReturn:
        raise TypeError(f"{self} has no items while the program is built; loop with lodflow.scan")

    __add__, __radd__ = _both_ways(_arithmetic.arithmetic, np.add)
    __sub__, __rsub__ = _both_ways(_arithmetic.arithmetic, np.subtract)
    __mul__, __rmul__ = _both_ways(_arithmetic.arithmetic, np.multiply)
    __truediv__, __rtruediv__ = _both_ways(_arithmetic.arithmetic, np.true_divide)
    __floordiv__, __rfloordiv__ = _both_ways(_arithmetic.arithmetic, np.floor_divide)
    __mod__, __rmod__ = _both_ways(_arithmetic.arithmetic, np.remainder)
    __pow__, __rpow__ = _both_ways(_arithmetic.arithmetic, np.power)
    __matmul__, __rmatmul__ = _both_ways(_arithmetic.arithmetic, np.matmul)
    __and__, __rand__ = _both_ways(_arithmetic.logic, np.bitwise_and)
    __or__, __ror__ = _both_ways(_arithmetic.logic, np.bitwise_or)
    __xor__, __rxor__ = _both_ways(_arithmetic.logic, np.bitwise_xor)
    __lt__, __gt__ = _both_ways(_arithmetic.comparison, np.less)
    __le__, __ge__ = _both_ways(_arithmetic.comparison, np.less_equal)

    def __eq__(self, other: object) -> "Var":  # type: ignore[override]
        return self._compared(np.equal, other)

    def __ne__(self, other: object) -> "Var":  # type: ignore[override]
        return self._compared(np.not_equal, other)

    __hash__ = object.__hash__

    def _compared(self, ufunc: np.ufunc, other: object) -> "Var":
        result: Var = NotImplemented
        if other is not None and not isinstance(other, str):
            result = _arithmetic.comparison(ufunc, self, other)
        return result

    def __invert__(self) -> "Var":
        return self ^ True

    __pos__: Callable[["Var"], "Var"] = _arithmetic.positive
    __neg__: Callable[["Var"], "Var"] = _arithmetic.negative
    __abs__: Callable[["Var"], "Var"] = _arithmetic.absolute

    __getitem__ = _indexing.getitem

    sum = _reductions.sum
    prod = _reductions.prod
    mean = _reductions.mean
    var = _reductions.var
    std = _reductions.std
    max = _reductions.max
    min = _reductions.min
    argmax = _reductions.argmax
    argmin = _reductions.argmin
    any = _reductions.any
    all = _reductions.all
    cumsum = _reductions.cumsum

    reshape = _shapes.reshape
    ravel = _shapes.ravel
    flatten = _shapes.ravel
    squeeze = _shapes.squeeze
    transpose = _shapes.transpose
    swapaxes = _shapes.swapaxes

    astype = _functions.astype
    clip = _functions.clip
    round = _functions.round

    @property
    def T(self) -> "Var":
        """The axes in reverse order."""
        return self.transpose()

    def split(self, count: int) -> list["Var"]:
        """Equal parts of the last axis."""
        return ops.split(self, num=count, axis=self.ndim - 1)


class Initializer(NamedTuple):
    """The operator that gives a parameter its first value."""

    operator: str
    attributes: Mapping[str, float]


def uniform(limit: float) -> Initializer:
    """Values between -limit and limit."""
    return Initializer("uniform_random", {"min": -limit, "max": limit})


def gaussian(deviation: float) -> Initializer:
    """Normally distributed values around 0."""
    return Initializer("gaussian_random", {"std": deviation})


def input(
    name: str, shape: Sequence[int] = (-1, 1), dtype: DTypeLike = "float32", lod_level: int = 0
) -> Var:
    """Declares what a run is fed. `shape` is that of all rows together, with -1 for any size."""
    program = current()
    if not shape or min(shape) < -1:
        raise Error(f"input '{name}' needs sizes of -1 or more, not the shape {shape}")
    if lod_level > 0 and shape[0] != -1:
        raise Error(f"the shape of '{name}' must start with -1, for its rows: {[-1, *shape]}")
    program._builder.input(program._claim(name), shape, dtype_name(dtype), lod_level)
    return program._declared(name)


def parameter(
    name: str,
    shape: Sequence[int],
    initial: Initializer | float | None = None,
    dtype: DTypeLike = "float32",
    trainable: bool = True,
) -> Var:
    """Declares a variable that keeps its value between runs, and is saved with the model.

    By default a vector starts as zeros, and a matrix uniform in Glorot's range.
    """
    program = current()
    if not shape or min(shape) < 1:
        raise Error(f"parameter '{name}' needs positive sizes, not the shape {shape}")
    if initial is None:
        fans = math.prod(shape[:-1]) + shape[-1]
        initial = uniform(math.sqrt(6 / fans)) if len(shape) > 1 else 0
    if not isinstance(initial, Initializer):
        if np.ndim(initial) > 0:
            raise TypeError(f"give '{name}' an array once there is a model, through model.scope")
        initial = Initializer("fill_constant", {"value": initial})
    attributes = {key: Attribute(float(value)) for key, value in initial.attributes.items()}
    program._builder.parameter(
        program._claim(name), shape, dtype_name(dtype), initial.operator, attributes
    )
    if not trainable:
        program._builder.stop_gradient(name)
    return program._declared(name)


def output(name: str, value: Var) -> Var:
    """Makes `value` one of the results that calling the model gives, under that name."""
    program = current()
    if len(program._blocks) > 1:
        raise Error(f"output '{name}' is inside a loop; return it from the step instead")
    inputs = {"X": [program._name_of(value)]}
    program._builder.write("assign", inputs, {"Out": [program._claim(name)]}, {})
    program._builder.fetch(name)
    return program._declared(name)


def stop_gradient(value: Var) -> Var:
    """The same value, through which no gradient flows back."""
    constant: Var = _arithmetic.detached(value)
    return constant
