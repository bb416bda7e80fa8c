from . import control_flow, dense, dynamic_rnn, models, recurrent, sequence, structured, training

__all__ = [
    "control_flow",
    "dense",
    "dynamic_rnn",
    "models",
    "recurrent",
    "sequence",
    "structured",
    "training",
]
