"""The backward methods of custom autograd Functions, such as a spike's surrogate gradient.

The operators of a forward method are recorded as any others are. Its result is then found to have a
Function as its `grad_fn`, and gets a placeholder. After the step, the backward method is recorded
too. It must multiply each element of the gradient by some slope, and the placeholder becomes the
forward value with that slope.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from lodflow._lines import Line
from lodflow.torch._tracing.errors import Untraceable
from lodflow.torch._tracing.graph import Node, Operand
from lodflow.torch._tracing.memories import Memories
from lodflow.torch._tracing.values import StepGraph, Value, combine, with_slopes
from lodflow.torch._tracing.watcher import Watcher


class Slope(torch.autograd.Function):
    """PyTorch's counterpart of the operator `surrogate_slope`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, slope: Tensor) -> Tensor:
        ctx.save_for_backward(slope)
        return x.new_zeros(torch.broadcast_shapes(x.shape, slope.shape))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.saved_tensors[0], None


def _with_slope(value: Tensor, x: Tensor, slope: Tensor) -> Any:
    return value + Slope.apply(x, slope).to(value.dtype)


@dataclass
class _Output:
    tensor: Tensor
    plain: Value
    placeholder: int
    slopes: list[tuple[Value, Value]] = field(default_factory=list)  # An input, and its slope.


@dataclass
class _Call:
    context: Any
    inputs: dict[int, Value]  # Those that want a gradient, by their position.
    outputs: dict[int, _Output] = field(default_factory=dict)

    def refusal(self, reason: str) -> Untraceable:
        function = self.context._forward_cls
        code = inspect.unwrap(function.backward).__code__
        line = Line(code.co_filename, code.co_firstlineno)
        return Untraceable(f"the backward method of `{function.__name__}` {reason}", line)


class CustomGradients:
    def __init__(self, graph: StepGraph, memories: Memories, watcher: Watcher) -> None:
        self._graph = graph
        self._memories = memories
        self._watcher = watcher
        self._candidates: list[Tensor] = []
        self._calls: dict[int, _Call] = {}

    def suspect(self, tensors: list[Tensor]) -> None:
        """They were made with gradients off, as they are during a forward method."""
        self._candidates += tensors

    def is_unseen(self, tensor: Tensor) -> bool:
        """Whether its gradient follows a rule that the graph does not have."""
        context = tensor.grad_fn
        if isinstance(context, BackwardCFunction):
            return id(context) not in self._calls
        return context is not None and context.name().startswith("torch::autograd::CppNode")

    def notice(self, value_of: Callable[[Tensor], Value]) -> None:
        """Gives a placeholder to each result of a Function that has returned since last time."""
        candidates, self._candidates = self._candidates, []
        for tensor in {id(tensor): tensor for tensor in candidates}.values():
            context = tensor.grad_fn
            if not isinstance(context, BackwardCFunction):
                self._candidates += [] if torch.is_grad_enabled() else [tensor]
                continue
            if id(context) not in self._calls:
                inputs = {k: value_of(x) for k, x in self._inputs(context).items()}
                self._calls[id(context)] = _Call(context, inputs)
            plain = value_of(tensor).detach()
            mark = len(self._graph.nodes)
            if plain.axis is None:
                source = plain.through(Tensor.detach).node
                node = self._graph.add(Node("call", (source,), (None, mark), has_gradient=True))
                self._graph.samples[node] = tensor
                self._memories.bind_source(tensor, node, is_new=False)
                plain = replace(plain, node=source)
            else:
                plain = replace(plain, node=plain.dense())
                node = self._graph.add(Node("custom", (plain.node,), mark, plain.size, True, True))
                self._memories.bind(tensor, replace(plain, node=node))
            self._calls[id(context)].outputs[tensor.output_nr] = _Output(tensor, plain, node)

    def _inputs(self, context: Any) -> dict[int, Tensor]:
        """The context knows its inputs only as edges of PyTorch's graph."""
        positions = [k for k, wanted in enumerate(context.needs_input_grad) if wanted]
        edges = [edge for edge in context.next_functions if edge[0] is not None]
        known = self._memories.tensors + self._watcher.guards.tensors
        made = {(id(x.grad_fn), x.output_nr): x for x in known if x.grad_fn in dict(edges)}
        found = [getattr(node, "variable", made.get((id(node), k))) for node, k in edges]
        if any(tensor is None for tensor in found):
            raise Untraceable("it gives a custom Function a tensor whose source cannot be found")
        return dict(zip(positions, found, strict=True))

    def record(self, value_of: Callable[[Tensor], Value]) -> None:
        """Runs the backward methods, which the recorder must be following."""
        for call in list(self._calls.values()):
            with self._watcher.paused():
                given, cotangents = self._cotangents(call)
            gradients = self._backward(call, given)
            with self._watcher.paused():
                for k, x in call.inputs.items():
                    if gradients[k] is not None:
                        self._add_slopes(call, cotangents, x, value_of(gradients[k]))
                if not cotangents:
                    self._check_by_trial(call, given, gradients)

    def _cotangents(self, call: _Call) -> tuple[list[Any], dict[int, int]]:
        """The gradients to pass, and the node of each that has rows."""
        given: list[Any] = [None] * len(call.context._input_metadata)
        nodes = {}
        for k, output in call.outputs.items():
            given[k] = torch.ones_like(output.tensor)
            if output.plain.axis is None:
                ones = self._graph.call(torch.ones_like, Operand(output.plain.node))
                self._memories.bind_source(given[k], ones, is_new=True)
                continue
            nodes[k] = self._graph.add(
                Node("cotangent", (), output.placeholder, output.plain.size, True)
            )
            self._memories.bind(given[k], replace(output.plain, node=nodes[k]))
        if len(nodes) < len(call.outputs) > 1:
            raise call.refusal("has several results that are the same at every step")
        return given, nodes

    def _backward(self, call: _Call, given: list[Any]) -> Any:
        # With gradients on, the slopes can be differentiated in turn, unless the method forbids it.
        method = call.context._forward_cls.backward
        is_once = method.__code__.co_filename == torch.autograd.function.__file__
        with torch.set_grad_enabled(not is_once):
            gradients = call.context.apply(*given)
        return gradients if isinstance(gradients, tuple) else (gradients,)

    def _check_by_trial(self, call: _Call, ones: list[Any], slopes: Any) -> None:
        """The prelude may use any operator, so here only numbers can show a gradient's form."""
        given = [None if x is None else 1000 * torch.randn_like(x) for x in ones]
        (probe,) = (x.clone() for x in given if x is not None)
        for k, gradient in enumerate(self._backward(call, given)):
            if k in call.inputs and gradient is not None:
                expected = probe * slopes[k]
                if gradient.shape != probe.shape or not torch.allclose(gradient, expected, 0.02):
                    raise call.refusal("does more than scale each element of the gradient")

    def _add_slopes(self, call: _Call, cotangents: dict[int, int], x: Value, dx: Value) -> None:
        for k, output in call.outputs.items():
            if (dx.shape, dx.axis) != (output.plain.shape, output.plain.axis):
                raise call.refusal("does more than scale each element of the gradient")
            slope = self._slope(call, dx, cotangents, k) if cotangents else dx
            output.slopes.append((x, slope))

    def _slope(self, call: _Call, dx: Value, cotangents: dict[int, int], output: int) -> Value:
        """What dx would be if that output's gradient were 1, provided that dx is linear in it."""
        graph = self._graph
        linear = {n: graph.literal(k == output, dx.shape, dx.axis) for k, n in cotangents.items()}

        def is_zero(node: int) -> bool:
            return graph[node].op in ("literal", "fill") and graph[node].attribute == 0

        for position in graph.ancestors([dx.node]):
            op, operands, *_ = graph[position]
            scaled = [operand in linear for operand in operands]
            if not any(scaled):
                continue
            values = [linear.get(operand) or replace(dx, node=operand) for operand in operands]
            if op == "detach":
                linear[position] = values[0]
            elif (
                (op in ("add", "sub") and all(n in linear or is_zero(n) for n in operands))
                or (op in ("mul", "div", "mask") and scaled == [True, False])
                or (op == "mul" and scaled == [False, True])
            ):
                linear[position] = combine(op, *values)
            else:
                raise call.refusal("does more than scale each element of the gradient")
        if dx.node not in linear and not is_zero(dx.node):
            raise call.refusal("ignores the gradient that it is given")
        return linear.get(dx.node, dx)

    def replacements(self) -> dict[int, int]:
        """The node for each placeholder."""
        nodes: dict[int, int] = {}

        def current(value: Value) -> Value:
            return replace(value, node=self._graph.substituted(value.node, nodes))

        for call in self._calls.values():
            plains = [(output, current(output.plain)) for output in call.outputs.values()]
            nodes |= {output.placeholder: plain.node for output, plain in plains}
            # A slope may be computed from the result itself, and must then see that one's slope.
            for _ in range(2):
                nodes |= {
                    output.placeholder: _grafted(
                        plain, [(current(x), current(slope)) for x, slope in output.slopes]
                    )
                    for output, plain in plains
                }
        return nodes


def _grafted(plain: Value, slopes: list[tuple[Value, Value]]) -> int:
    if plain.axis is not None:
        return with_slopes(plain, *slopes).node
    for pair in slopes:
        sources = [x if x.in_prelude else x.through(Tensor.clone) for x in pair]
        plain = plain.through(_with_slope, *[Operand(x.node) for x in sources])
    return plain.node
