"""The batches that take turns in a benchmark, and how a peer is timed on them."""

import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence

SLOW_US = 500_000  # a step that takes longer is timed over one pass only
BATCHES = 8
Step = Callable[[int], object]  # runs the batch with this index
Peers = Iterator[tuple[str, Step]]


def batches(corpus: str, size: int, stretch: int = 1) -> list[list[int]]:
    """Consecutive runs of `size` lengths, wrapping around the file."""
    text = Path(__file__).with_name(f"lengths-{corpus}.txt").read_text()
    lengths = [int(word) * stretch for word in text.split()]
    return [[lengths[(b * size + i) % len(lengths)] for i in range(size)] for b in range(BATCHES)]


def dense(size: int, steps: int) -> list[list[int]]:
    return [[steps] * size] * BATCHES


def microseconds_per_batch(step: Step, device: str, seconds: float) -> float:
    """Median wall time over passes through all batches; every step is awaited."""

    def one_pass() -> float:
        start = time.perf_counter()
        for b in range(BATCHES):
            step(b)
            if device == "cuda":
                torch.cuda.synchronize()
        return (time.perf_counter() - start) / BATCHES * 1e6

    if one_pass() > SLOW_US:
        return one_pass()
    one_pass()
    deadline = time.perf_counter() + seconds
    passes = [one_pass() for _ in range(3)]
    while time.perf_counter() < deadline:
        passes.append(one_pass())
    return statistics.median(passes)


def packed(lengths: list[int], width: int, device: str) -> PackedSequence:
    rows = [torch.randn(n, width) for n in lengths]
    return pack_sequence(rows, enforce_sorted=False).to(device)


def with_graphs(name: str, step: Step, device: str) -> Peers:
    """The peer itself and, on a GPU, its best case: a graph captured ahead for every batch."""
    yield name, step
    if device == "cuda":
        graphs = [torch.cuda.CUDAGraph() for _ in range(BATCHES)]
        for b, graph in enumerate(graphs):
            with torch.cuda.graph(graph):
                step(b)
        yield f"{name}, CUDA graph per batch", lambda b: graphs[b].replay()


def compiled_cell(cell: Callable[..., Any]) -> Callable[..., Any]:
    """Compiled for any number of rows, and anew for the first step and for a single row."""
    compiled = torch.compile(cell, fullgraph=True)

    def step(*tensors: torch.Tensor) -> object:
        for tensor in tensors:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled(*tensors)

    return step
