"""The recurrent layers: several layers deep, in one or two directions, with their states."""

import math
import operator
from collections.abc import Sequence
from typing import Any, Literal, overload

from lodflow import ops
from lodflow._core import Error
from lodflow._current import as_list, current
from lodflow._layer_base import Layer, dropout
from lodflow._loops import final_state
from lodflow._program import Var, uniform

# h, and for an LSTM also c. None stands for zeros.
Firsts = Sequence[Var | None]

TORCH_ROLES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


class Recurrent(Layer):
    """What LSTM, GRU and RNN share. Each says how one layer runs, and how it takes one step.

    A layer has the parameters either of the operators `lstm` and `gru`, or of `sequence_rnn`, which
    are PyTorch's.
    """

    _GATES: int
    _STATES = 1

    def __init__(
        self,
        width: int,
        *,
        num_layers: int = 1,
        dropout: float = 0.0,
        reverse: bool = False,
        bidirectional: bool = False,
        name: str | None = None,
    ) -> None:
        if operator.index(num_layers) < 1:
            raise Error(f"num_layers is {num_layers}; it must be at least 1")
        if not 0 <= dropout <= 1:
            raise Error(f"dropout is {dropout}; it must be from 0 to 1")
        if dropout and num_layers == 1:
            raise Error("dropout comes between layers, so it needs more than one; see num_layers")
        super().__init__(name)
        self._width = width
        self._num_layers = num_layers
        self._dropout = dropout
        self._reversals = [False, True] if bidirectional else [reverse]

    def _layer(self, x: Var, layer: int, firsts: Firsts, keep: bool) -> tuple[Var, list[Var]]:
        """The output and, if `keep`, the final states as [directions, sequences, width]."""
        raise NotImplementedError

    def _cell(self, x: Var, layer: int, states: Sequence[Var]) -> list[Var]:
        """The next states, of which the first is the output."""
        raise NotImplementedError

    def _run(self, x: Var, initial: Firsts, return_state: bool) -> Any:
        for state in initial:
            self._check_first(state)
        count, finals = len(self._reversals), []
        for layer in range(self._num_layers):
            own = slice(layer * count, (layer + 1) * count) if self._num_layers > 1 else slice(None)
            firsts = [None if state is None else state[own] for state in initial]
            x, lasts = self._layer(self._input_of(layer, x), layer, firsts, return_state)
            finals.append(lasts)
        if not return_state:
            return x
        states = tuple(_joined(kind, axis=0) for kind in zip(*finals, strict=True))
        return x, (states if len(states) > 1 else states[0])

    def _step(self, state: Var | Sequence[Var], x: Var) -> tuple[Any, Var]:
        if len(self._reversals) > 1:
            raise Error(f"{self.name} is bidirectional, so it cannot take one step")
        old, new, count = as_list(state), [], self._STATES
        if len(old) != count * self._num_layers:
            raise Error(f"{self.name} has {count * self._num_layers} state(s), not {len(old)}")
        for layer in range(self._num_layers):
            new += self._cell(self._input_of(layer, x), layer, old[layer * count :][:count])
            x = new[-count]
        return (tuple(new) if isinstance(state, tuple | list) else new[0]), x

    def _input_of(self, layer: int, x: Var) -> Var:
        return dropout(x, self._dropout) if layer > 0 and self._dropout else x

    def _check_first(self, state: Var | None) -> None:
        if state is None:
            return
        current()._name_of(state)
        count = self._num_layers * len(self._reversals)
        if state.shape[:-2] != (count,) and (state.ndim != 2 or count > 1):
            raise Error(
                f"a first state of {self.name} has the shape [{count}, sequences, {self._width}], "
                f"for each of its layers and directions, unlike {state}"
            )

    def _role(self, role: str, layer: int, reverse: bool) -> str:
        return ("reverse_" if reverse else "") + role + (f"_l{layer}" if layer else "")

    def _operands(self, x: Var, layer: int, reverse: bool) -> tuple[Var, Var, Var]:
        """The projected input, the recurrent weight and the bias, for `lstm` and `gru`."""
        roles = [self._role(role, layer, reverse) for role in ("input_weight", "weight", "bias")]
        gates, initial = self._GATES * self._width, uniform(1 / math.sqrt(self._width))
        return (
            self._project(roles[0], x, gates),
            self._parameter(roles[1], [self._width, gates], x.dtype, initial),
            self._parameter(roles[2], [1, gates], x.dtype, 0),
        )

    def _by_direction(
        self, x: Var, layer: int, firsts: Firsts, keep: bool
    ) -> tuple[Var, list[Var]]:
        """A `_layer` that has an operator for each direction."""
        outputs, finals = [], []
        for way, reverse in enumerate(self._reversals):
            starts = [s if s is None or s.ndim == 2 else s[way] for s in firsts]
            states = self._direction(self._operands(x, layer, reverse), starts, reverse, keep)
            outputs.append(states[0])
            if keep:
                finals.append([final_state(*s, reverse) for s in zip(states, starts, strict=True)])
        return _joined(outputs, axis=1), [ops.stack(kind) for kind in zip(*finals, strict=True)]

    def _direction(
        self, operands: tuple[Var, Var, Var], firsts: Firsts, reverse: bool, keep: bool
    ) -> Sequence[Var]:
        """The output of each step and, if `keep`, any further state."""
        raise NotImplementedError

    def _torch_parameters(self, x: Var, layer: int, way: int) -> list[Var]:
        """One direction's, with PyTorch's names, shapes and first values."""
        self._expect_rows(x)
        gates, initial = self._GATES * self._width, uniform(1 / math.sqrt(self._width))
        shapes = [gates, x.shape[-1]], [gates, self._width], [gates], [gates]
        return [
            self._parameter(torch_name(role, layer, way), shape, x.dtype, initial)
            for role, shape in zip(TORCH_ROLES, shapes, strict=True)
        ]

    def _torch_layer(
        self, mode: str, x: Var, layer: int, first: Var | None, keep: bool
    ) -> tuple[Var, list[Var]]:
        """A `_layer` with one of PyTorch's formulas."""
        ways = [self._torch_parameters(x, layer, way) for way in range(len(self._reversals))]
        input_weight, weight, input_bias, bias = zip(*ways, strict=True)
        output, *finals = ops.sequence_rnn(
            x,
            input_weight,
            weight,
            InputBias=input_bias,
            Bias=bias,
            H0=first[None] if first is not None and first.ndim == 2 else first,
            mode=mode,
            is_reverse=self._reversals[0],
            outputs=("Out", "LastH") if keep else ("Out",),
        )
        return output, finals

    def _torch_sums(self, x: Var, layer: int, h: Var) -> tuple[Var, Var]:
        """What the input and the state each add to the gates in one step."""
        input_weight, weight, input_bias, bias = self._torch_parameters(x, layer, 0)
        return (
            ops.matmul_v2(x, input_weight, trans_y=True) + input_bias,
            ops.matmul_v2(h, weight, trans_y=True) + bias,
        )


def torch_name(role: str, layer: int, way: int) -> str:
    return f"{role}_l{layer}" + ("_reverse" if way else "")


def _joined(parts: Sequence[Var], axis: int) -> Var:
    return ops.concat(parts, axis=axis) if len(parts) > 1 else parts[0]


class LSTM(Recurrent):
    """An LSTM along each sequence. If it is bidirectional, its output is twice as wide.

    Each of `num_layers` layers takes the output of the one before, after `dropout`. With `reverse`,
    all run from the end of each sequence.
    """

    _GATES = 4
    _STATES = 2

    @overload
    def __call__(
        self, x: Var, initial: Firsts | None = None, *, return_state: Literal[False] = False
    ) -> Var: ...
    @overload
    def __call__(
        self, x: Var, initial: Firsts | None = None, *, return_state: Literal[True]
    ) -> tuple[Var, tuple[Var, Var]]: ...
    def __call__(self, x: Var, initial: Firsts | None = None, *, return_state: bool = False) -> Any:
        """The last layer's output, and with `return_state` also the final (h, c).

        `initial` is the first (h, c), by default zeros. As in PyTorch, a state has the shape
        [layers × directions, sequences, width]. A first state may leave out a first axis of size 1.
        """
        if initial is not None and len(as_list(initial)) != 2:
            raise Error(f"the first state of {self.name} is the pair (h, c), not {initial}")
        return self._run(x, initial or (None, None), return_state)

    @overload
    def step(self, state: tuple[Var, Var], x: Var) -> tuple[tuple[Var, Var], Var]: ...
    @overload
    def step(self, state: Sequence[Var], x: Var) -> tuple[tuple[Var, ...], Var]: ...
    def step(self, state: Sequence[Var], x: Var) -> tuple[tuple[Var, ...], Var]:
        """One step for each row, with the same parameters, as `scan` takes it.

        The state is (h, c), followed by the h and c of each further layer.
        """
        return self._step(state, x)

    def _layer(self, x: Var, layer: int, firsts: Firsts, keep: bool) -> tuple[Var, list[Var]]:
        return self._by_direction(x, layer, firsts, keep)

    def _direction(
        self, operands: tuple[Var, Var, Var], firsts: Firsts, reverse: bool, keep: bool
    ) -> Sequence[Var]:
        h, c = firsts
        outputs = ("Hidden", "Cell") if keep else ("Hidden",)
        return ops.lstm(*operands, h, c, is_reverse=reverse, use_peepholes=False, outputs=outputs)

    def _cell(self, x: Var, layer: int, states: Sequence[Var]) -> list[Var]:
        h, c = states
        projected, weight, bias = self._operands(x, layer, self._reversals[0])
        candidate, admit, keep, show = (h @ weight + projected + bias).split(4)
        c = ops.sigmoid(keep) * c + ops.sigmoid(admit) * ops.tanh(candidate)
        return [ops.sigmoid(show) * ops.tanh(c), c]


class _OfOneState(Recurrent):
    @overload
    def __call__(
        self, x: Var, initial: Var | None = None, *, return_state: Literal[False] = False
    ) -> Var: ...
    @overload
    def __call__(
        self, x: Var, initial: Var | None = None, *, return_state: Literal[True]
    ) -> tuple[Var, Var]: ...
    def __call__(self, x: Var, initial: Var | None = None, *, return_state: bool = False) -> Any:
        """The last layer's output, and with `return_state` also the final state.

        `initial` is the first state, by default zeros. As in PyTorch, a state has the shape
        [layers × directions, sequences, width]. A first state may leave out a first axis of size 1.
        """
        return self._run(x, [initial], return_state)

    @overload
    def step(self, state: Var, x: Var) -> tuple[Var, Var]: ...
    @overload
    def step(self, state: Sequence[Var], x: Var) -> tuple[tuple[Var, ...], Var]: ...
    def step(self, state: Var | Sequence[Var], x: Var) -> tuple[Any, Var]:
        """One step for each row, with the same parameters, as `scan` takes it.

        With several layers, the state is a tuple that has a variable for each.
        """
        return self._step(state, x)


class GRU(_OfOneState):
    """A GRU along each sequence, with the options of `LSTM`.

    By default the reset gate scales the state before its matrix product, as in the operator `gru`.
    With `reset_after` it scales the product. That is PyTorch's formula, which ONNX calls
    linear_before_reset, and the layer then has PyTorch's parameters.
    """

    _GATES = 3

    def __init__(
        self,
        width: int,
        *,
        num_layers: int = 1,
        dropout: float = 0.0,
        reverse: bool = False,
        bidirectional: bool = False,
        reset_after: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(
            width,
            num_layers=num_layers,
            dropout=dropout,
            reverse=reverse,
            bidirectional=bidirectional,
            name=name,
        )
        self._reset_after = reset_after

    def _layer(self, x: Var, layer: int, firsts: Firsts, keep: bool) -> tuple[Var, list[Var]]:
        if self._reset_after:
            return self._torch_layer("GRU", x, layer, firsts[0], keep)
        return self._by_direction(x, layer, firsts, keep)

    def _direction(
        self, operands: tuple[Var, Var, Var], firsts: Firsts, reverse: bool, keep: bool
    ) -> Sequence[Var]:
        projected, weight, bias = operands
        return [ops.gru(projected, weight, firsts[0], bias, is_reverse=reverse)]

    def _cell(self, x: Var, layer: int, states: Sequence[Var]) -> list[Var]:
        (h,) = states
        if not self._reset_after:
            projected, weight, bias = self._operands(x, layer, self._reversals[0])
            return [ops.gru_unit(projected, h, weight, bias)]
        of_x, of_h = (sums.split(3) for sums in self._torch_sums(x, layer, h))
        reset, update = ops.sigmoid(of_x[0] + of_h[0]), ops.sigmoid(of_x[1] + of_h[1])
        candidate = ops.tanh(of_x[2] + reset * of_h[2])
        return [candidate + update * (h - candidate)]


class RNN(_OfOneState):
    """Elman's RNN along each sequence, with the options of `LSTM`, and PyTorch's parameters.

    `nonlinearity` is "tanh" or "relu".
    """

    _GATES = 1

    def __init__(
        self,
        width: int,
        *,
        num_layers: int = 1,
        dropout: float = 0.0,
        reverse: bool = False,
        bidirectional: bool = False,
        nonlinearity: Literal["tanh", "relu"] = "tanh",
        name: str | None = None,
    ) -> None:
        if nonlinearity not in ("tanh", "relu"):
            raise Error(f"the nonlinearity is {nonlinearity!r}; it must be 'tanh' or 'relu'")
        super().__init__(
            width,
            num_layers=num_layers,
            dropout=dropout,
            reverse=reverse,
            bidirectional=bidirectional,
            name=name,
        )
        self._nonlinearity = nonlinearity

    def _layer(self, x: Var, layer: int, firsts: Firsts, keep: bool) -> tuple[Var, list[Var]]:
        return self._torch_layer(f"RNN_{self._nonlinearity.upper()}", x, layer, firsts[0], keep)

    def _cell(self, x: Var, layer: int, states: Sequence[Var]) -> list[Var]:
        of_x, of_h = self._torch_sums(x, layer, states[0])
        return [(ops.tanh if self._nonlinearity == "tanh" else ops.relu)(of_x + of_h)]
