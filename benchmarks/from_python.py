#!/usr/bin/env python3
"""Times the recurrent workloads as called from Python, and prints the lines that peers.py does."""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import lodflow as lf
from lodflow import ops

BATCHES = 8
Declare = Callable[..., lf.Var]  # Gives a weight with these sizes.
State = tuple[lf.Var, lf.Var]


def lstm(x: lf.Var, weight: Declare, reverse: bool = False) -> lf.Var:
    width = x.shape[1]
    operands = x @ weight(width, 4 * width), weight(width, 4 * width), weight(1, 4 * width)
    return ops.lstm(*operands, is_reverse=reverse, use_peepholes=False)


def both_ways(x: lf.Var, weight: Declare) -> lf.Var:
    return ops.concat([lstm(x, weight), lstm(x, weight, reverse=True)], axis=1)


def custom_cell(x: lf.Var, weight: Declare) -> lf.Var:
    """An LSTM whose gates are layer-normalised."""
    width = x.shape[1]
    recurrent, gain, bias = weight(width, 4 * width), weight(4 * width), weight(4 * width)

    def step(state: State, rows: lf.Var) -> tuple[State, lf.Var]:
        h, c = state
        i, f, g, o = ops.layer_norm(rows + h @ recurrent, gain, bias).split(4)
        c = ops.sigmoid(f) * c + ops.sigmoid(i) * ops.tanh(g)
        h = ops.sigmoid(o) * ops.tanh(c)
        return (h, c), h

    return lf.scan(step, (width, width), x @ weight(width, 4 * width))[1]


class Workload(NamedTuple):
    layer: Callable[[lf.Var, Declare], lf.Var]
    train: bool
    width: int
    size: int
    corpus: str = "sentences"


WORKLOADS = {
    "tagger-train": Workload(both_ways, True, 256, 64),
    "reviews-train": Workload(lstm, True, 128, 32, "reviews"),
    "wide-train": Workload(lstm, True, 1024, 256),
    "custom-cell-train": Workload(custom_cell, True, 256, 64),
    "tagger-infer": Workload(both_ways, False, 256, 64),
    "single-infer": Workload(both_ways, False, 128, 1),
    "bare-call": Workload(lambda x, _: x * 2, False, 1, 1),
}
GPU_ONLY = {"reviews-train", "wide-train"}


def prepare(work: Workload, place: str, optimize: bool) -> Callable[[int], dict[str, Any]]:
    """A function that runs the batch with some index. In training the weights are fed."""
    random = np.random.default_rng(0)

    def noise(shape: tuple[int, ...], limit: float) -> lf.LoDTensor:
        return lf.LoDTensor([], random.uniform(-limit, limit, shape).astype(np.float32)).to(place)

    weights: list[lf.Var] = []

    def weight(*shape: int) -> lf.Var:
        weights.append((lf.input if work.train else lf.parameter)(f"w{len(weights)}", shape))
        return weights[-1]

    with lf.Program() as program:
        x = lf.input("x", [-1, work.width], lod_level=1)
        y = work.layer(x, weight)
        loss = ops.mean(y**2)
    model = lf.Model(program, place, optimize=optimize, results_on_device=True)
    function = model.gradients(loss, [x, *weights]) if work.train else model.function(y)
    values = {w.name: noise(w.shape, work.width**-0.5) for w in weights}
    fed = values if work.train else {}
    for name in model.scope:
        model.scope[name] = values[name]

    corpus = np.loadtxt(Path(__file__).with_name(f"lengths-{work.corpus}.txt"), np.int64)
    lengths = np.resize(corpus, (BATCHES, work.size))
    rows = [noise((batch.sum(), work.width), 1) for batch in lengths]
    return lambda b: function(fed, x=lf.LoDTensor.from_lengths([lengths[b]], rows[b]))


def check(name: str, results: dict[str, Any], plain: dict[str, Any]) -> None:
    for fetch, expected in plain.items():
        difference = results[fetch].numpy() - expected.numpy()
        error = np.linalg.norm(difference) / np.linalg.norm(expected.numpy())
        if not error < 1e-4:
            raise SystemExit(f"{name}: {fetch} is {error} off the plain path's")


def microseconds_per_batch(run: Callable[[int], object], seconds: float) -> float:
    """The median over passes through all batches, after two to warm up."""
    times = [time.perf_counter()]
    while len(times) < 6 or times[-1] - times[2] < seconds:
        for batch in range(BATCHES):
            run(batch)
        times.append(time.perf_counter())
    return statistics.median(np.diff(times[2:]).tolist()) / BATCHES * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--seconds", type=float, default=1.0, help="for each workload")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {min(unknown)}")
    usual = [name for name in WORKLOADS if args.device == "cuda" or name not in GPU_ONLY]
    for name in args.workloads or usual:
        run = prepare(WORKLOADS[name], args.device, optimize=True)
        check(name, run(0), prepare(WORKLOADS[name], args.device, optimize=False)(0))
        us = round(microseconds_per_batch(run, args.seconds), 1)
        row = {"workload": name, "device": args.device, "peer": "lodflow from Python", "us": us}
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
