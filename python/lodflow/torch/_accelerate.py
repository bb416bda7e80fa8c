"""Makes the recurrent layers of a PyTorch model lodflow's."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from torch import nn
from torch.nn.utils import parametrize

from lodflow.torch._rnn import GRU, LSTM, RNN

Module = TypeVar("Module", bound=nn.Module)

_REPLACEMENTS = {nn.LSTM: LSTM, nn.GRU: GRU, nn.RNN: RNN}


def accelerate(model: Module) -> Module:
    """Turns each nn.LSTM, nn.GRU and nn.RNN in `model` into lodflow's, and returns the model.

    Only the layers' classes change, so their parameters and hooks stay, and so does an optimizer.
    """
    return _with_classes(model, _accelerated)


def restore(model: Module) -> Module:
    """Undoes `accelerate`, for a tool that knows PyTorch's layers by their exact class."""
    return _with_classes(model, lambda kind: vars(kind).get("_original", kind))


def _with_classes(model: Module, replacement: Callable[[type], type]) -> Module:
    if not issubclass(type(model), nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not a {type(model).__name__}")
    for module in model.modules():
        kind: type = type(module)
        if not issubclass(kind, tuple(_REPLACEMENTS)):
            continue
        if parametrize.is_parametrized(module):
            # Such a module has a class of its own, and gets that one's base back in the end.
            kind.__bases__ = (replacement(kind.__bases__[0]),)
        else:
            module.__class__ = replacement(kind)
    return model


@cache
def _accelerated(kind: type) -> type:
    """In a user's subclass, lodflow's layer goes just above PyTorch's, where `super()` finds it."""
    if kind in _REPLACEMENTS or issubclass(kind, LSTM | GRU | RNN):
        return _REPLACEMENTS.get(kind, kind)
    ours = next(ours for theirs, ours in _REPLACEMENTS.items() if issubclass(kind, theirs))

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _unpickled, (kind,), self.__getstate__()

    return type(kind.__name__, (kind, ours), {"_original": kind, "__reduce_ex__": reduce})


def _unpickled(kind: type) -> Any:
    """Pickles name this function."""
    return object.__new__(_accelerated(kind))
