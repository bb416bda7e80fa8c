#!/usr/bin/env python3
"""Times an ONNX LSTM in float32 and int8, in lodflow and in ONNX Runtime, on one thread.

The contestants take turns, and each figure is the least CPU time of a call.
"""

import argparse
import math
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnxruntime.quantization import quantize_dynamic

import lodflow

Call = Callable[[NDArray[Any]], NDArray[Any]]


def write_lstm(file: Path, units: int) -> None:
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 17]>
        lstm (float[T, B, {units}] x) => (float[T, 1, B, {units}] y) {{
            y = LSTM <hidden_size = {units}> (x, w, r, b)
        }}""")
    generator, matrix = np.random.default_rng(0), (1, 4 * units, units)
    for name, shape in {"w": matrix, "r": matrix, "b": (1, 8 * units)}.items():
        values = generator.uniform(-1, 1, shape) / math.sqrt(units)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values.astype("f"), name))
    onnx.save(model, file)


def ours(file: Path, precision: str) -> Call:
    model = lodflow.load(file, threads=1, precision=precision)
    return lambda x: model(x=x)["y"].numpy()


def theirs(file: Path) -> Call:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
    return lambda x: session.run(None, {"x": x})[0]


def contestants(units: int) -> list[Call]:
    with tempfile.TemporaryDirectory() as folder:
        exact, quantized = Path(folder, "float32.onnx"), Path(folder, "int8.onnx")
        write_lstm(exact, units)
        # Without VNNI, weights of the full range would saturate its 16-bit sums.
        quantize_dynamic(exact, quantized, reduce_range=True)
        return [ours(exact, "float32"), ours(exact, "int8"), theirs(exact), theirs(quantized)]


def milliseconds(call: Call, x: NDArray[Any]) -> float:
    call(x)
    start = time.process_time()
    call(x)
    return 1e3 * (time.process_time() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--units", type=int, nargs="+", default=[128, 256, 512])
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--turns", type=int, default=15)
    args = parser.parse_args()
    print("| Units | Batch | float32 | int8 | ORT float32 | ORT int8 | Error | ORT's error |")
    print("|--:" * 8 + "|")
    for units in args.units:
        calls = contestants(units)
        for batch in args.batches:
            x = np.random.default_rng(1).standard_normal((args.steps, batch, units), np.float32)
            turns = [[milliseconds(call, x) for call in calls] for _ in range(args.turns)]
            exact = calls[2](x)
            errors = [np.linalg.norm(calls[k](x) - exact) / np.linalg.norm(exact) for k in (1, 3)]
            cells = [f"{ms:.3g}" for ms in np.min(turns, 0)] + [f"{e:.2%}" for e in errors]
            print(f"| {units} | {batch} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
