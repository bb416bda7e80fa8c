"""Whether lodflow or PyTorch runs a recurrent layer faster."""

import torch
from torch import Tensor

from lodflow.torch._rnn_program import Stack
from lodflow.torch._sequences import Sequences


def is_short(steps: int, x: Tensor) -> bool:
    return steps < 2


def is_faster(stack: Stack, batch: Sequences, x: Tensor, dtype: torch.dtype, tf32: bool) -> bool:
    return True
