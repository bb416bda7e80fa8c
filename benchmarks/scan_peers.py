"""The peers for linear recurrences and CTC."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from turns import Peers, compiled_cell, packed, with_graphs


def linear(data: list[list[int]], device: str, width: int = 512) -> Peers:
    """No peer, but the time of moving the forward pass's bytes: two rows in, and one out."""
    xs = [torch.randn(sum(b), 2 * width, device=device) for b in data]
    out = torch.empty(max(map(len, xs)), width, device=device)
    yield (
        "limit: the forward pass's bytes",
        lambda b: torch.add(xs[b][:, :width], xs[b][:, width:], out=out[: len(xs[b])]),
    )


def selective_scan(data: list[list[int]], device: str, width: int = 512, states: int = 16) -> Peers:
    a = (-0.5 - torch.rand(width, states, device=device)).requires_grad_()
    packs = [[packed(b, n, device) for n in (width, width, states, states)] for b in data]

    def cell(h: Tensor, u: Tensor, delta: Tensor, b: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        h = (delta[:, :, None] * a).exp() * h + (delta * u)[:, :, None] * b[:, None]
        return h, (h * c[:, None]).sum(2)

    def run(batch: int, step: Callable[..., Any]) -> object:
        u, delta, b, c = inputs = [pack.data.requires_grad_() for pack in packs[batch]]
        live = packs[batch][0].batch_sizes.tolist()
        h, outputs = a.new_zeros(live[0], width, states), []
        for rows in zip(*(x.split(live) for x in (u, functional.softplus(delta), b, c))):
            h, y = step(h[: len(rows[0])], *rows)
            outputs.append(y)
        return torch.autograd.grad(torch.cat(outputs).square().mean(), [*inputs, a])

    yield from with_graphs("torch loop", lambda b: run(b, cell), device)
    compiled = compiled_cell(cell)
    yield from with_graphs("torch.compile of the cell", lambda b: run(b, compiled), device)
    yield from selective_scan_in_jax(data, width, states)


def selective_scan_in_jax(data: list[list[int]], width: int, states: int) -> Peers:
    """Without padding: all sequences are one, and a gate of 0 starts each."""
    try:
        import jax
        import jax.numpy as jnp
    except ImportError:
        return
    random = np.random.default_rng(0)

    def loss(given: tuple[jax.Array, ...], goes_on: jax.Array) -> jax.Array:
        u, delta, b, c, a = given
        delta = jax.nn.softplus(delta)
        decay = jnp.exp(delta[:, :, None] * a) * goes_on[:, None, None]
        drive = (delta * u)[:, :, None] * b[:, None]
        _, h = jax.lax.associative_scan(
            lambda x, y: (x[0] * y[0], x[1] * y[0] + y[1]), (decay, drive)
        )
        return jnp.mean(jnp.sum(h * c[:, None], 2) ** 2)

    def arguments(lengths: list[int]) -> tuple[Any, ...]:
        rows = [random.standard_normal((sum(lengths), n)) for n in (width, width, states, states)]
        goes_on = np.concatenate([np.arange(n) > 0 for n in lengths])
        given = *rows, -0.5 - random.random((width, states))
        return tuple(jnp.asarray(x, jnp.float32) for x in given), jnp.asarray(goes_on, jnp.float32)

    gradient, batches = jax.jit(jax.grad(loss)), [*map(arguments, data)]
    yield "jax associative_scan", lambda b: jax.block_until_ready(gradient(*batches[b]))


def ctc(
    device: str, size: int = 32, steps: int = 400, classes: int = 64, length: int = 60
) -> Peers:
    x = torch.randn(steps, size, classes, device=device, requires_grad=True)
    labels = torch.randint(1, classes, (size, length), device=device)

    def step(_: int) -> object:
        loss = functional.ctc_loss(x.log_softmax(2), labels, [steps] * size, [length] * size)
        return torch.autograd.grad(loss, x)

    yield "F.ctc_loss", step
