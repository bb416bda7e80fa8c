"""Runs a trace: its prelude by PyTorch, and then its program, in PyTorch's graph."""

from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from lodflow.torch._autograd import Runner, precision_for
from lodflow.torch._loop import by_sequence, without_padding
from lodflow.torch._sequences import Sequences
from lodflow.torch._tracing.graph import Node, run_call
from lodflow.torch._tracing.program import (
    Variant,
    by_pytorch,
    feeds_of,
    gradient_sources,
    write_program,
)
from lodflow.torch._tracing.tensors import is_integer
from lodflow.torch._tracing.trace import Trace
from lodflow.torch._tracing.trees import unflatten

# Steps that differ only in their preludes, or in what their guards check, share a program.
_runners: WeakValueDictionary[str, Runner] = WeakValueDictionary()


class _Prelude:
    def __init__(self, trace: Trace) -> None:
        nodes = list(enumerate(trace.nodes))
        self._constants = [_constant(node) if node.op == "constant" else None for _, node in nodes]
        self._captured = [(k, node.attribute) for k, node in nodes if node.op == "captured"]
        self._arguments = [(k, node.attribute) for k, node in nodes if node.op == "argument"]
        self._leading = [k for k, node in nodes if node.op == "leading"]
        self.calls = [(k, node.attribute, node.operands) for k, node in nodes if node.op == "call"]

    def run(self, batch: Sequences, arguments: list[Tensor], captured: list[Tensor]) -> list[Any]:
        """The value of each of its nodes."""
        values: list[Any] = self._constants.copy()
        for k, position in self._captured:
            values[k] = captured[position]
        for k, position in self._arguments:
            values[k] = arguments[position]
        for k in self._leading:
            values[k] = batch.leading
        for k, call, operands in self.calls:
            values[k] = run_call(call, [values[n] for n in operands], batch.count)
        return values


def _constant(node: Node) -> Tensor:
    numbers, shape, dtype, device = node.attribute
    with torch.inference_mode(False):
        return torch.tensor(numbers, dtype=dtype, device=device).view(shape)


class Compiled:
    """A trace, for batches of one form. `autocast` is the kind of device for which that is on."""

    def __init__(self, trace: Trace, reverse: bool, autocast: str | None) -> None:
        self.trace = trace
        self._reverse = reverse
        self._autocast = autocast
        self._prelude = _Prelude(trace)
        self._runners: dict[tuple[bool, ...], Runner] = {}

        feeds = [trace.nodes[k] for k in feeds_of(trace)]
        self._sources = [feed.operands[0] for feed in feeds]
        self._feed_types = [torch.int64 if feed.op == "columns" else trace.dtype for feed in feeds]
        self._per_sequence = [k for k, feed in enumerate(feeds) if feed.op in ("state", "static")]
        self._cell_inputs = [k for k, feed in enumerate(feeds) if feed.op in ("input", "static")]

        results = trace.states + trace.outputs
        self._result_types = [result.dtype.to_real() for result in results]
        self._complex = [k for k, result in enumerate(results) if result.dtype.is_complex]
        self._is_wide = trace.dtype is torch.float64  # Only then may it compute with integers.
        # The type in which the loop would multiply. Results of several types may hide a float32.
        types = set(self._result_types)
        self._operand_type = types.pop() if len(types) == 1 else torch.float32

    def __call__(
        self,
        batch: Sequences,
        states: list[Tensor],
        rows: list[Tensor],
        statics: list[Tensor],
        captured: list[Tensor],
    ) -> tuple[Any, Any] | None:
        """The last state and the outputs, unless an integer is too large for the program."""
        if self._prelude.calls and not batch.is_full and batch.form.leading_axes == 2:
            # The prelude may look up an integer input, whose padding need not be a valid index.
            rows = [without_padding(x, batch.lengths) if is_integer(x.dtype) else x for x in rows]
        tensors = self._feeds(batch, states + rows + statics, captured)
        if tensors is None:
            return None
        operand = torch.get_autocast_dtype(self._autocast) if self._autocast else self._operand_type
        results = self._runner(batch, tensors)(
            batch,
            tensors,
            precision=precision_for(operand) if tensors[0].is_cuda else "float32",
            reference=partial(by_pytorch, self.trace, batch, self._reverse),
        )
        if self._is_wide and not _fit(results, self._result_types, 1):
            return None
        typed = _converted(results, self._result_types)
        for k in self._complex:
            typed[k] = torch.view_as_complex(typed[k])

        lasts = [batch.unsorted(last) for last in typed[: len(states)]]
        if not batch.is_full and not batch.lengths.all():
            ran = batch.unsorted(torch.from_numpy(batch.lengths > 0).to(rows[0].device))
            for k, (last, first) in enumerate(zip(lasts, states, strict=True)):
                lasts[k] = last.where(by_sequence(ran, last), first.to(last.dtype))
        state = unflatten(self.trace.state_structure, [lasts[k] for k in self.trace.state_order])
        return state, unflatten(self.trace.output_structure, map(batch.wrap, typed[len(states) :]))

    def _feeds(
        self, batch: Sequences, arguments: list[Tensor], captured: list[Tensor]
    ) -> list[Tensor] | None:
        if self._autocast:
            with torch.autocast(self._autocast, enabled=False):  # The trace has its casts.
                values = self._prelude.run(batch, arguments, captured)
        else:
            values = self._prelude.run(batch, arguments, captured)
        given = [values[source] for source in self._sources]
        tensors = _converted(given, self._feed_types)
        if self._is_wide and not _fit(tensors, [x.dtype for x in given], batch.steps):
            return None
        for k in self._per_sequence:
            tensors[k] = batch.sorted(tensors[k])
        return tensors

    def _runner(self, batch: Sequences, tensors: list[Tensor]) -> Runner:
        key = batch.is_full, *[tensors[k].requires_grad for k in self._cell_inputs]
        if (runner := self._runners.get(key)) is None:
            positions = feeds_of(self.trace)
            frozen = tuple(positions[k] for k in self._cell_inputs if not tensors[k].requires_grad)
            variant = Variant(batch.form, self._reverse, batch.is_full, frozen)
            program = write_program(self.trace, variant)
            text = str(program)
            runner = _runners.get(text) or Runner(program, gradient_sources(self.trace))
            self._runners[key] = _runners[text] = runner
        return runner


def _fit(tensors: Any, dtypes: list[torch.dtype], terms: int) -> bool:
    """Whether those that stand for integers are in their types' range, and so small that float64
    has a sum of that many exactly. On a GPU, this waits for them."""
    checks = [
        (x.detach().abs() <= min(torch.iinfo(dtype).max, 2**52 // terms)).all()
        for x, dtype in zip(tensors, dtypes, strict=True)
        if is_integer(dtype) and x.is_floating_point()
    ]
    return not checks or bool(torch.stack(checks).all())


def _converted(tensors: Any, dtypes: list[torch.dtype]) -> list[Tensor]:
    return [
        x if x.dtype is dtype else x.to(dtype) for x, dtype in zip(tensors, dtypes, strict=True)
    ]
