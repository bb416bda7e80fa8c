"""Whether lodflow or PyTorch runs a recurrent layer faster."""

import torch
from torch import Tensor

from lodflow.torch._rnn_program import GATES, Stack
from lodflow.torch._sequences import Sequences


def is_short(steps: int, x: Tensor) -> bool:
    return steps < 2


def is_faster(stack: Stack, batch: Sequences, x: Tensor, dtype: torch.dtype, tf32: bool) -> bool:
    return True


def gains_from_tf32(stack: Stack, x: Tensor) -> bool:
    """Small float32 products share one launch, which takes less time than the calls of cuBLAS."""
    width = max(stack.input_size, stack.directions * stack.hidden_size * (stack.layers > 1))
    rows: int = x.numel() // stack.input_size
    products = rows * GATES[stack.mode] * stack.hidden_size * max(width, stack.hidden_size)
    return products > 2**27
