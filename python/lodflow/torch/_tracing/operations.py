"""What each node of the graph is in lodflow, and in PyTorch.

lodflow's side writes the program. PyTorch's side computes the same step for a second derivative,
which a program does not have. A function takes the node and the values of its operands.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from lodflow import ops
from lodflow._program import Var, stop_gradient
from lodflow.torch._tracing.gradients import Slope
from lodflow.torch._tracing.graph import Node


class Operation(NamedTuple):
    write: Callable[..., Any]
    compute: Callable[..., Any]


def reshaped(x: Any, *shape: int) -> Any:
    """A Var or a tensor. A program's -1 is its number of rows."""
    if isinstance(x, Var):
        return x if x.shape == shape else ops.reshape(x, shape=shape)
    return x.reshape(shape)


def _function(name: str, compute: Any = None) -> Operation:
    compute = compute or getattr(torch, name)
    return Operation(
        lambda node, *operands: getattr(ops, name)(*operands, **dict(node.attribute or ())),
        lambda node, *operands: compute(*operands, *dict(node.attribute or ()).values()),
    )


def _on_parts(shape: Callable[[Any], tuple[int, ...]], write: Any, compute: Any) -> Operation:
    """Work along axis 2 of rows that are seen in a shape. A cell takes only axis 1 of a matrix."""

    def apply(function: Any) -> Any:
        def on_parts(node: Node, x: Any) -> Any:
            parts = shape(node)
            if math.prod(parts) == parts[1]:
                return function(node, x, 1)
            return reshaped(function(node, reshaped(x, -1, *parts), 2), -1, node.width)

        return on_parts

    return Operation(apply(write), apply(compute))


def _broadcast(side: int) -> Any:
    def apply(node: Node, *operands: Any) -> Any:
        op, attribute, shapes = node.attribute
        pairs = zip(operands, shapes, strict=True)
        parts = [reshaped(x, -1 if len(x.shape) == 2 else 1, *shape) for x, shape in pairs]
        result = OPERATIONS[op][side](node._replace(attribute=attribute), *parts)
        return reshaped(result, *[-1] * node.varies, node.width)

    return apply


def _matmul(multiply: Any) -> Any:
    def apply(node: Node, x: Any, matrix: Any) -> Any:
        rows, transposed = node.attribute
        x = x if rows == 1 else reshaped(x, -1, rows, x.shape[1] // rows)
        return reshaped(multiply(x, matrix, transposed), -1, node.width)

    return apply


def _bmm(multiply: Any) -> Any:
    def apply(node: Node, *operands: Any) -> Any:
        pairs = zip(operands, node.attribute, strict=True)
        return reshaped(multiply(*(reshaped(x, -1, *shape) for x, shape in pairs)), -1, node.width)

    return apply


def _transpose(permute: Any) -> Any:
    def apply(node: Node, x: Any) -> Any:
        shape, axes = node.attribute
        turned = permute(reshaped(x, -1, *shape), [0, *(axis + 1 for axis in axes)])
        return reshaped(turned, -1, node.width)

    return apply


_RELATIONS = {"less": torch.lt, "less_equal": torch.le, "equal": torch.eq}

OPERATIONS: dict[str, Operation] = {
    **{
        name: _function(name)
        for name in "abs ceil cos erf exp expm1 floor log log1p relu rsqrt sigmoid sign sin sqrt "
        "tanh".split()
    },
    **{
        name: _function(name, getattr(functional, name))
        for name in ("leaky_relu", "logsigmoid", "silu", "softplus")
    },
    "gelu": _function(
        "gelu", lambda x, tanh: functional.gelu(x, approximate=("none", "tanh")[tanh])
    ),
    "round": _function("round", lambda x: (x + 0.5 * x.sign()).trunc()),
    "add": _function("elementwise_add", torch.add),
    "sub": _function("elementwise_sub", torch.sub),
    "mul": _function("elementwise_mul", torch.mul),
    "div": _function("elementwise_div", torch.div),
    "pow": _function("elementwise_pow", torch.pow),
    "max": _function("elementwise_max", lambda x, y: torch.where((x > y) | x.isnan(), x, y)),
    "min": _function("elementwise_min", lambda x, y: torch.where((x < y) | x.isnan(), x, y)),
    "mask": _function("apply_mask", lambda x, mask: torch.where(mask > 0, x, 0)),
    "detach": Operation(lambda node, x: stop_gradient(x), lambda node, x: x.detach()),
    "indicator": Operation(
        lambda node, x, y: ops.indicator(x, y, relation=node.attribute),
        lambda node, x, y: _RELATIONS[node.attribute](x, y).to(x.dtype),
    ),
    "slope": Operation(
        lambda node, x, slope: ops.surrogate_slope(x, stop_gradient(slope)),
        lambda node, x, slope: Slope.apply(x, slope),
    ),
    "broadcast": Operation(_broadcast(0), _broadcast(1)),
    "slice": Operation(*[lambda node, x: x[:, node.attribute[0] : node.attribute[1]]] * 2),
    "concat": Operation(
        lambda node, *parts: ops.concat(list(parts), axis=1),
        lambda node, *parts: torch.cat(parts, 1),
    ),
    "gather": Operation(
        lambda node, x, columns: ops.gather(x, columns, axis=1),
        lambda node, x, columns: x[:, columns],
    ),
    "transpose": Operation(
        _transpose(lambda x, axes: ops.transpose(x, axis=axes)), _transpose(torch.permute)
    ),
    "matmul": Operation(
        _matmul(lambda x, y, transposed: ops.matmul_v2(x, y, trans_y=transposed)),
        _matmul(lambda x, y, transposed: x @ (y.T if transposed else y)),
    ),
    "bmm": Operation(_bmm(lambda x, y: ops.matmul_v2(x, y)), _bmm(torch.matmul)),
    "sum": _on_parts(
        lambda node: node.attribute,
        lambda node, x, axis: ops.reduce_sum(x, dim=[axis], keep_dim=True),
        lambda node, x, axis: x.sum(axis, keepdim=True),
    ),
    "largest": _on_parts(
        lambda node: node.attribute,
        lambda node, x, axis: ops.reduce_max(x, dim=[axis], keep_dim=True),
        lambda node, x, axis: x.amax(axis, keepdim=True),
    ),
    "cumsum": _on_parts(
        lambda node: node.attribute,
        lambda node, x, axis: ops.cumsum(x, axis=axis),
        lambda node, x, axis: x.cumsum(axis),
    ),
    "softmax": _on_parts(
        lambda node: node.attribute,
        lambda node, x, axis: ops.softmax(x, axis=axis),
        lambda node, x, axis: x.softmax(axis),
    ),
    "log_softmax": _on_parts(
        lambda node: node.attribute,
        lambda node, x, axis: ops.log_softmax(x, axis=axis),
        lambda node, x, axis: x.log_softmax(axis),
    ),
    "layer_norm": _on_parts(
        lambda node: (node.width // node.attribute[0], node.attribute[0]),
        lambda node, x, axis: ops.layer_norm(x, begin_norm_axis=axis, epsilon=node.attribute[1]),
        lambda node, x, axis: functional.layer_norm(x, x.shape[axis:], eps=node.attribute[1]),
    ),
}
