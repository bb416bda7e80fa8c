"""Whether lodflow or PyTorch runs a recurrent layer faster.

The rules come from benchmarks/pytorch/sweep.py on an H200 and on Xeons. Where the two are about
equal, the call goes to PyTorch. A rule looks only at the call, so equal calls give equal bits.
"""

from functools import cache

import torch
from torch import Tensor, nn


def is_faster(layer: nn.RNNBase, x: Tensor, steps: int, running: int, is_dense: bool) -> bool:
    """For a dense or packed batch `x`, in which an average step has `running` sequences."""
    kind = "cuda" if x.is_cuda else "cpu"
    dtype = x.dtype
    if dtype != torch.float64 and torch.is_autocast_enabled(kind):
        # For cuDNN's layers, autocast may take float16 whatever its own type is.
        dtype = torch.float16 if x.is_cuda else torch.get_autocast_dtype(kind)
    rule = _beats_cudnn if x.is_cuda else _beats_the_cpu
    return rule(layer, steps, running, is_dense, torch.is_grad_enabled(), dtype)


def _beats_cudnn(
    layer: nn.RNNBase, steps: int, running: int, is_dense: bool, trains: bool, dtype: torch.dtype
) -> bool:
    width: int = layer.hidden_size
    units, is_gated = running * width, layer.mode in ("LSTM", "GRU")
    if not is_dense:  # cuDNN takes a launch or two for each step of a packed batch.
        return steps >= 16 or (units <= 2**16 and (trains or dtype.itemsize > 2))
    if steps < 8 and not (trains and is_gated and not layer.proj_size):
        return False
    # Our persistent kernels hold these sizes. Beyond them, both sides call cuBLAS for each step.
    if dtype == torch.float64 or width > 1024 or running > (256 if width > 512 else 1024):
        return False
    # cuDNN has persistent kernels too: for narrow layers, and in float16 for one plain layer.
    is_narrow = width <= (128 if is_gated else 256) and not layer.proj_size
    if dtype.itemsize == 2:
        if steps < 16 or (layer.proj_size and units > 2**16):
            return False
        is_single = layer.num_layers == 1 and not layer.bidirectional and not layer.proj_size
        fits = width % 128 == 0 and running % 8 == 0 and running <= 128
        is_plain = is_single and fits and layer.mode != "GRU"
        has_rival = is_narrow or (is_plain and (steps < 256 or width > 512))
        return dtype == torch.bfloat16 or not has_rival
    if trains and is_gated:
        return True
    return running <= 16 if is_narrow else units <= 2**17


def _beats_the_cpu(
    layer: nn.RNNBase, steps: int, running: int, is_dense: bool, trains: bool, dtype: torch.dtype
) -> bool:
    width: int = layer.hidden_size
    if dtype == torch.float64:  # Our gates are not vectorized in this type.
        return steps >= 4 and running * width <= 512
    if layer.mode != "LSTM" or layer.proj_size or not is_dense:
        # PyTorch runs a loop of small operations, but does not have to pack the weights first.
        fewest = 2 if layer.mode == "GRU" else 4
        return steps >= (fewest if trains else max(fewest, width // 32))
    # oneDNN runs these. It compiles the gates, which counts in a narrow layer with many rows.
    if dtype.itemsize == 2:
        return not _multiplies(dtype)
    if trains:
        return running <= 32 or width >= 256 or (width >= 64 and steps * running >= 2**13)
    return running <= 16 or width >= 1024 or (running <= 128 and (steps < 8 or width <= 64))


@cache
def _multiplies(dtype: torch.dtype) -> bool:
    """Whether the processor has instructions for products of this 16-bit type."""
    names = ["amx_bf16", "avx512_bf16", "bf16"] if dtype == torch.bfloat16 else ["amx_fp16"]
    return any(map(torch.cpu.get_capabilities().get, names))
