"""The weights of PyTorch's layers, as the parameters of ours. This does not import PyTorch."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from lodflow._arrays import Array, as_array, is_torch
from lodflow._core import Error
from lodflow._layer_base import Layer
from lodflow._recurrent import GRU, LSTM, RNN, TORCH_ROLES, Recurrent, torch_name
from lodflow.layers import Conv1d, Embedding, Linear

# Each has the name of its counterpart in torch.nn.
_KINDS = (Embedding, Linear, Conv1d, LSTM, GRU, RNN)


def parameters_from_torch(layer: Layer, source: object, prefix: str) -> dict[str, Array]:
    """A value for each of the layer's parameters, by name. All of `source` must be used."""
    kind = next((kind.__name__ for kind in _KINDS if isinstance(layer, kind)), None)
    try:
        if kind is None:
            raise Error("only an Embedding, Linear, Conv1d, LSTM, GRU or RNN can take them")
        if isinstance(layer, GRU) and not layer._reset_after:
            raise Error("PyTorch's GRU has another formula; make the layer with reset_after=True")
        weights = _Weights(_state_dict(layer, kind, source, prefix.removesuffix(".")))
        if isinstance(layer, Recurrent):
            values = _recurrent(layer, weights)
        else:
            values = _dense(layer, weights)
        weights.expect_all_taken()
    except Error as error:
        raise Error(f"cannot load PyTorch's weights into {layer.name}: {error}") from None
    return {layer._parameters[role].name: value for role, value in values.items()}


def _state_dict(layer: Layer, kind: str, source: Any, path: str) -> dict[str, Any]:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(source, torch.nn.Module):
        try:
            module = source.get_submodule(path)
        except AttributeError as error:
            raise Error(str(error)) from None
        if not isinstance(module, getattr(torch.nn, kind)):
            raise Error(f"it takes an nn.{kind}, not a {type(module).__name__}")
        _check_options(layer, module)
        return dict(module.state_dict())
    if not isinstance(source, Mapping):
        raise TypeError(f"expected a module or a state_dict, not a {type(source).__name__}")
    prefix = path and path + "."
    found = {key[len(prefix) :]: value for key, value in source.items() if key.startswith(prefix)}
    if prefix and not found:
        raise Error(f"no key of the state_dict starts with '{prefix}'")
    return found


def _check_options(layer: Layer, module: Any) -> None:
    """The options that change a module's results, and that its weights do not show."""
    if isinstance(layer, RNN) and module.nonlinearity != layer._nonlinearity:
        raise Error(f"its nonlinearity is {layer._nonlinearity}, not {module.nonlinearity}")
    if isinstance(layer, Embedding) and module.max_norm is not None:
        raise Error("the module has a max_norm, by which it rescales the rows that it looks up")
    if isinstance(layer, Conv1d):
        _check_convolution(layer, module)


def _check_convolution(layer: Conv1d, module: Any) -> None:
    for option in ("stride", "dilation"):
        if (own := getattr(layer, f"_{option}")) != (other := getattr(module, option)[0]):
            raise Error(f"its {option} is {own}, not {other}")
    before, after = layer._paddings
    # PyTorch has no causal padding. Its users pad by hand, or pad both ends and crop.
    fitting = (
        [(0,), (before,), "valid"] if after == 0 else ["same"] + [(before,)] * (before == after)
    )
    if module.padding_mode != "zeros" or (before + after > 0 and module.padding not in fitting):
        raise Error(
            f"it pads with {before} and {after} zeros, unlike the module's "
            f"padding={module.padding} of {module.padding_mode}"
        )


class _Weights:
    """A `state_dict`, from which each tensor is taken once."""

    def __init__(self, tensors: dict[str, Any]) -> None:
        for key in tensors:
            if key.endswith(("_orig", "_g")) or key.startswith("parametrizations."):
                raise Error(
                    f"'{key}' belongs to a pruned or parametrized weight; make that permanent "
                    "first, as with prune.remove or parametrize.remove_parametrizations"
                )
        self.keys = list(tensors)
        self._left = tensors

    def take(self, key: str, shape: tuple[int, ...]) -> Array:
        if key not in self._left:
            raise Error(f"it needs '{key}', but there is only {', '.join(self.keys) or 'nothing'}")
        value = self._left.pop(key)
        if is_torch(value):
            value = value.detach().cpu()
            value = value.float() if value.element_size() < 4 else value  # NumPy lacks bfloat16.
        array = as_array(value)
        if array.shape != shape:
            raise Error(f"it needs '{key}' in the shape {list(shape)}, not {list(array.shape)}")
        return array

    def expect_all_taken(self) -> None:
        if self._left:
            raise Error(f"it has no place for {', '.join(self._left)}")


def _dense(layer: Layer, weights: _Weights) -> dict[str, Array]:
    shapes = {role: var.shape for role, var in layer._parameters.items()}
    if isinstance(layer, Embedding):
        return {"weight": weights.take("weight", shapes["weight"])}
    # A weight has PyTorch's axes in reverse, and for a bias that makes no difference.
    return {role: weights.take(role, shape[::-1]).T for role, shape in shapes.items()}


def _recurrent(layer: Recurrent, weights: _Weights) -> dict[str, Array]:
    _check_form(layer, weights.keys)
    biased = any(key.startswith("bias_") for key in weights.keys)
    width, gates = layer._width, layer._GATES * layer._width
    values: dict[str, Array] = {}
    for depth in range(layer._num_layers):
        for way, reverse in enumerate(layer._reversals):
            names = [torch_name(role, depth, way) for role in TORCH_ROLES]
            if isinstance(layer, LSTM):
                roles = [layer._role(r, depth, reverse) for r in ("input_weight", "weight", "bias")]
                inputs = layer._parameters[roles[0]].shape[0]
            else:
                roles, inputs = names, layer._parameters[names[0]].shape[1]
            arrays = [
                weights.take(names[0], (gates, inputs)),
                weights.take(names[1], (gates, width)),
                *(weights.take(key, (gates,)) if biased else np.zeros(gates) for key in names[2:]),
            ]
            ours = _for_lstm(*arrays) if isinstance(layer, LSTM) else arrays
            values.update(zip(roles, ours, strict=True))
    return values


def _check_form(layer: Recurrent, keys: list[str]) -> None:
    """Names the option that differs, which says more than a tensor's name or shape would."""
    depth = sum(torch_name("weight_hh", k, 0) in keys for k in range(len(keys)))
    if depth == 0:
        return
    if "weight_hr_l0" in keys:
        raise Error("the layer has no projection, but the weights come from one with a proj_size")
    if depth != layer._num_layers:
        raise Error(f"its num_layers is {layer._num_layers}, but that of the weights is {depth}")
    both_ways = len(layer._reversals) > 1
    if both_ways != (torch_name("weight_hh", 0, 1) in keys):
        raise Error(f"only the {'layer is' if both_ways else 'weights are'} bidirectional")


def _for_lstm(input_weight: Array, weight: Array, input_bias: Array, bias: Array) -> list[Array]:
    """The operator `lstm` has its gates in columns, with the candidate first, and one bias."""

    def columns(rows: Array) -> Array:
        admit, keep, candidate, show = np.split(rows, 4)
        return np.concatenate([candidate, admit, keep, show]).T

    total = np.add(input_bias, bias, dtype=np.float64)
    return [columns(input_weight), columns(weight), columns(total[:, None])]
