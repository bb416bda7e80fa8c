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
