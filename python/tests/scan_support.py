"""What the tests of `lodflow.torch.scan` share: a plain loop to compare with."""

import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map

import lodflow.torch as lft


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def each(function, *trees):
    return tree_map(lambda x, *rest: None if x is None else function(x, *rest), *trees)


def loop(step, state, inputs, static=None, reverse=False):
    """The loop that a user would write for sequences of one length."""
    steps = range(len(tensors(inputs)[0]))
    outputs = {}
    for t in reversed(steps) if reverse else steps:
        rows = each(lambda x, t=t: x[t], inputs)
        state, outputs[t] = step(state, rows, *[static] * (static is not None))
    return state, each(lambda *parts: torch.stack(parts), *[outputs[t] for t in steps])


def gradients(results, sources, **options):
    """Of a loss that weighs every element of the results differently."""
    results = [x for x in tensors(results) if x.requires_grad]
    sources = [x for x in tensors(sources) if x.requires_grad]
    if not results or not sources:
        return []
    loss = sum((x.flatten() * torch.arange(x.numel()).to(x.device).cos()).sum() for x in results)
    found = torch.autograd.grad(loss, sources, allow_unused=True, **options)
    return [torch.zeros_like(x) if dx is None else dx for x, dx in zip(sources, found, strict=True)]


def assert_close(actual, expected, tolerance=None):
    for a, b in zip(tensors(actual), tensors(expected), strict=True):
        limit = tolerance or (1e-9 if b.dtype is torch.float64 else 2e-4)
        torch.testing.assert_close(a, b, rtol=limit, atol=limit, equal_nan=True)


def check(step, state, inputs, weights=(), path="cell", tolerance=None, **options):
    """The scan takes that path, and has the loop's results and gradients."""
    sources = [state, inputs, list(weights), options.get("static")]
    (report,) = lft.explain(step, state, inputs, **options)
    assert path in (None, report.path), str(report)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore" if path == "Python loop" else "error")
        actual = lft.scan(step, state, inputs, **options)
    expected = loop(step, state, inputs, **options)
    assert_close(actual, expected, tolerance)
    assert_close(gradients(actual, sources), gradients(expected, sources), tolerance)


def noise(*shape):
    return torch.randn(shape, requires_grad=True)
