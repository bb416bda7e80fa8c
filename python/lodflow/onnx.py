"""The part of ONNX Runtime's interface that packages use: `import lodflow.onnx as onnxruntime`."""

import enum
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lodflow import _core
from lodflow._arrays import HELD, Array, as_array, converted, is_list
from lodflow._core import Error
from lodflow._tensor import LoDTensor

# Packages compare this with ONNX Runtime's versions, so it is that of the interface.
__version__ = "1.32.0"

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_NUMPY_TYPES = {"float": "float32", "double": "float64"}

Provider = str | tuple[str, Mapping[str, Any]]


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass(slots=True)
class SessionOptions:
    """The first two apply. The rest tune ONNX Runtime's own workings, and change no result."""

    intra_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    log_severity_level: int = 2
    log_verbosity_level: int = 0
    logid: str = ""

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Has no effect."""

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Has no effect, since a plan is compiled for the shapes that come."""


@dataclass(slots=True)
class RunOptions:
    """None of these has an effect."""

    log_severity_level: int = 2
    log_verbosity_level: int = 0
    logid: str = ""


class NodeArg(NamedTuple):
    """An input or output, as the file declares it. A size that varies is its name, or None."""

    name: str
    type: str
    shape: list[int | str | None]


class ModelMetadata(NamedTuple):
    producer_name: str
    version: int
    custom_metadata_map: dict[str, str]


def get_available_providers() -> list[str]:
    """Those that lodflow was built with, whether or not the machine has a GPU."""
    return [_CUDA, _CPU] if _core.has_cuda else [_CPU]


def get_device() -> str:
    return "GPU" if _core.has_cuda else "CPU"


def _no_effect(*arguments: object, **keywords: object) -> None:
    """Has no effect."""


get_all_providers = get_available_providers
set_default_logger_severity = set_default_logger_verbosity = _no_effect
disable_telemetry_events = enable_telemetry_events = preload_dlls = _no_effect


def supported_operators() -> list[str]:
    """ONNX's operators that lodflow can open."""
    return _core.onnx_operators()


class InferenceSession:
    """An ONNX model, from its file or its bytes. Threads can share one.

    It runs on the first of `providers` that works, and else on the CPU, with a warning.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        disabled_optimizers: object = None,
    ) -> None:
        self._source = path_or_bytes
        self._options = sess_options or SessionOptions()
        self._load(_place(providers, provider_options))

    def set_providers(
        self,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Loads the model again."""
        self._load(_place(providers, provider_options))

    disable_fallback = enable_fallback = _no_effect

    def _load(self, place: str) -> None:
        if isinstance(self._source, bytes):
            imported = _core.ImportedOnnx.from_bytes(self._source)
        else:
            imported = _core.ImportedOnnx.read(os.path.expanduser(self._source))
        threads = max(self._options.intra_op_num_threads, 0)
        optimize = int(self._options.graph_optimization_level) > 0
        options = _core.Options(place, threads, False, optimize, 0, False, False)
        self._model = imported.into_model(options)
        self._inputs, self._outputs = (
            [NodeArg(name, f"tensor({kind})", shape) for name, kind, shape in declared]
            for declared in (imported.inputs(), imported.outputs())
        )
        self._types = {name: _NUMPY_TYPES.get(kind, kind) for name, kind, _ in imported.inputs()}
        self._metadata = ModelMetadata(*imported.about())
        self._functions: dict[tuple[str, ...], tuple[_core.Function, list[int] | None]] = {}

    def get_inputs(self) -> list[NodeArg]:
        return list(self._inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs)

    def get_providers(self) -> list[str]:
        return [_CPU] if self._model.place == "cpu" else [_CUDA, _CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        device = {"device_id": self._model.place.removeprefix("cuda:")}
        return {name: device if name == _CUDA else {} for name in self.get_providers()}

    def get_overridable_initializers(self) -> list[NodeArg]:
        """None: every initializer is a constant."""
        return []

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Array]:
        """The named outputs, or all of them. An array must have its input's type."""
        names = tuple(output_names or ())
        function, order = self._functions.get(names) or self._function(names)
        if input_feed.keys() != self._types.keys():
            self._fail_for_names(input_feed)
        try:
            results = _core.run_arrays(function, input_feed)
        except TypeError:
            results = _core.run_arrays(
                function, {k: self._array(k, input_feed[k]) for k in self._types}
            )
        return results if order is None else [results[i] for i in order]

    def _function(self, names: tuple[str, ...]) -> tuple[_core.Function, list[int] | None]:
        """And where its results are among those asked for, if one is asked for twice."""
        known = [output.name for output in self._outputs]
        for name in names:
            if name not in known:
                raise Error(f"there is no output '{name}'; the outputs are {', '.join(known)}")
        wanted = list(names or known)
        function = self._model.evaluate(wanted)
        order = [function.fetches.index(name) for name in wanted]
        self._functions[names] = function, None if function.fetches == wanted else order
        return self._functions[names]

    def _fail_for_names(self, given: Mapping[str, Any]) -> None:
        for name in given:
            if name not in self._types:
                raise Error(f"there is no input '{name}'; the inputs are {', '.join(self._types)}")
        missing = ", ".join(name for name in self._types if name not in given)
        raise ValueError(f"the feed lacks the inputs {missing}")

    def _array(self, name: str, value: Any) -> Array:
        """Lists and Python's numbers get the input's type."""
        try:
            array = as_array(value)
            if is_list(value) or type(value) in (bool, int, float):
                return converted(array, self._types[name])
            if array.dtype.newbyteorder("=") not in HELD:
                raise Error(f"it is {array.dtype}, but is declared as {self._types[name]}")
            return converted(array, None).copy()
        except Error as error:
            raise Error(f"feed '{name}': {error}") from None


def _place(
    providers: Sequence[Provider] | None, options: Sequence[Mapping[str, Any]] | None
) -> str:
    """That of the first provider that works."""
    for i, provider in enumerate([providers] if isinstance(providers, str) else providers or []):
        own = options[i] if options and i < len(options) else {}
        name, own = (provider, own) if isinstance(provider, str) else provider
        if name == _CPU:
            break
        if name != _CUDA:
            warnings.warn(f"lodflow has no {name}", stacklevel=3)
            continue
        place = f"cuda:{own.get('device_id', 0)}"
        try:
            LoDTensor([], [0]).to(place)
            return place
        except Error as error:
            warnings.warn(f"cannot use {place}: {error}", stacklevel=3)
    return "cpu"
