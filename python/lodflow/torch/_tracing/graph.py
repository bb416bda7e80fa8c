"""The record of a step: a dataflow graph in two parts.

The *prelude* is the work that is the same at every step, such as `tanh(self.weight)`. PyTorch does
it before each run, so it may use any operator. Its nodes are whole tensors:

    captured k    the k-th tensor that the guards find, in a module or a closure
    argument k    the k-th of the scan's states, inputs and static inputs
    leading       the sizes of the axes that come before an input's rows
    constant      values that the step wrote out
    call          a function of PyTorch's, applied to its operands

The other nodes become the program. Each is a matrix with `width` columns, and with a row for each
sequence if it `varies`. These take their values from a node of the prelude:

    state, input, static, weight, columns

operations.py has all the rest.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lodflow._lines import Line
from lodflow.torch._tracing.errors import users_line

PRELUDE = frozenset({"captured", "argument", "leading", "constant", "call"})
FEEDS = frozenset({"state", "input", "static", "weight", "columns"})


class Node(NamedTuple):
    op: str
    operands: tuple[int, ...] = ()  # The positions of earlier nodes.
    attribute: Any = None
    width: int = 0
    varies: bool = False
    has_gradient: bool = False


class Operand(NamedTuple):
    """In the arguments of a call, the node at this position."""

    position: int


class Count(NamedTuple):
    """In the arguments of a call, this multiple of the number of sequences."""

    factor: int


class Graph:
    """Nodes in the order in which they are computed. Equal nodes are one."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.lines: list[Line | None] = []
        self.samples: dict[int, Any] = {}  # What nodes of the prelude were in the traced call.
        self._positions: dict[tuple[Node, str], int] = {}

    def __getitem__(self, position: int) -> Node:
        return self.nodes[position]

    def add(self, node: Node, line: Line | None = None) -> int:
        # Python takes 1, 1.0 and True for equal, but PyTorch does not.
        position = self._positions.setdefault((node, repr(node.attribute)), len(self.nodes))
        if position == len(self.nodes):
            self.nodes.append(node)
            self.lines.append(line or users_line())
        return position

    def compute(self, op: str, operands: Sequence[int], width: int, attribute: Any = None) -> int:
        nodes = [self[operand] for operand in operands]
        varies = any(node.varies for node in nodes)
        has_gradient = op not in ("detach", "indicator") and any(n.has_gradient for n in nodes)
        return self.add(Node(op, tuple(operands), attribute, width, varies, has_gradient))

    def call(self, function: Any, *args: Any, sample: Any = None, **kwargs: Any) -> int:
        """Adds to the prelude. The arguments name its nodes as `Operand`s."""
        operands: list[int] = []

        def frozen(value: Any) -> Any:
            if isinstance(value, Operand):
                operands.append(value.position)
                return Operand(len(operands) - 1)
            return tuple(map(frozen, value)) if isinstance(value, tuple | list) else value

        attribute = function, frozen(args), frozen(list(kwargs.items()))
        detaches = function is Tensor.detach
        has_gradient = not detaches and any(self[operand].has_gradient for operand in operands)
        position = self.add(Node("call", tuple(operands), attribute, has_gradient=has_gradient))
        if sample is None and all(operand in self.samples for operand in operands):
            with torch.no_grad():
                sample = run_call(attribute, [self.samples[k] for k in operands], 0)
        if sample is not None:
            self.samples[position] = sample
        return position

    def constant(self, tensor: Tensor) -> int:
        attribute = (
            tuple(tensor.flatten().tolist()),
            tuple(tensor.shape),
            tensor.dtype,
            tensor.device,
        )
        position = self.add(Node("constant", (), attribute))
        self.samples[position] = tensor
        return position

    def ancestors(self, roots: Iterable[int]) -> list[int]:
        """The roots and all that they are computed from, in order."""
        needed = set(roots)
        for position in range(max(needed, default=0), -1, -1):
            if position in needed:
                needed.update(self[position].operands)
        return sorted(needed)

    def substituted(self, root: int, replacements: Mapping[int, int]) -> int:
        """What `root` would be if those nodes were others."""
        copies = dict(replacements)
        for position in self.ancestors([root]):
            if position not in copies:
                node = _renumbered(self[position], copies.__getitem__)
                copies[position] = self.add(node, self.lines[position])
        return copies[root]

    def extracted(self, roots: Sequence[int]) -> tuple[list[Node], list[Line | None], list[int]]:
        """Only the nodes that the roots need, with their lines and the roots' new positions."""
        kept = self.ancestors(roots)
        number = {position: k for k, position in enumerate(kept)}.__getitem__
        nodes = [_renumbered(self[position], number) for position in kept]
        return nodes, [self.lines[position] for position in kept], list(map(number, roots))


def _renumbered(node: Node, number: Callable[[int], int]) -> Node:
    return node._replace(operands=tuple(map(number, node.operands)))


def run_call(attribute: Any, operands: Sequence[Any], count: int) -> Any:
    """The value of a `call` node, in a batch of `count` sequences."""
    function, args, kwargs = attribute
    return function(*_filled(args, operands, count), **dict(_filled(kwargs, operands, count)))


def _filled(template: tuple[Any, ...], operands: Sequence[Any], count: int) -> list[Any]:
    values = list(template)
    for k, item in enumerate(template):
        if type(item) is Operand:
            values[k] = operands[item.position]
        elif type(item) is tuple:
            values[k] = _filled(item, operands, count)
        elif type(item) is Count:
            values[k] = item.factor * count
    return values
