#!/usr/bin/env python3
"""Times the CPU's float32 elementwise operators, norms and softmaxes beside PyTorch's.

It prints a Markdown table, in which a ratio above 1 means that lodflow is faster. Each tensor has
2²⁰ elements. The two sides take turns, and each time is the least of all its calls. "With gradient"
runs forward, fills a gradient of ones, and takes it back to every input but the labels.
"""

import argparse
import ctypes
import functools
import math
import re
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

import lodflow as lf
from lodflow import ops

SQUARE = (1024, 1024)
LINES = {"width 64": (16384, 64), "width 1024": SQUARE, "middle axis": (64, 64, 256)}
TURN_SECONDS = 0.02
Call = Callable[[], Sequence[Tensor | lf.LoDTensor]]


class Case(NamedTuple):
    name: str
    ours: Callable[..., lf.Var]
    theirs: Callable[..., Tensor]
    inputs: Sequence[Tensor]
    sources: int  # How many of the inputs get gradients.


@functools.cache
def noise(*shape: int, seed: int = 0, positive: bool = False) -> Tensor:
    values = 2 * torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return values.abs() + 0.1 if positive else values


def elementwise_cases() -> Iterator[Case]:
    x, y, positive = noise(*SQUARE), noise(*SQUARE, seed=1), noise(*SQUARE, seed=2, positive=True)

    def unary(name: str, theirs: Callable[..., Tensor], of: Tensor = x, **attrs: float) -> Case:
        label = " ".join([name, *(f"{key}={value:.3g}" for key, value in attrs.items())])
        ours = functools.partial(getattr(ops, name), **attrs)
        return Case(label, ours, theirs, [of], 0 if name == "sign" else 1)

    for name in ["relu", "elu", "relu6", "softplus", "softsign", "silu", "logsigmoid", "gelu"]:
        yield unary(name, getattr(F, name))
    yield unary("gelu", lambda x: F.gelu(x, approximate="tanh"), approximate=True)
    yield unary("leaky_relu", lambda x: F.leaky_relu(x, 0.02))
    yield unary("swish", F.silu)
    yield unary("hard_swish", F.hardswish)
    yield unary("hard_sigmoid", F.hardsigmoid, slope=1 / 6)
    yield unary("brelu", lambda x: F.hardtanh(x, 0, 24))
    yield unary("soft_relu", lambda x: F.softplus(x.clamp(-40, 40)))
    yield unary("tanh_shrink", F.tanhshrink)
    yield unary("stanh", lambda x: 1.7159 * torch.tanh(0.67 * x))
    for name in ["sigmoid", "tanh", "erf", "exp", "expm1", "abs", "square", "sign"]:
        yield unary(name, getattr(torch, name))
    for name in ["log", "log1p", "sqrt", "rsqrt", "reciprocal"]:
        yield unary(name, getattr(torch, name), positive)
    for factor in [2, 3, 0.5, -0.5, -1, -2, 1.7]:
        yield unary("pow", functools.partial(torch.pow, exponent=factor), positive, factor=factor)
    yield Case(
        "pow, with a FactorTensor",
        lambda x, factor: ops.pow(x, factor),
        lambda x, factor: torch.pow(x, factor.item()),
        [positive, torch.tensor([1.7])],
        1,
    )
    yield Case(
        "fused gelu(x + y)", lambda x, y: ops.gelu(x + y), lambda x, y: F.gelu(x + y), [x, y], 1
    )
    yield Case(
        "fused gelu(x) * y", lambda x, y: ops.gelu(x) * y, lambda x, y: F.gelu(x) * y, [x, y], 2
    )
    yield unary("divide_by", lambda x: x / 3, divisor=3)
    yield unary("clip", lambda x: x.clamp(-1, 1), min=-1, max=1)
    yield unary("scale", lambda x: x * 3, scale=3)
    for name in ["sin", "cos", "atan", "floor", "ceil"]:
        yield unary(name, getattr(torch, name))
    yield unary("rint", torch.round)
    # PyTorch cannot round halves away from zero, so these values have none.
    yield unary("round", torch.round, torch.where(x.frac().abs() == 0.5, 0, x))

    for name, theirs, operands in [
        ("add", torch.add, [x, y]),
        ("sub", torch.sub, [x, y]),
        ("mul", torch.mul, [x, y]),
        ("div", torch.div, [x, positive]),
        ("max", torch.maximum, [x, y]),
        ("min", torch.minimum, [x, y]),
        ("pow", torch.pow, [positive, y]),
        ("mod", torch.remainder, [x, positive]),
    ]:
        ours = getattr(ops, f"elementwise_{name}")
        yield Case(f"elementwise_{name}", ours, theirs, operands, 0 if name == "mod" else 2)


def cases_along_axis_1(label: str, shape: tuple[int, ...]) -> Iterator[Case]:
    x, count = noise(*shape), shape[1]
    gain, bias = noise(count, seed=1), noise(count, seed=2)
    classes = (noise(shape[0], 1, *shape[2:], positive=True) * 1000).long() % count
    shares = noise(*shape, seed=1).softmax(1)
    running = torch.zeros(count), torch.ones(count)

    def case(
        name: str,
        ours: Callable[..., lf.Var],
        theirs: Callable[..., Tensor],
        *weights: Tensor,
        labels: Sequence[Tensor] = (),
    ) -> Case:
        return Case(f"{name}, {label}", ours, theirs, [x, *weights, *labels], 1 + len(weights))

    yield case("softmax", lambda x: ops.softmax(x, axis=1), lambda x: x.softmax(1))
    yield case("log_softmax", lambda x: ops.log_softmax(x, axis=1), lambda x: x.log_softmax(1))
    yield case(
        "softmax_with_cross_entropy",
        lambda x, c: ops.softmax_with_cross_entropy(x, c, axis=1),
        lambda x, c: F.cross_entropy(x, c.squeeze(1), reduction="none").unsqueeze(1),
        labels=[classes],
    )
    yield case(
        "the same with soft labels",
        lambda x, w: ops.softmax_with_cross_entropy(x, w, axis=1, soft_label=True),
        lambda x, w: F.cross_entropy(x, w, reduction="none").unsqueeze(1),
        labels=[shares],
    )
    yield case("norm", lambda x: ops.norm(x, axis=1), F.normalize)
    for p in [1, 2, 3]:
        yield case(
            f"p_norm {p}",
            functools.partial(ops.p_norm, porder=p, axis=1),
            functools.partial(torch.linalg.vector_norm, ord=p, dim=1),
        )
    if len(shape) == 2:
        yield case(
            "layer_norm", ops.layer_norm, lambda x, *w: F.layer_norm(x, [count], *w), gain, bias
        )

    def batch_norm(x: lf.Var, gain: lf.Var, bias: lf.Var, frozen: bool) -> lf.Var:
        statistics = lf.parameter("mean", [count], 0.0), lf.parameter("variance", [count], 1.0)
        return ops.batch_norm(x, gain, bias, *statistics, use_global_stats=frozen)

    yield case(
        "batch_norm, frozen",
        functools.partial(batch_norm, frozen=True),
        lambda x, *w: F.batch_norm(x, *running, *w),
        gain,
        bias,
    )
    yield case(
        "batch_norm",
        functools.partial(batch_norm, frozen=False),
        lambda x, *w: F.batch_norm(x, None, None, *w, training=True),
        gain,
        bias,
    )


def our_call(case: Case, threads: int, gradient: bool, cotangent: Tensor | None = None) -> Call:
    tensors = [*case.inputs] if cotangent is None else [*case.inputs, cotangent]
    feeds = {f"x{i}": lf.LoDTensor([], tensor.numpy()) for i, tensor in enumerate(tensors)}
    with lf.Program() as program:
        inputs = [lf.input(name, feed.shape, feed.dtype) for name, feed in feeds.items()]
        y = case.ours(*inputs[: len(case.inputs)])
        y = y if cotangent is None else y * inputs[-1]
    model = lf.Model(program, threads=threads)
    sources = inputs[: case.sources]
    function = model.gradients(y, sources) if gradient else model.function(y, training=True)
    return lambda: list(function(feeds).values())


def their_call(case: Case, gradient: bool, cotangent: Tensor | None = None) -> Call:
    if not gradient:
        return lambda: [case.theirs(*case.inputs)]
    inputs = [tensor.detach() for tensor in case.inputs]
    sources = [tensor.requires_grad_() for tensor in inputs[: case.sources]]

    def call() -> Sequence[Tensor]:
        y = case.theirs(*inputs)
        y = y if cotangent is None else y * cotangent
        return [y.detach(), *torch.autograd.grad(y, sources, torch.ones_like(y))]

    return call


def check(case: Case, threads: int) -> None:
    """The gradient is taken of a weighted sum, since that of a softmax's plain sum is zero."""
    cotangent = noise(*case.theirs(*case.inputs).shape, seed=3)
    for gradient, weights in [(False, None), (True, cotangent)][: 2 if case.sources else 1]:
        ours, theirs = (
            our_call(case, threads, gradient, weights),
            their_call(case, gradient, weights),
        )
        for found, expected in zip(ours(), theirs(), strict=True):
            error = np.linalg.norm(found.numpy() - expected.numpy())
            if not error <= 1e-4 * np.linalg.norm(expected.numpy()):
                raise SystemExit(f"{case.name}: the results differ by {error:.1e}")


def microseconds(calls: Sequence[Call], seconds: float) -> list[float]:
    """A turn has to outlast the spinning of the other side's threads."""
    least = [math.inf] * len(calls)
    deadline, turns = time.perf_counter() + seconds, 0
    while turns < 2 or time.perf_counter() < deadline:
        for i, call in enumerate(calls):
            end = time.perf_counter() + TURN_SECONDS
            while (start := time.perf_counter()) < end:
                call()
                least[i] = min(least[i], (time.perf_counter() - start) * 1e6)
        turns += 1
    return least


def keep_freed_memory() -> None:
    """Otherwise glibc may unmap PyTorch's results, and page faults would count against it."""
    trim_threshold, mmap_threshold = -1, -3
    ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)
    ctypes.CDLL(None).mallopt(mmap_threshold, 1 << 25)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="times only the rows that match")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=0.08, help="for each ratio")
    args = parser.parse_args()
    keep_freed_memory()
    torch.set_num_threads(args.threads)
    cases = list(elementwise_cases())
    for label, shape in LINES.items():
        cases += cases_along_axis_1(label, shape)

    simd = torch.backends.cpu.get_cpu_capability()
    print(f"PyTorch {torch.__version__} with {simd}, threads: {args.threads}. Times are in µs.\n")
    print("| Operator | Forward | PyTorch | Ratio | With gradient | PyTorch | Ratio |")
    print("|---|" + "---:|" * 6)
    for case in (case for case in cases if re.search(args.pattern, case.name)):
        check(case, args.threads)
        cells = [""] * 6
        for gradient in [False, True][: 2 if case.sources else 1]:
            calls = our_call(case, args.threads, gradient), their_call(case, gradient)
            ours, theirs = microseconds(calls, args.seconds)
            first = 3 * gradient
            cells[first : first + 3] = f"{ours:,.0f}", f"{theirs:,.0f}", f"{theirs / ours:.2f}"
        print(f"| {' | '.join([case.name, *cells])} |", flush=True)


if __name__ == "__main__":
    main()
