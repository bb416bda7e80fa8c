"""torch.nn's LSTM, GRU and RNN on lodflow's recurrent engine."""

from collections.abc import Sequence
from functools import cache, partial
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from lodflow._core import Error
from lodflow.torch._autograd import (
    can_run,
    is_eager,
    is_under_compile,
    matmul_allows_tf32,
    precision_for,
)
from lodflow.torch._rnn_in_torch import FUNCTIONS, in_torch, over_padded, reference, run_in_torch
from lodflow.torch._rnn_program import Stack, stack_runner
from lodflow.torch._rnn_speed import is_faster
from lodflow.torch._sequences import Sequences, sequences_of

_FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
States = Sequence[Tensor]


class _Accelerated(nn.RNNBase):
    """It adds no attribute, so a layer of PyTorch's becomes one by a change of its class."""

    _original: type[nn.RNNBase]

    def forward(self, input: Any, hx: Any = None, *, lengths: Any = None) -> Any:
        """As PyTorch's. `input` may also be a jagged tensor, or be padded beyond its `lengths`."""
        if is_under_compile():
            return torch.compiler.disable(_Accelerated.forward)(self, input, hx, lengths=lengths)
        if type(input) is Tensor and lengths is None and input.dim() == 3 and is_eager():
            results = self._if_slower(input, hx)
            if results is not None:
                return results
        elif isinstance(input, torch.fx.Proxy):
            named = {} if lengths is None else {"lengths": lengths}
            path = input.tracer.path_of_module(self)
            return input.tracer.create_proxy("call_module", path, (input, hx), named)
        faster = self._is_faster(input, lengths)
        if lengths is None and not self._takes(input, hx, faster):
            return super().forward(input, hx)

        first = [] if hx is None else [*hx] if self.mode == "LSTM" else [hx]
        if isinstance(input, Tensor) and input.dim() == 2 and not input.is_nested:
            axis = 0 if self.batch_first else 1
            first = [state.unsqueeze(1) for state in first]
            lengths = None if lengths is None else torch.as_tensor(lengths).reshape(-1)
            y, last = self._batched(input.unsqueeze(axis), first, lengths, faster)
            y, last = y.squeeze(axis), [state.squeeze(1) for state in last]
        else:
            y, last = self._batched(input, first, lengths, faster)
        return y, tuple(last) if self.mode == "LSTM" else last[0]

    def __prepare_scriptable__(self) -> nn.RNNBase:
        if "_original" not in vars(type(self)):  # PyTorch's class would lack a subclass's code.
            return self
        original: nn.RNNBase = object.__new__(self._original)
        vars(original).update(vars(self))
        return original

    def _update_flat_weights(self) -> None:
        # PyTorch's own test for replaced weights takes several times as long.
        parameters = map(self._parameters.get, self._flat_weights_names)
        if not all(map(is_, parameters, [ref and ref() for ref in self._flat_weight_refs])):
            super()._update_flat_weights()

    def _if_slower(self, x: Tensor, hx: Any) -> Any:
        """PyTorch's results for a dense batch that it runs faster, or None. Its forward method is
        left out, which in a call of one step makes up for the time that the choice takes."""
        if x.is_nested:
            return None
        steps, count, width = x.shape
        if self.batch_first:
            steps, count = count, steps
        if is_faster(self, x, steps, count, True) or self.proj_size:
            return None
        self._update_flat_weights()
        weights, is_lstm = self._flat_weights, self.mode == "LSTM"
        shape = self.num_layers * (2 if self.bidirectional else 1), count, self.hidden_size
        if width != self.input_size or x.dtype is not weights[0].dtype:
            return None
        if hx is None:
            hx = x.new_zeros(shape)
            hx = (hx, hx) if is_lstm else hx
        elif is_lstm:
            if type(hx) is not tuple or [getattr(h, "shape", None) for h in hx] != [shape, shape]:
                return None
        elif getattr(hx, "shape", None) != shape:
            return None
        training = self.training
        options = self.dropout if training else 0.0, training or torch.is_grad_enabled()
        y, *last = FUNCTIONS[self.mode](
            x,
            hx,
            weights,
            self.bias,
            self.num_layers,
            *options,
            self.bidirectional,
            self.batch_first,
        )
        return y, tuple(last) if is_lstm else last[0]

    def _is_faster(self, x: Any, lengths: Any) -> bool:
        if not is_eager():
            return False
        if isinstance(x, PackedSequence):
            steps = x.batch_sizes.shape[0]
            return is_faster(self, x.data, steps, x.data.shape[0] // max(steps, 1), False)
        if not isinstance(x, Tensor) or x.dim() not in (2, 3):
            return False
        if x.is_nested or lengths is not None:  # PyTorch would have to pack these first.
            return True
        steps, count = (x.shape[0], 1) if x.dim() == 2 else x.shape[:2]
        if self.batch_first and x.dim() == 3:
            steps, count = count, steps
        return is_faster(self, x, steps, count, True)

    def _takes(self, x: Any, hx: Any, faster: bool) -> bool:
        """Whether to go past PyTorch's forward, which has the words for what is malformed."""
        rows = x.data if isinstance(x, PackedSequence) else x
        if not isinstance(rows, Tensor) or rows.is_nested:
            return isinstance(rows, Tensor)
        # In eval mode, PyTorch's forward leaves cuDNN no backward pass.
        if not (
            faster
            or (rows.is_cuda and not self.training and torch.is_grad_enabled() and is_eager())
        ):
            return False
        if rows.dim() not in (2, 3) or rows.numel() == 0:
            return False
        axes = rows.dim() if rows is x else 3
        if hx is None:
            return True
        states = hx if self.mode == "LSTM" else (hx, hx)
        return (
            isinstance(states, tuple | list)
            and len(states) == 2
            and all(isinstance(state, Tensor) and state.dim() == axes for state in states)
        )

    def _batched(self, x: Any, first: States, lengths: Any, faster: bool) -> tuple[Any, States]:
        self._update_flat_weights()
        sizes = self.input_size, self.hidden_size, self.proj_size, self.num_layers
        stack = Stack(self.mode, *sizes, 2 if self.bidirectional else 1, self.bias)
        weights, dropout = self._flat_weights, self.dropout if self.training else 0.0
        if lengths is not None and not is_eager():
            # A tracer must see the lengths as a tensor.
            first = first or stack.zero_states(x, x.shape[0 if self.batch_first else 1])
            forward = in_torch(stack, weights, False, dropout)
            return over_padded(forward, x, first, torch.as_tensor(lengths), self.batch_first)

        batch = sequences_of(x, lengths, self.batch_first)
        rows = batch.rows(x)
        self._check(stack, batch, rows, first)
        if stack.proj_size and batch.order is not None:  # Its loop takes only sorted states.
            first = [batch.sorted(state, 1) for state in first]
            y, last = self._batched(PackedSequence(rows, x.batch_sizes), first, None, faster)
            return batch.wrap(y.data), [batch.unsorted(state, 1) for state in last]

        tensors = [rows, *first, *weights]
        dtypes = faster and can_run(tensors) and _result_dtypes(stack, batch, tensors, len(first))
        if dtypes:
            precision = precision_for(dtypes[0], _rnn_allows_tf32) if rows.is_cuda else "float32"
            y, *last = _run_layers(stack, batch, tensors, len(first), dtypes, precision, dropout)
        else:
            y, *last = run_in_torch(stack, batch, len(first), dropout, *tensors)
        return batch.wrap(y), last

    def _check(self, stack: Stack, batch: Sequences, rows: Tensor, first: States) -> None:
        self.check_input(rows, rows if batch.form.leading_axes == 1 else None)
        if len(first) not in (0, len(stack.state_sizes)):
            raise Error(f"an LSTM takes the two states (h_0, c_0), not {len(first)}")
        for k, state in enumerate(first):
            which = f"[{k}]" if self.mode == "LSTM" else ""
            expected = stack.layers * stack.directions, batch.count, stack.state_sizes[k]
            self.check_hidden_size(state, expected, f"Expected hidden{which} size {{}}, got {{}}")


class LSTM(_Accelerated, nn.LSTM):
    """torch.nn.LSTM, with the same arguments, results and `state_dict`."""

    _original = nn.LSTM


class GRU(_Accelerated, nn.GRU):
    """torch.nn.GRU, with the same arguments, results and `state_dict`."""

    _original = nn.GRU


class RNN(_Accelerated, nn.RNN):
    """torch.nn.RNN, with the same arguments, results and `state_dict`."""

    _original = nn.RNN


def _run_layers(
    stack: Stack,
    batch: Sequences,
    tensors: Sequence[Tensor],
    states: int,
    dtypes: tuple[torch.dtype, ...],
    precision: str,
    dropout: float,
) -> Sequence[Tensor]:
    """Takes the input, `states` first states and the weights."""

    def run(part: Stack, given: Sequence[Tensor]) -> Sequence[Tensor]:
        types = tuple([tensor.dtype for tensor in given])
        inputs = batch.form, batch.is_full, states > 0, batch.order is not None
        return stack_runner(part, *inputs, types, dtypes)(
            batch,
            given if batch.order is None else [*given, batch.order],
            precision=precision,
            reference=partial(reference, part, batch, states),
        )

    if dropout == 0 or stack.layers == 1:
        return run(stack, tensors)
    # PyTorch draws the masks, so that they follow its seed, and checkpointing can repeat them.
    y, first, weights = tensors[0], tensors[1 : 1 + states], tensors[1 + states :]
    each, lasts = len(weights) // stack.layers, []
    for layer in range(stack.layers):
        own = [state.narrow(0, layer * stack.directions, stack.directions) for state in first]
        y = nn.functional.dropout(y, dropout) if layer else y
        y, *last = run(stack.layer(layer), [y, *own, *weights[layer * each : (layer + 1) * each]])
        lasts.append(last)
    return y, *map(torch.cat, zip(*lasts, strict=True))


def _result_dtypes(
    stack: Stack, batch: Sequences, tensors: Sequence[Tensor], states: int
) -> tuple[torch.dtype, ...]:
    """Those of the output and the last states, or none if the types do not go together."""
    given = [tensor.dtype for tensor in tensors]
    kinds, kind = set(given), "cuda" if tensors[0].is_cuda else "cpu"
    if not kinds <= _FLOATS:
        return ()
    if torch.is_autocast_enabled(kind) and torch.float64 not in kinds:
        layer = stack.mode, stack.proj_size > 0, not batch.is_full, torch.backends.cudnn.enabled
        types = torch.get_autocast_dtype(kind), tuple(given[: 1 + states]), given[-1]
        return _autocast_dtypes(*layer, tensors[0].device, *types)
    return (given[0],) * (3 if stack.mode == "LSTM" else 2) if len(kinds) == 1 else ()


def _rnn_allows_tf32() -> bool:
    if not torch.backends.cudnn.enabled:
        return matmul_allows_tf32()
    # In some versions, a submodule hides torch.backends.cudnn.rnn.fp32_precision.
    return bool(torch._C._get_fp32_precision_getter("cuda", "rnn") == "tf32")


@cache
def _autocast_dtypes(
    mode: str,
    projects: bool,
    is_ragged: bool,
    has_cudnn: bool,
    device: torch.device,
    narrow: torch.dtype,
    given: tuple[torch.dtype, ...],
    weights: torch.dtype,
) -> tuple[torch.dtype, ...]:
    """Under autocast, PyTorch's result types depend on all of these, so a tiny layer is asked."""
    stack = Stack(mode, 1, 2, int(projects), 1, 1, True)
    zeros = partial(torch.zeros, device=device)
    x = zeros(3, 2, 1, dtype=given[0])
    first = stack.zero_states(x, 2)
    first = [state.to(dtype) for state, dtype in zip(first, given[1:], strict=False)] or first
    shapes = stack.weight_shapes(0).values()
    forward = in_torch(stack, [zeros(shape, dtype=weights) for shape in shapes], False)
    try:
        if is_ragged:
            y, last = over_padded(forward, x, first, torch.tensor([3, 2]), False)
        else:
            y, last = forward(x, first)
    except RuntimeError:  # oneDNN has no 16-bit LSTM for every processor.
        return (narrow,) * (1 + len(first))
    return tuple(result.dtype for result in (y, *last))
