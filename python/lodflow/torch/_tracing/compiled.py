"""Writes the program of a trace, and runs it in PyTorch's graph."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from lodflow import _loops, _program, ops
from lodflow._lines import standing_for
from lodflow._program import Program, Var
from lodflow.torch._autograd import Runner, matmul_allows_tf32
from lodflow.torch._loop import by_sequence, python_loop, without_padding
from lodflow.torch._sequences import Form, Sequences, fetch
from lodflow.torch._tracing.graph import FEEDS, PRELUDE, Node, run_call
from lodflow.torch._tracing.operations import OPERATIONS, reshaped
from lodflow.torch._tracing.tensors import is_integer
from lodflow.torch._tracing.trace import Trace
from lodflow.torch._tracing.trees import unflatten

# Steps that differ only in their preludes, or in what their guards check, share a program.
_runners: WeakValueDictionary[str, Runner] = WeakValueDictionary()


def _feeds(trace: Trace, *kinds: str) -> list[int]:
    return [k for k, node in enumerate(trace.nodes) if node.op in (kinds or FEEDS)]


def write_program(trace: Trace, form: Form, is_full: bool, reverse: bool) -> Program:
    """Its inputs are the trace's feeds. Its outputs are the last states, and then the step's."""
    dtype = str(trace.dtype).removeprefix("torch.")
    inputs, statics = _feeds(trace, "input"), _feeds(trace, "static")
    values: dict[int, Var] = {}

    def step(states: Sequence[Var], rows: Sequence[Var], fixed: Sequence[Var]) -> Any:
        inner = values | dict(
            zip([*trace.old_states, *inputs, *statics], [*states, *rows, *fixed], strict=True)
        )
        for k, node in enumerate(trace.nodes):
            if node.op not in PRELUDE | FEEDS:
                with standing_for(trace.lines[k]):
                    inner[k] = _written(trace.nodes, node, inner, rows[0])
        results = [inner[result.node] for result in trace.states + trace.outputs]
        return results[: len(states)], results

    with Program() as program:
        for k in _feeds(trace):
            node, name = trace.nodes[k], f"{trace.nodes[k].op}_{k}"
            if node.op == "input":
                rows = reshaped(form.input(name, node.attribute, dtype, is_full), -1, node.width)
                values[k] = ops.sequence_reverse(rows) if reverse else rows
            elif node.varies:
                values[k] = reshaped(
                    _program.input(name, [-1, *node.attribute], dtype), -1, node.width
                )
            else:
                values[k] = _program.input(
                    name, node.attribute, "int64" if node.op == "columns" else dtype
                )
        initial, sequences, static = (
            [values[k] for k in ks] for ks in (trace.old_states, inputs, statics)
        )
        results: Sequence[Var] = _loops.scan(step, initial, sequences, static=static)[1]
        for k, (rows, result) in enumerate(zip(results, trace.states + trace.outputs, strict=True)):
            if k < len(trace.states):
                last = ops.sequence_pool(rows, pooltype="LAST")
                fetch(reshaped(last, -1, *result.row_shape))
            else:
                rows = ops.sequence_reverse(rows) if reverse else rows
                form.output(reshaped(rows, -1, *result.row_shape))
    return program


def _operands(nodes: Sequence[Node], node: Node, values: Any) -> list[Any]:
    """A weight is a vector, unless it is the matrix of a product."""
    return [
        values[k] if nodes[k].varies or node.op == "matmul" else reshaped(values[k], nodes[k].width)
        for k in node.operands
    ]


def _written(nodes: Sequence[Node], node: Node, values: dict[int, Var], like: Var) -> Any:
    if node.op == "literal":
        return ops.fill_constant(shape=[1], dtype=like.dtype, value=node.attribute)
    if node.op == "fill":
        options = {"shape": [-1, node.width], "dtype": like.dtype, "value": node.attribute}
        return ops.fill_constant_batch_size_like(like, **options)
    operands = _operands(nodes, node, values)
    # Outside a cell, a number costs a launch of its own, unless it is an attribute.
    for k, operand in enumerate(node.operands):
        if nodes[operand].op == "literal" and node.op in ("add", "sub", "mul"):
            number, other = nodes[operand].attribute, operands[1 - k]
            if node.op == "mul":
                return ops.scale(other, scale=number)
            signs = [1.0, -1.0 if node.op == "sub" else 1.0]
            return ops.scale(other, scale=signs[1 - k], bias=signs[k] * number)
    return OPERATIONS[node.op].write(node, *operands)


def _by_pytorch(trace: Trace, batch: Sequences, reverse: bool, *tensors: Tensor) -> list[Tensor]:
    """What the program computes from the same inputs."""
    feeds = dict(zip(_feeds(trace), tensors, strict=True))
    inputs = _feeds(trace, "input")
    for k in _feeds(trace, "state", "static"):
        feeds[k] = batch.unsorted(feeds[k]).reshape(batch.count, -1)

    def step(states: Sequence[Tensor], rows: Sequence[Tensor]) -> Any:
        rows = [x.reshape(batch.count, -1) for x in rows]
        values = feeds | dict(zip([*trace.old_states, *inputs], [*states, *rows], strict=True))
        for k, node in enumerate(trace.nodes):
            if node.op in ("literal", "fill"):
                shape = [batch.count] * node.varies + [node.width]
                values[k] = rows[0].new_full(shape, node.attribute)
            elif node.op not in PRELUDE | FEEDS:
                values[k] = OPERATIONS[node.op].compute(node, *_operands(trace.nodes, node, values))
        outputs = [values[y.node].reshape(-1, *y.row_shape) for y in trace.outputs]
        return [values[state.node] for state in trace.states], outputs

    sequences = [batch.wrap(feeds[k]) for k in inputs]
    lengths = batch.lengths if batch.form.leading_axes == 2 and not batch.is_full else None
    initial = [feeds[k] for k in trace.old_states]
    states, outputs = python_loop(step, initial, sequences, lengths, None, reverse)
    pairs = zip(states, trace.states, strict=True)
    lasts = [batch.sorted(x.reshape(-1, *state.row_shape)) for x, state in pairs]
    return lasts + [batch.rows(y) for y in outputs]


class Compiled:
    """A trace, ready for batches of one form."""

    def __init__(self, trace: Trace, reverse: bool) -> None:
        self.trace = trace
        self._reverse = reverse
        self._runners: dict[bool, Runner] = {}  # For batches with padding, and without.

        nodes = list(enumerate(trace.nodes))
        self._constants: list[Any] = [None] * len(nodes)
        for k, node in nodes:
            if node.op == "constant":
                numbers, shape, dtype, device = node.attribute
                with torch.inference_mode(False):
                    self._constants[k] = torch.tensor(numbers, dtype=dtype, device=device).view(
                        shape
                    )
        self._captured = [(k, node.attribute) for k, node in nodes if node.op == "captured"]
        self._arguments = [(k, node.attribute) for k, node in nodes if node.op == "argument"]
        self._leading = [k for k, node in nodes if node.op == "leading"]
        self._calls = [(k, node.attribute, node.operands) for k, node in nodes if node.op == "call"]
        self._feeds = [
            (
                node.operands[0],
                torch.int64 if node.op == "columns" else trace.dtype,
                node.op in ("state", "static"),
            )
            for _, node in nodes
            if node.op in FEEDS
        ]
        self._dtypes = [result.dtype for result in trace.states + trace.outputs]
        results = enumerate(trace.states + trace.outputs)
        self._detached = [k for k, result in results if not trace.nodes[result.node].has_gradient]
        # Operands of 16 bits have no more digits than those of TF32.
        self._is_narrow = all(dtype.itemsize < 4 for dtype in self._dtypes)

    def __call__(
        self,
        batch: Sequences,
        states: list[Tensor],
        rows: list[Tensor],
        statics: list[Tensor],
        captured: list[Tensor],
    ) -> tuple[Any, Any]:
        values = self._prelude(batch, states, rows, statics, captured)
        tensors = []
        for source, dtype, is_per_sequence in self._feeds:
            tensor = values[source] if values[source].dtype is dtype else values[source].to(dtype)
            tensors.append(batch.sorted(tensor) if is_per_sequence else tensor)
        trace = self.trace
        tf32 = tensors[0].is_cuda and (
            self._is_narrow or matmul_allows_tf32() or torch.is_autocast_enabled("cuda")
        )
        reference = partial(_by_pytorch, trace, batch, self._reverse)
        runner = self._runners.get(batch.is_full) or self._new_runner(batch)
        results = runner(batch, tensors, tf32=tf32, reference=reference)
        typed = [x if x.dtype is t else x.to(t) for x, t in zip(results, self._dtypes, strict=True)]
        for k in self._detached:
            typed[k] = typed[k].detach()

        lasts = [batch.unsorted(last) for last in typed[: len(states)]]
        if not batch.is_full and not batch.lengths.all():
            ran = batch.unsorted(torch.from_numpy(batch.lengths > 0).to(rows[0].device))
            pairs = zip(lasts, states, strict=True)
            lasts = [
                last.where(by_sequence(ran, last), first.to(last.dtype)) for last, first in pairs
            ]
        state = unflatten(trace.state_structure, [lasts[k] for k in trace.state_order])
        return state, unflatten(trace.output_structure, map(batch.wrap, typed[len(states) :]))

    def _new_runner(self, batch: Sequences) -> Runner:
        program = write_program(self.trace, batch.form, batch.is_full, self._reverse)
        text = str(program)
        runner = _runners.get(text) or Runner(program)
        self._runners[batch.is_full] = _runners[text] = runner
        return runner

    def _prelude(
        self,
        batch: Sequences,
        states: list[Tensor],
        rows: list[Tensor],
        statics: list[Tensor],
        captured: list[Tensor],
    ) -> list[Any]:
        if self._calls and batch.form.leading_axes == 2 and not batch.is_full:
            # The prelude may look up an integer input, whose padding need not be a valid index.
            rows = [without_padding(x, batch.lengths) if is_integer(x.dtype) else x for x in rows]
        values, arguments = self._constants.copy(), states + rows + statics
        for k, position in self._captured:
            values[k] = captured[position]
        for k, position in self._arguments:
            values[k] = arguments[position]
        for k in self._leading:
            values[k] = batch.leading
        if self._calls:
            # The trace has the casts that autocast made.
            kind = "cuda" if rows[0].is_cuda else "cpu"
            with (
                torch.autocast(kind, enabled=False)
                if torch.is_autocast_enabled(kind)
                else nullcontext()
            ):
                for k, call, operands in self._calls:
                    values[k] = run_call(call, [values[n] for n in operands], batch.count)
        return values
