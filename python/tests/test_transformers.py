"""Attention against PyTorch, and transformers at a lower precision against float32."""

import itertools
import threading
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


def test_attention_drops_weights(place):
    """With one-hot values, the result is the matrix of weights."""
    with lf.Program() as program:
        q, v = lf.input("q", [-1, 8], lod_level=1), lf.input("v", [-1, 300], lod_level=1)
        y = ops.sequence_attention(q, q, v, num_heads=2, dropout_prob=0.25)
        # The gradient of this shows y as it is in training.
        probe = lf.parameter("probe", [150, 300], 0)
        loss = lf.output("y", y) * (y + probe)
    feeds = {"q": rows([150], 8), "v": [np.tile(np.eye(150, dtype=np.float32), 2)]}
    model = lf.Model(program, place)
    whole = model(feeds)["y"].numpy()
    np.testing.assert_allclose(whole.sum(1), 2, rtol=1e-5)
    step = model.gradients(loss, ["q", "v", "probe"])
    ours = step(feeds)
    kept = ours["probe@GRAD"].numpy() != 0
    np.testing.assert_allclose(ours["probe@GRAD"].numpy(), whole * kept / 0.75, rtol=1e-5)
    assert kept.mean() == pytest.approx(0.75, abs=0.01)
    others = [np.roll(kept, 1, 0), np.roll(kept, 1, 1), np.roll(kept, 150, 1)]
    for other in [*others, step(feeds)["probe@GRAD"].numpy() != 0]:
        assert (kept & other).mean() == pytest.approx(0.75**2, abs=0.015)

    torch = pytest.importorskip("torch")
    leaves = {name: torch.tensor(feeds[name][0], requires_grad=True) for name in feeds}
    a, b = (x.reshape(150, 2, -1).transpose(0, 1) for x in leaves.values())
    mask = torch.tensor(kept).reshape(150, 2, 150).transpose(0, 1) / 0.75
    (((a @ a.mT / 2).softmax(-1) * mask) @ b).square().sum().backward()
    for name, leaf in leaves.items():
        assert error(ours[f"{name}@GRAD"], leaf.grad.numpy()) < 1e-5


def transformer(
    width=128, heads=2, window=0, biased=False, norm_first=False, cross=False, modern=False
):
    count = itertools.count()

    def norm(x):
        name = f"norm{next(count)}"
        return ops.layer_norm(x, lf.parameter(name, [width], 1), lf.parameter(name + "b", [width]))

    def attend(x):
        if modern:
            q, k, v = layers.Linear(3 * width)(x).split(3)
            q, k = (ops.rotary_embedding(each, cos, sin) for each in (q, k))
        else:
            source = memory if cross else x
            q, k, v = (layers.Linear(width)(each) for each in (x, source, source))
        rate = 0.2 if window else 0
        mixed = ops.sequence_attention(
            q, k, v, bias, num_heads=heads, window=window, dropout_prob=rate
        )
        return layers.dropout(layers.Linear(width)(mixed), 0.1)

    def feed_forward(x):
        if modern:
            a, b = layers.Linear(2 * 72)(x).split(2)
            down = lf.parameter(f"down{next(count)}", [width, 72], lf.gaussian(0.1))
            return ops.matmul_v2(ops.gelu(a) * b, down, trans_y=True)
        activation = ops.relu if biased else ops.gelu
        return layers.Linear(width)(activation(layers.Linear(3 * width)(x)))

    with lf.Program() as program:
        x = norm(lf.input("x", [-1, width], lod_level=1))
        memory = norm(lf.input("memory", [-1, width], lod_level=1)) if cross else None
        bias = lf.parameter("bias", [heads, 21], lf.gaussian(1)) if biased else None
        speeds = np.geomspace(1, 0.01, width // heads // 2, dtype=np.float32)[None]
        angles = ops.sequence_positions(x).astype("float32") * speeds
        cos, sin = ops.cos(angles), ops.sin(angles)
        for branch in (attend, feed_forward) * 2:
            x = x + branch(norm(x)) if norm_first else norm(x + branch(x))
        lf.output("y", x)
        lf.output("loss", ops.sin(x).sum())
    feeds = {"x": rows(LENGTHS, width)}
    return program, feeds | ({"memory": rows(LENGTHS[::-1], width, seed=1)} if cross else {})


TRANSFORMERS = [
    {},
    {"width": 96, "heads": 3, "biased": True},
    {"window": 20, "norm_first": True},
    {"cross": True, "window": 70, "biased": True},
    {"heads": 8},
    {"modern": True, "norm_first": True, "window": 9, "heads": 4},
    {"modern": True, "width": 1024, "heads": 16},
]


def twins(program, place, precision, **options):
    exact, rounded = lf.Model(program), lf.Model(program, place, precision=precision, **options)
    for seed, (name, value) in enumerate(exact.scope.items()):
        noise = np.random.default_rng(seed).normal(
            0, 0.5 / max(value.shape[0], 100) ** 0.5, value.shape
        )
        exact.scope[name] = rounded.scope[name] = value.numpy() + noise
    return exact, rounded


@pytest.mark.parametrize(
    ("precision", "most"), [("float16", 3e-3), ("bfloat16", 2e-2), ("int8", 6e-2)]
)
@pytest.mark.parametrize("options", TRANSFORMERS, ids=str)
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


@pytest.mark.parametrize(("precision", "most"), [("float16", 2e-2), ("bfloat16", 6e-2)])
@pytest.mark.parametrize("options", TRANSFORMERS, ids=str)
def test_gradients_in_16_bits_stay_close(options, precision, most, gpu):
    """Equal seeds draw equal masks, on any device and at any precision."""
    program, feeds = transformer(**options)
    models = twins(program, gpu, precision)
    wanted = [*models[0].scope, *feeds]
    exact, rounded = (model.gradients("loss", wanted) for model in models)
    first = {name: own[:1] for name, own in feeds.items()}
    for batch in (feeds, first, {name: [x[:13] for x in own] for name, own in feeds.items()}):
        theirs, ours = exact(batch), rounded(batch)
        # The gradient of the keys' bias is 0, so each has the largest as part of its measure.
        norms = {name: np.linalg.norm(theirs[f"{name}@GRAD"].numpy()) for name in wanted}
        for name, norm in norms.items():
            apart = ours[f"{name}@GRAD"].numpy() - theirs[f"{name}@GRAD"].numpy()
            assert np.linalg.norm(apart) < most * (norm + 0.01 * max(norms.values())), name
    nothing = rounded({name: [[]] for name in feeds})
    assert not any(nothing[f"{name}@GRAD"].numpy().any() for name in wanted)


def test_training_in_bfloat16_gives_equal_bits(gpu):
    program, feeds = transformer(window=70, biased=True)
    models = [lf.Model(program, gpu, precision="bfloat16") for _ in range(2)]
    for model in models:
        trainer = lf.Trainer(model, "loss", "adamw", 1e-3, clip_norm=1)
        losses = [trainer.step(feeds) for _ in range(8)]
        assert losses[-1] < losses[0] - 1000
    for name, value in models[0].scope.items():
        np.testing.assert_array_equal(models[1].scope[name].numpy(), value.numpy())


def test_accumulation_in_bfloat16_takes_the_step_of_one_batch(place):
    with lf.Program() as program:
        x = ops.layer_norm(lf.input("x", [-1, 64], lod_level=1))
        loss = ops.sin(ops.layer_norm(x + layers.Attention(64, heads=2)(x))).mean()
    x, steps = rows([9, 70, 3, 20], 64), []
    for batches in ([x], [x[:1], x[1:3], x[3:]]):
        model = lf.Model(program, place, precision="bfloat16")
        before = np.concatenate([value.numpy().ravel() for value in model.scope.values()])
        lf.Trainer(model, loss, "sgd", 1, clip_norm=0.01).step([{"x": own} for own in batches])
        steps.append(np.concatenate([v.numpy().ravel() for v in model.scope.values()]) - before)
    assert np.linalg.norm(steps[0]) == pytest.approx(0.01, rel=0.01)
    assert error(*steps) < 2e-2


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_a_gradient_stops_and_shows_inside_a_block(precision, place):
    with lf.Program() as program:
        x = ops.layer_norm(lf.input("x", [-1, 64], lod_level=1), lf.parameter("gain", [64], 1))
        branch = layers.Linear(64, name="first")(x)
        total = x + branch
        stopped = lf.stop_gradient(ops.layer_norm(total, lf.parameter("stopped", [64], 1)))
        loss = ops.sin(layers.Linear(64)(ops.layer_norm(total)) + layers.Linear(64)(stopped)).sum()
    wanted = [x.name, branch.name, total.name, "stopped"]
    exact, rounded = (
        model.gradients(loss, wanted)(x=rows([9, 70], 64))
        for model in twins(program, place, precision)
    )
    for name in wanted[:3]:
        assert error(rounded[f"{name}@GRAD"], exact[f"{name}@GRAD"].numpy()) < 2e-2
    assert not rounded["stopped@GRAD"].numpy().any()


@pytest.mark.parametrize("count", [1, 70, 500, 1400, 3000])
def test_a_graph_has_a_kernel_for_each_size(count, gpu):
    exact, rounded = twins(transformer(width=352, heads=11)[0], gpu, "float16")
    x = rows([count // 2, count - count // 2], 352)
    for _ in range(2):
        assert error(rounded(x=x)["y"], exact(x=x)["y"].numpy()) < 3e-3


def test_graphs_let_other_threads_wait_for_the_device(gpu):
    torch = pytest.importorskip("torch")
    model, done = lf.Model(transformer()[0], gpu, precision="bfloat16"), threading.Event()

    def wait():
        while not done.is_set():
            torch.cuda.synchronize()

    with ThreadPoolExecutor(1) as pool:
        waiter = pool.submit(wait)
        try:
            for length in range(1, 700, 16):
                x = rows([length], 128)
                np.testing.assert_array_equal(model(x=x)["y"].numpy(), model(x=x)["y"].numpy())
        finally:
            done.set()
        waiter.result()


@pytest.mark.parametrize(
    "options", [TRANSFORMERS[k] for k in (0, 2, 5)] + [{"biased": True}], ids=str
)
def test_a_graph_serves_other_batches_threads_and_weights(options, gpu):
    exact, rounded = twins(transformer(**options)[0], gpu, "float16")
    sizes = [
        [5, 9, 2],
        [1, 0, 3, 11],
        [16],
        [300, 1],
        [7, 1, 1, 4],
        [99] * 30,
        [200] * 21,
        [0] * 5000 + [2],
    ]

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
