"""Whether lodflow or PyTorch runs a recurrent layer faster.

The rules come from benchmarks/pytorch/sweep.py on an H200 and on Xeons. Where the two are about
equal, the call goes to PyTorch. A rule looks only at the call, so equal calls give equal bits.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from lodflow.torch._rnn_program import GATES, Stack
from lodflow.torch._sequences import INTERLEAVED, Sequences


class Call(NamedTuple):
    stack: Stack
    steps: int
    running: int  # The sequences in an average step.
    is_dense: bool
    trains: bool
    dtype: torch.dtype


def is_short(steps: int, x: Tensor) -> bool:
    """For a dense batch: whether cuDNN is as fast at any width, so that no more need be asked."""
    return x.is_cuda and steps < 8 and not torch.is_grad_enabled()


def is_faster(stack: Stack, batch: Sequences, x: Tensor, dtype: torch.dtype) -> bool:
    is_dense = batch.is_full
    # PyTorch would first have to pack any other form, and has no fast path for a projection.
    if stack.proj_size or not (is_dense or batch.form == INTERLEAVED):
        return not is_dense or batch.steps >= 8
    running = batch.count if is_dense else batch.leading[0] // max(batch.steps, 1)
    call = Call(stack, batch.steps, running, is_dense, torch.is_grad_enabled(), dtype)
    return _beats_cudnn(call) if x.is_cuda else _beats_the_cpu(call)


def _beats_cudnn(call: Call) -> bool:
    stack, steps, running, is_dense, trains, dtype = call
    width = stack.hidden_size
    if not is_dense:  # cuDNN takes a launch or two for each step of a packed batch.
        return steps >= 16 or running * width <= 2**16 and (trains or dtype.itemsize > 2)
    # Our persistent kernels hold these sizes. Beyond them, both sides call cuBLAS for each step.
    if dtype == torch.float64 or width > 1024 or running > (256 if width > 512 else 1024):
        return False
    # cuDNN has persistent kernels too: for narrow layers, and in 16 bits for one plain layer.
    is_narrow = width <= (128 if GATES[stack.mode] > 1 else 256)
    if dtype.itemsize == 2:
        is_plain = stack.layers * stack.directions == 1 and width % 128 == 0 and running > 1
        return not is_narrow and not is_plain and steps >= 16 and running * width <= 2**16
    if trains and GATES[stack.mode] > 1:
        return True
    return running <= 16 if is_narrow else steps >= 8 and running * width <= 2**17


def _beats_the_cpu(call: Call) -> bool:
    stack, steps, running, is_dense, trains, dtype = call
    width = stack.hidden_size
    if stack.mode == "LSTM" and is_dense and dtype != torch.float64:
        # oneDNN runs these. Its compiled gates are faster, which counts once the rows are many.
        return dtype == torch.float32 and (running <= 32 or width >= 512)
    # PyTorch runs a loop of small operations, but does not have to pack the weights first.
    return steps >= (2 if trains else max(2, width // 32))
