"""The tensors of a step as nodes of its graph.

A cell works on rows, so a node has no shape, only a width. Whatever merely moves elements about,
such as `chunk`, `stack` or `transpose`, comes down to a choice of columns; see `Value.pick`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lodflow._arrays import Array
from lodflow.torch._tracing.errors import Untraceable, mixes_sequences
from lodflow.torch._tracing.graph import PRELUDE, Graph, Node, Operand

# A cell has only slices of a row, and work on whole rows. Up to so many parts, work along an inner
# axis is written out in those terms, so that a cell can do it.
MAX_PARTS = 8
MAX_SLICES = 24
MAX_HEAD_VALUES = 256  # Of a state that has a matrix for each head.


class StepGraph(Graph):
    """The graph of a step that was given `count` sequences.

    If it `unrolls`, short inner axes are written out for a cell. A parallel scan needs them whole.
    """

    def __init__(self, count: int, device: torch.device, unrolls: bool) -> None:
        super().__init__()
        self.max_parts = MAX_PARTS if unrolls else 1
        self.max_slices = MAX_SLICES if unrolls else 1
        self.count = count
        self.device = device
        self.autocast = torch.is_autocast_enabled(device.type)
        self._draws = 0

    def literal(self, number: float, shape: Sequence[int] = (), axis: int | None = None) -> "Value":
        number = math.nan if math.isnan(number) else float(number)  # Tuples compare it by identity.
        return Value(self, self.add(Node("literal", (), number, 1)), tuple(shape), axis)

    def feed(self, op: str, source: int, shape: Sequence[int]) -> int:
        """The node that brings a tensor of the prelude, with rows of this shape, to the program."""
        if self.autocast and self._is_rounding(source):
            (source,) = self[source].operands  # The program has no use for 16 bits.
        sample = self.samples.get(source)
        if sample is not None and (sample.is_complex() or sample.layout is not torch.strided):
            raise Untraceable("it computes with a complex or sparse tensor")
        if sample is not None and sample.device != self.device:
            source = self.call(Tensor.to, Operand(source), self.device)
        varies = op not in ("weight", "columns")
        gradient = self[source].has_gradient
        return self.add(Node(op, (source,), tuple(shape), math.prod(shape), varies, gradient))

    def _is_rounding(self, source: int) -> bool:
        node = self[source]
        if node.op != "call" or node.attribute[0] is not torch.ops.aten._to_copy.default:
            return False
        return source in self.samples and self.samples[source].is_floating_point()

    def noise(self, like: "Value", method: str, *parameters: Any) -> "Value":
        """A further input, which a method of a tensor such as `normal_` draws for all steps."""
        self._draws += 1
        leading = Operand(self.add(Node("leading")))
        source = self.call(_draw, leading, like.size, self.device, method, parameters, self._draws)
        return replace(like, node=self.feed("input", source, [like.size]))

    def columns(self, node: int, start: int, stop: int) -> list[int]:
        """Nodes that side by side are these columns. They refer to no concat, and to no slice."""
        op, operands, attribute, width, *_ = self[node]
        if op == "slice":
            return self.columns(operands[0], attribute[0] + start, attribute[0] + stop)
        if op == "concat":
            ends = list(accumulate(self[part].width for part in operands))
            return [
                piece
                for part, first, end in zip(operands, [0, *ends], ends, strict=False)
                if first < stop and start < end
                for piece in self.columns(part, max(start, first) - first, min(stop, end) - first)
            ]
        whole = stop - start == width
        return [node if whole else self.compute("slice", [node], stop - start, (start, stop))]

    def joined(self, parts: Sequence[int]) -> int:
        width = sum(self[part].width for part in parts)
        return parts[0] if len(parts) == 1 else self.compute("concat", parts, width)

    def swapped(self, node: int, first: int, inner: int) -> int:
        """Transposes a row of the shape [first, second, inner] to [second, first, inner]."""
        width = self[node].width
        if first == 1 or first * inner == width:
            return node
        shape = first, width // first // inner, inner
        return self.compute("transpose", [node], width, (shape, (1, 0, 2)))


def _draw(
    leading: Sequence[int],
    width: int,
    device: torch.device,
    method: str,
    parameters: Sequence[Any],
    _number: int,  # It keeps two draws from being merged.
) -> Any:
    numbers = torch.empty(*leading, width, dtype=torch.float32, device=device)
    return getattr(numbers, method)(*parameters)


def _by_sequence(tensor: Tensor, axis: int, width: int) -> Tensor:
    return tensor.movedim(axis, 0).reshape(-1, width)


def _block_diagonal(blocks: Tensor) -> Any:
    return torch.block_diag(*blocks)


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of the step.

    If it has an `axis` along which the sequences lie, `shape` is that of one sequence's part, which
    usually has the size 1 there. Otherwise it is the same for all sequences, and `node` may be one
    of the prelude. A node of width 1 stands for all elements.
    """

    graph: StepGraph
    node: int
    shape: tuple[int, ...]
    axis: int | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def number(self) -> float | None:
        """The value of all its elements, if that is known."""
        node = self.graph[self.node]
        return node.attribute if node.op == "literal" else None

    @property
    def in_prelude(self) -> bool:
        return self.graph[self.node].op in PRELUDE

    def through(self, function: Any, *args: Any) -> "Value":
        """Applies a function of PyTorch's in the prelude."""
        source = self.node
        if self.number is not None:
            source = self.graph.call(torch.full, self.shape, self.number, device=self.graph.device)
        elif not self.in_prelude:
            raise Untraceable("it uses a computed tensor where only a weight can stand")
        node = self.graph.call(function, Operand(source), *args)
        return Value(self.graph, node, tuple(self.graph.samples[node].shape))

    def operand(self) -> int:
        """A node of the program."""
        if not self.in_prelude:
            return self.node
        flat = self if self.shape else self.through(Tensor.reshape, 1)
        return self.graph.feed("weight", flat.node, flat.shape)

    def dense(self) -> int:
        """A node with a row for each sequence, and a column for each element."""
        graph, node = self.graph, self.operand()
        if graph[node].varies and graph[node].width == self.size:
            return node
        filling = 0.0 if self.number is None else self.number
        rows = graph.add(Node("fill", (), filling, self.size, True))
        return graph.compute("add", [rows, node], self.size) if self.number is None else rows

    def along(self, axis: int) -> "Value":
        """The same tensor, taken to have the sequences along that axis."""
        if self.axis is not None:
            if self.axis != axis:
                raise mixes_sequences()
            return self
        group, rest = divmod(self.shape[axis], self.graph.count)
        if rest or not (self.in_prelude or self.number is not None):
            raise mixes_sequences()
        shape = (*self.shape[:axis], group, *self.shape[axis + 1 :])
        if self.number is not None:
            return replace(self, shape=shape, axis=axis)
        if axis == 0 and group == 1:
            return Value(self.graph, self.graph.feed("static", self.node, shape[1:]), shape, 0)
        rows = self.through(Tensor.unflatten, axis, (-1, group))
        rows = rows.through(_by_sequence, axis, math.prod(shape))
        return Value(self.graph, self.graph.feed("static", rows.node, rows.shape[1:]), shape, axis)

    # Moving elements.

    def numbers(self) -> Array:
        """The column of each element."""
        return np.arange(self.size).reshape(self.shape)

    def pick(self, columns: Array, axis: int | None) -> "Value":
        """The tensor whose elements are those columns of this one."""
        graph, flat = self.graph, columns.reshape(-1)
        result = Value(graph, self.node, columns.shape, axis)
        if graph[self.node].width == 1 or np.array_equal(flat, np.arange(self.size)):
            return result
        if graph[self.node].op == "transpose":
            (source,), (shape, axes) = graph[self.node].operands, graph[self.node].attribute
            before = Value(graph, source, shape, 0)
            return before.pick(before.numbers().transpose(axes).reshape(-1)[columns], axis)
        node, runs = self.dense(), _runs(flat, graph.max_slices)
        if runs is None and (core := _unstretched(columns)).size < columns.size:
            zeros = replace(result, node=graph.literal(0, columns.shape, axis).dense())
            return zeros + self.pick(core, axis)
        if runs is None and flat.size == self.size and (permutation := _permutation(columns)):
            return replace(result, node=graph.compute("transpose", [node], self.size, permutation))
        if runs is None and (woven := _woven(graph, node, flat)) is not None:
            return replace(result, node=woven)
        if (runs := runs or _runs(flat, MAX_SLICES)) is None:
            source = graph.constant(torch.tensor(flat, device=graph.device))
            indices = graph.feed("columns", source, flat.shape)
            return replace(result, node=graph.compute("gather", [node, indices], len(flat)))
        parts = []
        for first, length, step in runs:
            pieces = graph.columns(node, first, first + (length if step else 1))
            if not step and len(runs) > 1:
                pieces = [Value(graph, pieces[0], (length,), 0).dense()]
            parts += pieces
        return replace(result, node=graph.joined(parts))

    def transposed(self) -> "Value":
        """With its last two axes swapped."""
        if self.axis is None:
            return self.through(Tensor.transpose, -1, -2)
        last = len(self.shape) - 1
        axis = {last: last - 1, last - 1: last}.get(self.axis, self.axis)
        return self.pick(self.numbers().swapaxes(-1, -2), axis)

    def reshaped(self, shape: Sequence[int]) -> "Value":
        """The axis of the sequences must keep its place."""
        if self.in_prelude:
            return self.through(Tensor.reshape, tuple(shape))
        return replace(self, shape=tuple(shape))

    # Elementwise work.

    def map(self, op: str, attribute: Any = None) -> "Value":
        node = self.operand()
        width = self.graph[node].width
        return replace(self, node=self.graph.compute(op, [node], width, attribute))

    def detach(self) -> "Value":
        if not self.graph[self.node].has_gradient:
            return self
        if self.in_prelude:
            return replace(self, node=self.graph.call(Tensor.detach, Operand(self.node)))
        return self.map("detach")

    def __add__(self, other: Any) -> "Value":
        return combine("add", self, other)

    def __sub__(self, other: Any) -> "Value":
        return combine("sub", self, other)

    def __rsub__(self, other: Any) -> "Value":
        return combine("sub", other, self)

    def __mul__(self, other: Any) -> "Value":
        return combine("mul", self, other)

    def __truediv__(self, other: Any) -> "Value":
        return combine("div", self, other)

    def __rtruediv__(self, other: Any) -> "Value":
        return combine("div", other, self)

    def __neg__(self) -> "Value":
        return self * -1

    def __lt__(self, other: Any) -> "Value":
        return combine("indicator", self, other, "less")

    def __gt__(self, other: Any) -> "Value":
        return combine("indicator", other, self, "less")

    def __le__(self, other: Any) -> "Value":
        return combine("indicator", self, other, "less_equal")

    def __ge__(self, other: Any) -> "Value":
        return combine("indicator", other, self, "less_equal")

    def equals(self, other: Any) -> "Value":
        return combine("indicator", self, other, "equal")

    __radd__ = __add__
    __rmul__ = __mul__

    # Work across a row.

    def axes(self, dims: int | Sequence[int] | None) -> list[int]:
        """The axes that PyTorch's `dim` names. None of them may be that of the sequences."""
        rank = len(self.shape)
        listed = [dims] if isinstance(dims, int) else dims or range(rank)
        axes = sorted(dim % rank for dim in listed)
        if self.axis is None or self.axis in axes:
            raise mixes_sequences()
        return axes

    def around(self, axis: int) -> tuple[int, int, int]:
        return math.prod(self.shape[:axis]), self.shape[axis], math.prod(self.shape[axis + 1 :])

    def reduced(self, op: str, dims: int | Sequence[int] | None) -> "Value":
        """The "sum" or "largest" along those axes, which keep the size 1."""
        axes = self.axes(dims)
        first, last = axes[0], axes[-1] + 1
        if last - first > len(axes):
            return self.reduced(op, axes[1:]).reduced(op, first)
        outer, count = math.prod(self.shape[:first]), math.prod(self.shape[first:last])
        inner = math.prod(self.shape[last:])
        shape = (*self.shape[:first], *[1] * len(axes), *self.shape[last:])
        graph, node = self.graph, self.dense()

        def part(k: int, width: int) -> int:
            return graph.joined(graph.columns(node, k * width, (k + 1) * width))

        if count == 1:
            total = node
        elif inner == 1 and outer <= graph.max_parts:
            sums = [graph.compute(op, [part(k, count)], 1, (1, count, 1)) for k in range(outer)]
            total = graph.joined(sums)
        elif outer == 1 and count <= graph.max_parts:
            total = part(0, inner)
            for k in range(1, count):
                total = graph.compute(
                    "add" if op == "sum" else "max", [total, part(k, inner)], inner
                )
        else:
            total = graph.compute(op, [node], outer * inner, (outer, count, inner))
        return Value(graph, total, shape, self.axis)


def _unstretched(columns: Array) -> Array:
    """With the size 1 on each axis along which they do not change."""
    for axis in range(columns.ndim):
        first = columns.take([0], axis)
        columns = first if (columns == first).all() else columns
    return columns


def _permutation(columns: Array) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """The shape of a row, and the order of its axes that gives these columns, if there is one."""
    columns = columns.squeeze()
    strides = [columns.take(1, axis).flat[0] for axis in range(columns.ndim)]
    stored = np.argsort(strides)[::-1]
    if not np.array_equal(columns.transpose(stored).reshape(-1), np.arange(columns.size)):
        return None
    return tuple(columns.shape[axis] for axis in stored), tuple(np.argsort(stored).tolist())


def _woven(graph: StepGraph, node: int, columns: Array) -> int | None:
    """Those columns, if they are a few evenly spaced series of blocks that take turns.

    That is what `h[..., 0]`, `h.flip(-1)` and `stack(parts, -1)` choose on a short last axis.
    """
    starts = np.flatnonzero(np.diff(columns, prepend=-2) != 1)
    block = math.gcd(len(columns), *starts.tolist(), *columns[starts].tolist())
    blocks = columns[::block] // block
    for count in range(1, min(MAX_PARTS, len(blocks) // 2) + 1):
        if len(blocks) % count:
            continue
        table = blocks.reshape(-1, count)
        step, width = int(table[1, 0] - table[0, 0]), len(table) * block
        if step < 1 or (np.diff(table, axis=0) != step).any():
            continue
        parts = []
        for first in table[0].tolist():
            start, place = (first - first % step) * block, first % step * width
            if start + step * width > graph[node].width:
                return None
            window = graph.joined(graph.columns(node, start, start + step * width))
            parts += graph.columns(graph.swapped(window, len(table), block), place, place + width)
        return graph.swapped(graph.joined(parts), count, block)
    return None


def _runs(columns: Array, limit: int) -> list[tuple[int, int, int]] | None:
    """Each run of rising or of equal columns as its first, length and step, if there are few."""
    runs: list[tuple[int, int, int]] = []
    while len(columns) and len(runs) < limit:
        step = 0 if len(columns) > 1 and columns[1] == columns[0] else 1
        breaks = columns != columns[0] + step * np.arange(len(columns))
        length = int(breaks.argmax()) if breaks.any() else len(columns)
        runs.append((int(columns[0]), length, step))
        columns = columns[length:]
    return None if len(columns) else runs


def aligned(items: Sequence[Any]) -> list[Any]:
    """Operands that are broadcast together. A tensor that spans the sequences becomes static."""
    values = [item for item in items if isinstance(item, Value)]
    places = {value.axis - len(value.shape) for value in values if value.axis is not None}
    if len(places) > 1:
        raise mixes_sequences()
    if not places:
        return list(items)
    (place,) = places

    def spans(item: Any) -> bool:
        return isinstance(item, Value) and len(item.shape) >= -place and item.shape[place] != 1

    return [item.along(len(item.shape) + place) if spans(item) else item for item in items]


def combine(op: str, left: Any, right: Any, attribute: Any = None) -> Value:
    """An elementwise operation on two values or numbers, which are broadcast."""
    graph = (left if isinstance(left, Value) else right).graph
    x, y = aligned([v if isinstance(v, Value) else graph.literal(v) for v in (left, right)])
    shape = np.broadcast_shapes(x.shape, y.shape)
    axis = next((v.axis + len(shape) - len(v.shape) for v in (x, y) if v.axis is not None), None)
    neutral = {"add": 0, "sub": 0, "mul": 1, "div": 1}.get(op, math.nan)
    if y.number == neutral and x.shape == shape and x.axis == axis:
        return Value(graph, x.node, shape, axis)

    stretched = [_stretched(value, shape, (x, y)) for value in (x, y)]
    nodes = [node for node in stretched if node is not None]
    if len(nodes) == 2:
        width = max(graph[node].width for node in nodes)
        return Value(graph, graph.compute(op, nodes, width, attribute), shape, axis)
    nodes = [value.operand() for value in (x, y)]
    shapes = tuple(
        (1,) * len(shape)
        if graph[node].width == 1
        else (1,) * (len(shape) - len(v.shape)) + v.shape
        for v, node in zip((x, y), nodes, strict=True)
    )
    width = math.prod(np.broadcast_shapes(*shapes))
    node = graph.compute("broadcast", nodes, width, (op, attribute, shapes))
    return Value(graph, node, shape, axis)


def _stretched(value: Value, shape: tuple[int, ...], operands: Sequence[Value]) -> int | None:
    """A node with one column or with all, if that takes only a few slices, and a cell needs it."""
    graph, size = value.graph, math.prod(shape)
    if value.size in (1, size) or graph[value.node].width == 1:
        return value.operand()
    # Work without a state leaves the loop, and no cell takes a state of large matrices.
    has_state = any(graph[k].op == "state" for k in graph.ancestors(v.node for v in operands))
    if not has_state or (sum(n > 1 for n in shape) > 2 and size > MAX_HEAD_VALUES):
        return None
    columns = np.broadcast_to(value.numbers(), shape)
    if _runs(columns.reshape(-1), graph.max_parts) is None:
        return None
    if value.in_prelude:
        return value.through(Tensor.expand, shape).operand()
    return value.pick(columns, value.axis).node


def where(condition: Value, yes: Any, no: Any) -> Value:
    condition, yes, no = aligned([condition, yes, no])
    if _is_zero(no):
        return combine("add", combine("mask", yes, condition), no)
    chosen = yes if _is_zero(yes) else combine("mask", yes, condition)
    return combine("add", combine("mask", no, condition < 1), chosen)


def _is_zero(x: Any) -> bool:
    return bool((x.number if isinstance(x, Value) else x) == 0)


def with_slopes(value: Value, *pairs: tuple[Any, Any]) -> Value:
    """The value, whose slope with respect to the first of each pair is taken to be the second."""
    result = value.detach()
    for x, slope in pairs:
        if isinstance(x, Value) and x.graph[x.node].has_gradient:
            result += combine("slope", x, slope)
    return result


def product(x: Value, y: Value) -> Value:
    """The product of two matrices, or of two batches of them."""
    graph, rank = x.graph, len(x.shape)
    if x.axis is None and y.axis == rank - 1:
        return product(y.transposed(), x.transposed()).transposed()
    if rank == 3 and 0 in (x.axis, y.axis):
        x, y = x.along(0), y.along(0)
        matrix = y if x.shape[1] == 1 else x if y.shape[2] == 1 else None
        # A parallel scan reads a state only as it lies.
        if matrix and _is_transposed(matrix) and not _is_transposed(matrix.transposed()):
            return product(y.transposed(), x.transposed()).transposed()
        shape = (*x.shape[:2], y.shape[2])
        node = graph.compute("bmm", [x.dense(), y.dense()], math.prod(shape), (x.shape, y.shape))
        return Value(graph, node, shape, 0)
    if x.axis != rank - 2 or y.axis is not None:
        raise mixes_sequences()
    shape = (*x.shape[:-1], y.shape[-1])
    if y.shape[-1] == 1 and x.size > graph.max_slices * x.shape[-1]:
        # Many rows by a vector, as when a state is read out. A parallel scan can fuse this form.
        return (x * y.transposed()).reduced("sum", -1)
    if rank == 3 and x.shape[0] > 1:
        # Each head has a matrix of its own. Together they are one that is block-diagonal.
        if x.shape[1] > 1 or x.shape[0] > MAX_SLICES:
            raise Untraceable("it multiplies by too many different matrices")
        y = y.through(_block_diagonal)
    elif rank == 3:
        y = y.through(Tensor.squeeze, 0)
    matrix, transposed = _as_stored(y if y.in_prelude else y.through(Tensor.clone))
    attribute = x.shape[-2], transposed
    node = graph.compute("matmul", [x.dense(), matrix.operand()], math.prod(shape), attribute)
    return Value(graph, node, shape, x.axis)


def _is_transposed(matrix: Value) -> bool:
    return matrix.graph[matrix.node].op == "transpose"


def _as_stored(matrix: Value) -> tuple[Value, bool]:
    """The matrix before a transposition, which a product can do for nothing."""
    node = matrix.graph[matrix.node]
    if node.op != "call" or len(node.operands) != 1:
        return matrix, False
    function, args, _ = node.attribute
    swaps = (
        function is torch.ops.aten.t.default
        or (function is torch.ops.aten.permute.default and args[1][0] % 2 == 1)
        or (function in (torch.ops.aten.transpose.int, Tensor.transpose) and sum(args[1:]) % 2 == 1)
    )
    if not swaps:
        return matrix, False
    stored, transposed = _as_stored(Value(matrix.graph, node.operands[0], matrix.shape[::-1]))
    return stored, not transposed
