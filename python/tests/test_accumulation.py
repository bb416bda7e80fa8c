"""Gradient accumulation, against the step of the joined batch."""

import copy
from collections import Counter

import numpy as np
import pytest
from training_support import BATCHES, WHOLE, assert_same_parameters, row_losses, tagger

import lodflow as lf
from lodflow import layers, ops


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


def test_assume_separable_lets_each_batch_see_only_its_own_examples(place):
    model, loss, _ = tagger(place, lambda x, _: ((x @ x.T) ** 2).sum())
    each = sum(model.function(loss)(batch)[loss.name].numpy().item() for batch in BATCHES)
    assert lf.Trainer(model, loss, assume_separable=True).step(BATCHES) == pytest.approx(each)


def test_missing_labels_are_named():
    model, loss, _ = tagger()
    with pytest.raises(lf.Error, match="the run needs 'labels'"):
        lf.Trainer(model, loss).step([{"ids": batch["ids"]} for batch in BATCHES])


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
    ("loss_of", "cause"),
    [
        (lambda *x: row_losses(*x).max(), "no sum or mean"),
        (lambda *x: (row_losses(*x) / x[1].sum()).sum(), "reduce_sum"),
        (lambda x, y: row_losses(ops.softmax(x, axis=0), y), "softmax"),
        (lambda x, y: row_losses(ops.cumsum(x, axis=0), y), "cumsum"),
        (lambda *x: row_losses(*x)[:2].mean(), "slice"),
        (lambda x, _: ((x @ x.T) ** 2).mean(), "mul"),
        (lambda x, _: ((x - x.mean(axis=0)) ** 2).mean(), "reduce_mean"),
        (lambda x, _: lf.scan(mix_sequences, 3, x)[1].mean(), "softmax"),
    ],
)
def test_a_refusal_names_the_line_and_the_cause(loss_of, cause):
    model, loss, _ = tagger(loss_of=loss_of)
    with pytest.raises(lf.Error, match=rf"test_accumulation.py:\d+ .*{cause}"):
        lf.Trainer(model, loss).step(BATCHES)


def test_a_sum_cannot_serve_both_the_rows_and_the_loss():
    model, loss, _ = tagger(loss_of=lambda x, _: ((x - (center := x.mean())) ** 2).mean() + center)
    with pytest.raises(lf.Error, match="both inside a sum of the rows and outside"):
        lf.Trainer(model, loss, assume_separable=True).step(BATCHES)


def random_operator(x, generator):
    axis, other = (int(axis) for axis in generator.integers(x.ndim, size=2))
    before = (slice(None),) * axis
    shapes = [(-1, 2), (2, -1), (2, -1, 3), (-1, 3, 2)]
    choices = [
        lambda: ops.stack([x, ops.sin(x)], axis=axis),
        lambda: ops.concat([x, ops.sin(x)], axis=axis),
        lambda: x.transpose(*map(int, generator.permutation(x.ndim))),
        lambda: x.reshape(shapes[generator.integers(len(shapes))]),
        lambda: ops.softmax(x, axis=axis),
        lambda: ops.cumsum(x, axis=axis),
        lambda: x[(*before, slice(1, None))],
        lambda: x[(*before, slice(None, None, 2))],
        lambda: x[(*before, slice(None, None, -1))] * x,
        lambda: x[(*before, -1)],
        lambda: x * x.max(axis=axis, keepdims=True),
        lambda: x.mean(axis=axis),
        lambda: x @ x.swapaxes(-1, -2),
        lambda: x[(*before, None)] * x[(slice(None),) * other + (None,)],
    ]
    return choices[generator.integers(len(choices))]()


def test_a_random_loss_is_refused_or_gives_the_step_of_the_joined_batch():
    outcomes = Counter()
    for seed in range(300):
        generator = np.random.default_rng(seed)
        rows = generator.normal(size=(10, 2, 3))
        try:
            with lf.Program() as program:
                weight = lf.parameter("w", [2, 3], lf.uniform(1), dtype="float64")
                x = lf.input("x", [-1, 2, 3], "float64") * weight
                for _ in range(3):
                    x = random_operator(x, generator)
                loss = ops.sin(x).mean()
            model = lf.Model(program)
            whole = lf.Trainer(model, loss, "sgd", 1)
            parts = copy.deepcopy(whole)
            wanted = whole.step(x=rows)
        except (lf.Error, ValueError):
            continue  # Its shapes do not fit.
        try:
            found = parts.step([{"x": part} for part in np.split(rows, [3, 5])])
        except lf.Error:
            outcomes["refused"] += 1
            continue
        outcomes["taken"] += 1
        assert found == pytest.approx(wanted, abs=1e-9), str(program)
        assert_same_parameters(parts._model, model.scope)
    assert min(outcomes["taken"], outcomes["refused"]) > 50, outcomes
