"""Python's operators on variables and on results, against NumPy's on arrays."""

import itertools
import operator
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lodflow as lf
from lodflow import LoDTensor, ops

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

REALS = [41, -7, 1, 0.1, -2.5, 0, 1e-9, 3e30, np.inf, -np.inf, np.nan]
VALUES = {
    "bool": [True, False],
    "uint8": [200, 3, 0],
    "int8": [-128, -7, 2, 0],
    "int32": [2**31 - 1, -(2**31), -7, -1, 2, 0],
    "int64": [2**53 + 1, 2**63 - 1, -(2**63), -7, -1, 2, 0],
    "float16": [41, -7, 0.1, 0, np.nan],
    "float32": REALS,
    "float64": REALS,
}
NUMBERS = [True, 2, -3, 41, 2**53 + 1, 6364136223846793005, 0.1, 0.5, -np.inf]
NUMBERS += [np.int64(3), np.float32(0.1), np.True_]
BITWISE = ["and_", "or_", "xor"]
BINARY = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", *BITWISE]
BINARY += ["eq", "ne", "lt", "le", "gt", "ge"]


def sequences(array):
    return LoDTensor.from_lengths([1, 0, len(array) - 1], array)


def flushed(array):
    """The CPU takes subnormal numbers for zeros."""
    if array.dtype.kind != "f" or array.itemsize < 4:
        return array
    return np.where(abs(array) < np.finfo(array.dtype).tiny, 0, array)


class Cases:
    """Expressions in one program, each with the result that NumPy gives."""

    def __init__(self):
        self.feeds, self.expected, self.refused = {}, {}, []

    def variable(self, array, lod_level):
        name = f"x{len(self.feeds)}"
        self.feeds[name] = sequences(array) if lod_level else array
        shape = [-1, *array.shape[1:]] if lod_level else array.shape
        return lf.input(name, shape, array.dtype, lod_level)

    def add(self, function, operands, arrays):
        label = f"{function.__name__}{tuple(operands)}"
        try:
            expected = function(*arrays)
        except (TypeError, OverflowError):
            with pytest.raises((TypeError, OverflowError)):
                function(*operands)
            return
        try:
            self.expected[function(*operands).name] = label, expected
        except (lf.Error, OverflowError) as error:
            self.refused.append(str(error))

    def check(self, program, place, optimize=True, rtol=0):
        model = lf.Model(program, place, optimize=optimize)
        for name, result in model.function(list(self.expected))(self.feeds).items():
            label, expected = self.expected[name]
            assert (result.dtype, result.shape) == (expected.dtype.name, expected.shape), label
            assert result.lod == sequences(expected).lod, label
            if rtol and expected.dtype.kind == "f":
                tolerance = rtol * np.finfo(expected.dtype).eps
                assert_allclose(result.numpy(), expected, tolerance, 1e-37, err_msg=label)
            else:
                assert_array_equal(flushed(result.numpy()), flushed(expected), label)


def is_defined(name, a, b):
    """Integers have no quotient by 0 and no negative power."""
    if "f" in (np.asarray(a).dtype.kind, np.asarray(b).dtype.kind):
        return True
    return b != 0 if name in ("floordiv", "mod") else b >= 0 if name == "pow" else True


def defined(name, a, b):
    return np.array([value for value in b if is_defined(name, a, value)], b.dtype)


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("name", BINARY)
def test_two_variables_of_any_types(name, optimize, place):
    cases = Cases()
    with lf.Program() as program:
        for i, (left, right) in enumerate(itertools.product(VALUES, repeat=2)):
            a = np.array(VALUES[left], left)
            b = defined(name, a, np.array(VALUES[right], right))
            # A column meets a row, and the column has the sequences, on either side.
            a, b = (a[:, None], b) if i % 2 or len(b) < 2 else (a, b[:, None])
            operands = [cases.variable(x, x.ndim - 1) for x in (a, b)]
            cases.add(getattr(operator, name), operands, (a, b))
    assert all(re.search("give int16|take bool", reason) for reason in cases.refused)
    cases.check(program, place, optimize, rtol=8 if name == "pow" else 0)


@pytest.mark.parametrize("name", BINARY)
def test_a_variable_and_a_constant_on_either_side(name, place):
    function, cases = getattr(operator, name), Cases()
    arrays = [np.array([3, 1]), np.array([0.1, 41], np.float32), [True, True], [0.1, 2]]
    with lf.Program() as program:
        for dtype, constant in itertools.product(VALUES, NUMBERS + arrays):
            a = np.array(VALUES[dtype], dtype)
            b = defined(name, constant, a)[:, None]
            a, same = a[:, None], constant
            # In arithmetic, a scalar of NumPy's leaves a floating type as it is.
            if isinstance(constant, np.generic) and "float" in dtype and name in BINARY[:7]:
                same = constant.item()
            # An array's `** 2` takes a short cut to np.square, which has other types than np.power.
            squares_bool = name == "pow" and dtype == "bool" and np.array_equal(constant, 2)
            if np.all(is_defined(name, a, np.asarray(constant))) and not squares_bool:
                cases.add(function, (cases.variable(a, 1), constant), (a, same))
            if len(b) > 1:
                cases.add(function, (constant, cases.variable(b, 1)), (same, b))
    assert all(re.search("take bool|out of bounds", reason) for reason in cases.refused)
    cases.check(program, place, rtol=8 if name == "pow" else 0)


@pytest.mark.parametrize("name", ["neg", "pos", "abs", "invert"])
def test_one_variable_of_any_type(name, place):
    cases = Cases()
    with lf.Program() as program:
        for dtype, values in VALUES.items():
            a = np.array(values, dtype)
            cases.add(getattr(operator, name), [cases.variable(a, 1)], [a])
    assert all("take bool" in reason for reason in cases.refused)
    cases.check(program, place)


def test_products_promote_and_keep_the_sequences(place):
    cases = Cases()
    x = np.arange(18, dtype=np.float32).reshape(3, 2, 3)
    with lf.Program() as program:
        for shape, dtype in itertools.product([(3,), (3, 2), (1, 3, 2)], ["float64", "int32"]):
            w = np.arange(np.prod(shape), dtype=dtype).reshape(shape)
            for given in (w, cases.variable(w, 0)):
                cases.add(operator.matmul, (cases.variable(x, 1), given), (x, w))
        cases.add(operator.matmul, (x[0].T, cases.variable(x, 1)), (x[0].T, x))
    assert not cases.refused
    cases.check(program, place)


@pytest.mark.parametrize("optimize", [True, False])
def test_division_by_a_number_is_exact_in_chains_and_loops(optimize, place):
    multiples = (41 * np.arange(1, 200, dtype=np.float32))[:, None]
    with lf.Program() as program:
        x = lf.input("x", lod_level=1)
        lf.output("chain", ops.floor(x / 41) + 1)
        lf.output("inverse", ops.floor(x.shape[1] * 41 * 199 / x))
        lf.output("loop", lf.scan(lambda h, row: (ops.floor((h + row) / 41) * 41,) * 2, 1, x)[1])
    results = lf.Model(program, place, optimize=optimize)(x=[multiples])
    assert_array_equal(results["chain"], multiples / 41 + 1)
    assert_array_equal(results["inverse"], np.floor(41 * 199 / multiples))
    assert_array_equal(results["loop"], multiples.cumsum(0))


def test_gradients_pass_through_masks_promotion_and_division(place):
    with lf.Program() as program:
        x, ids = lf.input("x"), lf.input("ids", dtype="int64")
        loss = x * (ids != 0) + x * ids + x / 4 + 2**x + x // 2
    gradient = lf.Model(program, place).gradients(loss, x)(x=[1, 2], ids=[5, 0])["x@GRAD"]
    assert_allclose(gradient.tolist(), [6.25 + 2 * np.log(2), 0.25 + 4 * np.log(2)], 1e-6)


@pytest.mark.parametrize("function", [operator.floordiv, operator.mod, lambda a, b: a ** (b - 1)])
def test_an_undefined_integer_ends_the_run(function, place):
    with lf.Program() as program:
        lf.output("y", function(lf.input("a", dtype="int64"), lf.input("b", dtype="int64")))
    with pytest.raises(lf.Error, match="division by zero"):
        lf.Model(program, place)(a=[2, 2], b=[1, 0])


def test_a_variable_refuses_what_needs_its_value():
    with lf.Program():
        x, y, row = lf.input("x", [-1, 2]), lf.input("y", [-1, 2]), lf.input("r", [-1], lod_level=1)
        for function in (bool, int, float, len, list, round, np.mean, np.exp, np.asarray):
            with pytest.raises(TypeError):
                function(x)
        for error, mistake in [
            (TypeError, lambda: 1 in x),
            (TypeError, lambda: x in [y]),
            (TypeError, lambda: max(x, y)),
            (TypeError, lambda: 0 < x < 1),
            (TypeError, lambda: np.dot(x, y)),
            (TypeError, lambda: x == LoDTensor([], [1.0])),
            (TypeError, lambda: x[:, :y]),
            (TypeError, lambda: x[:, :1.5]),
            (IndexError, lambda: x[:, :, :]),
            (lf.Error, lambda: row + y[:, :1]),
        ]:
            with pytest.raises(error):
                mistake()
        assert {x: 1, y: 2}[y] == 2 and x not in {y} and x not in (None, "x")


@pytest.mark.parametrize("name", [*BINARY, "lshift", "matmul"])
def test_a_result_computes_as_its_rows_do(name, place):
    function, rows = getattr(operator, name), np.array([[1, 2], [3, 1]])
    result = sequences(rows).to(place)
    for other in (1, np.int32(3), [1, 2], rows.T, result):
        if name != "matmul" or np.ndim(other) > 0:
            assert_array_equal(function(result, other), function(rows, np.asarray(other)))
            assert_array_equal(function(other, result), function(np.asarray(other), rows))


def test_a_result_converts_as_its_rows_do(place):
    with lf.Program() as program:
        lf.output("alarm", lf.output("same", lf.input("x", lod_level=1)) > 5)
    model = lf.Model(program, place, results_on_device=True)
    one, two = model(x=[[1.5]]), model(x=[[1], [7]])
    assert not one["alarm"] and one["same"] and one["same"] == 1.5
    assert (float(one["same"]), int(one["same"])) == (1.5, 1)
    assert 7 in two["same"] and 2 not in two["same"]
    assert (~two["alarm"]).tolist() == [[True], [False]] and np.sum(-two["same"]) == -8
    for function in (bool, int, float):
        with pytest.raises(ValueError):
            function(two["same"])
    for mistake in (hash, lambda x: x[True], lambda x: x[0, 0], lambda x: x[x > 1]):
        with pytest.raises(TypeError):
            mistake(two["same"])
    with pytest.raises(lf.Error, match="do not line up"):
        two["same"] + model(x=[[1, 7], []])["same"]


def test_a_result_changes_in_place_or_refuses_to(place):
    result = LoDTensor.from_lists([[1], [2, 3]]).to(place)
    if place == "cpu":
        result += 1
        assert result.tolist() == [[2], [3, 4]]
    else:
        with pytest.raises(ValueError, match="no view"):
            result += 1


def test_elu_keeps_its_digits_near_zero(place):
    x = -np.logspace(-12, 2, 15, dtype=np.float32)[:, None]
    with lf.Program() as program:
        lf.output("y", ops.elu(lf.input("x")))
    np.testing.assert_allclose(lf.Model(program, place)(x=x)["y"], np.expm1(x), rtol=1e-6)
