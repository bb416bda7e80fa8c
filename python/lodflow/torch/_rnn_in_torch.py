"""The same stack by PyTorch's own code, for what a program cannot do or does slower."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from lodflow.torch._rnn_program import GATES, Stack
from lodflow.torch._sequences import BATCH_MAJOR, INTERLEAVED, ROWS, Sequences

FUNCTIONS = {mode: getattr(torch, mode.lower()) for mode in GATES}

# Takes the input and the first states, and gives the output and the last states.
Forward = Callable[[Any, Sequence[Tensor]], tuple[Any, Sequence[Tensor]]]


def run_in_torch(
    stack: Stack, batch: Sequences, states: int, dropout: float, rows: Tensor, *rest: Tensor
) -> Sequence[Tensor]:
    """It has the arguments and results of the stack's program."""
    first = rest[:states] or stack.zero_states(rows, batch.count)
    batch_first = batch.form == BATCH_MAJOR
    forward = in_torch(stack, rest[states:], batch_first, dropout)
    if batch.form == INTERLEAVED:
        y, last = forward(batch.wrap(rows), [batch.sorted(state, 1) for state in first])
        return y.data, *(batch.unsorted(state, 1) for state in last)
    if batch.is_full and rows.numel() > 0:
        y, last = forward(rows, first)
    elif batch.form == ROWS:
        y, last = over_rows(forward, rows, first, torch.tensor(batch.lengths))
    else:
        y, last = over_padded(forward, rows, first, torch.tensor(batch.lengths), batch_first)
    return y, *last


def reference(stack: Stack, batch: Sequences, states: int, *tensors: Tensor) -> Sequence[Tensor]:
    """For a second derivative, which cuDNN has not. Under autocast, the types may be mixed."""
    dtype = torch.float64 if tensors[0].dtype == torch.float64 else torch.float32
    floats = [tensor.to(dtype) for tensor in tensors if tensor.is_floating_point()]
    enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        return run_in_torch(stack, batch, states, 0.0, *floats)
    finally:
        torch.backends.cudnn.enabled = enabled


def in_torch(
    stack: Stack, weights: Sequence[Tensor], batch_first: bool, dropout: float = 0.0
) -> Forward:
    """PyTorch's own function, for a batched or packed input. It prepares for a backward pass
    in eval mode too, which torch.nn does not ask of cuDNN."""
    function = FUNCTIONS[stack.mode]
    # A trace is checked against a second one without gradients, and must not differ.
    trains = dropout > 0 or torch.is_grad_enabled() or torch.jit.is_tracing()
    options = [*weights], stack.bias, stack.layers, dropout, trains, stack.directions == 2

    def forward(x: Any, states: Sequence[Tensor]) -> tuple[Any, Sequence[Tensor]]:
        first = states if stack.mode == "LSTM" else states[0]
        if isinstance(x, Tensor):
            y, *last = function(x, first, *options, batch_first)
            return y, last
        y, *last = function(x.data, x.batch_sizes, first, *options)
        return PackedSequence(y, *x[1:]), last

    return forward


def over_padded(
    forward: Forward, x: Tensor, first: Sequence[Tensor], lengths: Tensor, batch_first: bool
) -> tuple[Tensor, Sequence[Tensor]]:
    """Packs `x` for `forward`. PyTorch packs no empty sequence, so those take a step in vain."""
    x = x.transpose(0, 1) if batch_first else x
    runs = (lengths > 0).to(x.device)[:, None]
    steps = torch.where(runs, x, 0) if len(x) else x.new_zeros(1, *x.shape[1:]) + x.sum()
    packed = pack_padded_sequence(steps, lengths.cpu().clamp(min=1), enforce_sorted=False)
    y, last = forward(packed, [state[:, packed.sorted_indices] for state in first])
    y = torch.where(runs, pad_packed_sequence(y, total_length=steps.shape[0])[0][: x.shape[0]], 0)
    last = [
        torch.where(runs, new[:, packed.unsorted_indices], old.to(new.dtype))
        for new, old in zip(last, first, strict=True)
    ]
    return y.transpose(0, 1) if batch_first else y, last


def over_rows(
    forward: Forward, rows: Tensor, first: Sequence[Tensor], lengths: Tensor
) -> tuple[Tensor, Sequence[Tensor]]:
    """The same for sequences whose rows follow each other."""
    real = (torch.arange(int(lengths.max())) < lengths[:, None]).to(rows.device)
    padded = rows.new_zeros(*real.shape, rows.shape[1]).index_put((real,), rows)
    y, last = over_padded(forward, padded, first, lengths, True)
    return y[real], last
