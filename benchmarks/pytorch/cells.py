#!/usr/bin/env python3
"""Times a training step of custom cells by lodflow.torch.scan, beside their Python loops."""

import argparse
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from timing import Nothing, Step, check, report, trained
from torch import Tensor, nn

import lodflow as lf
import lodflow.torch as lft

State = tuple[Tensor, ...]
Inputs = tuple[Tensor, Tensor]  # The rows, and whether each episode goes on.
Pair = tuple[lf.Var, lf.Var]


class Cell(nn.Module):  # type: ignore[misc]
    states = 2


class ResettingLstm(Cell):
    """An LSTM whose state is zeroed where an episode ends."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.cell = nn.LSTMCell(width, width)

    def forward(self, state: State, inputs: Inputs) -> tuple[State, Tensor]:
        (h, c), (x, keep) = state, inputs
        h, c = self.cell(x, (h * keep, c * keep))
        return (h, c), h


class LayerNormLstm(Cell):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.input, self.state = (nn.Linear(width, 4 * width, bias=False) for _ in range(2))
        self.gates, self.memory = nn.LayerNorm(4 * width), nn.LayerNorm(width)

    def forward(self, state: State, inputs: Inputs) -> tuple[State, Tensor]:
        h, c = state
        i, f, g, o = self.gates(self.input(inputs[0]) + self.state(h)).chunk(4, -1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * self.memory(c).tanh()
        return (h, c), h


class Spike(torch.autograd.Function):  # type: ignore[misc]
    """A step function, with the slope of a fast sigmoid."""

    @staticmethod
    def forward(ctx: Any, excess: Tensor) -> Tensor:
        ctx.save_for_backward(excess)
        return (excess > 0).to(excess.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient / (1 + 10 * ctx.saved_tensors[0].abs()) ** 2


class SpikingNeurons(Cell):
    """Leaky integrate-and-fire neurons, with recurrent connections."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.input, self.recurrent = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, state: State, inputs: Inputs) -> tuple[State, Tensor]:
        potential, spikes = state
        current = self.input(inputs[0]) + self.recurrent(spikes)
        potential = 0.9 * potential + current - spikes.detach()
        spikes = Spike.apply(potential - 1)
        return (potential, spikes), spikes


class Workload(NamedTuple):
    cell: Callable[[int], Cell]
    steps: int
    size: int
    width: int


WORKLOADS = {
    "rollout-128x8": Workload(ResettingLstm, 128, 8, 128),
    "rollout-24x1024": Workload(ResettingLstm, 24, 1024, 256),
    "layer-norm-100x32": Workload(LayerNormLstm, 100, 32, 128),
    "spiking-100x32": Workload(SpikingNeurons, 100, 32, 128),
}


def own_trainer(workload: Workload, x: Tensor, keep: Tensor) -> Step:
    width, lengths = workload.width, [np.full(workload.size, workload.steps)]
    with lf.Program() as program:
        cell = lf.layers.LSTM(width)
        inputs = lf.input("x", [-1, width], lod_level=1), lf.input("keep", lod_level=1)

        def step(state: Pair, rows: Pair) -> tuple[Pair, lf.Var]:
            return cell.step((state[0] * rows[1], state[1] * rows[1]), rows[0])

        _, y = lf.scan(step, (width, width), inputs)
        loss = lf.ops.mean(y**2)
    model = lf.Model(
        program, x.device.type, threads=torch.get_num_threads(), results_on_device=True
    )
    run = model.gradients(loss, ["x", *model.scope])
    rows = {"x": x.detach().flatten(0, 1), "keep": keep.flatten(0, 1)}
    return lambda _: run({name: lf.LoDTensor.from_lengths(lengths, rows[name]) for name in rows})


def torchrl_lstm(cell: nn.LSTMCell, x: Tensor, keep: Tensor) -> Step:
    from torchrl.modules.tensordict_module._rnn_triton import lstm_triton

    x = x.detach().transpose(0, 1).contiguous().requires_grad_()
    starts, zeros = (keep[..., 0].T == 0).contiguous(), torch.zeros_like(x)
    weights = list(cell.parameters())
    return lambda _: trained(lstm_triton(x, zeros, zeros, *weights, starts)[0], x, *weights)


def steps_of(workload: Workload, device: str, compiled: bool) -> dict[str, Step]:
    cell = workload.cell(workload.width).to(device)
    weights = list(cell.parameters())
    x = torch.randn(*workload[1:], device=device, requires_grad=True)
    keep = (torch.rand(workload.steps, workload.size, 1, device=device) > 0.03).float()
    first = (x.new_zeros(workload.size, workload.width),) * cell.states

    def loop(step: Callable[[State, Inputs], tuple[State, Tensor]]) -> Step:
        def run(_: int) -> object:
            state, outputs = first, []
            for inputs in zip(x.unbind(), keep.unbind(), strict=True):
                state, y = step(state, inputs)
                outputs.append(y)
            return trained(torch.stack(outputs), x, *weights)

        return run

    steps = {
        "lodflow": lambda _: trained(lft.scan(cell, first, (x, keep))[1], x, *weights),
        "Python loop": loop(cell),
    }
    # One potential that rounds to the other side of its threshold changes all later spikes.
    check(
        steps["lodflow"](0),
        steps["Python loop"](0),
        0.2 if workload.cell is SpikingNeurons else 1e-4,
    )
    if compiled:
        torch.compiler.reset()
        steps["torch.compile of the cell"] = loop(torch.compile(cell))
    if isinstance(cell, ResettingLstm):
        if compiled and device == "cuda" and importlib.util.find_spec("torchrl"):
            steps["TorchRL's Triton LSTM"] = torchrl_lstm(cell.cell, x, keep)
        steps["own trainer"] = own_trainer(workload, x, keep)
        steps["empty Function"] = lambda _: trained(Nothing.apply(x, *weights), x, *weights)
    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--seconds", type=float, default=1, help="for each contender")
    parser.add_argument("--compilers", action="store_true", help="also torch.compile and TorchRL")
    options = parser.parse_args()
    for name in options.workloads or WORKLOADS:
        torch.manual_seed(0)
        steps = steps_of(WORKLOADS[name], options.device, options.compilers)
        report(name, steps, options.device, options.seconds)


if __name__ == "__main__":
    main()
