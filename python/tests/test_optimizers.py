"""The optimizers and their settings, and the cross-entropy."""

import copy

import numpy as np
import pytest
from training_support import WHOLE, assert_same_parameters, tagger

import lodflow as lf
from lodflow import layers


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


def test_a_checkpoint_before_the_first_step_keeps_the_betas(tmp_path):
    model, loss, _ = tagger()
    trainer = lf.Trainer(model, loss, "adamw", 0.1, betas=(0.3, 0.6))
    trainer.save_checkpoint(tmp_path / "start")
    first = [trainer.step(WHOLE) for _ in range(3)]
    trainer.load_checkpoint(tmp_path / "start")
    assert [trainer.step(WHOLE) for _ in range(3)] == first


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


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": "sgd", "betas": (0.9, 0.9)}, "sgd has no betas"),
        ({"betas": (0.9, 1)}, "a beta is 1"),
        ({"weight_decay": -1}, "weight_decay is -1"),
        ({"frozen": "bod"}, "cannot freeze 'bod'"),
        ({"groups": lf.ParameterGroup("*.gain")}, r"group of '\*.gain'"),
    ],
)
def test_refusals(options, message):
    model, loss, _ = tagger()
    with pytest.raises(lf.Error, match=message):
        lf.Trainer(model, loss, **options).step(WHOLE)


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
