"""A lodflow model as one layer of a PyTorch model. Only this module needs PyTorch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import torch

from lodflow import _arrays, _core
from lodflow._arrays import Array
from lodflow._core import Error
from lodflow._model import Function, Model
from lodflow._program import Program
from lodflow._tensor import LoDTensor

__all__ = ["Layer"]


class Layer(torch.nn.Module):
    """Runs a program on PyTorch's tensors, on their device, and passes gradients through it.

    The layer owns copies of the model's parameters, with `_` for each `.` in their names. It takes
    the program's inputs in order or by name, with sequences as jagged nested tensors, and returns
    its output, or a tuple of them. The backward pass runs the program again, so it may neither
    draw random numbers nor change a parameter; leave dropout to PyTorch.
    """

    def __init__(self, model: Model | Program) -> None:
        super().__init__()
        model = model if isinstance(model, Model) else Model(model)
        if not model.outputs:
            raise Error("the program has no outputs; declare one with lodflow.output")
        program = model._model.program
        self._program = program.pure().to_bytes()
        self._inputs = model.inputs
        self._attributes = {name: name.replace(".", "_") for name in model.scope}
        for var in program.parameters():
            attribute = self._attributes[var.name]
            if hasattr(self, attribute):
                raise Error(f"the parameter '{var.name}' would hide the layer's `{attribute}`")
            value = torch.from_dlpack(model.scope[var.name])
            trainable = value.is_floating_point() and not var.stop_gradient
            self.register_parameter(attribute, torch.nn.Parameter(value, trainable))

    def forward(self, *arguments: Any, **named: Any) -> Any:
        feeds = dict(zip(self._inputs, arguments, strict=False), **named)
        if len(feeds) != len(arguments) + len(named) or not feeds.keys() <= set(self._inputs):
            raise TypeError(f"the layer takes each of {', '.join(self._inputs)} once")
        feeds |= {name: getattr(self, attribute) for name, attribute in self._attributes.items()}

        call = _Call(self._program)
        tensors = [call.unpack(name, value) for name, value in feeds.items()]
        rows = _Run.apply(call, *(tensor for tensor in tensors if tensor is not None))
        results = tuple(map(call.nested, rows, call.result_lods))
        return results[0] if len(results) == 1 else results


@dataclass
class _Call:
    """What one call of a layer passes around PyTorch's graph, which sees only plain rows."""

    program: bytes
    place: str = "cpu"
    constants: dict[str, Any] = field(default_factory=dict)
    lods: dict[str, list[Array]] = field(default_factory=dict)
    known_offsets: list[tuple[list[int], torch.Tensor]] = field(default_factory=list)
    result_lods: list[list[list[int]]] = field(default_factory=list)

    def unpack(self, name: str, value: Any) -> torch.Tensor | None:
        """Notes an input, and returns its rows if they are PyTorch's."""
        if not isinstance(value, torch.Tensor):
            self.constants[name] = value
            return None
        if value.is_cuda:
            self.place = str(value.device)
        self.lods[name] = []
        return self._jagged_rows(name, value) if value.is_nested else value

    def _jagged_rows(self, name: str, nested: Any) -> Any:
        rows, offsets = _arrays.jagged_parts(nested)
        self.lods[name] = [offsets]
        if nested.lengths() is None and len(rows) == len(nested.values()):
            self.known_offsets.append((offsets.tolist(), nested.offsets()))
        return rows

    def feeds(self, tensors: Sequence[torch.Tensor]) -> dict[str, Any]:
        pairs = zip(self.lods.items(), tensors, strict=True)
        return self.constants | {name: LoDTensor(lod, rows) for (name, lod), rows in pairs}

    def nested(self, rows: torch.Tensor, lod: list[list[int]]) -> torch.Tensor:
        if not lod:
            return rows
        if len(lod) > 1:
            raise Error(f"an output has {len(lod)} levels, but a jagged tensor has one")
        # PyTorch combines two jagged tensors only if they share the very same offsets.
        offsets = next((tensor for known, tensor in self.known_offsets if known == lod[0]), None)
        if offsets is None or offsets.device != rows.device:
            offsets = torch.tensor(lod[0], device=rows.device)
            self.known_offsets.insert(0, (lod[0], offsets))
        return torch.nested.nested_tensor_from_jagged(rows, offsets)


class _Run(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results = _function(call.program, call.place, None)(call.feeds(tensors))
        rows = tuple(torch.from_dlpack(result).to(call.place) for result in results.values())
        call.result_lods = [result.lod for result in results.values()]
        ctx.call, ctx.outputs = call, {n: "float" in r.dtype for n, r in results.items()}
        ctx.mark_non_differentiable(*(part for part in rows if not part.is_floating_point()))
        ctx.save_for_backward(*tensors)
        return rows

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *cotangents: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        call, tensors = ctx.call, ctx.saved_tensors
        feeds = call.feeds(tensors)
        for (name, floating), cotangent in zip(ctx.outputs.items(), cotangents, strict=True):
            if floating:
                feeds[_core.cotangent_name(name)] = cotangent
        needed = dict(zip(call.lods, ctx.needs_input_grad[1:], strict=True))
        wanted = tuple(f"{name}@GRAD" for name in needed if needed[name])
        results = _function(call.program, call.place, wanted)(feeds)
        return None, *(
            torch.from_dlpack(results[f"{name}@GRAD"]).to(like).view_as(like) if need else None
            for (name, need), like in zip(needed.items(), tensors, strict=True)
        )


@lru_cache(maxsize=256)
def _function(serialized: bytes, place: str, gradients: tuple[str, ...] | None) -> Function:
    """Prepared programs stay out of the layer, so that it can be copied and pickled."""
    program = _core.ProgramDesc.from_bytes(serialized)
    loss = "" if gradients is None else program.append_pullback()
    model = _core.Model(program, _core.Options(place, 0, False, True, 0, True, False))
    function = model.run([]) if gradients is None else model.differentiate(loss, gradients)
    return Function(function, model.program, place)
