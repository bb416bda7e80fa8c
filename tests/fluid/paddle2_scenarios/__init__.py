from . import models, recurrent, scalars, tensors

__all__ = ["models", "recurrent", "scalars", "tensors"]
