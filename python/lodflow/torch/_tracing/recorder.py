"""Runs a step once, with everything that follows it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lodflow.torch._tracing.dispatch import Operators
from lodflow.torch._tracing.errors import Untraceable
from lodflow.torch._tracing.functions import Functions
from lodflow.torch._tracing.guards import Guards
from lodflow.torch._tracing.selections import Selections
from lodflow.torch._tracing.sizes import Sizes
from lodflow.torch._tracing.tensors import Tensors
from lodflow.torch._tracing.trees import mapped
from lodflow.torch._tracing.values import StepGraph, Value
from lodflow.torch._tracing.watcher import Watcher


@dataclass
class Returned:
    """A tensor that the step has returned."""

    value: Value
    dtype: torch.dtype


class Recorder:
    def __init__(self, graph: StepGraph, guards: Guards, stand_ins: Mapping[int, Tensor]) -> None:
        self.graph = graph
        self.known = Tensors(graph, Watcher(guards), stand_ins)
        self.sizes = Sizes(graph.count)
        self.dtypes: set[torch.dtype] = set()  # Those of the arguments.
        self._selections = Selections(self.known.stored_value)
        self.operators = Operators(self.known, self._selections, self.dtypes)

    def run(self, function: Callable[[], Any]) -> tuple[Any, Any]:
        """The step's result with a `Returned` for each tensor, and the state in it as it is."""
        known, watcher = self.known, self.known.watcher
        # These hooks replace those of a checkpoint, which must not count what a trace saves.
        hooks = torch.autograd.graph.saved_tensors_hooks(partial(_save, watcher), lambda x: x)
        functions = Functions(known, self._selections, self.sizes)
        with hooks, functions, self.operators, watcher.watching():
            result = function()
            with watcher.paused():
                known.gradients.notice(known.stored_value)
                if not isinstance(result, tuple | list) or len(result) != 2:
                    raise Untraceable("it does not return the pair (state, output)")
                values = mapped(lambda x: Returned(self._value(x), x.dtype), result)
            known.gradients.record(self._value)
        return values, result[0]

    def _value(self, tensor: Tensor) -> Value:
        self._selections.refuse([tensor])
        return self.known.value(tensor)


def _save(watcher: Watcher, tensor: Tensor) -> Tensor:
    """PyTorch's graph holds this hook, so a path from it to the tensors would never be freed."""
    with watcher.paused():
        return tensor.detach()
