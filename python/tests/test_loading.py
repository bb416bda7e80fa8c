"""What is loaded is what was meant, or else loading says so."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import lodflow as lf
from lodflow import layers, ops


def model_of(build, seed=0):
    with lf.Program() as program:
        for name, value in build(lf.input("a", [-1, 2]), lf.input("b", [-1, 2])).items():
            lf.output(name, value)
    return lf.Model(program, seed=seed)


def linear(x, name=None):
    return layers.Linear(2, name=name)(x)


def values_of(model):
    return {name: value.tolist() for name, value in model.scope.items()}


def test_it_names_the_parameters_that_it_did_not_set(tmp_path, capfd):
    old = model_of(lambda a, b: {"y": linear(a)}, seed=1)
    old.save(tmp_path)
    new = model_of(lambda a, b: {"y": linear(ops.tanh(linear(a)), "head")})
    assert new.load_parameters(tmp_path) == ["head.bias", "head.weight"]
    assert "did not set the parameters head.bias, head.weight" in capfd.readouterr().err
    assert_array_equal(new.scope["linear_0.weight"], old.scope["linear_0.weight"])
    assert old.load_parameters(tmp_path) == [] and capfd.readouterr().err == ""


def test_a_missing_file_is_refused(tmp_path):
    model_of(lambda a, b: {"y": linear(a)}, seed=1).save(tmp_path)
    (tmp_path / "linear_0.bias").unlink()
    model = model_of(lambda a, b: {"y": linear(a)})
    before = values_of(model)
    with pytest.raises(lf.Error, match="linear_0.bias"):
        model.load_parameters(tmp_path)
    assert values_of(model) == before


@pytest.mark.parametrize("name", ["folder", "net.pdmodel"])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        (lambda a, b: {"y": linear(a)}, lambda a, b: {"y": linear(linear(a))}),
        (lambda a, b: {"y": linear(linear(a))}, lambda a, b: {"y": linear(a)}),
        (lambda a, b: {"y": linear(a) - linear(b)}, lambda a, b: {"y": linear(b) - linear(a)}),
        (
            lambda a, b: {"y": linear(a), "z": linear(a)},
            lambda a, b: {"z": linear(a), "y": linear(a)},
        ),
        (
            lambda a, b: {"y": linear(linear(a, "body"))},
            lambda a, b: {"z": linear(linear(linear(a), "body"))},
        ),
    ],
)
def test_an_automatic_name_is_not_matched_to_another_layer(old, new, name, tmp_path):
    model_of(old, seed=1).save(tmp_path / name)
    model = model_of(new)
    before = values_of(model)
    with pytest.raises(lf.Error, match="'linear_0' is another layer.*Give the layers names"):
        model.load_parameters(tmp_path / name)
    assert values_of(model) == before


def test_a_match_that_the_programs_cannot_confirm_is_reported(tmp_path, capfd):
    model_of(lambda a, b: {"y": linear(linear(a))}).save(tmp_path)
    assert model_of(lambda a, b: {"z": linear(a)}).load_parameters(tmp_path) == []
    assert "linear_0 are matched only by their numbers" in capfd.readouterr().err


def test_an_export_loads_back_into_the_model_that_trained_it(tmp_path):
    def build(a, b):
        shared = layers.Linear(2)
        return {"y": linear(shared(a) + b), "extra": linear(layers.dropout(shared(b), 0.5))}

    model_of(build, seed=1).export(tmp_path, "y")
    model = model_of(build)
    assert model.load_parameters(tmp_path) == ["linear_2.bias", "linear_2.weight"]
    assert values_of(lf.load(tmp_path)).items() <= values_of(model).items()


def scaled(factor=2):
    with lf.Program() as program:
        x, w = lf.input("x"), lf.parameter("w", [1], 1.0)
        return program, x, w, ops.mean(lf.output("y", layers.dropout(x * w, 0.5)) * factor)


@pytest.mark.parametrize("factor", [2, 3])
def test_a_variable_of_another_program_is_refused_everywhere(factor, tmp_path):
    program, _, own_w, own_loss = scaled()
    model, (_, x, w, loss) = lf.Model(program), scaled(factor)
    for mistake in [
        lambda: model.function(loss),
        lambda: model.gradients(loss, "w"),
        lambda: model.gradients(own_loss, [w]),
        lambda: model.export(tmp_path, loss),
        lambda: model.export(tmp_path, "y", x),
        lambda: model({x: [1]}),
        lambda: model.scope[w],
        lambda: model.scope.__setitem__(w, [5]),
        lambda: lf.Trainer(model, loss),
        lambda: lf.Trainer(model, own_loss, frozen=w),
    ]:
        with pytest.raises(lf.Error, match="another program"):
            mistake()
    assert own_w in model.scope and w not in model.scope


@pytest.mark.parametrize("how", ["save", "export"])
def test_a_loaded_model_takes_the_variables_that_it_was_made_from(how, tmp_path):
    program, x, _, loss = scaled()
    with program:
        lf.output("loss", loss)
    getattr(lf.Model(program), how)(tmp_path)
    model = lf.load(tmp_path)
    assert model.function(loss)({x: [4]})[loss.name] == 8
    with pytest.raises(lf.Error, match="another program"):
        model.function(scaled(3)[3])


OPTIMIZERS = ["adam", "lazy_adam", "sgd", "momentum", "adagrad"]


@pytest.mark.parametrize("saved", OPTIMIZERS)
def test_a_checkpoint_of_another_optimizer_is_refused(saved, tmp_path):
    program, _, _, loss = scaled()
    model = lf.Model(program)
    trainers = {name: lf.Trainer(model, loss, name) for name in OPTIMIZERS}
    trainers[saved].step(x=np.ones(9))
    trainers[saved].save_checkpoint(tmp_path / "state")
    model.scope["w"] = [7]
    for name, trainer in trainers.items():
        if name != saved:
            with pytest.raises(lf.Error, match=f"checkpoint of {saved}, not of {name}"):
                trainer.load_checkpoint(tmp_path / "state")
            assert (trainer.steps, model.scope["w"].item()) == (0, 7)
    trainers[saved].load_checkpoint(tmp_path / "state")
    assert model.scope["w"].item() < 1


def test_the_first_checkpoint_opens_only_for_its_own_optimizer(root):
    folder = root / "tests/compatibility"
    model = lf.load(folder / "model")
    with pytest.raises(lf.Error, match="checkpoint of adam, not of sgd"):
        lf.Trainer(model, "scores", "sgd").load_checkpoint(folder / "checkpoint")
    before = values_of(model)
    lf.Trainer(model, "scores").load_checkpoint(folder / "checkpoint")
    assert values_of(model).keys() == before.keys()


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    program, _, _, loss = scaled()
    model = lf.Model(program)
    trainer = lf.Trainer(model, loss)
    for write, read, path in [
        (model.save, lf.load, "~/saved"),
        (model.export, model.load_parameters, "~/exported"),
        (trainer.save_checkpoint, trainer.load_checkpoint, "~/state"),
    ]:
        write(path)
        read(path)
        assert (tmp_path / "home" / path[2:]).exists()
    assert not (tmp_path / "~").exists()


def test_a_checkpoint_is_refused_if_unnamed_layers_have_changed_places(tmp_path):
    def trainer(order):
        with lf.Program() as program:
            x = lf.input("x", [-1, 2])
            heads = {name: layers.Linear(1)(x) for name in order}
            loss = ops.mean(lf.output("a", heads["a"]) - lf.output("b", heads["b"]))
        return lf.Trainer(lf.Model(program), loss)

    trainer("ab").save_checkpoint(tmp_path / "state")
    trainer("ab").load_checkpoint(tmp_path / "state")
    with pytest.raises(lf.Error, match="'linear_0' is another layer"):
        trainer("ba").load_checkpoint(tmp_path / "state")
