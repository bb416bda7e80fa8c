"""From the tensors of a running step to values, with the gradients that autograd gives them."""

from collections.abc import Mapping

import torch
from torch import Tensor

from lodflow.torch._tracing.complexes import Complex, as_pairs
from lodflow.torch._tracing.errors import Untraceable, reads_values
from lodflow.torch._tracing.gradients import CustomGradients
from lodflow.torch._tracing.graph import Node, Operand
from lodflow.torch._tracing.memories import Memories
from lodflow.torch._tracing.values import StepGraph, Value
from lodflow.torch._tracing.watcher import Watcher


def is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype is torch.bool)


def passes_gradients(tensor: Tensor) -> bool:
    """A view that was made with gradients off says that it requires them, but passes none on."""
    return tensor.requires_grad and tensor.grad_fn is not None


class Tensors:
    """`stand_ins` maps the identity of a captured tensor to one that takes its place."""

    def __init__(self, graph: StepGraph, watcher: Watcher, stand_ins: Mapping[int, Tensor]) -> None:
        self.graph = graph
        self.watcher = watcher
        self.stand_ins = stand_ins
        self.memories = Memories(graph)
        self.gradients = CustomGradients(graph, self.memories, watcher)
        self.differentiates = torch.is_grad_enabled()
        self.shaped: set[int] = set()  # The identities of the tensors whose shapes have mattered.
        self.numbers: dict[int, float] = {}  # For nodes of the prelude whose elements are equal.
        # PyTorch copies a lazy conjugate for an operator, and autograd does not see the copy.
        self.resolved: set[int] = set()

    def value(self, tensor: Tensor) -> Value:
        value = self.stored_value(tensor)
        if self.is_captured(tensor):
            return value
        if self.gradients.is_unseen(tensor):
            raise Untraceable("it calls a custom Function that cannot be followed")
        return value if self._is_live(tensor) else value.detach()

    def _is_live(self, tensor: Tensor) -> bool:
        return passes_gradients(tensor) or id(tensor) in self.resolved

    def stored_value(self, tensor: Tensor) -> Value:
        """That of a complex tensor has pairs; see complexes.py."""
        if memory := self.memories.memory(tensor):
            value = memory.read(tensor)
            value = Complex.from_pairs(value).conjugate().pairs() if tensor.is_conj() else value
            return -value if tensor.is_neg() else value
        source = self.source(tensor)
        if source in self.numbers:
            return self.graph.literal(self.numbers[source], tensor.shape)
        value = Value(self.graph, source, tuple(tensor.shape))
        return value.through(as_pairs) if tensor.is_complex() else value

    def argument(self, tensor: Tensor) -> Value | Complex:
        """For the translation of an operator."""
        value = self.value(tensor)
        return Complex.from_pairs(value) if tensor.is_complex() else value

    def is_captured(self, tensor: Tensor) -> bool:
        if not self.memories.is_known(tensor) or self.memories.memory(tensor):
            return False
        return self.graph[self.source(tensor)].op == "captured"

    def source(self, tensor: Tensor) -> int:
        if tensor.layout is not torch.strided or tensor.is_nested:
            raise Untraceable("it uses a sparse or a nested tensor")
        if not self.memories.is_known(tensor):
            self._find(tensor)
        source = self.memories.source(tensor)
        if source is None:
            raise Untraceable("it uses a tensor whose source cannot be found")
        return source

    def _find(self, tensor: Tensor) -> None:
        for k, captured in enumerate(self.watcher.guards.tensors):
            if self.stand_ins.get(id(captured), captured) is tensor:
                if type(tensor) not in (Tensor, torch.nn.Parameter):
                    raise Untraceable(f"it uses a tensor subclass, {type(tensor).__name__}")
                has_gradient = self.differentiates and tensor.requires_grad
                node = self.graph.add(Node("captured", (), k, has_gradient=has_gradient))
                self.graph.samples[node] = tensor
                self.memories.bind_source(tensor, node, is_new=False)
                self.shaped.add(id(captured))

    def operand(self, tensor: Tensor) -> Operand:
        """For a call in the prelude."""
        source = self.source(tensor)
        is_live = self.is_captured(tensor) or self._is_live(tensor)
        if self.graph[source].has_gradient and not (is_live and torch.is_grad_enabled()):
            source = self.graph.call(Tensor.detach, Operand(source))
        return Operand(source)

    def require_constants(self, tensors: list[Tensor]) -> None:
        """Python may read the values of tensors that the step has made from numbers alone."""
        if any(map(self.memories.memory, tensors)):
            raise reads_values()
        sources = self.graph.ancestors(map(self.source, tensors))
        if any(self.graph[node].op in ("captured", "argument") for node in sources):
            raise reads_values()

    def has_rows(self, tensor: Tensor) -> bool:
        return self.memories.memory(tensor) is not None
