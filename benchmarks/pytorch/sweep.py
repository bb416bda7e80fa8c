#!/usr/bin/env python3
"""Times lodflow.torch's layers beside PyTorch's on dense batches of many sizes.

Each figure is PyTorch's time divided by lodflow's. A star marks a call that lodflow leaves to
PyTorch; with --always it leaves none, which is how the rules of that choice are found.
"""

import argparse
import copy
from itertools import product
from typing import Any
from unittest import mock

import torch
from timing import Step, microseconds, trained
from torch.nn.utils.rnn import pack_padded_sequence

import lodflow.torch as lft
from lodflow.torch import _rnn


def compared(options: argparse.Namespace, kind: str, steps: int, size: int, width: int) -> str:
    dtype = getattr(torch, options.dtype)
    own = {"proj_size": width // 2} if kind == "projection" else {}
    make = getattr(torch.nn, "LSTM" if own else kind)
    theirs = make(width, width, options.layers, bidirectional=options.both_ways, **own)
    ours = lft.accelerate(copy.deepcopy(theirs))
    x: Any = torch.randn(steps, size, width, device=options.device, dtype=dtype)
    if options.packed:
        x = pack_padded_sequence(x, torch.linspace(steps, 1, size).long())

    def rows(batch: Any) -> Any:
        return batch.data if options.packed else batch

    def step(net: torch.nn.Module) -> Step:
        weights = list(net.to(options.device, dtype).parameters())
        if options.inference:
            return torch.no_grad()(lambda _: net.eval()(x))  # type: ignore[no-any-return]
        return lambda _: trained(rows(net(x)[0]), rows(x), *weights)

    rows(x).requires_grad_()
    times = microseconds(
        {"ours": step(ours), "theirs": step(theirs)}, options.device, options.seconds
    )
    with mock.patch.object(_rnn, "_run_layers", wraps=_rnn._run_layers) as engine:
        step(ours)(0)
    left = not engine.called
    detail = f" ({times['ours']:.0f})" if options.always else ""
    return f"{times['theirs'] / times['ours']:.2f}{'*' if left else ' '}{detail}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    kinds = ["LSTM", "GRU", "RNN", "projection"]
    parser.add_argument("--kinds", nargs="+", choices=kinds, default=["LSTM"])
    parser.add_argument("--steps", nargs="+", type=int, default=[1, 8, 100])
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 16, 128, 512])
    parser.add_argument("--widths", nargs="+", type=int, default=[16, 64, 256, 512, 1024])
    parser.add_argument("--layers", type=int, default=1)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--seconds", type=float, default=0.1, help="for each side of each figure")
    for flag in ("inference", "both_ways", "packed", "always", "no_tf32"):
        parser.add_argument(f"--{flag}", action="store_true")
    options = parser.parse_args()
    torch.backends.cudnn.allow_tf32 = not options.no_tf32
    if options.always:
        vars(_rnn).update(is_faster=lambda *_: True)

    column = 15 if options.always else 7
    print(f"{'':<11}steps batch" + "".join(f"{width:>{column}}" for width in options.widths))
    for kind, steps, size in product(options.kinds, options.steps, options.batches):
        figures = (compared(options, kind, steps, size, width) for width in options.widths)
        line = "".join(f"{figure:>{column}}" for figure in figures)
        print(f"{kind:<11}{steps:>5}{size:>6}{line}", flush=True)


if __name__ == "__main__":
    main()
