"""`scan`, which runs a step that is written in PyTorch as one of lodflow's compiled loops."""

import functools
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lodflow._core import Error
from lodflow._explain import Explanation, LoopReport
from lodflow._lines import Line
from lodflow.torch._autograd import can_run, is_eager, is_under_compile
from lodflow.torch._loop import Steps, python_loop
from lodflow.torch._sequences import sequences_of
from lodflow.torch._tracing.compiled import Compiled
from lodflow.torch._tracing.errors import users_line
from lodflow.torch._tracing.program import Variant, write_program
from lodflow.torch._tracing.trace import Example, Trace, Traced, identities, trace
from lodflow.torch._tracing.trees import flatten, leaves_of, overwritten, unflatten

MAX_SIGNATURES = 128
MAX_TRACES = 32  # For one signature.

# A trace costs as much as many calls. After about 16 in a row, a step is left as a loop for some
# calls, which are twice as many each time.
CALLS_PER_TRACE = 8
MAX_DEBT = 16 * CALLS_PER_TRACE
MIN_PAUSE, MAX_PAUSE = 32, 1024


def scan(
    step: Callable[..., Any],
    state: Any,
    inputs: Any,
    *,
    lengths: Any = None,
    static: Any = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Runs `state, output = step(state, input)` along each sequence, as one compiled loop.

    The step is traced once, and again only when something that it reads has changed. One that
    cannot be traced runs as a Python loop, with a warning that says why.

    Args:
        step: A function or a module. It may use parameters, and any other tensor that it can reach.
        state: The first state, with a row for each sequence.
        inputs: A time-major tensor, a PackedSequence or a jagged tensor.
        lengths: For a padded tensor, the length of each sequence. The padding is skipped.
        static: What the step gets as its third argument, which has a row for each sequence.
        reverse: Whether each sequence runs from its end. Outputs still line up with their inputs.

    The state, the inputs, `static` and the output may each be a tuple, list or dict, or None.

    Returns:
        The state after each sequence's last step, and the outputs in the form of the inputs.
    """
    if is_under_compile() and not _needs_one_graph():
        options = {"lengths": lengths, "static": static, "reverse": reverse}
        results: tuple[Any, Any] = torch.compiler.disable(scan)(step, state, inputs, **options)
        return results
    if not is_eager() or _is_one_step(inputs, lengths):
        return python_loop(step, state, inputs, lengths, static, reverse)
    call = _Call(step, state, inputs, lengths, static, bool(reverse))
    if not call.can_run:
        return python_loop(step, state, inputs, lengths, static, reverse)
    traces = _traces_for(call)
    entry, captured = traces.find(call)
    cause = entry.traced.reason, entry.traced.line
    if compiled := entry.compiled:
        if ran := compiled(call.batch, call.states, call.rows, call.statics, captured):
            return (overwritten(state, ran[0]), ran[1]) if compiled.trace.updates_state else ran
        cause = "its integers are too large to compute with in float64", None
    results = python_loop(step, state, inputs, lengths, static, reverse)
    # This comes after the loop, which may have a plainer error to raise.
    if cause not in traces.warned:
        traces.warned.add(cause)
        warnings.warn(str(_refusal(*cause)), stacklevel=2)
    return results


def explain(
    step: Callable[..., Any],
    state: Any,
    inputs: Any,
    *,
    lengths: Any = None,
    static: Any = None,
    reverse: bool = False,
) -> Explanation:
    """Says how `scan` runs these arguments, and which line keeps the step from a faster path."""
    call = _Call(step, state, inputs, lengths, static, bool(reverse)) if is_eager() else None
    if call is None or not call.can_run:
        reason = "lodflow needs some rows, in plain tensors on a CPU or an NVIDIA GPU, run eagerly"
        return Explanation([_refusal(reason, None)])
    if _is_one_step(inputs, lengths):
        return Explanation([_refusal("there is only one step, which PyTorch runs sooner", None)])
    entry = _traces_for(call).find(call)[0]
    if entry.compiled is None:
        return Explanation([_refusal(entry.traced.reason, entry.traced.line)])
    return call.explain(entry.compiled.trace)


def _needs_one_graph() -> bool:
    """Whether torch.compile may not end its graph here, as with `fullgraph` or in an export."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    try:
        return bool(InstructionTranslator.current_tx().one_graph)
    except AttributeError:  # It is tracing no frame.
        return False


# This is all that `torch.compiler.assume_constant_result` does, once it has imported the compiler.
_needs_one_graph._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _is_one_step(inputs: Any, lengths: Any) -> bool:
    """A single step takes PyTorch less time than it takes to find and start a program."""
    leaves = leaves_of(inputs)
    if lengths is not None or not all(type(x) is Tensor and x.dim() > 1 for x in leaves):
        return False
    leading = {x.shape[:2] for x in leaves}
    return len(leading) == 1 and leading.pop()[0] == 1


def _refusal(reason: str, line: Line | None) -> LoopReport:
    text = f"the step runs as a Python loop\n  obstacle: {f'{line}: ' if line else ''}{reason}"
    text += f"\n    {line.text}" if line and line.text else ""
    return LoopReport("Python loop", users_line(), reason, None, line, text)


class _Call:
    """The arguments of one call, taken apart."""

    def __init__(
        self, step: Any, state: Any, inputs: Any, lengths: Any, static: Any, reverse: bool
    ) -> None:
        self.step, self.lengths, self.reverse = step, lengths, reverse
        self.states: list[Any] = []
        self.inputs: list[Any] = []
        self._static: list[Any] = []
        self._structures = (
            flatten(state, self.states),
            flatten(inputs, self.inputs),
            flatten(static, self._static),
        )
        if not callable(step):
            raise TypeError(f"a step is a function or a module, not a {type(step).__name__}")
        if not self.inputs:
            raise Error("a scan needs an input, from which it takes the number of steps")
        self.batch = batch = sequences_of(self.inputs[0], lengths)
        self.rows = [batch.rows(x) for x in self.inputs]

        self.statics = [x for x in self._static if self._has_rows(x)]
        # The guards check the rest, and also the widths, which may change as often as a length.
        self.others = tuple([x.shape[1:] if self._has_rows(x) else x for x in self._static])
        tensors = self.rows + [x for x in self.states if isinstance(x, Tensor)] + self.statics
        has_steps = batch.steps * batch.count > 0 and (batch.is_full or batch.lengths.any())
        self.can_run = has_steps and can_run(tensors)

    def _has_rows(self, x: Any) -> bool:
        return isinstance(x, Tensor) and not x.is_nested and x.shape[:1] == (self.batch.count,)

    def signature(self) -> tuple[Any, ...]:
        """What a trace depends on besides what its guards check."""
        device, leading = self.rows[0].device, self.batch.form.leading_axes
        kind = device.type
        return (
            _identity(self.step),
            self._structures,
            *[(x.shape[1:], x.dtype) if self._has_rows(x) else None for x in self.states],
            *[(x.shape[leading:], x.dtype) for x in self.rows],
            *[x.dtype if self._has_rows(x) else None for x in self._static],
            self.batch.form,
            self.reverse,
            device,
            torch.is_grad_enabled(),
            torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind),
            torch.get_default_dtype(),
        )

    def trace(self) -> Traced:
        rows = [x[0] for x in Steps([_detached(x) for x in self.inputs], self.lengths).inputs]
        example = Example(self.step, self.states, rows, self.statics, self.others, self._arguments)
        traced = trace(example, refusal=self._unfit_state())
        # An affine step may miss the parallel scan only because it was written out for a cell.
        if traced.trace and self.explain(traced.trace)[0].obstacle.endswith("a parallel scan"):
            whole = trace(example, unrolls=False)
            if whole.trace and self.explain(whole.trace)[0].path == "parallel scan":
                return whole
        return traced

    def explain(self, trace: Trace) -> Explanation:
        program = write_program(trace, Variant(self.batch.form, self.reverse, self.batch.is_full))
        return program.explain(program._builder.program().outputs())

    def _unfit_state(self) -> str:
        for x in self.states:
            if not self._has_rows(x):
                found = list(x.shape) if isinstance(x, Tensor) else f"of type {type(x).__name__}"
                return f"a state must have a row for each sequence on axis 0, but one is {found}"
        return ""

    def _arguments(self, tensors: list[Tensor]) -> list[Any]:
        given = iter(tensors)
        state, inputs, static = self._structures
        arguments = [unflatten(state, given), unflatten(inputs, given)]
        parts = [next(given) if self._has_rows(x) else x for x in self._static]
        return arguments if static is None else [*arguments, unflatten(static, parts)]


def _detached(x: Any) -> Any:
    return x.detach() if isinstance(x, Tensor) else x._replace(data=x.data.detach())


def _identity(step: Any) -> int:
    """That of the step's code, since the function may be made anew for each call."""
    while isinstance(step, functools.partial):
        step = step.func
    return id(getattr(step, "__code__", None) or type(step))


@dataclass
class _Entry:
    traced: Traced
    compiled: Compiled | None = None
    # For a step that kept changing, the calls after which it gets another chance.
    calls_left: int | None = None


@dataclass
class _Traces:
    """Those of one signature. Readers need no lock, since the tuple is only ever replaced."""

    entries: tuple[_Entry, ...] = ()
    debt: int = 0  # The calls that it would take to pay for the recent traces.
    pause: int = MIN_PAUSE
    warned: set[tuple[str, Line | None]] = field(default_factory=set)

    def find(self, call: _Call) -> tuple[_Entry, list[Tensor]]:
        """The entry that holds for this call, and the tensors that the step has captured."""
        changed = None
        for entry in self.entries:
            captured = entry.traced.check(call.step, call.others, call.batch.count)
            if isinstance(captured, int):
                changed = changed or entry.traced.guards.label(captured)
            elif call.batch.count in entry.traced.counts and entry.calls_left is None:
                self.debt -= self.debt > 0
                return entry, captured
            elif entry.calls_left and identities(captured) == entry.traced.parameters:
                entry.calls_left -= 1
                self.debt = MAX_DEBT - CALLS_PER_TRACE  # The next chance is one trace.
                return entry, captured
        with _tracing:
            entry = self._add(call, changed)
        captured = entry.traced.check(call.step, call.others, call.batch.count)
        if isinstance(captured, int) and entry.compiled is not None:
            return _Entry(entry.traced._replace(reason="another thread changes what it reads")), []
        return entry, [] if isinstance(captured, int) else captured

    def _add(self, call: _Call, changed: str | None) -> _Entry:
        entry = _Entry(traced := call.trace())
        # Models of other sizes may share a step's code, and each has a right to its own trace.
        is_again = changed and any(e.traced.parameters == traced.parameters for e in self.entries)
        self.debt += CALLS_PER_TRACE if is_again else 0
        if traced.trace is not None and is_again and self.debt > MAX_DEBT:
            reason = f"`{changed}` keeps changing, and each change needs a new trace"
            loose = traced._replace(trace=None, reason=reason, check=traced.guards.check(None))
            entry, self.pause = _Entry(loose, None, self.pause), min(2 * self.pause, MAX_PAUSE)
        elif traced.trace is not None:
            kind = call.rows[0].device.type
            autocast = kind if torch.is_autocast_enabled(kind) else None
            entry.compiled = Compiled(traced.trace, call.reverse, autocast)
        kept = [old for old in self.entries if old.calls_left != 0][: MAX_TRACES - 1]
        # A refusal's guards are loose, so it must not come before a trace.
        self.entries = (entry, *kept) if entry.compiled else (*kept, entry)
        return entry


_cache: dict[tuple[Any, ...], _Traces] = {}
_tracing = threading.RLock()


def _traces_for(call: _Call) -> _Traces:
    signature = call.signature()
    if (traces := _cache.get(signature)) is None:
        with _tracing:
            traces = _cache.setdefault(signature, _Traces())
            if len(_cache) > MAX_SIGNATURES:
                del _cache[next(iter(_cache))]
    return traces
