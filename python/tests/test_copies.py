"""Copies and pickles: each is exact, and shares nothing with its original."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import lodflow as lf
from lodflow import layers, ops

BATCH = {"x": [np.full((n, 4), n / 4, np.float32) for n in range(1, 5)]}


def through_a_pickle(value):
    return pickle.loads(pickle.dumps(value))


DEEP = [through_a_pickle, copy.deepcopy]


def network():
    with lf.Program() as program:
        x = layers.dropout(lf.input("x", [-1, 4], lod_level=1), 0.3)
        y = lf.output("y", lf.scan(layers.GRU(3).step, 3, layers.LSTM(2)(x))[1] / 3)
        return program, ops.mean(y**2)


def assert_same_parameters(model, other):
    for name, value in model.scope.items():
        assert_array_equal(other.scope[name], value)


@pytest.mark.parametrize("duplicate", [*DEEP, copy.copy])
def test_a_models_copy_trains_to_the_same_bits_by_itself(duplicate, place):
    program, loss = network()
    model = lf.Model(program, place, seed=5, threads=1)
    lf.Trainer(model, loss).step(BATCH)
    before = model(BATCH)["y"].tolist()
    twin = duplicate(model)
    lf.Trainer(model, loss).step(BATCH)
    assert twin.place == place and twin(BATCH)["y"].tolist() == before != model(BATCH)["y"].tolist()
    lf.Trainer(twin, loss).step(BATCH)
    assert_same_parameters(model, twin)


def test_a_fluid_model_is_pickled(models, place):
    model, words = lf.load(models / "lac-seg/model", place), [[75, 64, 66], [4851, 2493]]
    (result,), (again,) = (each(words=words).values() for each in (model, through_a_pickle(model)))
    assert again.tolist() == result.tolist()


@pytest.mark.parametrize("duplicate", DEEP)
def test_a_trainers_copy_goes_on_as_the_trainer_does(duplicate, place):
    program, loss = network()
    model = lf.Model(program, place)
    trainer = lf.Trainer(model, loss, "momentum", 0.1, clip_norm=0.01, frozen="lstm_0.bias")
    trainer.epoch(lf.batches(BATCH, 4))
    trainer.learning_rate = 0.5
    other_model, other = duplicate((model, trainer))
    assert other.epoch(lf.batches(BATCH, 4)) == trainer.epoch(lf.batches(BATCH, 4))
    assert (other.steps, other.epochs) == (trainer.steps, 2)
    assert_same_parameters(model, other_model)


@pytest.mark.parametrize("duplicate", DEEP)
def test_a_programs_copy_can_be_built_on(duplicate):
    program, loss = network()
    twin, twins_loss = duplicate((program, loss))
    assert str(twin) == str(program)
    assert_same_parameters(lf.Model(program), lf.Model(twin))
    with twin:
        doubled = lf.output("more", twins_loss * 2)
        layers.LSTM(1)(lf.input("z", lod_level=1))
    with program:
        tripled = lf.output("more", loss * 3)
    model = lf.Model(twin)
    assert "lstm_1.bias" in model.scope and "lstm_1.bias" not in lf.Model(program).scope
    once, twice = model.function([loss, doubled])(BATCH).values()
    assert twice == 2 * once
    with pytest.raises(lf.Error, match="another program"):
        model.function(tripled)


@pytest.mark.parametrize("duplicate", [*DEEP, copy.copy])
def test_a_scopes_copy_keeps_the_values_of_its_moment(duplicate):
    model = lf.Model(network()[0])
    kept = duplicate(model.scope)
    model.scope["lstm_0.bias"] = np.ones((1, 8))
    assert list(kept) == list(model.scope) and not kept["lstm_0.bias"].numpy().any()
