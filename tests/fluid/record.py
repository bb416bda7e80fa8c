"""Has Fluid build, save and run a scenario. Each folder of a recording holds a model, `feed.jsonl`
and Fluid's results in `expected.jsonl`:

inference/   what save_inference_model writes
gradients/   the program with a `loss` and Fluid's gradient operators
corrected/   the same, but the expected gradients are finite differences of Fluid's loss
differences/ as corrected/, without the gradient operators
training/    the program with an optimizer; the results include the parameters after each step
forward/     the program as built, if none of the last four applies
"""

from __future__ import annotations

from pathlib import Path

import numpy as np
from paddle import fluid
from paddle.fluid import layers
from paddle.fluid.framework import Variable

from scenario import Inputs, Scenario
from tensors import Tensor, to_lines

LOSS = "loss"
STEPS = 4


def to_fluid(tensor: Tensor) -> fluid.LoDTensor:
    converted = fluid.LoDTensor()
    converted.set(tensor.values, fluid.CPUPlace())
    converted.set_lod(tensor.lod)
    return converted


def from_fluid(tensor: fluid.LoDTensor) -> Tensor:
    """Fluid can keep a LoD that no longer fits the rows. lodflow drops it."""
    values, lod = np.array(tensor), tensor.lod()
    return Tensor(values, lod if lod and lod[-1][-1] == len(values) else [])


def run(program: fluid.Program, batch: dict, names: list[str]) -> dict[str, Tensor]:
    feed = {name: to_fluid(tensor) for name, tensor in batch.items()}
    fetches = [program.global_block().var(name) for name in names]
    executor = fluid.Executor(fluid.CPUPlace())
    results = executor.run(program, feed, fetches, return_numpy=False)
    return {name: from_fluid(result) for name, result in zip(names, results)}


def run_saved(folder: Path, batches: list[dict]) -> list[dict[str, Tensor]]:
    with fluid.scope_guard(fluid.Scope()):
        executor = fluid.Executor(fluid.CPUPlace())
        program, _, fetches = fluid.io.load_inference_model(str(folder), executor)
        names = [fetch.name for fetch in fetches]
        return [run(program, batch, names) for batch in batches]


def stored(name: str) -> fluid.LoDTensor:
    return fluid.global_scope().find_var(name).get_tensor()


def is_differentiable(variable: Variable) -> bool:
    return variable.dtype == fluid.core.VarDesc.VarType.FP32 and not variable.stop_gradient


class Recorder:
    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self.program = fluid.default_main_program()
        self.executor = fluid.Executor(fluid.CPUPlace())
        self.inputs = Inputs()
        results = scenario.build(self.inputs)
        self.results = [results] if isinstance(results, Variable) else list(results)
        self.names = [result.name for result in self.results]
        self.parameters = [p.name for p in self.program.all_parameters() if p.trainable]

    def record(self, folder: Path) -> None:
        if self.scenario.optimizer:
            self.scenario.optimizer().minimize(self.results[0])
        if self.scenario.inference:
            self.inference(folder / "inference")
        if self.scenario.optimizer:
            self.steps(folder / "training", self.names + self.parameters)
        elif self.scenario.gradients == "serialized":
            self.gradients(folder / "gradients")
        elif self.scenario.gradients == "none":
            self.steps(folder / "forward", self.names)
        else:
            self.differences(folder / self.scenario.gradients)

    def inference(self, folder: Path) -> None:
        self.initialize()
        program = self.program.clone()
        results = [program.global_block().var(name) for name in self.names]
        blocks = program._prune(results).blocks
        needed = {name for block in blocks for op in block.ops for name in op.input_arg_names}
        batch = {name: value for name, value in self.inputs.draw().items() if name in needed}
        fluid.io.save_inference_model(str(folder), list(batch), results, self.executor, program)
        write_results(folder, [batch], run_saved(folder, [batch]))

    def steps(self, folder: Path, names: list[str]) -> None:
        self.save(folder)
        batches = [self.inputs.draw() for _ in range(STEPS)]
        write_results(folder, batches, [run(self.program, b, names) for b in batches])

    def gradients(self, folder: Path) -> None:
        fluid.backward.append_backward(self.add_loss())
        self.save(folder)
        batch = self.inputs.draw()
        made = [n for n in self.sources() if self.program.global_block().has_var(f"{n}@GRAD")]
        assert made, "the loss has no gradient"
        results = run(self.program, batch, self.names + [f"{name}@GRAD" for name in made])
        # Fluid drops the LoD of many gradients. lodflow gives each that of its variable.
        for name in set(made) & set(batch):
            results[f"{name}@GRAD"] = Tensor(results[f"{name}@GRAD"].values, batch[name].lod)
        write_results(folder, [batch], [results])

    def differences(self, folder: Path) -> None:
        loss = self.add_loss()
        self.initialize()
        batch = self.inputs.draw()
        results = run(self.program, batch, self.names)
        for name in self.sources():
            results[f"{name}@GRAD"] = self.slopes(batch, name)
        if self.scenario.gradients == "corrected":
            fluid.backward.append_backward(loss)
        self.save(folder)
        write_results(folder, [batch], [results])

    def slopes(self, batch: dict[str, Tensor], name: str, step: float = 2**-7) -> Tensor:
        start = batch.get(name) or from_fluid(stored(name))

        def loss_at(index: int, change: float) -> float:
            moved = Tensor(start.values.copy(), start.lod)
            moved.values.flat[index] += change
            if name not in batch:
                stored(name).set(moved.values, fluid.CPUPlace())
            feed = {**batch, name: moved} if name in batch else batch
            return run(self.program, feed, [LOSS])[LOSS].values.item()

        rises = [loss_at(i, step) - loss_at(i, -step) for i in range(start.values.size)]
        loss_at(0, 0)
        return Tensor(np.float32(rises).reshape(start.values.shape) / (2 * step), start.lod)

    def sources(self) -> list[str]:
        block = self.program.global_block()
        return [n for n in self.inputs.draws if is_differentiable(block.var(n))] + self.parameters

    def add_loss(self) -> Variable:
        """Squares give each element of a result a gradient of its own."""
        terms = [
            layers.mean(layers.square(layers.scale(result, bias=0.5)))
            for result in self.results
            if is_differentiable(result)
        ]
        loss = self.program.global_block().create_var(name=LOSS, shape=[1], dtype="float32")
        return layers.sums(terms, out=loss)

    def initialize(self) -> None:
        """Every parameter is random, since a bias of zeros would hide a wrong layout."""
        self.executor.run(fluid.default_startup_program())
        random = np.random.RandomState(1)
        for parameter in self.program.all_parameters():
            values = np.array(stored(parameter.name))
            low = -0.5 if parameter.trainable else 0.1  # A running variance must be positive.
            values = random.uniform(low, 0.5, values.shape).astype(values.dtype)
            stored(parameter.name).set(values, fluid.CPUPlace())

    def save(self, folder: Path) -> None:
        self.initialize()
        folder.mkdir(parents=True)
        fluid.io.save_persistables(self.executor, str(folder), self.program, "__params__")
        (folder / "__model__").write_bytes(self.program.desc.serialize_to_string())


def write_results(folder: Path, batches: list[dict], results: list[dict]) -> None:
    (folder / "feed.jsonl").write_text(to_lines(batches))
    (folder / "expected.jsonl").write_text(to_lines(results))


def record(scenario: Scenario, folder: Path) -> None:
    programs = fluid.program_guard(fluid.Program(), fluid.Program())
    with programs, fluid.unique_name.guard(), fluid.scope_guard(fluid.Scope()):
        Recorder(scenario).record(folder)
