#!/usr/bin/env python3
"""Times ONNX models in lodflow beside ONNX Runtime. docs/performance_onnx.md has the method.

A model is a folder with model.onnx and inputs.json, or FILE:INPUT=1x3x48x320 for one with a single
input of floats.
"""

import argparse
import importlib
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

SIDES = ("lodflow.onnx", "onnxruntime")
TURN_SECONDS = 0.05
# ONNX Runtime's threads go on spinning after a call, and would take a core from the other side.
PAUSE_SECONDS = 0.05


class Call:
    """One side's session, with the state that each call hands to the next."""

    def __init__(self, side: str, model: str, threads: int) -> None:
        file, described = describe(model)
        random = np.random.default_rng(0)
        self.feeds = {
            name: (
                np.full(x["shape"], x["value"])
                if "value" in x
                else random.uniform(x["low"], x["high"], x["shape"])
            ).astype(x["dtype"])
            for name, x in described["inputs"].items()
        }
        runtime = importlib.import_module(side)
        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 4
        start = time.perf_counter()
        self.session = runtime.InferenceSession(file, options, ["CPUExecutionProvider"])
        outputs = [output.name for output in self.session.get_outputs()]
        self.state = [(outputs.index(y), x) for y, x in described.get("state", {}).items()]
        self.first = self()
        self.start_seconds = time.perf_counter() - start

    def __call__(self) -> list[NDArray[Any]]:
        results: list[NDArray[Any]] = self.session.run(None, self.feeds)
        for position, name in self.state:
            self.feeds[name] = results[position]
        return results

    def turn(self) -> list[float]:
        times: list[float] = []
        deadline = time.perf_counter() + TURN_SECONDS
        while len(times) < 2 or time.perf_counter() < deadline:
            start = time.perf_counter()
            self()
            times.append(time.perf_counter() - start)
        return times[1:]


def describe(model: str) -> tuple[str, dict[str, Any]]:
    if Path(model).is_dir():
        return f"{model}/model.onnx", json.loads(Path(model, "inputs.json").read_text())
    file, _, feed = model.rpartition(":")
    name, shape = feed.split("=")
    only = {
        "dtype": "float32",
        "shape": [int(size) for size in shape.split("x")],
        "low": -1,
        "high": 1,
    }
    return file, {"inputs": {name: only}}


def microseconds(model: str, threads: int, turns: int) -> list[float]:
    calls = [Call(side, model, threads) for side in SIDES]
    for ours, theirs in zip(calls[0].first, calls[1].first, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-4 * max(1, abs(theirs).max()))
    times: list[list[float]] = [[], []]
    for _ in range(turns):
        for call, own in zip(calls, times, strict=True):
            time.sleep(PAUSE_SECONDS * (threads > 1))
            own += call.turn()
    return [statistics.median(own) * 1e6 for own in times]


def starts(model: str, turns: int) -> NDArray[np.float64]:
    """For each side, in new processes: the ms to load and call once, and the peak megabytes."""
    commands = [[sys.executable, __file__, f"--alone={side}", model] for side in SIDES]
    runs = [[json.loads(subprocess.check_output(c)) for c in commands] for _ in range(turns)]
    return np.asarray(np.median(runs, axis=0))


def peak_megabytes() -> float:
    # getrusage would count the memory of the process that started this one.
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--start", action="store_true", help="also loading, and memory")
    parser.add_argument("--alone", choices=SIDES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.alone:
        call = Call(options.alone, options.models[0], 1)
        print(json.dumps([call.start_seconds * 1e3, peak_megabytes()]))
        return

    print("For each number of threads: lodflow's us, ONNX Runtime's, and their ratio.")
    ratios: dict[int, list[float]] = {threads: [] for threads in options.threads}
    for model in options.models:
        line = f"{Path(model).name[:20]:<20}"
        for threads in options.threads:
            ours, theirs = microseconds(model, threads, options.turns)
            ratios[threads].append(theirs / ours)
            line += f" |{ours:9,.0f}{theirs:9,.0f}{theirs / ours:6.2f}"
        if options.start:
            (ours, our_memory), (theirs, their_memory) = starts(model, options.turns)
            line += f" | start {ours:4.0f}{theirs:5.0f} ms |{our_memory:5.0f}{their_memory:5.0f} MB"
        print(line, flush=True)
    means = (f"{statistics.geometric_mean(values):26.2f}" for values in ratios.values())
    print(f"{'Geometric mean':<20}{''.join(means)}")


if __name__ == "__main__":
    main()
