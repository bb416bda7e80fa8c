"""lodflow inside a PyTorch model. Only this package needs PyTorch."""

from lodflow.torch._layer import Layer

__all__ = ["Layer"]

# Pickles and tracebacks name a class by its module, and only this one is public.
for _public in (Layer,):
    _public.__module__ = __name__
