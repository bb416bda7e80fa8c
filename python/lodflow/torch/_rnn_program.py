"""A stack of PyTorch's recurrent layers as a program."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lodflow import _program, ops
from lodflow._loops import scan
from lodflow._program import Program, Var
from lodflow.torch._autograd import Runner
from lodflow.torch._sequences import INTERLEAVED, STEPS, TIME_MAJOR, Form, fetch

GATES = {"LSTM": 4, "GRU": 3, "RNN_TANH": 1, "RNN_RELU": 1}


class Stack(NamedTuple):
    mode: str
    input_size: int
    hidden_size: int
    proj_size: int
    layers: int
    directions: int
    bias: bool

    @property
    def state_sizes(self) -> tuple[int, ...]:
        h = self.proj_size or self.hidden_size
        return (h, self.hidden_size) if self.mode == "LSTM" else (h,)

    def weight_shapes(self, layer: int) -> dict[str, list[int]]:
        """Those of one direction, in PyTorch's order."""
        sums, h = GATES[self.mode] * self.hidden_size, self.state_sizes[0]
        width = self.directions * h if layer else self.input_size
        shapes = {"weight_ih": [sums, width], "weight_hh": [sums, h]}
        shapes |= {"bias_ih": [sums], "bias_hh": [sums]} if self.bias else {}
        return shapes | ({"weight_hr": [h, self.hidden_size]} if self.proj_size else {})

    def layer(self, index: int) -> "Stack":
        return self._replace(layers=1, input_size=self.weight_shapes(index)["weight_ih"][1])

    def zero_states(self, like: Tensor, count: int) -> list[Tensor]:
        cells = self.layers * self.directions
        return [like.new_zeros(cells, count, size) for size in self.state_sizes]


@lru_cache(maxsize=256)
def stack_runner(
    stack: Stack,
    form: Form,
    is_full: bool,
    has_states: bool,
    has_order: bool,
    dtypes: tuple[torch.dtype, ...],
    result_dtypes: tuple[torch.dtype, ...],
) -> Runner:
    """Takes the input, any first states, the weights, and any `order` of a PackedSequence. Gives
    the output and the last states."""
    computed = "float64" if torch.float64 in dtypes else "float32"
    given_types = map(_type_name, dtypes)
    output_type, *state_types = map(_type_name, result_dtypes)
    # The engine can step through a dense or packed batch as it lies.
    time_major = not stack.proj_size and (form == INTERLEAVED or (form == TIME_MAJOR and is_full))

    def declare(name: str, shape: list[int], lod_level: int = 0) -> Var:
        return _cast(_program.input(name, shape, next(given_types), lod_level), computed)

    with Program() as program:
        if time_major and form == INTERLEAVED:
            x = declare(STEPS, [-1, stack.input_size], 1)
        elif time_major:
            x = declare("input", [-1, -1, stack.input_size])
        else:
            x = _cast(form.input("input", [stack.input_size], next(given_types)), computed)
        states = [
            _parts(declare(name, [stack.layers * stack.directions, -1, size]), stack.layers)
            for name, size in zip(("h_0", "c_0"), stack.state_sizes * has_states, strict=False)
        ]
        layers = [
            [
                {name: declare(f"{name}_l{layer}{suffix}", shape) for name, shape in shapes.items()}
                for suffix in ("", "_reverse")[: stack.directions]
            ]
            for layer, shapes in enumerate(map(stack.weight_shapes, range(stack.layers)))
        ]
        order = _program.input("order", [-1], "int64") if has_order else None
        lasts = []
        for layer, cells in enumerate(layers):
            first = [state[layer] for state in states]
            if stack.proj_size:
                x, *last = _projecting_layer(stack, x, first, cells)
            else:
                x, *last = _layer(stack, x, first, cells, time_major, order)
            lasts.append(last)
        (fetch if time_major else form.output)(_cast(x, output_type))
        for k, dtype in enumerate(state_types):
            fetch(_cast(_joined([last[k] for last in lasts], 0), dtype))
    return Runner(program)


def _layer(
    stack: Stack,
    x: Var,
    first: list[Var],
    cells: list[dict[str, Var]],
    time_major: bool,
    order: Var | None,
) -> Any:
    weights = {name: [cell[name] for cell in cells] for name in cells[0]}
    h, c, *_ = *first, None, None
    return ops.sequence_rnn(
        x,
        weights["weight_ih"],
        weights["weight_hh"],
        InputBias=weights.get("bias_ih"),
        Bias=weights.get("bias_hh"),
        H0=h,
        C0=c,
        Order=order,
        trusts_order=True,
        mode=stack.mode,
        time_major=time_major,
        outputs=("Out", "LastH", "LastC")[: 1 + len(stack.state_sizes)],
    )


def _projecting_layer(stack: Stack, x: Var, first: list[Var], cells: list[dict[str, Var]]) -> Any:
    """An LSTM with `proj_size` is left to the loop compiler."""

    def linear(rows: Var, weight: Var) -> Var:
        return ops.matmul(rows, weight, transpose_Y=True)

    def run(cell: dict[str, Var], way: int) -> list[Var]:
        def step(state: Any, gates: Var) -> tuple[Any, Var]:
            gates = gates + linear(state[0], cell["weight_hh"])
            i, f, g, o = (gates + bias if bias is not None else gates).split(4)
            c = ops.sigmoid(f) * state[1] + ops.sigmoid(i) * ops.tanh(g)
            h = linear(ops.sigmoid(o) * ops.tanh(c), cell["weight_hr"])
            return (h, c), h

        bias = cell["bias_ih"] + cell["bias_hh"] if stack.bias else None
        own = [ops.squeeze(_parts(state, len(cells))[way], axes=[0]) for state in first]
        inputs = linear(x, cell["weight_ih"])
        last, y = scan(step, own or stack.state_sizes, inputs, reverse=way == 1)
        return [y, *(ops.unsqueeze(state, axes=[0]) for state in last)]

    y, h, c = zip(*map(run, cells, range(len(cells))), strict=True)
    return _joined(y, 1), _joined(h, 0), _joined(c, 0)


def _parts(whole: Var, count: int) -> list[Var]:
    return ops.split(whole, num=count, axis=0) if count > 1 else [whole]


def _joined(parts: Sequence[Var], axis: int) -> Var:
    return ops.concat(parts, axis=axis) if len(parts) > 1 else parts[0]


def _cast(x: Var, dtype: str) -> Var:
    return x if x.dtype == dtype else ops.cast(x, out_dtype=dtype)


def _type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
