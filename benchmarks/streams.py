#!/usr/bin/env python3
"""Times live streams in lodflow beside ONNX Runtime. docs/performance_streams.md has the method.

A model is a folder with model.onnx and inputs.json, which names its state.
"""

import argparse
import json
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

import lodflow

TURN_SECONDS = 0.1
# The audio that one call stands for.
FRAME_SECONDS = {"silero-vad": 0.032, "dtln-1": 0.008, "dtln-2": 0.008, "gtcrn": 0.016}

Feeds = dict[str, NDArray[Any]]
Call = Callable[[], object]


class Workload:
    """A frame for each of some streams."""

    def __init__(self, folder: Path, count: int) -> None:
        described = json.loads((folder / "inputs.json").read_text())
        self.file, self.count = str(folder / "model.onnx"), count
        self.state: dict[str, str] = described["state"]
        self.constants: Feeds = {}
        for name, x in described["inputs"].items():
            if "value" in x:
                self.constants[name] = np.full(x["shape"], x["value"], x["dtype"])
            else:
                frames = np.random.default_rng(0).uniform(x["low"], x["high"], [count, *x["shape"]])
                self.signal, self.frames = name, list(frames.astype(x["dtype"]))
        self.first = {name: self.constants.pop(name) for name in self.state.values()}

    def streams(self, place: str, threads: int, stacked: bool = False) -> Call:
        streams = lodflow.load(self.file, place, threads=threads).streams(state=self.state)
        keys = [f"caller {number}" for number in range(self.count)]
        feeds = {name: value.item() for name, value in self.constants.items()}
        feeds[self.signal] = np.concatenate(self.frames) if stacked else self.frames
        (output,) = streams.outputs
        return lambda: streams(keys, **feeds)[output].numpy()

    def by_hand(self, run: Callable[[Feeds], Feeds], feeds: list[Feeds]) -> Call:
        """Calls `run` for each of the feeds, and hands its state on."""

        def call() -> object:
            outputs: list[object] = []
            for own in feeds:
                results = run(own)
                own.update({fed: results.pop(output) for output, fed in self.state.items()})
                outputs += results.values()
            return outputs

        return call

    def one_each(self, run: Callable[[Feeds], Feeds]) -> Call:
        return self.by_hand(
            run, [{self.signal: x} | self.constants | self.first for x in self.frames]
        )

    def one_batch(self, session: onnxruntime.InferenceSession) -> Call | None:
        """The best case for a batch made by hand: its inputs and states stay joined."""
        shapes = {x.name: x.shape for x in session.get_inputs()}
        if isinstance(shapes[self.signal][0], int):
            return None
        feeds = {self.signal: np.concatenate(self.frames)} | self.constants
        for name, value in self.first.items():
            axis = [isinstance(size, int) for size in shapes[name]].index(False)
            feeds[name] = value.repeat(self.count, axis)
        return self.by_hand(runner_of(session), [feeds])

    def session(self, threads: int) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 4
        return onnxruntime.InferenceSession(self.file, options, ["CPUExecutionProvider"])


def runner_of(session: onnxruntime.InferenceSession) -> Callable[[Feeds], Feeds]:
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(None, feeds), strict=True))


def microseconds(calls: Mapping[str, Call], turns: int) -> dict[str, list[float]]:
    """The times of each call, which take turns once their first results have agreed."""
    first = [np.concatenate(call(), axis=None) for call in calls.values()]  # type: ignore[call-overload]
    for other in first[1:]:
        np.testing.assert_allclose(first[0], other, atol=1e-4 * max(1, abs(other).max()))
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(turns):
        for name, call in calls.items():
            call()
            deadline = time.perf_counter() + TURN_SECONDS
            while (start := time.perf_counter()) < deadline:
                call()
                times[name].append((time.perf_counter() - start) * 1e6)
    return times


def compare(folder: Path, count: int, options: argparse.Namespace) -> None:
    work = Workload(folder, count)
    session = work.session(options.threads)
    calls = {"lodflow": work.streams(options.place, options.threads)}
    if count > 1:
        calls["from one array"] = work.streams(options.place, options.threads, stacked=True)
    else:
        plain = lodflow.load(work.file, options.place, threads=options.threads)
        calls["a plain call"] = work.one_each(lambda x: {k: y.numpy() for k, y in plain(x).items()})
        own = lodflow.onnx.InferenceSession(work.file, session.get_session_options())
        calls["our session"] = work.one_each(runner_of(own))
    if count <= options.most_sessions:
        calls["ORT, a call each"] = work.one_each(runner_of(session))
    if count > 1 and (batch := work.one_batch(session)):
        calls["ORT, one batch"] = batch
    times = microseconds(calls, options.turns)
    ours = np.median(times["lodflow"])
    for name, own_times in times.items():
        median, slowest = np.percentile(own_times, [50, 99])
        live = count * FRAME_SECONDS.get(folder.name, np.nan) / median * 1e6
        print(
            f"{folder.name:<11}{count:>7}  {name:<17}{median:>11,.0f}{slowest:>11,.0f}"
            f"{median / count:>10.1f}{median / ours:>7.2f}{live:>12,.0f}",
            flush=True,
        )


def resident_megabytes() -> float:
    return int(Path("/proc/self/status").read_text().partition("VmRSS:")[2].split()[0]) / 1024


def churn(folder: Path, calls: int, options: argparse.Namespace) -> None:
    """Memory as streams come and go: each call has two of 256, and one of those closes in four."""
    work = Workload(folder, 2)
    streams = lodflow.load(work.file, options.place, threads=options.threads).streams(
        state=work.state
    )
    feeds = {work.signal: work.frames} | work.constants
    for call in range(calls):
        newest = call // 4 + 255
        streams([newest, newest - 1 - call % 255], feeds)
        if call % 4 == 3 and newest - 255 in streams:
            streams.close([newest - 255])
        if (call + 1) % (calls // 10) == 0:
            print(
                f"{call + 1:>9,} calls, {len(streams)} open: {resident_megabytes():.1f} MB",
                flush=True,
            )


def growth(folder: Path, options: argparse.Namespace) -> None:
    for count in options.streams:
        call = Workload(folder, count).streams(options.place, options.threads, stacked=True)
        before = resident_megabytes()
        for _ in range(3):
            call()
        print(f"{count:>7} streams: {resident_megabytes() - before:.1f} MB more")
        del call


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--streams", nargs="+", type=int, default=[1, 64, 256])
    parser.add_argument("--place", default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--turns", type=int, default=10)
    parser.add_argument("--most-sessions", type=int, default=256, help="for a call for each stream")
    parser.add_argument(
        "--churn", type=int, metavar="CALLS", help="only memory, over so many calls"
    )
    parser.add_argument(
        "--growth", action="store_true", help="only memory, by the number of streams"
    )
    options = parser.parse_args()
    for folder in options.models:
        if options.churn:
            churn(folder, options.churn, options)
        elif options.growth:
            growth(folder, options)
        else:
            print(
                f"{'':<11}{'Streams':>7}{'':19}{'Median us':>11}{'99th':>11}"
                f"{'A stream':>10}{'Ratio':>7}{'Real time':>12}"
            )
            for count in options.streams:
                compare(folder, count, options)


if __name__ == "__main__":
    main()
