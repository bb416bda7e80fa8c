import itertools
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lodflow as lf
from lodflow import layers, ops

RANDOM = np.random.default_rng(0)
WORDS = [RANDOM.integers(0, 6, length).tolist() for length in RANDOM.integers(0, 7, 64)]
# A word's tag is whether the one before it is odd.
DATA = {"words": WORDS, "tags": [[word % 2 for word in [0, *words][:-1]] for words in WORDS]}


def tagger(place, seed=0):
    with lf.Program() as program:
        x = layers.Embedding(6, 8, "table")(lf.input("words", dtype="int64", lod_level=1))
        scores = layers.Linear(2)(layers.GRU(8, bidirectional=True)(layers.dropout(x, 0.1)))
        crf = layers.CRF()
        lf.output("best", crf.decode(scores))
        loss = ops.mean(crf.loss(scores, lf.input("tags", dtype="int64", lod_level=1)))
    return lf.Model(program, place, seed=seed), loss


def test_a_tagger_learns_and_exports_without_its_labels(place, tmp_path):
    model, loss = tagger(place)
    trainer = lf.Trainer(model, loss, learning_rate=0.03)
    losses = [trainer.epoch(lf.batches(DATA, 30, seed=epoch)) for epoch in range(15)]
    assert losses[-1] < losses[0] / 10 and trainer.epochs == 15
    model.export(tmp_path)
    exported = lf.load(tmp_path, place)
    assert (model.inputs, exported.inputs) == (["words", "tags"], ["words"])
    assert exported(words=WORDS)["best"].tolist() == DATA["tags"]


def test_dropout_acts_only_in_train_mode(place):
    model, loss = tagger(place)
    for training, distinct in [(False, 1), (True, 3)]:
        function = model.function(loss, training=training)
        assert len({function(DATA)[loss.name].item() for _ in range(3)}) == distinct


def test_a_step_obeys_its_rate_its_clipping_and_what_is_frozen(place):
    with lf.Program() as program:
        fixed = lf.parameter("fixed", [2], 1, trainable=False)
        loss = lf.parameter("w", [2]) * lf.parameter("frozen", [2], 1) * fixed * lf.input("x", [2])
    model = lf.Model(program, place)
    trainer = lf.Trainer(model, loss, "sgd", 1, clip_norm=5, frozen="frozen")
    trainer.step(x=[30, 40])
    assert_allclose(model.scope["w"], [-3, -4], 1e-5)
    trainer.learning_rate /= 2
    assert trainer.step(x=[2, 0]) == pytest.approx(-6)
    assert_allclose(model.scope["w"], [-4, -4], 1e-5)
    assert model.scope["frozen"].tolist() == model.scope["fixed"].tolist() == [1, 1]


def test_mistakes_change_nothing(place):
    model, loss = tagger(place)
    with pytest.raises(lf.Error, match="unknown optimizer 'adamm'"):
        lf.Trainer(model, loss, "adamm")
    with pytest.raises(lf.Error, match="'tabl'"):
        lf.Trainer(model, loss, frozen="tabl")
    trainer, before = lf.Trainer(model, loss), model.scope["table.weight"]
    with pytest.raises(lf.Error, match="learning rate"):
        trainer.learning_rate = -1
    with pytest.raises(lf.Error, match="6"):
        trainer.step(words=[[0, 6]], tags=[[0, 0]])
    with pytest.raises(lf.Error, match="no batches"):
        trainer.epoch([])
    assert (trainer.steps, trainer.epochs, trainer.learning_rate) == (0, 0, 0.001)
    assert_array_equal(model.scope["table.weight"], before)


def test_a_checkpoint_resumes_bit_for_bit(place, tmp_path):
    def train(trainer, epochs):
        while trainer.epochs < epochs:
            trainer.epoch(lf.batches(DATA, 50, seed=trainer.epochs))
            trainer.learning_rate *= 0.7

    model, loss = tagger(place)
    trainer = lf.Trainer(model, loss, learning_rate=0.03)
    train(trainer, 2)
    trainer.save_checkpoint(tmp_path / "checkpoint")
    train(trainer, 4)

    other, _ = tagger(place, seed=1)
    resumed = lf.Trainer(other, loss.name)
    resumed.load_checkpoint(tmp_path / "checkpoint")
    train(resumed, 4)
    assert resumed.steps == trainer.steps
    for name, value in model.scope.items():
        assert_array_equal(other.scope[name], value)


def test_the_progress_bar_shows_on_request(capsys):
    trainer = lf.Trainer(*tagger("cpu"))
    trainer.epoch([DATA])
    assert capsys.readouterr().err == ""
    trainer.epoch([DATA], progress=True)
    assert "epoch 2" in capsys.readouterr().err


def test_slips_get_a_message_that_names_the_cause():
    model, loss = tagger("cpu")
    trainer = lf.Trainer(model, loss)
    for message, slip in [
        ("write learning_rate=0.01", lambda: lf.Trainer(model, loss, 0.01)),
        ("a name such as", lambda: lf.Trainer(model, loss, object())),
        ("takes a lodflow.Model, not a Var", lambda: lf.Trainer(loss, model)),
        ("a variable or its name, not a function", lambda: lf.Trainer(model, lambda y: y)),
        ("learning_rate is a number", lambda: lf.Trainer(model, loss, learning_rate="0.1")),
        ("cut the data with lodflow.batches", lambda: trainer.epoch(DATA)),
        (r"\(words, tags\) by name", lambda: trainer.step(WORDS)),
        (r"\(words, tags\) by name", lambda: model(WORDS)),
        ("a Program or a path, not a Var", lambda: lf.Model(loss)),
    ]:
        with pytest.raises(TypeError, match=message):
            slip()


@pytest.mark.parametrize("feed", ["x", "offset"])
def test_an_epoch_never_returns_nan(feed, place):
    with lf.Program() as program:
        loss = lf.parameter("w", [1], 1.0) * lf.input("x") + lf.input("offset")
    model = lf.Model(program, place)
    trainer = lf.Trainer(model, loss)
    with pytest.raises(lf.Error):
        trainer.epoch([{"x": [1], "offset": [1]} | {feed: [np.nan]}])
    assert trainer.epochs == 0 and np.isfinite(model.scope["w"])


def test_an_interrupted_step_is_applied_and_counted_or_neither():
    with lf.Program() as program:
        loss = -lf.parameter("taken", [1]) * lf.input("x")
    model = lf.Model(program)
    trainer = lf.Trainer(model, loss, "sgd", 1)

    def interrupt_after(instructions):
        def trace(frame, event, argument):
            frame.f_trace_opcodes = True
            if next(countdown) == 0:
                raise KeyboardInterrupt
            return trace

        countdown = itertools.count(instructions, -1)
        return trace

    for instructions in itertools.count():
        sys.settrace(interrupt_after(instructions))
        try:
            trainer.step(x=[1])
            break
        except KeyboardInterrupt:
            assert trainer.steps == model.scope["taken"].item()
        finally:
            sys.settrace(None)
    assert 1 < trainer.steps < instructions


def test_operators_write_their_state_back_to_its_parameters(place):
    with lf.Program() as program:
        state = [
            lf.parameter(name, [1], value) for name, value in zip("gbmv", (1, 0, 0, 1), strict=True)
        ]
        y, mean = ops.batch_norm(lf.input("x"), *state, outputs=("Y", "MeanOut"))
    model = lf.Model(program, place)
    model.function(y, training=True)(x=[3, 7])
    assert mean.name == "m" and model.scope[mean].item() == pytest.approx(0.5)
    assert model.scope["v"].item() == pytest.approx(1.3)


def test_batch_norm_learns_its_statistics_and_exports_them(place, tmp_path):
    with lf.Program() as program:
        starts = {"gain": 1, "bias": 0, "mean": 0, "variance": 1}
        state = [lf.parameter(name, [1], start, trainable=False) for name, start in starts.items()]
        y = lf.output("y", ops.batch_norm(lf.input("x"), *state, momentum=0.5))
        loss = ops.mean(layers.Linear(1)(y))
    model = lf.Model(program, place)
    trainer = lf.Trainer(model, loss)
    for _ in range(30):
        trainer.step(x=[3.0, 7.0])
    model.export(tmp_path)
    assert lf.load(tmp_path, place)(x=[9.0])["y"].item() == pytest.approx(2, 1e-4)
