"""Attention's windows and biases, against PyTorch, and lower precision, against float32."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import lodflow as lf
from lodflow import layers, ops

LENGTHS = [200, 1, 0, 64, 65, 17, *[3] * 40]


def rows(lengths, width, seed=0):
    generator = np.random.default_rng(seed)
    return [generator.standard_normal((length, width), np.float32) for length in lengths]


def error(ours, theirs):
    return np.linalg.norm(np.asarray(ours) - theirs) / np.linalg.norm(theirs)


@pytest.mark.parametrize(("causal", "window"), [(False, 0), (False, 5), (False, 70), (True, 9)])
@pytest.mark.parametrize("farthest", [0, 7, 300])
def test_windows_and_biases(causal, window, farthest, place):
    torch = pytest.importorskip("torch")
    with lf.Program() as program:
        q, k = (lf.input(name, [-1, 8], lod_level=1) for name in "qk")
        bias = lf.parameter("bias", [2, 2 * farthest + 1], lf.gaussian(1))
        y = ops.sequence_attention(q, k, k, bias, num_heads=2, causal=causal, window=window)
        loss = lf.output("y", y) ** 2
    model = lf.Model(program, place)
    feeds = {"q": rows([150, 1, 0, 30], 8), "k": rows([150, 4, 2, 170], 8, seed=1)}
    table = torch.tensor(model.scope["bias"].numpy(), requires_grad=True)
    leaves = {n: [torch.tensor(x, requires_grad=True) for x in feeds[n]] for n in feeds}
    results = []
    for queries, keys in zip(*leaves.values(), strict=True):
        apart = torch.arange(len(keys)) - torch.arange(len(keys) - len(queries), len(keys))[:, None]
        hidden = (apart > 0) & causal | (apart.abs() >= (window or 999))
        mask = table[:, apart.clamp(-farthest, farthest) + farthest].masked_fill(hidden, -np.inf)
        a, b = (x.reshape(-1, 2, 4).transpose(0, 1) for x in (queries, keys))
        results.append(((a @ b.mT / 2 + mask).softmax(-1) @ b).transpose(0, 1).reshape(-1, 8))
    torch.cat(results).square().sum().backward()
    assert error(model(feeds)["y"], torch.cat(results).detach().numpy()) < 1e-5
    ours = model.gradients(loss, ["q", "k", "bias"])(feeds)
    for name, parts in leaves.items():
        assert error(ours[f"{name}@GRAD"], torch.cat([x.grad for x in parts]).numpy()) < 1e-5
    np.testing.assert_allclose(ours["bias@GRAD"].numpy(), table.grad, atol=2e-4)


def transformer(width=128, heads=2, window=0, biased=False, norm_first=False, cross=False):
    count = itertools.count()

    def norm(x):
        name = f"norm{next(count)}"
        return ops.layer_norm(x, lf.parameter(name, [width], 1), lf.parameter(name + "b", [width]))

    def attend(x):
        source = memory if cross else x
        q, k, v = (layers.Linear(width)(each) for each in (x, source, source))
        mixed = ops.sequence_attention(q, k, v, bias, num_heads=heads, window=window)
        return layers.dropout(layers.Linear(width)(mixed), 0.1)

    def feed_forward(x):
        return layers.Linear(width)(ops.gelu(layers.Linear(3 * width)(x)))

    with lf.Program() as program:
        x = norm(lf.input("x", [-1, width], lod_level=1))
        memory = norm(lf.input("memory", [-1, width], lod_level=1)) if cross else None
        bias = lf.parameter("bias", [heads, 21], lf.gaussian(1)) if biased else None
        for branch in (attend, feed_forward) * 2:
            x = x + branch(norm(x)) if norm_first else norm(x + branch(x))
        lf.output("y", x)
    feeds = {"x": rows(LENGTHS, width)}
    return program, feeds | ({"memory": rows(LENGTHS[::-1], width, seed=1)} if cross else {})


def twins(program, place, precision, **options):
    exact, rounded = lf.Model(program), lf.Model(program, place, precision=precision, **options)
    for seed, (name, value) in enumerate(exact.scope.items()):
        noise = np.random.default_rng(seed).normal(0, 0.05, value.shape)
        exact.scope[name] = rounded.scope[name] = value.numpy() + noise
    return exact, rounded


@pytest.mark.parametrize(
    ("precision", "most"), [("float16", 3e-3), ("bfloat16", 2e-2), ("int8", 6e-2)]
)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"width": 96, "heads": 3, "biased": True},
        {"window": 20, "norm_first": True},
        {"cross": True, "window": 70, "biased": True},
        {"heads": 8},
    ],
    ids=str,
)
def test_lower_precision_stays_close(options, precision, most, place):
    program, feeds = transformer(**options)
    exact, rounded = twins(program, place, precision)
    wanted = exact(feeds)["y"].numpy()
    rounds = place != "cpu" or precision == "int8"
    assert (1e-5 if rounds else -1) < error(rounded(feeds)["y"], wanted) < most

    # What has been kept of a weight does not outlive it.
    for name in ("linear_1.weight", "linear_2.bias", "linear_0.weight"):
        exact.scope[name] = rounded.scope[name] = -exact.scope[name].numpy() - 0.02
        assert error(rounded(feeds)["y"], exact(feeds)["y"].numpy()) < most
    assert rounded({name: [[]] for name in feeds})["y"].lengths == [[0]]


@pytest.mark.parametrize("options", [{}, {"norm_first": True, "window": 9, "heads": 4}], ids=str)
def test_a_graph_serves_other_batches_threads_and_weights(options, gpu):
    exact, rounded = twins(transformer(**options)[0], gpu, "float16")
    sizes = [[5, 9, 2], [1, 0, 3, 11], [16], [300, 1], [7, 1, 1, 4], [200] * 21, [0] * 5000 + [2]]

    def check(seed):
        feeds = {"x": rows(sizes[seed % len(sizes)], 128, seed)}
        ours = rounded(feeds)["y"].numpy()
        assert error(ours, exact(feeds)["y"].numpy()) < 3e-3
        np.testing.assert_array_equal(rounded(feeds)["y"].numpy(), ours)
        rounded(x=[x * np.nan for x in feeds["x"]])

    for name in ("linear_1.weight", "norm1", "linear_0.bias"):
        for seed in range(len(sizes)):
            check(seed)
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(check, range(21)))
        exact.scope[name] = rounded.scope[name] = 0.1 - exact.scope[name].numpy()


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_evaluation_follows_training(precision, place):
    with lf.Program() as program:
        x = ops.layer_norm(lf.input("x", [-1, 64], lod_level=1))
        loss = (lf.output("y", layers.Linear(64)(x)) - 1) ** 2
    model, feeds = lf.Model(program, place, precision=precision), {"x": rows([9], 64)}
    trainer = lf.Trainer(model, loss, learning_rate=0.05)
    for _ in range(3):
        evaluated = ((model(feeds)["y"].numpy() - 1) ** 2).sum()
        assert trainer.step(feeds) == pytest.approx(evaluated, rel=0.02)


@pytest.mark.parametrize("precision", ["float16", "bfloat16", "int8"])
def test_a_nan_stays_in_its_sequence(precision, place):
    program, feeds = transformer()
    feeds["x"][3][-1, 0] = np.nan
    results = lf.Model(program, place, precision=precision)(feeds)["y"]
    assert [i for i, y in enumerate(results) if np.isnan(y.numpy()).any()] == [3]


def test_int8_serves_recurrent_streamed_and_onnx_models(tmp_path):
    with lf.Program() as program:
        lf.output("y", layers.Linear(64)(layers.LSTM(64)(lf.input("x", [-1, 64], lod_level=1))))
    (exact, rounded), x = twins(program, "cpu", "int8"), rows([30], 64)
    wanted = exact(x=x)["y"].numpy()
    exact.export(tmp_path / "model.onnx")
    imported = lf.load(tmp_path / "model.onnx", precision="int8")
    for ours in (
        rounded(x=x)["y"],
        rounded.streams()(["a"], x=x)["y"],
        imported({"x": np.array(x), "x.lengths": [30]})["y"].numpy()[0],
    ):
        assert 1e-4 < error(ours, wanted) < 0.03
