"""What the benchmarks of lodflow.torch share. docs/performance_pytorch.md has their method."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

BATCHES = 4
TURN_US = 10_000
Step = Callable[[int], Any]  # Runs the batch with this index.


def lengths_of(corpus: str, size: int) -> NDArray[np.int64]:
    """A row for each batch."""
    lengths = np.loadtxt(Path(__file__).parents[1] / f"lengths-{corpus}.txt", np.int64)
    return np.resize(lengths, (BATCHES, size))


def trained(y: Tensor, *sources: Tensor) -> Sequence[Tensor]:
    """The rest of a training step: a mean of squares as the loss, and its gradients."""
    # The gradient of a mean would underflow in float16.
    loss = y.square().mean() if y.dtype is not torch.float16 else y.square().sum() / 1024
    gradients: Sequence[Tensor] = torch.autograd.grad(loss, sources)
    return gradients


def check(found: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float = 0.01) -> None:
    for a, b in zip(found, expected, strict=True):
        error = float((a.double() - b).norm() / b.double().norm())
        if not error < tolerance:
            raise SystemExit(f"the results differ by {error:.1e}")


def microseconds(steps: Mapping[str, Step], device: str, seconds: float) -> dict[str, float]:
    """The time of a batch in the median pass. The steps take turns, and so share any noise."""

    def one_pass(step: Step) -> float:
        start = time.perf_counter()
        for b in range(BATCHES):
            step(b)
            if device == "cuda":
                torch.cuda.synchronize()
        return (time.perf_counter() - start) / BATCHES * 1e6

    # A turn has several passes, since the threads of the step before may still be spinning.
    warm = {name: min(one_pass(step), one_pass(step)) for name, step in steps.items()}
    passes = {name: max(1, int(TURN_US / BATCHES / warm[name])) for name in steps}
    times: dict[str, list[float]] = {name: [] for name in steps}
    deadline, turns = time.perf_counter() + seconds * len(steps), 0
    while turns < 3 or time.perf_counter() < deadline:
        for name, step in steps.items():
            times[name] += [one_pass(step) for _ in range(passes[name])]
        turns += 1
    return {name: statistics.median(values) for name, values in times.items()}


def peak_megabytes(step: Step) -> float:
    """The most GPU memory that a step takes. lodflow's comes from PyTorch's allocator too."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for b in range(BATCHES):
        step(b)
    return float(torch.cuda.max_memory_allocated() - before) / 1e6


class Nothing(torch.autograd.Function):  # type: ignore[misc]
    """What PyTorch itself costs around any layer that is written in Python."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *weights: Tensor) -> Tensor:
        ctx.weights = weights
        return x * 2

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return gradient * 2, *map(torch.empty_like, ctx.weights)


def report(name: str, steps: Mapping[str, Step], device: str, seconds: float) -> None:
    """Prints each step's time, and how many times as long it takes as that of "lodflow"."""
    times = microseconds(steps, device, seconds)
    print(name)
    for label, value in times.items():
        in_torch = device == "cuda" and label != "own trainer"
        memory = f"{peak_megabytes(steps[label]):9,.0f} MB" if in_torch else ""
        print(f"  {label:<28}{value:11,.0f} us{value / times['lodflow']:8.2f}{memory}", flush=True)
    if "own trainer" in times:
        floor = times["own trainer"] + times["empty Function"]
        print(f"  lodflow over the sum of those two: {times['lodflow'] / floor:.2f}", flush=True)
