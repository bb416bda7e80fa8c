"""The usual functions of `ops`, against NumPy."""

import numpy as np
import pytest

import lodflow as lf
from lodflow import ops


@pytest.mark.parametrize("name", ["expm1", "log1p"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_accuracy_near_zero_alone_and_in_a_cell(name, dtype, place):
    sizes = np.geomspace(1e-30, 0.9, 399)
    x = np.concatenate([sizes, -sizes, [0, 80]]).astype(dtype).reshape(-1, 4)
    function = getattr(ops, name)

    def step(h, row):
        h = function(row + 0 * h)
        return h, h

    with lf.Program() as program:
        rows = lf.input("x", [-1, 4], dtype, lod_level=1)
        lf.output("alone", function(rows))
        lf.output("cell", lf.scan(step, 4, rows)[1])
    assert program.explain()[0].path == "cell"
    expected = getattr(np, name)(x.astype("float64"))
    for result in lf.Model(program, place)(x=[x]).values():
        np.testing.assert_allclose(result.numpy(), expected, rtol=8 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_rms_norm(dtype, place):
    random = np.random.default_rng(0)
    # The squares of the first row overflow float16, and those of the last are near epsilon.
    x = (random.normal(size=(3, 2, 8)) * [[[500]], [[1]], [[3e-4]]]).astype(dtype)
    weight = random.normal(size=8).astype(dtype)
    with lf.Program() as program:
        rows = lf.input("x", [-1, 2, 8], dtype, lod_level=1)
        lf.output("bare", ops.rms_norm(rows))
        lf.output("scaled", ops.rms_norm(rows, lf.input("weight", [8], dtype), epsilon=0.5))
    results = lf.Model(program, place)(x=[x[:1], x[1:]], weight=weight)
    squares = np.mean(x.astype("float64") ** 2, -1, keepdims=True)
    epsilon = np.finfo(np.promote_types(dtype, "float32")).eps
    expected = x / np.sqrt(squares + epsilon), x / np.sqrt(squares + 0.5) * weight
    for result, values in zip(results.values(), expected, strict=True):
        assert (result.dtype, result.lod) == (dtype, [[0, 1, 3]])
        np.testing.assert_allclose(result.numpy(), values, 4 * np.finfo(dtype).eps, 1e-7)


def test_positions_and_shifts_stay_within_the_innermost_sequences(place):
    with lf.Program() as program:
        x = lf.input("x", lod_level=2)
        lf.output("positions", ops.sequence_positions(x))
        later = lf.output("later", ops.sequence_shift(x))
        lf.output("earlier", ops.sequence_shift(x, shift=-2, fill_value=-np.inf))
        lf.output("mask", ops.sequence_shift(x > 2, fill_value=True))
        loss = later * x
        with pytest.raises(lf.Error, match="fill_value is 0.5"):
            ops.sequence_shift(x.astype(int), fill_value=0.5)
    model, batch = lf.Model(program, place), [[[1, 2, 3], []], [[4, 5]]]
    assert {name: result.tolist() for name, result in model(x=batch).items()} == {
        "positions": [[[0, 1, 2], []], [[0, 1]]],
        "later": [[[0, 1, 2], []], [[0, 4]]],
        "earlier": [[[3, -np.inf, -np.inf], []], [[-np.inf, -np.inf]]],
        "mask": [[[True, False, False], []], [[True, True]]],
    }
    assert model.gradients(loss, x)(x=batch)["x@GRAD"].tolist() == [[[2, 4, 2], []], [[5, 4]]]
