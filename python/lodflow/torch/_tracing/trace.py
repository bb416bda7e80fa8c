"""Runs a step under the recorder and the watcher, and makes the record hold for every batch size.

The step is recorded for 13 and for 17 sequences. If the two graphs differ only in multiples of
those numbers, they are one graph for all batches. Otherwise the step is recorded for the caller's
own batch. That shows which captured tensors and numbers have the batch's size, and the two probes
are tried again with those resized. If that fails too, the graph holds for one batch size alone.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lodflow._lines import Line
from lodflow.torch._tracing.complexes import as_pairs
from lodflow.torch._tracing.errors import Untraceable, is_library
from lodflow.torch._tracing.graph import Count, Node, Operand
from lodflow.torch._tracing.guards import Check, Guards
from lodflow.torch._tracing.memories import layout
from lodflow.torch._tracing.recorder import Recorder, Returned
from lodflow.torch._tracing.tensors import is_integer
from lodflow.torch._tracing.translations import share_at_bound
from lodflow.torch._tracing.trees import Structure, flatten, paths
from lodflow.torch._tracing.values import StepGraph, Value

# Primes that are seldom widths, and that cost little.
_PROBES = 13, 17


class Example(NamedTuple):
    """One call of a step. Each tensor has a row for each sequence."""

    step: Any
    states: Sequence[Tensor]
    inputs: Sequence[Tensor]
    statics: Sequence[Tensor]
    others: tuple[Any, ...]  # The rest of `static`, which the guards check.
    arguments: Callable[
        [list[Tensor]], Sequence[Any]
    ]  # From those tensors to the step's arguments.


class Result(NamedTuple):
    node: int
    row_shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Trace:
    """All that a program needs of a step. It refers to no object of the user's."""

    nodes: tuple[Node, ...]
    old_states: tuple[int, ...]
    states: tuple[Result, ...]  # The next ones, in the order of the old.
    outputs: tuple[Result, ...]
    dtype: torch.dtype  # What the program computes in.
    state_structure: Structure
    state_order: tuple[int, ...]  # For each leaf of that structure, which of `states` it is.
    output_structure: Structure
    lines: tuple[Line | None, ...] = field(compare=False)
    updates_state: bool = False  # Whether it writes to the list or dict that it is given.


class Traced(NamedTuple):
    """A trace, or else why there is none, and the calls for which that holds."""

    trace: Trace | None
    reason: str
    line: Line | None
    guards: Guards
    check: Check
    counts: range  # The numbers of sequences.
    parameters: tuple[int, ...] = ()  # The identities of those that the traced call had.


class _Stretch(NamedTuple):
    """What the step has captured that has the size of the batch, and must change with it."""

    tensors: Sequence[Tensor] = ()
    cells: Sequence[Any] = ()


class _Recording(NamedTuple):
    trace: Trace
    guards: Guards
    shaped: set[int]
    tests_size: bool
    needs_two_sequences: bool
    stretch: _Stretch


_ANY_COUNT = range(1, 1 << 62)


def identities(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    """Those of the parameters among the tensors, which tell one model from another."""
    return tuple(id(x) for x in tensors if isinstance(x, torch.nn.Parameter))


def trace(example: Example, refusal: str = "", unrolls: bool = True) -> Traced:
    """With a `refusal`, the caller already knows why the step cannot be traced.

    See `StepGraph` for `unrolls`.
    """
    made = [Guards(example.step, example.others)]
    try:
        if refusal:
            raise Untraceable(refusal)
        with _apart(example.inputs[0].device):
            return _Tracer(example, made, unrolls).trace()
    except Untraceable as error:
        guards, count = made[-1], len(example.inputs[0])
        shapes = {k: str(tuple(x.shape)) for k, x in enumerate(guards.tensors)}
        check = guards.check(shapes if error.is_error else None)
        counts = range(count, count + 1) if error.is_error else _ANY_COUNT
        return Traced(None, error.reason, error.line, guards, check, counts)
    finally:
        for guards in made:
            guards.close()


@contextmanager
def _apart(device: torch.device) -> Iterator[None]:
    """A trace draws none of the caller's random numbers, and needs ordinary tensors."""
    with ExitStack() as stack:
        has_gradients = torch.is_grad_enabled()
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(has_gradients))
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        # A fused kernel of TorchScript, or a cast that autocast has kept, would not be seen.
        stack.enter_context(torch.jit.optimized_execution(False))
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        if "torch._dynamo" in sys.modules:  # The step may hold a module that has been compiled.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        share_at_bound(False), share_at_bound(True)  # They cannot be found during a trace.
        yield


class _Tracer:
    def __init__(self, example: Example, made: list[Guards], unrolls: bool) -> None:
        self._unrolls = unrolls
        self._example = example
        self._made = made
        self._count = len(example.inputs[0])

    def trace(self) -> Traced:
        with suppress(Untraceable):
            return self._general(_Stretch())
        own = self._record(self._count, _Stretch())
        tensors, cells = own.stretch
        for stretch in [own.stretch] * bool(cells) + [_Stretch(tensors)] * bool(tensors):
            with suppress(Untraceable):
                return self._general(stretch)
        if self._record(self._count, _Stretch()).trace != own.trace:
            raise Untraceable("it does not do the same in every call")
        return self._traced(own, own.trace, _Stretch(), range(self._count, self._count + 1))

    def _general(self, stretch: _Stretch) -> Traced:
        first, second = (self._record(count, stretch) for count in _PROBES)
        nodes = _unified(first.trace.nodes, second.trace.nodes)
        counts = _ANY_COUNT[first.needs_two_sequences :]
        is_alike = replace(first.trace, nodes=()) == replace(second.trace, nodes=())
        if not is_alike or (first.tests_size and second.tests_size) or self._count not in counts:
            raise Untraceable("it depends on the number of sequences")
        return self._traced(second, replace(second.trace, nodes=nodes), stretch, counts)

    def _traced(
        self, recording: _Recording, trace: Trace, stretch: _Stretch, counts: range
    ) -> Traced:
        guards, stretched = recording.guards, set(map(id, stretch.tensors))
        shapes = {
            k: f"(count, *{tuple(x.shape[1:])})" if id(x) in stretched else str(tuple(x.shape))
            for k, x in enumerate(guards.tensors)
            if id(x) in recording.shaped
        }
        cells = set(map(id, stretch.cells))
        lines = [line for line, cell in guards.integer_cells.items() if id(cell) in cells]
        parameters = identities(guards.tensors)
        return Traced(trace, "", None, guards, guards.check(shapes, lines), counts, parameters)

    def _record(self, count: int, stretch: _Stretch) -> _Recording:
        example = self._example
        guards = Guards(example.step, example.others)
        self._made.append(guards)
        graph = StepGraph(count, example.inputs[0].device, self._unrolls)
        stand_ins = {id(x): _resized(x, count, x.requires_grad) for x in stretch.tensors}
        recorder = Recorder(graph, guards, stand_ins)
        tensors, old_states = _bind_arguments(example, recorder)
        arguments, unused = example.arguments(tensors), example.arguments(tensors)
        try:
            for cell in stretch.cells:
                cell.cell_contents = recorder.sizes.watched(count)
            result, state = recorder.run(lambda: example.step(*arguments))
            trace = _finished(recorder, unused[0], old_states, tensors, result)
            trace = replace(trace, updates_state=_updates_state(arguments, unused, state))
        except Exception as error:
            reason = f"tracing it raised {type(error).__name__}: {error}".splitlines()[0]
            raise Untraceable(reason, _line_of(error), is_error=True) from None
        finally:
            for cell in stretch.cells:
                cell.cell_contents = self._count
        cells = [cell for cell in guards.integer_cells.values() if cell.cell_contents == count]
        statics = graph.ancestors(k for k, node in enumerate(graph.nodes) if node.op == "static")
        captured = [
            guards.tensors[graph[k].attribute] for k in statics if graph[k].op == "captured"
        ]
        rows = [x for x in captured if x.shape[:1] == (count,)]
        # Where the batch is as large as a width, a parameter is the likelier to be a weight.
        rows = [x for x in rows if not isinstance(x, torch.nn.Parameter)] or rows
        flags = recorder.sizes.is_tested, recorder.operators.needs_two_sequences
        return _Recording(trace, guards, recorder.known.shaped, *flags, _Stretch(rows, cells))


def _resized(tensor: Tensor, count: int, has_gradient: bool) -> Tensor:
    """A copy with `count` rows. It is no leaf, so that the recorder sees a write to it first."""
    rows = tensor.detach()[torch.arange(count, device=tensor.device) % len(tensor)].contiguous()
    return rows.requires_grad_(has_gradient and torch.is_grad_enabled()).clone()


def _bind_arguments(example: Example, recorder: Recorder) -> tuple[list[Tensor], list[int]]:
    """The tensors to pass to the step, and the nodes of its states and its first input."""
    graph, nodes = recorder.graph, []
    tensors: list[Tensor] = []
    groups = {"state": example.states, "input": example.inputs, "static": example.statics}
    for op, given in [(op, given) for op, group in groups.items() for given in group]:
        if 0 in given.shape:
            raise Untraceable("it takes a tensor that has no elements")
        tensor = _resized(given, graph.count, given.dtype.to_real().is_floating_point)
        source = graph.add(Node("argument", (), len(tensors), has_gradient=tensor.requires_grad))
        tensors.append(tensor)
        recorder.dtypes.add(tensor.dtype)
        if op == "static":
            graph.samples[source] = tensor
            recorder.known.memories.bind_source(tensor, source, is_new=False)
            continue
        source = graph.call(as_pairs, Operand(source)) if tensor.is_complex() else source
        row_shape = layout(tensor)[0][1:]
        nodes.append(graph.feed(op, source, row_shape))
        value = Value(graph, nodes[-1], (1, *row_shape), 0)
        recorder.known.memories.bind(tensor, value, is_argument=True)
    return tensors, nodes[: len(example.states) + 1]


def _finished(
    recorder: Recorder, state: Any, feeds: list[int], tensors: list[Tensor], result: Any
) -> Trace:
    states: list[Any] = []
    outputs: list[Any] = []
    structure, output_structure = flatten(result[0], states), flatten(result[1], outputs)
    old_paths, new_paths = paths(flatten(state, [])), paths(structure)
    if set(old_paths) != set(new_paths):
        raise Untraceable("the state that it returns has other parts than the first state")
    states = [states[new_paths.index(path)] for path in old_paths]
    if not states + outputs or not all(isinstance(x, Returned) for x in states + outputs):
        raise Untraceable("it returns something other than tensors")

    graph = recorder.graph
    for new, old in zip(states, tensors, strict=False):
        value, dtype = new.value, new.dtype
        is_alike = dtype is old.dtype or (dtype.is_floating_point and old.is_floating_point())
        if value.shape[1:] != layout(old)[0][1:] or not is_alike:
            raise Untraceable(
                f"the state that it returns is {dtype} with rows of {list(value.shape[1:])}, but "
                f"the first is {old.dtype} with rows of {list(layout(old)[0][1:])}"
            )
    values = [x.value.along(0) if x.value.shape else x.value for x in states + outputs]
    if any(value.shape[:1] != (1,) for value in values):
        raise Untraceable("it returns a tensor that does not have a row for each sequence")
    replacements = recorder.known.gradients.replacements()
    roots = [graph.substituted(value.dense(), replacements) for value in values]
    # The sequences of a program are those of its inputs, so it needs one.
    has_input = any(graph[k].op == "input" for k in graph.ancestors(roots))
    nodes, lines, roots = graph.extracted(roots + feeds[: len(feeds) - has_input])

    dtypes = [x.dtype for x in states + outputs]
    results = [
        Result(*parts) for parts in zip(roots, [v.shape[1:] for v in values], dtypes, strict=False)
    ]
    is_wide = recorder.operators.needs_float64 or any(
        dtype.to_real() is torch.float64 or is_integer(dtype) for dtype in dtypes
    )
    return Trace(
        nodes=tuple(nodes),
        old_states=tuple(roots[len(values) :][: len(states)]),
        states=tuple(results[: len(states)]),
        outputs=tuple(results[len(states) :]),
        dtype=torch.float64 if is_wide else torch.float32,
        state_structure=structure,
        state_order=tuple(map(old_paths.index, new_paths)),
        output_structure=output_structure,
        lines=tuple(lines),
    )


def _updates_state(arguments: Sequence[Any], before: Sequence[Any], state: Any) -> bool:
    """A step may put its next state into the list or dict that it gets, if it returns that."""

    def contents(tree: Any) -> Any:
        leaves: list[Any] = []
        return flatten(tree, leaves), list(map(id, leaves))

    if contents(arguments) == contents(before):
        return False
    parts = before[0].values() if isinstance(before[0], dict) else before[0]
    is_flat = not any(isinstance(part, list | dict) for part in parts)
    if state is not arguments[0] or not is_flat or contents(arguments[1:]) != contents(before[1:]):
        raise Untraceable("it changes a list or a dict among its arguments")
    return True


def _unified(first: Any, second: Any, is_call: bool = False) -> Any:
    """What the two probes have in common. Only the arguments of calls can hold a Count."""
    if first == second:
        return first
    if type(first) is type(second) is Node and first.op == "call":
        attribute = _unified(first.attribute, second.attribute, is_call=True)
        if first._replace(attribute=None) == second._replace(attribute=None):
            return first._replace(attribute=attribute)
    elif type(first) is type(second) is tuple and len(first) == len(second):
        return tuple(_unified(a, b, is_call) for a, b in zip(first, second, strict=True))
    elif (
        is_call and type(first) is type(second) is int and first * _PROBES[1] == second * _PROBES[0]
    ):
        return Count(first // _PROBES[0])
    raise Untraceable("it depends on the number of sequences")


def _line_of(error: Exception) -> Line | None:
    line, entry = None, error.__traceback__
    while entry is not None:
        if not is_library(entry.tb_frame.f_globals.get("__name__")):
            line = Line(entry.tb_frame.f_code.co_filename, entry.tb_lineno)
        entry = entry.tb_next
    return line
