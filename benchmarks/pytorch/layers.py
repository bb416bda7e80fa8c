#!/usr/bin/env python3
"""Times a training step of lodflow.torch.LSTM beside nn.LSTM, with PyTorch's default settings."""

import argparse
import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from timing import BATCHES, Nothing, Step, check, lengths_of, report, trained
from torch.nn.utils.rnn import pack_sequence

import lodflow as lf
import lodflow.torch as lft

Lengths = NDArray[np.int64]
Workload = tuple[Lengths, int, bool, int]  # And the width, both ways or not, and the layers.


def dense(steps: int, size: int, width: int, layers: int = 1) -> Workload:
    return np.full((BATCHES, size), steps), width, False, layers


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "tagger": lambda: (lengths_of("sentences", 64), 256, True, 1),
    "reviews": lambda: (lengths_of("reviews", 32), 128, False, 1),
    "wide": lambda: (lengths_of("sentences", 256), 1024, False, 1),
    "hydrology-365x256": lambda: dense(365, 256, 256),
    "basecall-1000x128": lambda: dense(1000, 128, 384),
    "flashrnn-1024x16": lambda: dense(1024, 16, 768),
    "forecast-96x128": lambda: dense(96, 128, 128, 2),
    "chunks-35x32": lambda: dense(35, 32, 256),
    "amplifier-8192x16": lambda: dense(8192, 16, 16),
}


def own_trainer(workload: Workload, rows: list[torch.Tensor], device: str, precision: str) -> Step:
    data, width, both_ways, layers = workload
    with lf.Program() as program:
        x = lf.input("x", [-1, width], lod_level=1)
        for _ in range(layers):
            x = lf.layers.LSTM(width, bidirectional=both_ways)(x)
        loss = lf.ops.mean(x**2)
    threads = torch.get_num_threads()
    model = lf.Model(program, device, threads=threads, precision=precision, results_on_device=True)
    run = model.gradients(loss, ["x", *model.scope])
    return lambda b: run({"x": lf.LoDTensor.from_lengths([data[b]], rows[b].detach())})


def under_autocast(net: torch.nn.Module, device: str, dtype: str | None) -> Callable[..., Any]:
    run: Callable[..., Any] = torch.autocast(device, getattr(torch, dtype))(net) if dtype else net
    return run


def steps_of(workload: Workload, device: str, autocast: str | None) -> dict[str, Step]:
    data, width, both_ways, layers = workload
    tolerance = 0.05 if autocast else 0.01
    theirs = torch.nn.LSTM(width, width, layers, bidirectional=both_ways).to(device)
    ours = lft.accelerate(copy.deepcopy(theirs))
    ours.flatten_parameters()
    pads = [torch.randn(b.max(), len(b), width, device=device, requires_grad=True) for b in data]
    packs = [pack_sequence([torch.randn(n, width) for n in b], False).to(device) for b in data]
    rows = [pack.data.requires_grad_() for pack in packs]

    def padded(net: torch.nn.Module, with_lengths: bool = False) -> Step:
        given = [{"lengths": torch.tensor(b)} if with_lengths else {} for b in data]
        weights, run = list(net.parameters()), under_autocast(net, device, autocast)
        return lambda b: trained(run(pads[b], **given[b])[0], pads[b], *weights)

    def packed(net: torch.nn.Module) -> Step:
        weights, run = list(net.parameters()), under_autocast(net, device, autocast)
        return lambda b: trained(run(packs[b])[0].data, rows[b], *weights)

    if data.min() == data.max():
        steps = {"lodflow": padded(ours), "nn.LSTM": padded(theirs)}
        check(steps["lodflow"](0), steps["nn.LSTM"](0), tolerance)
    else:
        steps = {"lodflow": packed(ours), "lodflow, with lengths=": padded(ours, True)}
        steps |= {"nn.LSTM, padded": padded(theirs)}
        # On a CPU, the time of PyTorch's packed backward pass grows as the square of the length.
        if device == "cuda" or data.max() < 300:
            steps |= {"nn.LSTM, packed": packed(theirs)}
            check(steps["lodflow"](0), steps["nn.LSTM, packed"](0), tolerance)
    weights = list(ours.parameters())
    return steps | {
        "own trainer": own_trainer(workload, rows, device, autocast or "tf32"),
        "empty Function": lambda b: trained(Nothing.apply(rows[b], *weights), rows[b], *weights),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--seconds", type=float, default=1, help="for each contender")
    parser.add_argument("--autocast", choices=["float16", "bfloat16"])
    options = parser.parse_args()
    for name in options.workloads or WORKLOADS:
        steps = steps_of(WORKLOADS[name](), options.device, options.autocast)
        report(name, steps, options.device, options.seconds)


if __name__ == "__main__":
    main()
