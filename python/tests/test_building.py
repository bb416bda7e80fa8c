import inspect
import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import lodflow as lf
from lodflow import LoDTensor, layers, ops

RANDOM = np.random.default_rng(0)
X = LoDTensor.from_lengths([3, 0, 1, 4], RANDOM.uniform(0.5, 2, (8, 4)).astype(np.float32))


@pytest.fixture
def program():
    with lf.Program() as program:
        yield program


@pytest.fixture
def x(program):
    return lf.input("x", [-1, 4], lod_level=1)


@pytest.fixture
def run(program, place):
    def run(*variables, **feeds):
        results = lf.Model(program, place).function(variables)(feeds)
        return [results[variable.name] for variable in variables]

    return run


def test_every_operator_is_a_documented_function():
    assert {"lstm", "while_", "sequence_pool"} <= set(dir(ops)) and "lstm_grad" not in dir(ops)
    for name in dir(ops):
        function = getattr(ops, name)
        assert function.__name__ == name and function.__doc__
    assert inspect.signature(ops.lstm).parameters["use_peepholes"].default is True
    assert "H0: The first output" in ops.lstm.__doc__
    with pytest.raises(AttributeError, match="is it 'sequence_pool'"):
        ops.sequence_pol()


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, b: (x + b) * (b - x) / (b / x),
        lambda x, b: 1 - 2 * x + (3 + x) / 4 - np.float32(2) / x - 1,
        lambda x, b: abs(-x) ** 1.5 + x**2 + x**b,
        lambda x, b: x[:, 1:3] * x[:, -2:],
        lambda x, b: x > 1,
        lambda x, b: b <= x,
    ],
)
def test_arithmetic_is_numpys_and_keeps_the_sequences(formula, x, run):
    bias = np.array([0.5, 1, 1.5, 2], np.float32)
    (result,) = run(formula(x, lf.input("b", [4])), x=X, b=bias)
    assert result.lod == X.lod
    assert_allclose(result, formula(X.numpy(), bias), 1e-5, 1e-5)


def test_functions_return_the_outputs_asked_for(x, run):
    values, places = ops.top_k(x, k=1, outputs=("Out", "Indices"))
    _, right = ops.split(x, sections=[1, 3], axis=1)
    column = ops.unstack(x, axis=1, count=4)[2]
    results = run(values, places, right, column, ops.cast(x, out_dtype=np.int32), x=X)
    rows = X.numpy()
    expected = rows.max(1), rows.argmax(1), rows[:, 1:], rows[:, 2], rows.astype(int)
    for result, array in zip(results, expected, strict=True):
        assert_allclose(result.numpy().squeeze(), array)


def test_a_mistake_raises_at_its_line_and_building_goes_on(x, run):
    w = lf.parameter("w", [3, 2])
    with pytest.raises(lf.Error, match="4 columns but Y has 3 rows") as caught:
        lf.scan(lambda h, row: (h, row @ w), 2, x)
    assert any(entry.name == "<lambda>" for entry in caught.traceback)
    ids = lf.input("ids", dtype="int64")
    for error, message, mistake in [
        (lf.Error, "pooltype", lambda: ops.sequence_pool(x, pooltype="LEAST")),
        (TypeError, "mean .pooltype", lambda: ops.sequence_pool(x, pool_type="MAX")),
        (TypeError, "too many positional", lambda: ops.concat(x, x)),
        (TypeError, "not ndarray", lambda: ops.tanh(np.ones(2))),
        (TypeError, "numbers or text", lambda: ops.scale(x, scale=x)),
        (TypeError, "no value", lambda: bool(x > 0)),
        (lf.Error, "no output Y", lambda: ops.tanh(x, outputs="Y")),
        (lf.Error, "in parentheses", lambda: ids > 0 & ids),
        (lf.Error, "cast them", lambda: ids @ ids),
        (lf.Error, "'x' is taken", lambda: lf.output("x", x)),
        (lf.Error, r"\[-1, 4\]", lambda: lf.input("y", [4], lod_level=1)),
        (lf.Error, "floating-point rows", lambda: layers.LSTM(2)(ids)),
    ]:
        with pytest.raises(error, match=message):
            mistake()
    assert_allclose(run(-x, x=X)[0], -X.numpy())


def test_a_variable_stays_in_its_program():
    with lf.Program():
        x = lf.input("x")
    with pytest.raises(lf.Error, match="no program is being built"):
        ops.tanh(x)
    with lf.Program(), pytest.raises(lf.Error, match="another program"):
        ops.tanh(x)


@pytest.mark.parametrize("reverse", [False, True])
def test_scan_matches_a_python_loop(reverse, x, run):
    def step(state, inputs, gain):
        (h, total), (row, square) = state, inputs
        return (h * 0.5 + row * gain, total + square), (h, row - total)

    first, gains = RANDOM.normal(size=(2, 4, 4))
    first[1] = -np.inf
    h0, gain = lf.input("h0", [-1, 4]), lf.input("gain", [-1, 4])
    finals, outputs = lf.scan(step, (h0, 4), (x, x**2), static=gain, reverse=reverse)
    results = run(*finals, *outputs, x=X, h0=first, gain=gains)

    for i, sequence in enumerate(X):
        state = first[i], np.zeros(4)
        for t in sorted(range(len(sequence)), reverse=reverse):
            row = sequence.numpy()[t]
            state, expected = step(state, (row, row**2), gains[i])
            assert_allclose([result[i][t].numpy() for result in results[2:]], expected, 1e-5, 1e-5)
        assert_allclose([result[i].numpy() for result in results[:2]], state, 1e-5, 1e-5)


def test_scans_nest_over_two_levels(program, run):
    def over_sentences(total, sentence):
        number, _ = lf.scan(lambda n, digit: (n * 10 + digit, None), 1, sentence)
        return total + number, number

    totals, numbers = lf.scan(over_sentences, 1, lf.input("digits", lod_level=2))
    totals, numbers = run(totals, numbers, digits=[[[1, 2], [], [3]], [], [[4, 5, 6]]])
    assert (totals.tolist(), numbers.tolist()) == ([15, 0, 456], [[12, 0, 3], [], [456]])


def test_scan_refuses_what_would_mix_up_sequences(x):
    pooled, deep, leaked = ops.sequence_pool(x), lf.input("deep", lod_level=2), []
    lf.scan(lambda h, row: (h, leaked.append(row)), 4, x)
    for error, message, mistake in [
        (lf.Error, "`static`", lambda: lf.scan(lambda h, row: (h + pooled, h), 4, x)),
        (lf.Error, "inside a loop", lambda: ops.tanh(leaked[0])),
        (lf.Error, "one level", lambda: lf.scan(lambda h, row: (h, h), 1, deep, reverse=True)),
        (lf.Error, "takes 2 state", lambda: lf.scan(lambda h, row: (row, row), (4, 4), x)),
        (lf.Error, "cannot be updated", lambda: lf.scan(lambda h, row: (row, row), 3, x)),
        (TypeError, "the pair", lambda: lf.scan(lambda h, row: h, 4, x)),
    ]:
        with pytest.raises(error, match=message):
            mistake()


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("kind", [layers.LSTM, layers.GRU])
def test_a_layers_step_in_a_scan_is_the_layer(kind, reverse, program, x, place):
    layer = kind(3, reverse=reverse)
    h0 = lf.input("h0", [-1, 3])
    initial = (h0, h0 * 2) if kind is layers.LSTM else h0
    outputs = layer(x, initial), lf.scan(layer.step, initial, x, reverse=reverse)[1]
    losses = [output**2 for output in outputs]
    model = lf.Model(program, place)
    assert len(model.scope) == 3
    feeds = {"x": X, "h0": RANDOM.normal(size=(4, 3))}
    fused, scanned = (model.gradients(loss, [x, h0, *model.scope])(feeds) for loss in losses)
    for expected, actual in zip(fused.values(), scanned.values(), strict=True):
        assert np.any(expected.numpy())
        assert_allclose(actual, expected, 1e-4, 1e-5)


def test_attention_matches_its_formula(program, x, place):
    lf.output("y", layers.Attention(6, name="a")(x))
    model = lf.Model(program, place)
    w = {name.removeprefix("a."): value.numpy() for name, value in model.scope.items()}
    for sequence, result in zip(X, model(x=X)["y"], strict=True):
        q, k, v = (sequence.numpy() @ w[role] for role in ("query", "key", "value"))
        weights = np.exp(q @ k.T / np.sqrt(6))
        assert_allclose(result, weights / weights.sum(1)[:, None] @ v @ w["output"], 1e-4, 1e-5)


def test_a_wide_beam_finds_the_best_of_all_sequences(program, place):
    start, end, length = 3, 0, 3
    table = lf.parameter("table", [4, 3], lf.gaussian(1))

    def step(state, tokens):
        state = state * 0.5 + ops.lookup_table(table, tokens)
        return state, ops.log_softmax(state)

    first = lf.input("first", [-1, 3])
    found = lf.beam_search(step, first, start=start, end=end, beam_size=27, max_length=length)
    model = lf.Model(program, place)
    rows, firsts = model.scope[table].numpy(), RANDOM.normal(size=(3, 3))

    def score(state, tokens):
        total = 0
        for previous, token in itertools.pairwise([start, *tokens]):
            state = state * 0.5 + rows[previous]
            total += state[token] - np.log(np.exp(state).sum())
        return total

    candidates = {
        tokens[: tokens.index(end) + 1] if end in tokens else tokens
        for tokens in itertools.product(range(3), repeat=length)
    }
    search = model.function(found)
    hypotheses, scores = (result.tolist() for result in search(first=firsts).values())
    for source, state in enumerate(firsts):
        ranked = sorted((score(state, tokens), list(tokens)) for tokens in candidates)[::-1]
        assert hypotheses[source] == [tokens for _, tokens in ranked]
        assert_allclose(scores[source], [total for total, _ in ranked], 1e-4)
    assert search(first=[])[found[0].name].tolist() == []


def test_stop_gradient_cuts_one_path(program, x, place):
    loss = x * lf.stop_gradient(x)
    assert_allclose(lf.Model(program, place).gradients(loss, x)(x=X)["x@GRAD"], X)


def test_a_programs_text_loads(program, x, tmp_path):
    lf.output('odd "name"\n', lf.scan(lambda h, row: (h + row, None), 4, x)[0])
    (tmp_path / "sum.pbtxt").write_text(str(program))
    sums = lf.load(tmp_path / "sum.pbtxt")(x=X)['odd "name"\n']
    assert_allclose(sums, X.to_padded().sum(1), 1e-6)
