"""lodflow inside a PyTorch model. Only this package needs PyTorch."""

from lodflow.torch._accelerate import accelerate, restore
from lodflow.torch._layer import Layer
from lodflow.torch._rnn import GRU, LSTM, RNN
from lodflow.torch._scan import explain, scan

__all__ = ["GRU", "LSTM", "RNN", "Layer", "accelerate", "explain", "restore", "scan"]

# Pickles and tracebacks name a class by its module, and only this one is public.
for _public in (GRU, LSTM, RNN, Layer):
    _public.__module__ = __name__
