"""Follows the operators of a step while it runs on real tensors, and adds them to the graph.

An operator on tensors that are the same at every step goes to the prelude as it is. Any other is
translated.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tag, Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from lodflow.torch._tracing import complexes
from lodflow.torch._tracing.complexes import Complex
from lodflow.torch._tracing.errors import Untraceable, mixes_sequences, reads_values
from lodflow.torch._tracing.graph import Operand
from lodflow.torch._tracing.integers import are_whole, run_ahead
from lodflow.torch._tracing.memories import moved
from lodflow.torch._tracing.selections import Selections
from lodflow.torch._tracing.tensors import Tensors, is_integer, passes_gradients
from lodflow.torch._tracing.translations import OTHERS, POINTWISE, RANDOM, converted
from lodflow.torch._tracing.trees import leaves_of, mapped, tensors_of
from lodflow.torch._tracing.values import Value, aligned, with_slopes

_UNSAFE_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
_MOVES = {"cat", "stack", "flip", "roll", "repeat", "slice_scatter", "select_scatter"}
_FILLS = {"zeros", "ones", "empty", "empty_strided", "full", "scalar_tensor"}
_COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne"}


def _on_copy(operator: Any, target: Tensor, *args: Any, **kwargs: Any) -> Any:
    return operator(target.clone(), *args, **kwargs)


def _check_exactness(
    name: str, tensors: list[Tensor], args: Any, kwargs: Any, dtype: torch.dtype
) -> None:
    """Refuses arithmetic in which a rounding error would grow into a whole number."""
    numbers = [x.number if isinstance(x, Value) else x for x in args]
    if name in ("mul", "pow", "addcmul") and is_integer(dtype):
        is_mask = any(x.dtype is torch.bool for x in tensors) or any(
            n in (-1, 0, 1) for n in numbers
        )
        if name != "mul" or not is_mask:
            raise Untraceable("it multiplies integers, which may outgrow float64's digits")
    divides = name in ("floor_divide", "remainder", "fmod") or kwargs.get("rounding_mode")
    # PyTorch finds the exact remainder, so that for it 1 // 0.1 is 9.
    if divides and dtype.is_floating_point and (numbers[1] is None or numbers[1] * 256 % 1):
        raise Untraceable("it takes a quotient or a remainder by a divisor that may be inexact")


class Operators(TorchDispatchMode):
    """`dtypes` are those of the step's arguments."""

    def __init__(self, known: Tensors, selections: Selections, dtypes: set[torch.dtype]) -> None:
        super().__init__()
        self.needs_float64 = False
        self.needs_two_sequences = False
        self._known, self._graph, self._memories = known, known.graph, known.memories
        self._selections = selections
        self._dtypes = dtypes

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise PyTorch imports its compiler, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        known, kwargs = self._known, kwargs or {}
        if known.watcher.is_paused or func.namespace == "profiler":
            return func(*args, **kwargs)
        with known.watcher.paused():
            known.gradients.notice(known.stored_value)
            result = self._record(func, args, kwargs)
            is_copy = func is torch.ops.aten.clone.default and torch.is_grad_enabled()
            if is_copy and (args[0].is_conj() or args[0].is_neg()):
                known.resolved.add(id(result))
            is_elementwise = func.overloadpacket.__name__.removesuffix("_") in POINTWISE
            self._selections.follow(tensors_of((args, kwargs)), tensors_of(result), is_elementwise)
            if known.differentiates and not torch.is_grad_enabled():
                known.gradients.suspect(tensors_of(result))
            return result

    def _record(self, operator: Any, args: Any, kwargs: Any) -> Any:
        name = operator.overloadpacket.__name__
        in_place = name.endswith("_") and not name.endswith("__")
        name = name.removesuffix("_") if in_place else name
        if operator.namespace != "aten" or "batch_norm" in name or name in ("set", "resize"):
            raise Untraceable(f"it uses `{operator}`, which has no translation")
        if in_place:
            self._check_write(args[0], Tag.inplace_view in operator.tags)
        elif operator._schema.is_mutable:
            raise Untraceable(f"it passes `{name}` a tensor to write to")
        if name == "lift_fresh":
            self._bind_source(args[0], self._graph.constant(args[0].clone()), args[0].numel() == 1)
            return args[0]
        if name.removeprefix("new_").removesuffix("_like") in _FILLS:
            return self._fill(operator, name, args, kwargs)

        is_random = Tag.nondeterministic_seeded in operator.tags
        memories = [self._memories.memory(tensor) for tensor in tensors_of((args, kwargs))]
        if not is_random and not any(memories):
            return self._add_to_prelude(operator, name, in_place, args, kwargs)
        if operator.is_view or name in _UNSAFE_VIEWS or Tag.inplace_view in operator.tags:
            return self._view(operator, name, args, kwargs)
        if Tag.data_dependent_output in operator.tags:
            raise reads_values()
        if in_place and not memories[0]:
            owner = self._memories.owner(args[0])
            assert owner is not None
            self._memories.promote(owner, self._known.stored_value(owner))

        values = mapped(self._known.argument, (args, kwargs))
        result = operator(*args, **kwargs)
        if (
            in_place
            or is_random
            or not run_ahead(self._known, operator, name, args, kwargs, result)
        ):
            self._translate(operator, name, in_place, (args, kwargs), values, result)
        return result

    def _check_write(self, target: Tensor, only_reshapes: bool) -> None:
        memory = self._memories.memory(target)
        is_callers = memory.is_argument if memory else self._memories.owner(target) is None
        is_own_view = target._is_view() and not self._known.is_captured(target)
        if is_callers and not (only_reshapes and is_own_view):
            raise Untraceable("it changes a tensor in place that it has not made itself")
        if memory and (target.is_conj() or target.is_neg()):
            raise Untraceable("it changes a conjugate in place")
        is_tracked = passes_gradients(target) and (memory is not None or torch.is_grad_enabled())
        stored = memory.value.node if memory else self._known.source(target)
        if self._graph[stored].has_gradient and not is_tracked:
            raise Untraceable("it changes a tensor in place where autograd does not see it")

    def _bind_source(
        self, tensor: Tensor, node: int, is_uniform: bool, is_new: bool = True
    ) -> None:
        self._memories.bind_source(tensor, node, is_new)
        if is_uniform and tensor.numel() and not tensor.is_complex():
            self._known.numbers[node] = float(tensor.flatten()[0].item())

    def _fill(self, operator: Any, name: str, args: Any, kwargs: Any) -> Tensor:
        result: Tensor = operator(*args, **kwargs)
        if "empty" in name:
            result.zero_()
        number = result.flatten()[0].item() if result.numel() else 0
        if name.endswith("_like") and (memory := self._memories.memory(args[0])):
            like = memory.read(args[0])
            shape = like.shape[: result.dim()]
            parts = [self._graph.literal(x, shape, like.axis) for x in (number.real, number.imag)]
            self._memories.bind(
                result, Complex(*parts).pairs() if result.is_complex() else parts[0]
            )
        else:
            options = {"dtype": result.dtype, "device": result.device}
            node = self._graph.call(
                torch.full, tuple(result.shape), number, sample=result, **options
            )
            self._bind_source(result, node, is_uniform=True)
        return result

    def _view(self, operator: Any, name: str, args: Any, kwargs: Any) -> Any:
        memory = self._memories.memory(args[0])
        assert memory is not None
        if name == "squeeze":
            like = memory.read(args[0])
            named = leaves_of(args[1:]) if args[1:] else [like.axis]
            self.needs_two_sequences |= like.axis in [k % len(like.shape) for k in named]
        result = operator(*args, **kwargs)
        for view in tensors_of(result):
            if view.dtype.to_real() is not args[0].dtype.to_real():
                raise Untraceable("it reads the bits of a tensor as another type")
            self._memories.alias(view, memory)
        return result

    def _add_to_prelude(
        self, operator: Any, name: str, in_place: bool, args: Any, kwargs: Any
    ) -> Any:
        tensors = tensors_of((args, kwargs))
        operands, options = mapped(self._known.operand, (args, kwargs))
        has_mask = name != "index" or any(x.dtype is torch.bool for x in tensors[1:])
        if Tag.data_dependent_output in operator.tags or (
            Tag.dynamic_output_shape in operator.tags and has_mask
        ):
            self._known.require_constants(tensors)
        is_view = operator.is_view or name in _UNSAFE_VIEWS
        is_uniform = (is_view or Tag.pointwise in operator.tags or name == "_to_copy") and all(
            self._known.source(tensor) in self._known.numbers for tensor in tensors
        )
        result = operator(*args, **kwargs)
        call = (_on_copy, operator) if in_place else (operator,)
        node = self._graph.call(*call, *operands, sample=result, **options)
        if in_place:
            if Tag.inplace_view not in operator.tags:
                self._memories.write_source(args[0], node)
            self._bind_source(args[0], node, is_uniform, is_new=False)
        elif isinstance(result, Tensor):
            self._bind_source(result, node, is_uniform, is_new=not is_view)
        for k, part in enumerate(result if isinstance(result, tuple | list) else []):
            if isinstance(part, Tensor):
                item = self._graph.call(type(result).__getitem__, Operand(node), k, sample=part)
                self._bind_source(part, item, is_uniform, is_new=not is_view)
        return result

    def _translate(
        self, operator: Any, name: str, in_place: bool, given: Any, values: Any, result: Any
    ) -> None:
        tensors, outputs = tensors_of(given), tensors_of(result)
        self._check_types(name, tensors, outputs[0])
        translated: Any
        if any(x.is_complex() for x in tensors + outputs):
            translated = complexes.translated(operator, name, values, outputs[0].dtype)
        elif name in RANDOM:
            translated = self._noise(name, in_place, values[0], values[1], outputs[0])
        else:
            translated = self._translated(operator, name, given, values, outputs[0])
        parts = translated if isinstance(translated, tuple) else [translated]
        for tensor, value in zip(leaves_of(result), parts, strict=False):
            if value is None:
                continue
            if name in ("_to_copy", "copy") and not tensor.is_complex():
                value = converted(value, tensors[-1].dtype, tensor.dtype)
            elif tensor.dtype is torch.bool and name in ("add", "sum", "fill", "masked_fill"):
                value = value.equals(0) < 1
            memory = self._memories.memory(tensor)
            if in_place and memory:
                # With gradients off, autograd passes them on as if nothing had changed.
                if not torch.is_grad_enabled():
                    old = values[0][0]
                    value = with_slopes(value, (old.pairs() if tensor.is_complex() else old, 1))
                memory.write(tensor, value)
            else:
                self._memories.bind(tensor, value)

    def _check_types(self, name: str, tensors: list[Tensor], result: Tensor) -> None:
        dtype = result.dtype.to_real()
        if result.device != self._graph.device:
            raise Untraceable("it computes on another device")
        is_copy = name in ("_to_copy", "clone") and tensors[0].dtype in (dtype, torch.bool)
        if is_integer(dtype) and dtype.itemsize < 4 and not is_copy:
            raise Untraceable(f"it computes in {dtype}, which may overflow")
        is_narrow = dtype.is_floating_point and dtype.itemsize < 4
        if is_narrow and dtype not in self._dtypes and not self._graph.autocast:
            raise Untraceable(f"it rounds to {dtype}")
        # float32 has whole numbers only up to 2²⁴.
        is_exact = are_whole(tensors) and name != "_to_copy" and not dtype.is_floating_point
        self.needs_float64 |= dtype is torch.float64 or is_exact

    def _translated(self, operator: Any, name: str, given: Any, values: Any, result: Tensor) -> Any:
        args, kwargs = values
        if name in _MOVES:
            return moved(operator, values)
        if name.startswith("bitwise_") and result.dtype is torch.bool:
            name = name.replace("bitwise", "logical")
        if name in _COMPARISONS and not isinstance(args[1], Value):
            # PyTorch rounds the number first, which decides a tie.
            args = args[0], torch.tensor(args[1], dtype=torch.result_type(*given[0])).item()
        if name == "nan_to_num":
            limits = torch.finfo(result.dtype)
            nan, high, low = [*args[1:], None, None, None][:3]
            high, low = limits.max if high is None else high, limits.min if low is None else low
            args = args[0], nan, high, low
        _check_exactness(name, tensors_of(given), args, kwargs, result.dtype)
        if name in POINTWISE:
            return POINTWISE[name](*aligned(args), **kwargs)
        if name in ("index", "index_select"):
            return self._gathered(operator, name, given[0], args[0])
        if name not in OTHERS:
            raise Untraceable(f"it uses `aten::{name}`, which has no translation")
        return OTHERS[name](*args, **kwargs)

    def _noise(self, name: str, in_place: bool, args: Any, kwargs: Any, result: Tensor) -> Any:
        if kwargs.get("generator") is not None:
            raise Untraceable("it draws from a generator of its own")
        has_rows = any(isinstance(x, Value) and x.axis is not None for x in args)
        if not has_rows and result.shape[:1] != (self._graph.count,):
            raise Untraceable("it draws random numbers that all sequences share")
        if name in ("rand", "randn"):
            args = (self._graph.literal(0, result.shape),)
        elif name == "normal" and not in_place:
            args = self._graph.literal(0, result.shape), *args[:2]
        elif name == "bernoulli" and len(args) == 1:
            args = args[0], 0.5 if in_place else args[0]
        first = aligned(args)[0]
        return RANDOM[name](first if first.axis is not None else first.along(0), *args[1:])

    def _gathered(self, operator: Any, name: str, args: Any, x: Value) -> Value:
        """Indices that are the same for all sequences pick their columns in the prelude."""
        indices = tensors_of(args[1:])
        if any(self._memories.memory(index) or not is_integer(index.dtype) for index in indices):
            raise Untraceable("it indexes a tensor by values that it computes")
        keeps_rows = args[1][0] is None if name == "index" else args[1] % len(x.shape) != 0
        if x.axis != 0 or x.shape[0] != 1 or not keeps_rows or len(indices) > 1:
            raise mixes_sequences()
        numbers = Operand(
            self._graph.constant(torch.tensor(x.numbers(), device=self._graph.device))
        )
        picked = self._graph.call(operator, numbers, *mapped(self._known.operand, args[1:]))
        columns = Value(self._graph, picked, tuple(self._graph.samples[picked].shape))
        feed = self._graph.feed("columns", columns.through(Tensor.flatten).node, [columns.size])
        node = self._graph.compute("gather", [x.dense(), feed], columns.size)
        return replace(columns, node=node, axis=0)
