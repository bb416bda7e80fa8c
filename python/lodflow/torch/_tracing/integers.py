"""Operators on integer inputs, which PyTorch runs for all steps at once, in the prelude.

That keeps them exact, and an embedding then checks its indices as PyTorch's always do.
"""

from typing import Any

import torch
from torch import Tag, Tensor

from lodflow.torch._tracing.graph import Operand
from lodflow.torch._tracing.tensors import Tensors, is_integer
from lodflow.torch._tracing.translations import POINTWISE
from lodflow.torch._tracing.trees import mapped, tensors_of
from lodflow.torch._tracing.values import Value

_LOOK_UPS = {"embedding", "index", "index_select", "one_hot"}


def run_ahead(
    known: Tensors, function: Any, name: str, args: Any, kwargs: Any, result: Any
) -> bool:
    """Makes the result a further input, if it can."""
    tensors = tensors_of((args, kwargs))
    rows = {id(x): x for x in tensors if known.has_rows(x)}
    if not are_whole(list(rows.values())) or not isinstance(result, Tensor):
        return False
    if name in _LOOK_UPS:
        is_first_axis = name != "index_select" or args[1] == 0
        is_plain = name != "embedding" or not any(args[3:4])  # It may scale by frequency.
        is_alone = name != "index" or len(args[1]) == 1
        if list(rows) != [id(tensors[-1])] or not (is_first_axis and is_plain and is_alone):
            return False
        if name == "index_select":  # It takes only a vector of indices.
            function, args = torch.ops.aten.index.Tensor, (args[0], [args[2]])
    elif name not in POINTWISE and Tag.pointwise not in function.tags:
        return False
    elif any((x.dim() == result.dim()) != (id(x) in rows) for x in tensors):
        return False  # Then the axis of the sequences would not stay the first, or not for all.

    graph = known.graph
    operands = {key: _all_steps(known.stored_value(x)) for key, x in rows.items()}
    if None in operands.values() or result.device != graph.device:
        return False
    args, kwargs = mapped(lambda x: operands.get(id(x)) or known.operand(x), (args, kwargs))
    node = graph.feed("input", graph.call(function, *args, **kwargs), result.shape[1:])
    known.memories.bind(result, Value(graph, node, (1, *result.shape[1:]), 0))
    return True


def are_whole(tensors: list[Tensor]) -> bool:
    """Whether they are all integers or bool, and not all bool."""
    dtypes = [tensor.dtype for tensor in tensors]
    return any(map(is_integer, dtypes)) and not any(dtype.is_floating_point for dtype in dtypes)


def _all_steps(value: Value) -> Operand | None:
    """The tensor of the prelude that has a value's rows for all steps, if there is one."""
    node = value.graph[value.node]
    start, stop = node.attribute if node.op == "slice" else (0, node.width)
    node = value.graph[node.operands[0]] if node.op == "slice" else node
    if node.op != "input" or (value.axis, value.shape[0], value.size) != (0, 1, stop - start):
        return None
    source = Operand(node.operands[0])
    if value.shape[1:] == node.attribute:
        return source
    rank = len(node.attribute)
    return Operand(value.graph.call(_row_part, source, rank, start, stop, value.shape[1:]))


def _row_part(rows: Tensor, rank: int, start: int, stop: int, shape: list[int]) -> Tensor:
    leading = rows.shape[: rows.dim() - rank]
    return rows.reshape(*leading, -1)[..., start:stop].reshape(*leading, *shape)
