"""Layers and cells in 16 bits on a GPU, against PyTorch's own error in the same type."""

import copy

import pytest

torch = pytest.importorskip("torch")

from scan_support import gradients, loop  # noqa: E402
from torch import nn  # noqa: E402

import lodflow.torch as lft  # noqa: E402
from lodflow.torch import _rnn  # noqa: E402

pytestmark = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


def errors(run, net, x, dtype, exact):
    """Of the output and of each gradient, relative to its norm."""
    with torch.autocast("cuda", dtype):
        y = run(net, x)
    found = [y, *gradients(y, [x, list(net.parameters())])]
    return [float((a.detach() - b).norm() / b.norm()) for a, b in zip(found, exact, strict=True)]


def assert_no_worse(ours, theirs, net, x, dtype):
    wide, wide_x = copy.deepcopy(net).double(), x.double()
    y = theirs(wide, wide_x)
    exact = [y.detach(), *gradients(y, [wide_x, list(wide.parameters())])]
    usual = errors(theirs, net, x, dtype, exact)
    found = errors(ours, copy.deepcopy(net), x, dtype, exact)
    assert all(a <= b for a, b in zip(found, usual, strict=True)), (found, usual)


@pytest.mark.parametrize(
    ("kind", "steps", "size", "width"),
    [
        (nn.LSTM, 1000, 64, 256),
        (nn.LSTM, 1000, 8, 768),
        (nn.LSTM, 20, 256, 1024),
        (nn.GRU, 1000, 64, 384),
        (nn.RNN, 200, 128, 512),
    ],
)
def test_a_layer_errs_no_more_than_cudnn(gpu, monkeypatch, dtype, kind, steps, size, width):
    monkeypatch.setattr(_rnn, "is_faster", lambda *_: True)
    torch.manual_seed(0)
    net = kind(width, width).to(gpu, dtype)
    x = torch.randn(steps, size, width, device=gpu, dtype=dtype, requires_grad=True)

    def theirs(net, x):
        with torch.autocast("cuda", enabled=False):
            return net(x)[0]

    assert_no_worse(lambda net, x: theirs(lft.accelerate(net), x), theirs, net, x, dtype)


def test_a_cell_errs_no_more_than_its_loop(gpu, dtype):
    torch.manual_seed(0)
    x = torch.randn(300, 128, 256, device=gpu, requires_grad=True)

    def through(scan):
        def run(cell, x):
            zeros = torch.zeros_like(x[0])
            return scan(lambda s, row: (s := cell(row, s), s[0]), (zeros, zeros), x)[1]

        return run

    assert_no_worse(through(lft.scan), through(loop), nn.LSTMCell(256, 256).to(gpu), x, dtype)
