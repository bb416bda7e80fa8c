"""Functions for which PyTorch picks a kernel by the device, in terms of its plain operators.

The recorder runs these in their place, so that a step has the same graph on every device.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lodflow.torch._tracing.errors import Untraceable


def _terms(x: Tensor, h: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Any, b_hh: Any) -> Tensor:
    # One bias has half the gradients for a cell to add up.
    bias = b_hh if b_ih is None else b_ih if b_hh is None else b_ih + b_hh
    return functional.linear(x, w_ih, bias) + functional.linear(h, w_hh)


def _lstm_cell(
    x: Tensor, hx: Sequence[Tensor], w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
) -> tuple[Tensor, Tensor]:
    i, f, g, o = _terms(x, hx[0], w_ih, w_hh, b_ih, b_hh).chunk(4, -1)
    c = f.sigmoid() * hx[1] + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def _gru_cell(
    x: Tensor, h: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
) -> Tensor:
    x_r, x_z, x_n = functional.linear(x, w_ih, b_ih).chunk(3, -1)
    h_r, h_z, h_n = functional.linear(h, w_hh, b_hh).chunk(3, -1)
    n = (x_n + (x_r + h_r).sigmoid() * h_n).tanh()
    return n + (x_z + h_z).sigmoid() * (h - n)


def _rnn_cell(
    activation: Callable[[Tensor], Tensor],
    x: Tensor,
    h: Tensor,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Any = None,
    b_hh: Any = None,
) -> Tensor:
    return activation(_terms(x, h, w_ih, w_hh, b_ih, b_hh))


def _layers(cell: Any, x: Tensor, hx: Any, weights: Any, *settings: Any) -> tuple[Tensor, ...]:
    """nn.LSTM and its kin, which reinforcement learning calls for one step at a time."""
    if len(settings) != 6 or not isinstance(settings[0], bool):
        raise Untraceable("it runs a recurrent layer on a PackedSequence")
    has_biases, layers, dropout, train, bidirectional, batch_first = settings
    if bidirectional or x.shape[batch_first] != 1:
        raise Untraceable("it runs a recurrent layer for more than one step")
    x, is_lstm, each = x.squeeze(int(batch_first)), cell is _lstm_cell, len(weights) // layers
    states = []
    for k in range(layers):
        own = weights[k * each : (k + 1) * each]
        x = functional.dropout(x, dropout, train) if k else x
        old = [part[k] for part in hx] if is_lstm else hx[k]
        new = cell(x, old, *own[: 4 if has_biases else 2])
        x, *rest = new if is_lstm else [new]
        x = functional.linear(x, own[-1]) if each % 2 else x
        states.append((x, *rest))
    return x.unsqueeze(int(batch_first)), *map(torch.stack, zip(*states, strict=True))


def _rms_norm(input: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Tensor:
    x = input.to(torch.promote_types(input.dtype, torch.float32))
    squares = x.square().mean(list(range(-len(normalized_shape), 0)), keepdim=True)
    x = x * (squares + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt()
    return x if weight is None else x * weight


def _batch_norm(
    input: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if training:
        raise Untraceable("batch normalization combines the rows of different sequences")
    shape = -1, *[1] * (input.dim() - 2)
    scale = (running_var.detach() + eps).rsqrt() * (1 if weight is None else weight)
    x: Tensor = (input - running_mean.detach().view(shape)) * scale.view(shape)
    return x if bias is None else x + bias.view(shape)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if is_causal or enable_gqa:
        raise Untraceable("it uses causal or grouped attention")
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if attn_mask is not None:
        is_bool = attn_mask.dtype is torch.bool
        scores = scores.where(attn_mask, -math.inf) if is_bool else scores + attn_mask
    # A query that may see no key gets zeros.
    blind = (scores == -math.inf).all(-1, keepdim=True)
    weights = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
    return functional.dropout(weights, dropout_p) @ value


def _bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Any = None) -> Tensor:
    pairs = input1.unsqueeze(-1) * input2.unsqueeze(-2)
    return functional.linear(pairs.flatten(-2), weight.flatten(1), bias)


def _one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes < 0:
        raise Untraceable("it calls `one_hot` without `num_classes`")
    return (input.unsqueeze(-1) == torch.arange(num_classes, device=input.device)).long()


COMPOSITES: dict[Any, Callable[..., Any]] = {
    torch.lstm_cell: _lstm_cell,
    torch.gru_cell: _gru_cell,
    torch.lstm: partial(_layers, _lstm_cell),
    torch.gru: partial(_layers, _gru_cell),
    torch.rnn_tanh: partial(_layers, partial(_rnn_cell, torch.tanh)),
    torch.rnn_relu: partial(_layers, partial(_rnn_cell, torch.relu)),
    torch.rms_norm: _rms_norm,
    functional.rms_norm: _rms_norm,
    functional.bilinear: _bilinear,
    functional.one_hot: _one_hot,
    functional.batch_norm: _batch_norm,
    functional.scaled_dot_product_attention: _attention,
}
