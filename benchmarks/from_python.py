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


class Workload(NamedTuple):
    train: bool
    width: int
    size: int
    both_ways: bool = True
    corpus: str = "sentences"


WORKLOADS = {
    "tagger-train": Workload(True, 256, 64),
    "reviews-train": Workload(True, 128, 32, False, "reviews"),
    "wide-train": Workload(True, 1024, 256, False),
    "tagger-infer": Workload(False, 256, 64),
    "single-infer": Workload(False, 128, 1),
}
GPU_ONLY = {"reviews-train", "wide-train"}


def prepare(work: Workload, place: str, optimize: bool) -> Callable[[int], dict[str, Any]]:
    """A function that runs the batch with some index. In training the weights are fed."""
    random = np.random.default_rng(0)

    def noise(shape: tuple[int, ...], limit: float) -> lf.LoDTensor:
        return lf.LoDTensor([], random.uniform(-limit, limit, shape).astype(np.float32)).to(place)

    declare: Callable[[str, list[int]], lf.Var] = lf.input if work.train else lf.parameter
    weights, outputs = [], []
    with lf.Program() as program:
        x = lf.input("x", [-1, work.width], lod_level=1)
        for reverse in [False, True][: 1 + work.both_ways]:
            heights = {"x": work.width, "h": work.width, "b": 1}
            wx, wh, b = (declare(f"{k}{reverse}", [n, 4 * work.width]) for k, n in heights.items())
            outputs.append(ops.lstm(x @ wx, wh, b, is_reverse=reverse, use_peepholes=False))
            weights += [wx, wh, b]
        y = ops.concat(outputs, axis=1) if work.both_ways else outputs[0]
        loss = ops.mean(y**2)
    model = lf.Model(program, place, optimize=optimize, results_on_device=True)
    function = model.gradients(loss, [x, *weights]) if work.train else model.function(y)
    values = {weight.name: noise(weight.shape, work.width**-0.5) for weight in weights}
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
