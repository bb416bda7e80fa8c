"""The methods and indexing of Var, against NumPy. Gradients are against finite differences."""

import itertools
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lodflow as lf
from lodflow import layers, ops

TYPES = ["bool", "uint8", "int8", "int32", "int64", "float16", "float32", "float64"]
LOD = [[0, 1, 1, 5]]
CUBE = np.random.default_rng(0).normal(size=(5, 3, 4))


class Comparison:
    """Applies functions to a variable and to its value. One run then checks them all.

    The variable has sequences, so its number of rows is unknown, as are the sizes on `open_axes`.
    """

    def __init__(self, value, open_axes=()):
        self.value, self.program, self.cases = value, lf.Program(), []
        self.feeds = {"x": lf.LoDTensor(LOD, value)}
        shape = [-1 if i == 0 or i in open_axes else n for i, n in enumerate(value.shape)]
        with self.program:
            self.x = lf.input("x", shape, value.dtype, lod_level=1)

    def add(self, label, function, keeps_rows, reference=None):
        with self.program:
            self.cases.append((label, function(self.x), reference or function, keeps_rows))

    def fed(self, array, shape=None):
        name = f"fed_{len(self.feeds)}"
        self.feeds[name] = array
        with self.program:
            return lf.input(name, shape or array.shape, array.dtype)

    def check(self, place):
        variables = list(dict.fromkeys(case[1] for case in self.cases))
        results = lf.Model(self.program, place).function(variables)(self.feeds)
        for label, var, reference, keeps_rows in self.cases:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", RuntimeWarning)
                expected = np.atleast_1d(reference(self.value))
            result = results[var.name]
            dtype = "int64" if expected.dtype == "uint64" else expected.dtype.name
            assert (var.dtype, result.dtype, result.shape) == (dtype, dtype, expected.shape), label
            assert all(n in (m, -1) for n, m in zip(var.shape, result.shape, strict=True)), label
            assert (result.lod, var.lod_level) == ((LOD, 1) if keeps_rows else ([], 0)), label
            if expected.dtype.kind == "f":
                tolerance = 8 * np.finfo(dtype).eps
                assert_allclose(result.numpy(), expected, tolerance, tolerance, err_msg=label)
            else:
                assert_array_equal(result.numpy(), expected, label)

    def check_gradient(self, place):
        """That of a random weighted sum of all the floating-point results."""
        random, terms, loss = np.random.default_rng(1), [], 0
        for _, var, reference, _ in self.cases:
            expected = np.atleast_1d(reference(self.value))
            if expected.dtype.kind == "f" and expected.size:
                weights = random.normal(size=expected.shape)
                terms.append((reference, weights))
                fed = self.fed(weights)
                with self.program:
                    loss = loss + ops.reduce_sum(var * fed, reduce_all=True)

        def total(value):
            return sum(np.sum(reference(value) * weights) for reference, weights in terms)

        steps = 1e-6 * np.eye(self.value.size).reshape(-1, *self.value.shape)
        expected = [(total(self.value + step) - total(self.value - step)) / 2e-6 for step in steps]
        result = lf.Model(self.program, place).gradients(loss, "x")(self.feeds)["x@GRAD"]
        assert result.lod == LOD
        assert_allclose(result.numpy().ravel(), expected, 1e-5, 1e-5)


def method(name, *arguments, **options):
    return f"{name}{arguments} {options}", lambda x: getattr(x, name)(*arguments, **options)


def reductions(value, open_axes=()):
    comparison = Comparison(value, open_axes)
    for axis, keepdims in itertools.product([None, 0, 1, -1, (1, 2), (-1, 0), ()], [False, True]):
        keeps_rows = axis in (1, -1, (1, 2), ())
        names = ["sum", "prod", "mean", "var", "std", "max", "min", "any", "all"]
        for name in names + ([] if isinstance(axis, tuple) else ["argmax", "argmin"]):
            comparison.add(*method(name, axis, keepdims=keepdims), keeps_rows)
        if axis != ():
            comparison.add(*method("std", axis, ddof=1, keepdims=keepdims), keeps_rows)
    for axis in (None, 0, -2):
        comparison.add(*method("cumsum", axis), axis is not None)
    return comparison


@pytest.mark.parametrize("dtype", TYPES)
def test_reductions_of_any_type(dtype, place):
    value = CUBE if "float" in dtype else np.round(abs(CUBE) * 3)
    comparison = reductions(value.astype(dtype))
    for name in ("sum", "prod", "mean", "var", "std", "cumsum"):
        comparison.add(*method(name, 1, "float64"), True)
    comparison.check(place)


def test_gradients_of_reductions(place):
    comparison = reductions(CUBE, open_axes=[2])
    comparison.check(place)
    comparison.check_gradient(place)


def test_reductions_of_values_that_are_not_finite(place):
    value = CUBE.copy()
    value[0, 1, 2], value[1, 0], value[2, 2, 1] = np.nan, -np.inf, np.inf
    comparison = reductions(value)
    comparison.add(*method("var", 1, ddof=5), True)
    comparison.add(*method("var", 0, ddof=5), False)
    comparison.check(place)


def test_equal_elements_share_a_gradient_and_have_no_slope_in_their_deviation(place):
    with lf.Program() as program:
        x = lf.input("x", [-1, 4])
        losses = x.max(1), x.min(1), x.std(1)
    model, rows = lf.Model(program, place), [[3, 1, 3, 2], [0, 0, 0, 0]]
    top, bottom, spread = (model.gradients(y, x)(x=rows)["x@GRAD"].tolist() for y in losses)
    assert top == [[0.5, 0, 0.5, 0], [0.25] * 4]
    assert bottom == [[0, 1, 0, 0], [0.25] * 4]
    assert spread[1] == [0] * 4


def test_shapes(place):
    comparison = Comparison(CUBE.reshape(5, 3, 1, 4))
    for keeps_rows, *call in [
        (True, "reshape", -1, 12),
        (True, "reshape", (-1, 2, 6)),
        (True, "reshape", [5, 12]),
        (False, "reshape", -1, 4),
        (False, "reshape", 1, -1),
        (False, "reshape", 12, 5),
        (False, "reshape", -1),
        (False, "flatten"),
        (False, "ravel"),
        (True, "squeeze"),
        (True, "squeeze", -2),
        (True, "squeeze", ()),
        (False, "transpose"),
        (False, "transpose", None),
        (True, "transpose", 0, -1, 1, 2),
        (False, "transpose", (1, 0, 2, 3)),
        (True, "swapaxes", 1, -1),
        (True, "swapaxes", 0, 0),
        (False, "swapaxes", 2, 0),
    ]:
        comparison.add(*method(*call), keeps_rows)
    comparison.add("T", lambda x: x.T, False)
    comparison.add("own rows", lambda x: x.reshape(x.shape[0], -1), True)
    comparison.add("own axes", lambda x: x.reshape(*x.shape[:2], -1), True)
    comparison.add("unknown size", lambda x: x[:1].squeeze(0), False)
    comparison.add("last axis", lambda x: x.sum((1, 2, 3), keepdims=True).ravel(), True)
    comparison.add("no axis", lambda x: x.sum(keepdims=True).squeeze(), False)
    assert comparison.x.ndim == np.ndim(comparison.x) == 4
    comparison.check(place)
    comparison.check_gradient(place)


@pytest.mark.parametrize("dtype", TYPES)
def test_elementwise_methods_of_any_type(dtype, place):
    halves = np.arange(60).reshape(5, 3, 4) * 1.25
    comparison = Comparison((halves - 20 if dtype != "uint8" else halves).astype(dtype))
    bound = np.array([3, 8, 1, 40], np.int32)
    for call in [(2, 30), (None, 2.5), (1.5, None), (9, 3), (bound, 35)]:
        comparison.add(*method("clip", *call), True)
    fed = comparison.fed(bound)
    comparison.add("variable", lambda x: x.clip(max=fed), True, lambda x: x.clip(max=bound))
    for decimals in [0] if dtype == "bool" else [0, 1, -1]:
        comparison.add(*method("round", decimals), True)
    for other in [*(name for name in TYPES if name != "uint8"), float, np.int32]:
        comparison.add(*method("astype", other), True)
    for name in ("maximum", "minimum"):
        ours, theirs = getattr(ops, name), getattr(np, name)
        for given, value in [(3, 3), (2.5, 2.5), (bound, bound), (fed, bound)]:
            comparison.add(
                f"{name} of {given}",
                lambda x, f=ours, y=given: f(y, x),
                True,
                lambda x, f=theirs, y=value: f(y, x),
            )
    comparison.check(place)


def test_gradients_of_elementwise_methods(place):
    comparison = Comparison(CUBE)
    comparison.add("numbers", lambda x: x.clip(-0.5, 0.25), True)
    comparison.add("variables", lambda x: x.clip(x[:, :1] - 1, x[:, 1:2] + 1), True)
    comparison.add("round", lambda x: x * x.round(1), True)
    comparison.check_gradient(place)


def random_index(random, shape):
    def part(size):
        kind = random.integers(7)
        if kind == 0:
            return int(random.integers(-size, size))
        if kind in (1, 2):
            bounds = [None, None, *range(-size - 2, size + 3)]
            return slice(*random.choice(bounds, 2), random.choice([None, 1, 2, -1, -2, 7]))
        if kind in (3, 4):
            return random.integers(
                -size, size, [(2,), (2,), (1,), (3, 1), (3, 2)][random.integers(5)]
            )
        return slice(None)

    parts = [part(size) for size in shape]
    begin, end = sorted(random.integers(0, len(shape) + 1, 2))
    parts[begin:end] = [parts[begin:end], [Ellipsis], parts[begin:end]][random.integers(3)]
    for _ in range(random.integers(3)):
        parts.insert(random.integers(len(parts) + 1), None)
    return tuple(parts)


def keeps_the_rows(index, shape):
    """Whether the index leaves the first axis alone, and first."""
    spelled = [part for part in index if part is not None and part is not Ellipsis]
    first = index[1] if index[0] is Ellipsis and len(spelled) == len(shape) else index[0]
    if first is not Ellipsis and (
        not isinstance(first, slice) or first not in (slice(None), slice(None, None, 1))
    ):
        return False
    rows = 11  # No array has an axis of this size.
    return np.zeros((rows, *shape[1:]))[index].shape[0] == rows


@pytest.mark.parametrize("open_axes", [(), (1, 2, 3)])
@pytest.mark.parametrize("as_variables", [False, True])
def test_random_indices(open_axes, as_variables, place):
    random = np.random.default_rng(len(open_axes) + as_variables)
    comparison = Comparison(CUBE.reshape(5, 3, 2, 2), open_axes)
    for _ in range(150):
        index = ours = random_index(random, comparison.value.shape)
        if as_variables:
            ours = tuple(comparison.fed(p) if isinstance(p, np.ndarray) else p for p in index)
        comparison.add(
            repr(index),
            lambda x, index=ours: x[index],
            keeps_the_rows(index, comparison.value.shape),
            lambda x, index=index: x[index],
        )
    comparison.check(place)
    comparison.check_gradient(place)


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "float64"])
def test_chosen_indices(dtype, place):
    comparison, at = Comparison((CUBE * 3).astype(dtype)), np.s_
    for keeps_rows, index in [
        (False, at[-1]),
        (False, at[4, -3, np.int8(0)]),
        (False, at[0, 0, 0, None, None]),
        (False, at[::-1]),
        (False, at[[]]),
        (False, at[-(10**30) : 10**30 : 10**30]),
        (True, at[()]),
        (True, at[..., ::-1]),
        (True, at[:, np.array(1)]),
        (True, at[:, []]),
        (True, at[:, [True, False, True]]),
        (True, at[:, CUBE[0] > 0]),
        (True, at[:, range(2), np.array([3, 0], np.uint16)]),
        (False, at[:, [0, 1], ..., [2, 3]]),
    ]:
        comparison.add(repr(index), lambda x, index=index: x[index], keeps_rows)
    comparison.check(place)


def test_a_table_takes_the_sequences_of_its_index(place):
    table = CUBE.reshape(5, 12)
    with lf.Program() as program:
        rows = lf.input("table", [5, 12], "float64")
        ids = lf.input("ids", dtype="int32", lod_level=1)
        lf.output("column", rows[ids])
        lf.output("vector", rows[ids[:, 0]])
        lf.output("pairs", rows[ids, [0, -1]])
        lf.output("columns", rows[:, ids])
    ids = np.array([[4], [-1], [0], [2], [2]], np.int32)
    results = lf.Model(program, place)(table=table, ids=lf.LoDTensor(LOD, ids))
    expected = table[ids], table[ids[:, 0]], table[ids, [0, -1]], table[:, ids]
    for result, values, lod in zip(results.values(), expected, [LOD, LOD, LOD, []], strict=True):
        assert_array_equal(result.numpy(), values, strict=True)
        assert result.lod == lod


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x[5],
        lambda x, i: x[-6],
        lambda x, i: x[[0, 5]],
        lambda x, i: x[[-6]],
        lambda x, i: x[:, i],
        lambda x, i: x[:, -i - 1],
        lambda x, i: x[:, [0], i + 1],
        lambda x, i: x[[0], :, i + 1],
    ],
)
def test_an_index_outside_its_axis_ends_the_run(function, place):
    with lf.Program() as program:
        lf.output("y", function(lf.input("x", [-1, 3, 4]), lf.input("i", [1], "int64")))
    with pytest.raises(lf.Error, match="is outside an axis"):
        lf.Model(program, place)(x=CUBE, i=[3])


def test_a_batch_with_no_rows_has_no_maximum(place):
    with lf.Program() as program:
        x = lf.input("x", [-1, 3, 4], lod_level=1)
        kept = [
            x.max(1),
            x.std(-1),
            x[:, ::-2, 0],
            x[:, [[0], [2]], [1]],
            x.reshape(x.shape[0], -1),
        ]
        whole = x.max()
    model = lf.Model(program, place)
    for var, result in zip(kept, model.function(kept)(x=[[], []]).values(), strict=True):
        assert (result.shape, result.lod) == ((0, *var.shape[1:]), [[0, 0, 0]])
    with pytest.raises(lf.Error, match="no elements"):
        model.function(whole)(x=[[], []])


def test_squeezing_an_axis_that_turns_out_longer_ends_the_run():
    with lf.Program() as program:
        lf.output("y", lf.input("x", [-1, 3, 4]).squeeze(0))
    with pytest.raises(lf.Error, match="cannot remove axis 0"):
        lf.Model(program)(x=CUBE)


def test_mistakes_raise_at_their_line():
    with lf.Program():
        x, i = lf.input("x", [-1, 3, 4]), lf.input("i", [2], "int64")
        for error, message, mistake in [
            (IndexError, "index 3 is outside an axis of size 3", lambda: x[:, 3]),
            (IndexError, "index -5 is outside", lambda: x[..., [0, -5]]),
            (IndexError, "too many", lambda: x[0, 0, 0, 0]),
            (IndexError, "only one", lambda: x[..., 0, ...]),
            (IndexError, "not 1.5", lambda: x[1.5]),
            (IndexError, "not True", lambda: x[True]),
            (IndexError, "not 'a'", lambda: x["a"]),
            (IndexError, "must hold integers", lambda: x[x]),
            (IndexError, "do not broadcast", lambda: x[:, i, [0, 1, 2]]),
            (IndexError, "does not fit", lambda: x[:, [True, False]]),
            (TypeError, "ops.where", lambda: x[x > 0]),
            (TypeError, "bounds of a slice", lambda: x[:i]),
            (ValueError, "cannot be 0", lambda: x[::0]),
            (lf.Error, "no axis 3", lambda: x.sum(3)),
            (lf.Error, "no axis -4", lambda: x.argmax(-4)),
            (lf.Error, "twice", lambda: x.mean((1, -2))),
            (lf.Error, "floating-point dtype", lambda: x.mean(1, "int32")),
            (lf.Error, "no tensor holds int16", lambda: x.sum(1, "int16")),
            (lf.Error, "each axis", lambda: x.transpose(1, 0)),
            (lf.Error, "not all 1", lambda: x.squeeze(1)),
            (lf.Error, "only one size", lambda: x.reshape(4, -1, -1)),
            (lf.Error, "positive", lambda: x.reshape(0, 12)),
            (lf.Error, "cannot reshape", lambda: i.reshape(3)),
            (TypeError, "use its methods", lambda: np.sum(x)),
            (TypeError, "needs a variable", lambda: ops.maximum(1, 2)),
        ]:
            with pytest.raises(error, match=message):
                mistake()


IN_A_CELL = {
    "sum": lambda h: h - h.sum(1, keepdims=True) / 4,
    "moments": lambda h: (h - h.mean(-1)[:, None]) / (h.std(-1, keepdims=True) + 1),
    "var": lambda h: h * h.var(1, ddof=1).reshape(-1, 1),
    "extremes": lambda h: h.clip(0) * h.clip(0).min(1)[..., None] + h - h.max(1, keepdims=True),
    "ties": lambda h: h * h.clip(-0.1, 0.1).max(1)[:, None],
    "any": lambda h: h * (h > 0.5).any(1, keepdims=True).astype(h.dtype),
    "all": lambda h: h * (h > -0.5).all(1, keepdims=True).astype(h.dtype),
    "columns": lambda h: h * h[:, -1, None] + h[..., 1:2].squeeze(1)[:, None],
    "ravel": lambda h: h + h[:, :1].ravel().reshape(-1, 1).transpose(0, 1),
    "elementwise": lambda h: h.clip(-0.5, h[:, :1] + 0.7) + h.round(1).astype(h.dtype),
    "functions": lambda h: ops.rms_norm(ops.maximum(ops.silu(h), ops.minimum(ops.erf(h), 0.1))),
}
ROW_WISE = {
    "prod": lambda x: x * x.prod(1, keepdims=True),
    "cumsum": lambda x: x.cumsum(1),
    "argmax": lambda x: x * x.argmax(1, keepdims=True) + x.argmin(1)[:, None],
    "steps": lambda x: x[:, ::-1] * x[:, 1::4],
    "arrays": lambda x: x[:, [2, 0, -1, 2]],
    "two arrays": lambda x: x.reshape(-1, 2, 2)[:, [[0], [1]], [1, 0]].reshape(-1, 4),
    "swapaxes": lambda x: x.reshape(-1, 2, 2).swapaxes(1, 2).reshape(x.shape[0], -1),
}


def expect_a_cell_like_the_plain_loop(step, place):
    with lf.Program() as program:
        y = lf.scan(step, 4, lf.input("x", [-1, 4], "float64", lod_level=1))[1]
        loss = (y * y).sum()
    assert program.explain()[0].path == "cell", program.explain()
    x = lf.LoDTensor([[0, 4, 4, 15]], CUBE.reshape(15, 4))
    fast, plain = (
        lf.Model(program, place, optimize=optimize).gradients(loss, "x")(x=x)
        for optimize in (True, False)
    )
    for name, expected in plain.items():
        assert_allclose(fast[name], expected, 1e-9, 1e-9, equal_nan=False)


@pytest.mark.parametrize("name", IN_A_CELL)
def test_a_cell_takes_methods_of_its_state(name, place):
    def step(h, x):
        h = ops.tanh(IN_A_CELL[name](layers.Linear(4)(h) + x))
        return h, h

    expect_a_cell_like_the_plain_loop(step, place)


@pytest.mark.parametrize("name", ROW_WISE)
def test_other_methods_that_keep_the_rows_move_out_of_the_loop(name, place):
    def step(h, x):
        h = ops.tanh(layers.Linear(4)(h) + ROW_WISE[name](x))
        return h, ROW_WISE[name](h)

    expect_a_cell_like_the_plain_loop(step, place)
