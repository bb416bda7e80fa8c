"""The optimizers' settings, against PyTorch's, and gradient accumulation, against one batch."""

import copy

import numpy as np
import pytest

import lodflow as lf
from lodflow import layers, ops


def tagger(place="cpu", loss_of=layers.cross_entropy, recurrent=False):
    with lf.Program() as program:
        x = layers.Embedding(7, 4, "body.words")(lf.input("ids", dtype="int64", lod_level=1))
        if recurrent:
            cell = layers.GRU(4)
            x = lf.scan(lambda h, row: cell.step(h, row), 4, layers.LSTM(4)(x))[1]
        hidden = ops.tanh(layers.Linear(4, name="body.dense")(x))
        scores = layers.Linear(3, name="bodyguard")(hidden)
        loss = loss_of(scores, lf.input("labels", dtype="int64", lod_level=1))
    return lf.Model(program, place), loss, scores


BATCHES = [
    {"ids": [[1, 2, 3, 4, 5], [6]], "labels": [[0, -100, 2, 1, 1], [2]]},
    {"ids": [[3, 3]], "labels": [[-100, -100]]},
    {"ids": [[], [0, 2]], "labels": [[], [1, 0]]},
]
WHOLE = {name: [x for batch in BATCHES for x in batch[name]] for name in BATCHES[0]}


def assert_same_parameters(model, other):
    for name, value in model.scope.items():
        np.testing.assert_allclose(value.numpy(), np.asarray(other[name]), atol=3e-6, err_msg=name)


@pytest.mark.parametrize(
    ("kind", "their_kind", "ours", "theirs"),
    [
        ("adamw", "AdamW", {}, {}),
        (
            "adamw",
            "AdamW",
            {"betas": (0.5, 0.9), "epsilon": 0.01},
            {"betas": (0.5, 0.9), "eps": 0.01},
        ),
        ("adam", "Adam", {"weight_decay": 0.1}, {"weight_decay": 0.1}),
        ("momentum", "SGD", {"weight_decay": 0.1}, {"weight_decay": 0.1, "momentum": 0.9}),
        ("sgd", "SGD", {"weight_decay": 0.1}, {"weight_decay": 0.1}),
    ],
)
def test_steps_are_pytorchs(kind, their_kind, ours, theirs, place):
    torch = pytest.importorskip("torch")
    model, loss, scores = tagger(place)
    p = {name: torch.tensor(x.numpy(), requires_grad=True) for name, x in model.scope.items()}
    settings = [
        {"params": [x]}
        | ({"lr": 0.01} if name.startswith("body.") else {})
        | ({"weight_decay": 0} if name.endswith("bias") else {})
        for name, x in p.items()
    ]
    optimizer = getattr(torch.optim, their_kind)(settings, lr=0.1, **theirs)
    groups = [
        lf.ParameterGroup("*.bias", weight_decay=0),
        lf.ParameterGroup("body", learning_rate_factor=0.1),
    ]
    trainer = lf.Trainer(
        model,
        loss,
        kind,
        0.1,
        clip_norm=0.3,
        groups=groups,
        fetches=scores,
        gradient_norm=True,
        **ours,
    )
    ids, labels = (torch.tensor([x for row in WHOLE[name] for x in row]) for name in WHOLE)
    for _ in range(4):
        hidden = (
            p["body.words.weight"][ids] @ p["body.dense.weight"] + p["body.dense.bias"]
        ).tanh()
        logits = hidden @ p["bodyguard.weight"] + p["bodyguard.bias"]
        wanted = torch.nn.functional.cross_entropy(logits, labels)
        optimizer.zero_grad()
        wanted.backward()
        norm = torch.nn.utils.clip_grad_norm_(p.values(), 0.3)
        optimizer.step()
        assert trainer.step(WHOLE) == pytest.approx(wanted.item(), abs=1e-5)
        assert trainer.gradient_norm == pytest.approx(norm.item(), abs=1e-5)
        np.testing.assert_allclose(trainer.results[scores.name].numpy(), logits.detach(), atol=1e-5)
    assert_same_parameters(model, {name: x.detach() for name, x in p.items()})


def test_a_prefix_ends_at_a_dot():
    model, loss, _ = tagger()
    before = copy.copy(model.scope)
    lf.Trainer(model, loss, frozen="body").step(WHOLE)
    changed = [
        n for n, x in model.scope.items() if not np.array_equal(x.numpy(), before[n].numpy())
    ]
    assert sorted(changed) == ["bodyguard.bias", "bodyguard.weight"]


def row_losses(scores, labels):
    return ops.softmax_with_cross_entropy(scores, labels)


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize(
    "loss_of",
    [
        layers.cross_entropy,
        row_losses,
        lambda *x: row_losses(*x).sum() / 3,
        lambda *x: ops.mean(ops.sequence_pool(row_losses(*x), pooltype="SUM")),
        lambda *x: ops.sqrt(row_losses(*x).mean()) + (lf.parameter("penalized", [2], 1) ** 2).sum(),
        lambda *x: layers.cross_entropy(*x) + ops.sequence_pool(x[0] ** 2, pooltype="SUM").mean(),
        lambda *x: ops.sqrt(row_losses(*x).mean() * (x[0] ** 2).sum()),
        lambda *x: row_losses(*x).sum() / lf.stop_gradient(ops.exp(x[0]).sum()),
    ],
)
def test_several_batches_give_the_step_of_one(loss_of, recurrent, place):
    model, loss, _ = tagger(place, loss_of, recurrent)
    whole = lf.Trainer(model, loss, "momentum", 0.1, clip_norm=2, gradient_norm=True)
    parts = copy.deepcopy(whole)
    for order in (BATCHES, BATCHES[1:] + BATCHES[:1]):
        assert parts.step(order) == pytest.approx(whole.step(WHOLE), rel=1e-5)
        assert parts.gradient_norm == pytest.approx(whole.gradient_norm, rel=1e-5)
    parts.epoch(BATCHES * 2, accumulate=3)
    whole.epoch([WHOLE] * 2)
    assert parts.steps == 4
    assert_same_parameters(parts._model, model.scope)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("optimizer", ["lazy_adam", "adagrad"])
def test_several_batches_give_the_sparse_step_of_one(optimizer, tied, place):
    with lf.Program() as program:
        table = lf.parameter("table", [7, 3], lf.gaussian(1))
        ids, labels = (lf.input(name, dtype="int64", lod_level=1) for name in WHOLE)
        words = ops.lookup_table(table, ids)
        loss = layers.cross_entropy(words @ table.T if tied else words, labels)
    model = lf.Model(program, place)
    whole = lf.Trainer(model, loss, optimizer, 0.1, clip_norm=0.5)
    parts = copy.deepcopy(whole)
    for batches in (BATCHES, BATCHES[1:], BATCHES[:2]):
        joined = {name: [x for batch in batches for x in batch[name]] for name in WHOLE}
        assert parts.step(batches) == pytest.approx(whole.step(joined), rel=1e-5)
    assert_same_parameters(parts._model, model.scope)


def test_a_bad_batch_leaves_nothing_of_the_others(place):
    model, loss, _ = tagger(place)
    trainer = lf.Trainer(model, loss)
    other = copy.deepcopy(trainer)
    with pytest.raises(lf.Error, match="99"):
        trainer.step([BATCHES[0], {"ids": [[99]], "labels": [[0]]}])
    assert trainer.steps == 0
    assert trainer.step(BATCHES) == other.step(BATCHES)
    assert trainer.step(BATCHES[1]) == 0


def test_a_checkpoint_before_the_first_step_keeps_the_betas(tmp_path):
    model, loss, _ = tagger()
    trainer = lf.Trainer(model, loss, "adamw", 0.1, betas=(0.3, 0.6))
    trainer.save_checkpoint(tmp_path / "start")
    first = [trainer.step(WHOLE) for _ in range(3)]
    trainer.load_checkpoint(tmp_path / "start")
    assert [trainer.step(WHOLE) for _ in range(3)] == first


def final_state(layer, use):
    return lambda x: use(layer(x, return_state=True)[1])


def decoded(layer):
    return lambda x: layer(ops.sequence_reverse(x), layer(x, return_state=True)[1])


@pytest.mark.parametrize(
    "network",
    [
        lambda: final_state(layers.LSTM(4, num_layers=2), lambda state: state[0][-1]),
        lambda: final_state(layers.RNN(4, bidirectional=True), lambda h: h.max(axis=0)),
        lambda: final_state(
            layers.GRU(4, bidirectional=True), lambda h: h.transpose(1, 0, 2).reshape(-1, 8)
        ),
        lambda: decoded(layers.LSTM(3, num_layers=2)),
        lambda: decoded(layers.GRU(3, reset_after=True)),
        lambda: lambda x: ops.softmax(ops.stack([x, x**2]), axis=0)[0],
        lambda: lambda x: x.reshape(-1, 2, 3)[:, 0] * x.reshape(-1, 2, 3)[:, 1],
        lambda: lambda x: ops.p_norm(ops.pad(x, paddings=[0, 0, 1, 1], pad_value=1)),
    ],
)
def test_examples_on_another_axis_are_accumulated(network, place):
    model, loss, _ = tagger(place, lambda scores, _: (network()(scores) ** 2).mean())
    whole = lf.Trainer(model, loss, "sgd", 1)
    parts = copy.deepcopy(whole)
    assert parts.step(BATCHES) == pytest.approx(whole.step(WHOLE), rel=1e-5)
    assert_same_parameters(parts._model, model.scope)


@pytest.mark.parametrize(
    "mix",
    [
        lambda h: ops.softmax(h, axis=1),
        lambda h: h[:, 1:],
        lambda h: h.reshape(-1, 2, 3).prod(axis=1),
        lambda h: h - h.mean(axis=1, keepdims=True),
        lambda h: h @ h.transpose(0, 2, 1),
        lambda h: ops.cumsum(h, axis=1),
    ],
)
def test_examples_on_another_axis_may_not_mix(mix):
    model, loss, _ = tagger(loss_of=lambda x, _: (mix(ops.stack([x, x**2])) ** 2).mean())
    with pytest.raises(lf.Error, match="test_optimizers.py:.* may depend on the other examples"):
        lf.Trainer(model, loss).step(BATCHES)


def test_assume_separable_lets_each_batch_see_only_its_own_examples(place):
    model, loss, _ = tagger(place, lambda x, _: ((x @ x.T) ** 2).sum())
    each = sum(model.function(loss)(batch)[loss.name].numpy().item() for batch in BATCHES)
    assert lf.Trainer(model, loss, assume_separable=True).step(BATCHES) == pytest.approx(each)


def test_missing_labels_are_named():
    model, loss, _ = tagger()
    with pytest.raises(lf.Error, match="the run needs 'labels'"):
        lf.Trainer(model, loss).step([{"ids": batch["ids"]} for batch in BATCHES])


@pytest.mark.parametrize("dtype", ["int64", "int32", "uint8"])
@pytest.mark.parametrize("shape", [(6,), (6, 1), (2, 3), (2, 3, 1)])
def test_cross_entropy_takes_labels_with_or_without_a_last_axis(shape, dtype):
    probabilities = np.arange(1, 25).reshape(6, 4) / np.arange(1, 25).reshape(6, 4).sum(1)[:, None]
    classes = np.array([0, 3, 9, 1, 2, 9])
    scores = np.log(probabilities).reshape(*(n for n in shape if n > 1), 4)
    with lf.Program() as program:
        x, labels = lf.input("x", scores.shape), lf.input("labels", shape, dtype)
        lf.output("loss", layers.cross_entropy(x, labels, ignore_index=9))
    loss = lf.Model(program)(x=scores, labels=classes.reshape(shape))["loss"].numpy()
    assert loss == pytest.approx(-np.log(probabilities[[0, 1, 3, 4], [0, 3, 1, 2]]).mean())


def test_a_feed_outside_the_sums_must_be_the_same_in_all_batches(place):
    model, loss, _ = tagger(place, lambda *x: row_losses(*x).sum() / lf.input("tokens", [1]))
    whole = lf.Trainer(model, loss, "sgd", 0.1)
    parts = copy.deepcopy(whole)
    with pytest.raises(lf.Error, match="'tokens' differs between batches 1 and 2"):
        parts.step([batch | {"tokens": [n]} for batch, n in zip(BATCHES, [2, 5, 2], strict=True)])
    assert parts.step(BATCHES, tokens=[9]) == pytest.approx(whole.step(WHOLE, tokens=[9]), rel=1e-5)
    assert_same_parameters(parts._model, model.scope)


def mix_sequences(state, row):
    state = ops.softmax(state + row, axis=0)
    return state, state


@pytest.mark.parametrize(
    ("loss_of", "options", "message"),
    [
        (lambda *x: row_losses(*x).max(), {}, "no sum or mean"),
        (lambda *x: (row_losses(*x) / x[1].sum()).sum(), {}, "because of .*reduce_sum"),
        (lambda x, y: row_losses(ops.softmax(x, axis=0), y), {}, "because of .*softmax"),
        (lambda x, y: row_losses(ops.cumsum(x, axis=0), y), {}, "because of .*cumsum"),
        (lambda *x: row_losses(*x)[:2].mean(), {}, "slice"),
        (lambda x, y: ((x @ x.T) ** 2).mean(), {}, "because of .*(transpose|matmul)"),
        (lambda x, y: ((x - x.mean(axis=0)) ** 2).mean(), {}, "because of .*reduce_mean"),
        (lambda x, y: lf.scan(mix_sequences, 3, x)[1].mean(), {}, "because of .*softmax"),
        (row_losses, {"optimizer": "sgd", "betas": (0.9, 0.9)}, "sgd has no betas"),
        (row_losses, {"betas": (0.9, 1)}, "a beta is 1"),
        (row_losses, {"weight_decay": -1}, "weight_decay is -1"),
        (row_losses, {"frozen": "bod"}, "cannot freeze 'bod'"),
        (row_losses, {"groups": [lf.ParameterGroup("*.gain")]}, r"group of '\*.gain'"),
    ],
)
def test_refusals(loss_of, options, message):
    model, loss, _ = tagger(loss_of=loss_of)
    with pytest.raises(lf.Error, match=message):
        lf.Trainer(model, loss, **options).step(BATCHES)


@pytest.mark.parametrize("optimizer", ["sgd", "momentum"])
def test_rows_with_frequent_ids_get_their_whole_gradient(optimizer, place):
    with lf.Program() as program:
        rows = lf.ops.lookup_table(
            lf.parameter("table", [50, 3], 0), lf.input("ids", dtype="int64")
        )
        loss = rows * lf.input("slopes", [-1, 3])
    generator = np.random.default_rng(0)
    ids, slopes = generator.geometric(0.3, 3001) % 50, generator.integers(-9, 9, (3001, 3))
    model, wanted = lf.Model(program, place), np.zeros((50, 3))
    lf.Trainer(model, loss, optimizer, 1).step(ids=ids, slopes=slopes)
    np.subtract.at(wanted, ids, slopes)
    np.testing.assert_array_equal(model.scope["table"].numpy(), wanted)


def test_many_parameters_are_updated_together(place):
    """More than fit in one launch, and of two types."""
    shapes = [(k % 7 * 300 + 1, "float64" if k % 5 == 0 else "float32") for k in range(150)]
    with lf.Program() as program:
        terms = [lf.parameter(f"w{k}", [n], k + 1, dtype=t) ** 2 for k, (n, t) in enumerate(shapes)]
        loss = sum(term.sum().astype("float64") for term in terms)
    models = lf.Model(program, optimize=False), lf.Model(program, place)
    for model in models:
        trainer = lf.Trainer(model, loss, "adamw", 0.1, clip_norm=5)
        for _ in range(3):
            trainer.step()
    for name, value in models[0].scope.items():
        np.testing.assert_allclose(models[1].scope[name].numpy(), value.numpy(), rtol=1e-6)
        assert (value.numpy() < int(name[1:]) + 0.75).all()
