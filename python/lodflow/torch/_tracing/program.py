"""The program of a trace, and the same computation in PyTorch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from lodflow import _loops, _program, ops
from lodflow._lines import standing_for
from lodflow._program import Program, Var
from lodflow.torch._loop import python_loop
from lodflow.torch._sequences import Form, Sequences, fetch
from lodflow.torch._tracing.graph import FEEDS, PRELUDE, Node
from lodflow.torch._tracing.operations import OPERATIONS, reshaped
from lodflow.torch._tracing.trace import Trace


class Variant(NamedTuple):
    """What a program depends on besides its trace."""

    form: Form
    reverse: bool
    is_full: bool
    # The feeds with rows that want no gradient, which spares the cell some saved values.
    frozen: tuple[int, ...] = ()


def feeds_of(trace: Trace, *kinds: str) -> list[int]:
    return [k for k, node in enumerate(trace.nodes) if node.op in (kinds or FEEDS)]


def write_program(trace: Trace, variant: Variant) -> Program:
    """Its inputs are the trace's feeds. Its outputs are the last states, and then the step's."""
    ports = trace.old_states, feeds_of(trace, "input"), feeds_of(trace, "static")
    results = trace.states + trace.outputs

    def step(*arguments: Sequence[Var]) -> Any:
        values = dict(feeds)
        for port, given in zip(ports, arguments, strict=True):
            values.update(zip(port, given, strict=True))
        for k, node in enumerate(trace.nodes):
            if node.op not in PRELUDE | FEEDS:
                with standing_for(trace.lines[k]):
                    values[k] = _written(trace.nodes, node, values, like=arguments[1][0])
        return [values[state.node] for state in trace.states], [values[y.node] for y in results]

    with Program() as program:
        feeds = {k: _declared(trace, k, variant) for k in feeds_of(trace)}
        initial, inputs, statics = ([feeds[k] for k in port] for port in ports)
        sequences: Sequence[Var] = _loops.scan(step, initial, inputs, static=statics)[1]
        for k, (rows, result) in enumerate(zip(sequences, results, strict=True)):
            if k < len(trace.states):
                fetch(reshaped(ops.sequence_pool(rows, pooltype="LAST"), -1, *result.row_shape))
            else:
                rows = ops.sequence_reverse(rows) if variant.reverse else rows
                variant.form.output(reshaped(rows, -1, *result.row_shape))
    return program


def gradient_sources(trace: Trace) -> list[set[int]]:
    """For each output of the program, the positions of the inputs that its gradient reaches."""
    positions = {node: k for k, node in enumerate(feeds_of(trace))}
    earlier = {old: new.node for old, new in zip(trace.old_states, trace.states, strict=True)}

    def sources(root: int) -> set[int]:
        reached, waiting = set(), [root]
        while waiting:
            if (k := waiting.pop()) in reached:
                continue
            reached.add(k)
            op, operands, attribute, *_ = trace.nodes[k]
            op = attribute[0] if op == "broadcast" else op
            if op not in FEEDS | {"detach", "indicator"}:
                waiting += operands[:1] if op in ("mask", "slope") else operands
            waiting += [earlier[k]] if k in earlier else []
        return {positions[k] for k in reached if k in positions}

    return [sources(result.node) for result in trace.states + trace.outputs]


def _declared(trace: Trace, position: int, variant: Variant) -> Var:
    op, _, shape, width, varies, _ = trace.nodes[position]
    name, dtype = f"{op}_{position}", str(trace.dtype).removeprefix("torch.")
    if not varies:
        return _program.input(name, shape, "int64" if op == "columns" else dtype)
    if op == "input":
        given = variant.form.input(name, shape, dtype, variant.is_full)
    else:
        given = _program.input(name, [-1, *shape], dtype)
    rows: Var = reshaped(given, -1, width)
    rows = _program.stop_gradient(rows) if position in variant.frozen else rows
    return ops.sequence_reverse(rows) if op == "input" and variant.reverse else rows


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


def by_pytorch(trace: Trace, batch: Sequences, reverse: bool, *tensors: Tensor) -> list[Tensor]:
    """What the program computes from the same inputs, for a second derivative."""
    feeds = dict(zip(feeds_of(trace), tensors, strict=True))
    inputs = feeds_of(trace, "input")
    for k in feeds_of(trace, "state", "static"):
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
