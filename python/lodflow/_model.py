"""Models: a program with its parameters, on one place."""

import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from lodflow import _core
from lodflow._arrays import wait_for_torch
from lodflow._core import Error
from lodflow._current import as_list
from lodflow._explain import Explanation, explain
from lodflow._layer_base import Layer
from lodflow._lines import Lines
from lodflow._program import Program, Var
from lodflow._streams import Streams
from lodflow._tensor import LoDTensor, conform, wrap
from lodflow._torch_weights import parameters_from_torch

Path = str | os.PathLike[str]
Name = str | Var
Feeds = Mapping[Any, object]  # By name or by variable.


class Variables:
    """Those of a model's program, which a caller gives by name or as a Var."""

    def __init__(self, program: _core.ProgramDesc, identity: bytes | None = None) -> None:
        self.program = program
        self.identity = identity  # That of the Program, unless the model came from a file.

    def name(self, variable: object) -> str:
        if isinstance(variable, str):
            return variable
        if not isinstance(variable, Var):
            raise TypeError(f"expected a variable or its name, not a {type(variable).__name__}")
        if not self.has(variable):
            raise Error(f"{variable} belongs to another program, or was added after the model")
        return variable.name

    def names(self, variables: Name | Sequence[Name]) -> list[str]:
        return [self.name(variable) for variable in as_list(variables)]

    def has(self, variable: Var) -> bool:
        source = variable._program
        related = self.identity in (None, source._identity)
        return related and self.program.has_variable_of(source._builder, variable.name)


class Function:
    """One way to run a model. Calling it releases the GIL, and any thread may."""

    def __init__(
        self,
        function: _core.Function,
        variables: Variables,
        place: str,
        runs: _core.Counter | None = None,
    ) -> None:
        self._function = function
        self._variables = variables
        self._program = variables.program
        self._place = place
        self._runs = runs
        self._fetches = function.fetches
        self._declarations: dict[str, _core.VarDesc] = {}

    def __call__(self, feeds: Feeds | None = None, /, **more: object) -> dict[str, LoDTensor]:
        """Takes lists, arrays or tensors by the name of their input, and gives results by name."""
        tensors = self._conformed(more if feeds is None else self._by_name(feeds) | more)
        if self._place != "cpu":
            wait_for_torch(self._place)
        results = self._function.run(tensors, self._runs)
        return dict(zip(self._fetches, map(wrap, results), strict=True))

    def _accumulate(
        self, batches: Sequence[Feeds], more: dict[str, object], steps: _core.Counter
    ) -> dict[str, LoDTensor]:
        tensors = []
        for position, batch in enumerate(batches):
            try:
                tensors.append(self._conformed(self._by_name(batch) | more))
            except (Error, TypeError) as error:
                raise type(error)(f"batch {position}: {error}") from None
        wait_for_torch(self._place)
        results = self._function.accumulate(tensors, steps)
        return dict(zip(self._fetches, map(wrap, results), strict=True))

    def _by_name(self, feeds: Feeds) -> dict[str, object]:
        if not hasattr(feeds, "keys"):
            inputs, given = ", ".join(self._program.inputs()), type(feeds).__name__
            raise TypeError(f"give the inputs ({inputs}) by name or in a dict, not as a {given}")
        return {self._variables.name(key): value for key, value in dict(feeds).items()}

    def _conformed(self, values: Mapping[str, object]) -> dict[str, _core.Tensor]:
        return {name: self._conform(name, value) for name, value in values.items()}

    def _conform(self, name: str, value: object) -> _core.Tensor:
        var = self._declarations.get(name) or self._declaration(name)
        try:
            return conform(value, var, self._place)
        except Error as error:
            raise Error(f"feed '{name}': {error}") from None

    def _declaration(self, name: str) -> _core.VarDesc:
        var = self._program.find_tensor(name)
        if var is None:
            inputs = self._program.inputs()
            listed, hint = ", ".join(inputs) or "none", _core.suggestion(name, inputs)
            raise Error(f"there is no input '{name}'; the inputs are {listed}{hint}")
        self._declarations[name] = var
        return var


class Scope(Mapping[str, LoDTensor]):
    """A model's parameters, by name. Reading gives a copy on the CPU, and setting takes one."""

    def __init__(self, model: _core.Model, variables: Variables) -> None:
        self._model = model
        self._variables = variables
        self._declarations = {var.name: var for var in model.program.parameters()}

    def __getitem__(self, name: Name) -> LoDTensor:
        return wrap(self._model.parameter(self._declarations[self._variables.name(name)].name))

    def __setitem__(self, name: Name, value: object) -> None:
        self._set({self._variables.name(name): value})

    def _set(self, values: Mapping[str, object]) -> None:
        """Sets all of them, or none."""
        tensors = {}
        for name, value in values.items():
            try:
                tensors[name] = conform(value, self._declarations[name], "cpu")
            except Error as error:
                raise Error(f"parameter '{name}': {error}") from None
        self._model.set_parameters(tensors)

    def __contains__(self, name: object) -> bool:
        if isinstance(name, Var):
            return name.name in self._declarations and self._variables.has(name)
        return name in self._declarations

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle is a dictionary of the present values."""
        return dict, (list(self.items()),)

    def __iter__(self) -> Iterator[str]:
        return iter(self._declarations)

    def __len__(self) -> int:
        return len(self._declarations)

    def __repr__(self) -> str:
        shapes = (f"{name!r}: {var.dtype} {var.shape}" for name, var in self._declarations.items())
        return f"Scope({{{', '.join(shapes)}}})"


class Model:
    """A program and its parameters, on "cpu", "cuda" or "cuda:N". Threads can share one.

    A copy or a pickle has parameters, optimizers' state and random state of its own.

    Args:
        program: A program that was built, whose parameters then get their first values; or a
            saved model's folder or program file, with the parameters stored beside it; or an ONNX
            file.
        threads: For work on the CPU. 0 means one for each core.
        seed: For the first values and for dropout.
        precision: What the operands of float32 matrix products may be rounded to: "float32",
            "tf32", "float16", "bfloat16" or "int8". Parameters, results and sums stay float32.
        tf32: Short for precision="tf32".
        optimize: False selects the plain path, against which the faster ones are tested.
        results_on_device: Leaves results on the GPU that computed them.
        distributed: Trains together with the other processes that `mpirun` or `srun` has started.
            Give each the same batches, of which it takes its shard. Rank 0 writes the files.
    """

    # The names of the classes that it scores, if they are known. A checkpoint must have the same.
    _labels: Sequence[str] = ()

    def __init__(
        self,
        program: Program | Path | _core.ProgramDesc,
        place: str = "cpu",
        *,
        threads: int = 0,
        seed: int = 0,
        precision: str = "float32",
        tf32: bool = False,
        optimize: bool = True,
        results_on_device: bool = False,
        distributed: bool = False,
    ) -> None:
        if not 0 <= seed < 2**64:
            raise Error(f"the seed is {seed}; it must be from 0 to 2**64 - 1")
        switches = tf32, optimize, seed, results_on_device, distributed
        self._options = str(place), threads, *switches, str(precision)
        options = _core.Options(*self._options)
        self._lines = program._lines.copy() if isinstance(program, Program) else Lines()
        if isinstance(program, Program):
            self._adopt(_core.Model(program._builder.program(), options), program._identity)
            self._model.run_startup(program._builder.startup())
        elif isinstance(program, _core.ProgramDesc):
            self._adopt(_core.Model(program, options))
        elif isinstance(program, str | bytes | os.PathLike):
            self._adopt(_core.Model.load(os.path.expanduser(program), options))
        else:
            raise TypeError(f"a Model takes a Program or a path, not a {type(program).__name__}")

    def _adopt(self, model: _core.Model, identity: bytes | None = None) -> None:
        self._model = model
        self._variables = Variables(model.program, identity)
        self._scope = Scope(model, self._variables)

    def __getstate__(self) -> dict[str, Any]:
        made = ("_model", "_variables", "_scope", "_outputs")
        tensors, seed, random_runs = self._model.state()
        return {
            "attributes": {name: value for name, value in vars(self).items() if name not in made},
            "program": self._model.program.to_bytes(),
            "identity": self._variables.identity,
            "tensors": {name: tensor.to_bytes() for name, tensor in tensors.items()},
            "random": (seed, random_runs),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_lines": Lines()} | state["attributes"])
        program = _core.ProgramDesc.from_bytes(state["program"])
        self._adopt(_core.Model(program, _core.Options(*self._options)), state["identity"])
        tensors = {name: _core.Tensor.from_bytes(data) for name, data in state["tensors"].items()}
        self._model.set_state(tensors, *state["random"])

    @property
    def place(self) -> str:
        return self._model.place

    @property
    def precision(self) -> str:
        """As it was given. To change it, load the model again."""
        return self._options[-1]

    @property
    def rank(self) -> int:
        """This process among the `num_ranks` that train the model."""
        return self._model.rank

    @property
    def num_ranks(self) -> int:
        return self._model.num_ranks

    @property
    def inputs(self) -> list[str]:
        return self._model.program.inputs()

    @property
    def outputs(self) -> list[str]:
        return self._model.program.outputs()

    @property
    def scope(self) -> Scope:
        """The parameters, which can be read and set."""
        return self._scope

    def __call__(self, feeds: Feeds | None = None, /, **more: object) -> dict[str, LoDTensor]:
        """The program's outputs, in eval mode. Only the inputs that they need must be fed."""
        return self._outputs(feeds, **more)

    @cached_property
    def _outputs(self) -> Function:
        return self.function(())

    def function(self, fetches: Name | Sequence[Name], *, training: bool = False) -> Function:
        """A function that gives these variables.

        It runs in eval mode, without dropout and without changing a parameter. With `training` it
        runs the program as written, and so also any optimizer that the program was saved with.
        """
        names = self._variables.names(fetches)
        if not (names or self.outputs or training):
            raise Error("the program has no outputs; declare one with lodflow.output, or fetch one")
        return self._bound((self._model.run if training else self._model.evaluate)(names))

    def gradients(self, loss: Name, variables: Name | Sequence[Name]) -> Function:
        """A function that gives `loss`, and as "x@GRAD" the gradient of its sum for each x."""
        name = self._variables.name(loss)
        fetches = [name, *(f"{x}@GRAD" for x in self._variables.names(variables))]
        return self._bound(self._model.differentiate(name, fetches))

    def streams(
        self,
        fetches: Name | Sequence[Name] = (),
        *,
        state: Mapping[str, str] | None = None,
        initial: Feeds | None = None,
        window: int | None = None,
        max_streams: int = 100_000,
    ) -> Streams:
        """Serves live streams: the model in eval mode, over chunks, with a state for each key.

        Args:
            fetches: The default is the outputs, without those that are state.
            state: For an ONNX model, the input that each output is fed to in the next call. A
                model over sequences finds its state by itself.
            initial: The first values of those inputs, for one stream. The default is zeros.
            window: Lets causal attention see only so many keys, which bounds a stream's memory.
            max_streams: How many may be open at once.
        """
        if not (fetches_given := self._variables.names(fetches)) and not self.outputs:
            raise Error("the program has no outputs; declare one with lodflow.output, or fetch one")
        if state is not None and not isinstance(state, Mapping):
            raise TypeError(f"state is a dict from outputs to inputs, not a {type(state).__name__}")
        if window is not None and window < 1:
            raise Error(f"window is {window}, but must be at least 1")
        name = self._variables.name
        first = {name(key): value for key, value in (initial or {}).items()}
        streams = _core.Streams(
            self._model,
            fetches_given,
            {name(output): name(fed) for output, fed in (state or {}).items()},
            self._bound(self._model.run(fetches_given))._conformed(first),
            window or 0,
            operator.index(max_streams),
        )
        return Streams(streams, name, self.place)

    def explain(self, fetches: Name | Sequence[Name] = ()) -> Explanation:
        """Which path each loop takes, and what keeps it from a faster one. Print the result.

        It names the lines that built the loop and the obstacle. A model that comes from a file or a
        pickle has no lines, and names blocks and operators. With `fetches`, it tells of a run that
        computes only those.
        """
        optimize = self._options[3]
        return explain(self._model.program, self._lines, self._variables.names(fetches), optimize)

    def _bound(self, function: _core.Function, runs: _core.Counter | None = None) -> Function:
        return Function(function, self._variables, self.place, runs)

    def run_startup(self, path: Path) -> None:
        """Runs a saved program that gives the parameters their first values."""
        self._model.run_startup(_core.ProgramDesc.read(os.path.expanduser(path)))

    def load_parameters(self, path: Path) -> list[str]:
        """Sets those parameters that another saved model has too, and returns the others' names.

        It refuses a model that has lost a file, or in which an automatic name such as "linear_0"
        is that of another layer.
        """
        return self._model.load_parameters(os.path.expanduser(path))

    def load_torch(self, layer: Layer, source: object, prefix: str = "") -> None:
        """Gives a layer of this model the weights of a PyTorch module, or of its `state_dict`.

        `source` is an nn.LSTM, GRU, RNN, Linear, Conv1d or Embedding, and `layer` the one of that
        name in `lodflow.layers`, with the same sizes and options. With a `prefix` such as
        "encoder.lstm", `source` is a larger module or `state_dict` that has it there. An error
        changes nothing.
        """
        if not isinstance(layer, Layer):
            raise TypeError(f"expected a layer of lodflow.layers, not a {type(layer).__name__}")
        if not layer._parameters or any(x not in self.scope for x in layer._parameters.values()):
            raise Error(f"{layer.name} is not a layer of this model's program")
        self.scope._set(parameters_from_torch(layer, source, prefix))

    def save(self, path: Path) -> None:
        """Writes the whole program and its parameters, to a folder or as NAME.pdmodel."""
        self._model.save(os.path.expanduser(path))

    def export(
        self, path: Path, outputs: Name | Sequence[Name] = (), inputs: Name | Sequence[Name] = ()
    ) -> None:
        """As `save`, for just what eval mode needs to compute `outputs` from `inputs`.

        By default those are the program's outputs, and the inputs that they need. A path that
        ends in .onnx gives a standard ONNX file, in which an input or output `x` that has sequences
        becomes a padded `x` and `x.lengths`. If the program has operators with no ONNX form, the
        error lists them all.
        """
        names = self._variables.names
        self._model.export(os.path.expanduser(path), names(inputs), names(outputs))

    def __repr__(self) -> str:
        return f"Model(inputs={self.inputs}, outputs={self.outputs}, place={self.place!r})"


def load(path: Path, place: str = "cpu", **options: Any) -> Model:
    """Opens a model's folder or file: lodflow's, Fluid's or ONNX's. The options are Model's."""
    return Model(path, place, **options)
