"""Has Paddle 2 save and run a scenario. A recording is a folder with `model.pdmodel`, its
parameters, `feed.jsonl` and Paddle's results in `expected.jsonl`."""

from __future__ import annotations

from pathlib import Path
from typing import Callable

import numpy as np
import paddle
from paddle import static

from paddle2_scenario import SIZES, Scenario
from tensors import Tensor, to_lines

MODEL = "model.pdmodel"


def random_values(parameter: paddle.Tensor, random: np.random.RandomState) -> np.ndarray:
    """A bias of zeros would hide a wrong layout. A running variance must be positive."""
    low = 0.1 if parameter.stop_gradient else -0.5
    return random.uniform(low, 0.5, parameter.shape).astype("float32")


class Function(paddle.nn.Layer):
    def __init__(self, function: Callable) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: paddle.Tensor) -> object:
        return self.function(*inputs)


def in_eval_mode(scenario: Scenario) -> paddle.nn.Layer:
    model = scenario.make()
    layer = model if isinstance(model, paddle.nn.Layer) else Function(model)
    layer.eval()
    return layer


def export_jit(scenario: Scenario, prefix: str) -> None:
    paddle.disable_static()
    model = in_eval_mode(scenario)
    random = np.random.RandomState(1)
    for parameter in model.parameters():
        parameter.set_value(random_values(parameter, random))
    specs = [
        static.InputSpec(x.declared(), x.dtype, f"x{i}") for i, x in enumerate(scenario.inputs)
    ]
    paddle.jit.save(model, prefix, specs)


def export_static(scenario: Scenario, prefix: str) -> None:
    paddle.enable_static()
    program, startup = static.Program(), static.Program()
    with static.program_guard(program, startup), static.scope_guard(static.Scope()):
        feeds = [static.data(f"x{i}", x.declared(), x.dtype) for i, x in enumerate(scenario.inputs)]
        results = paddle.utils.flatten(in_eval_mode(scenario)(*feeds))
        executor = static.Executor(paddle.CPUPlace())
        executor.run(startup)
        random = np.random.RandomState(1)
        for parameter in program.all_parameters():
            parameter.set_value(random_values(parameter, random))
        static.save_inference_model(prefix, feeds, results, executor, program=program)


def run_saved(model: Path, batches: list[dict[str, Tensor]]) -> list[dict[str, Tensor]]:
    paddle.enable_static()
    with static.scope_guard(static.Scope()):
        executor = static.Executor(paddle.CPUPlace())
        program, _, fetches = static.load_inference_model(str(model.with_suffix("")), executor)
        results = []
        for batch in batches:
            feed = {name: tensor.values for name, tensor in batch.items()}
            values = executor.run(program, feed, fetches)
            # lodflow gives a scalar the shape [1].
            results.append({v.name: Tensor(np.atleast_1d(a), []) for v, a in zip(fetches, values)})
        return results


def record(scenario: Scenario, exporter: str, folder: Path) -> None:
    with paddle.utils.unique_name.guard():
        {"jit": export_jit, "static": export_static}[exporter](scenario, str(folder / "model"))
    random = np.random.RandomState(0)
    batches = [
        {f"x{i}": Tensor(x.draw(random, sizes), []) for i, x in enumerate(scenario.inputs)}
        for sizes in SIZES
    ]
    (folder / "feed.jsonl").write_text(to_lines(batches))
    (folder / "expected.jsonl").write_text(to_lines(run_saved(folder / MODEL, batches)))
