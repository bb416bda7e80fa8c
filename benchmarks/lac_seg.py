#!/usr/bin/env python3
"""Times the Fluid model lac-seg: from process start, and warm beside Fluid itself.

Run it with a Python that has paddlepaddle 1.8.5, and the model's folder as its argument.
"""

from __future__ import annotations

import json
import os
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Callable

PROGRAM = Path(__file__).parent.parent / "build/bin/run_program"
THREADS = 2


def sentences(count: int) -> list[list[int]]:
    lengths = Path(__file__).with_name("lengths-sentences.txt").read_text().split()
    draw = random.Random(count)
    return [[draw.randrange(8000) for _ in range(int(n))] for n in lengths[:count]]


def median_us(run: Callable[[], object], times: int) -> float:
    def once() -> float:
        start = time.perf_counter()
        run()
        return (time.perf_counter() - start) * 1e6

    return statistics.median(once() for _ in range(times))


def lodflow(model: str, batch: list[list[int]], *flags: str, under: str = "env") -> str:
    """Returns the last line of standard error."""
    command = [*under.split(), str(PROGRAM), f"--program={model}", f"--threads={THREADS}", *flags]
    feed = json.dumps({"words": batch})
    done = subprocess.run(
        [*command, "--feed=-"], input=feed, capture_output=True, text=True, check=True
    )
    return done.stderr.strip().rpartition("\n")[2]


def fluid_us(model: str, batch: list[list[int]]) -> float:
    """The faster of Fluid's executor and its inference engine, which fuses operators."""
    import numpy as np
    from paddle import fluid

    place = fluid.CPUPlace()
    ids = np.array([[word] for words in batch for word in words], np.int64)
    words = fluid.create_lod_tensor(ids, [[len(words) for words in batch]], place)
    executor = fluid.Executor(place)
    program, _, fetches = fluid.io.load_inference_model(model, executor)

    config = fluid.core.AnalysisConfig(model)
    config.disable_gpu()
    config.disable_glog_info()
    config.set_cpu_math_library_num_threads(THREADS)
    predictor = fluid.core.create_paddle_predictor(config)
    tensor = fluid.core.PaddleTensor(ids)
    tensor.lod = words.lod()

    def execute() -> object:
        feed = {"words": words}
        return executor.run(program, feed, fetches, return_numpy=False, use_program_cache=True)

    return min(median_us(execute, 200), median_us(lambda: predictor.run([tensor]), 200))


def main(model: str) -> None:
    os.environ["OMP_NUM_THREADS"] = str(THREADS)
    one = sentences(1)
    print(f"start to exit: {median_us(lambda: lodflow(model, one), 21) / 1000:.1f} ms")
    print(f"resident: {int(lodflow(model, one, under='/usr/bin/time -f %M')) / 1000:.1f} MB")
    for batch in (one, sentences(64)):
        ours = json.loads(lodflow(model, batch, "--repeat=200"))["median_us"]
        theirs = fluid_us(model, batch)
        print(f"{len(batch)}: lodflow {ours:.0f} µs, Fluid {theirs:.0f} µs, {theirs / ours:.2f}×")


if __name__ == "__main__":
    main(sys.argv[1])
