"""Runs and trains models on batches of variable-length sequences, without padding.

>>> model = lodflow.load("lac-seg/model")
>>> model(words=[[75, 64, 66], [4851, 2493]])["save_infer_model/scale_0"].tolist()
[[0, 1, 2], [0, 2]]
"""

from lodflow import _core, _nvidia, layers, onnx, ops
from lodflow._batches import batches
from lodflow._core import Error
from lodflow._explain import Explanation, LoopReport
from lodflow._loops import beam_search, scan
from lodflow._model import Function, Model, Scope, load
from lodflow._operators import load_plugin
from lodflow._program import (
    Program,
    Var,
    gaussian,
    input,
    output,
    parameter,
    stop_gradient,
    uniform,
)
from lodflow._streams import Streams
from lodflow._tensor import LoDTensor
from lodflow._training import ParameterGroup, Trainer

_core.set_nvidia_folders(_nvidia.library_folders())

__version__: str = _core.version
__all__ = [
    "Error",
    "Explanation",
    "Function",
    "LoDTensor",
    "LoopReport",
    "Model",
    "ParameterGroup",
    "Program",
    "Scope",
    "Streams",
    "Trainer",
    "Var",
    "batches",
    "beam_search",
    "gaussian",
    "input",
    "layers",
    "load",
    "load_plugin",
    "onnx",
    "ops",
    "output",
    "parameter",
    "scan",
    "stop_gradient",
    "uniform",
]

# Pickles and tracebacks name a class by its module, and only this one is public.
for _public in (
    Error,
    Explanation,
    Function,
    LoDTensor,
    LoopReport,
    Model,
    ParameterGroup,
    Program,
    Scope,
    Streams,
    Trainer,
    Var,
):
    _public.__module__ = __name__
