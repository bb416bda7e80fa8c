"""The products inside recurrent operators at a lower precision on the CPU, against float32."""

import itertools

import numpy as np
import pytest

import lodflow as lf
from lodflow import layers, ops

UNITS = 184


def rows(lengths, width=8):
    generator = np.random.default_rng(0)
    return [generator.standard_normal((length, width), np.float32) for length in lengths]


def error(ours, theirs):
    return np.linalg.norm(np.asarray(ours) - theirs) / np.linalg.norm(theirs)


def projected(x):
    shapes = {"w": [64, 4 * UNITS], "projection": [UNITS, 64], "b": [1, 7 * UNITS]}
    weights = [lf.parameter(name, shape, lf.uniform(0.1)) for name, shape in shapes.items()]
    return ops.lstmp(layers.Linear(4 * UNITS)(x), *weights)


CAUSAL = {
    "lstm": lambda x: layers.LSTM(UNITS)(x),
    "gru": lambda x: layers.GRU(UNITS)(x),
    "sequence_rnn": lambda x: layers.GRU(UNITS, reset_after=True)(x),
    "cell": lambda x: lf.scan(layers.GRU(UNITS).step, UNITS, x)[1],
}
LAYERS = CAUSAL | {
    "lstmp": projected,
    "lstm_pair": lambda x: layers.LSTM(UNITS, bidirectional=True)(x),
    "gru_pair": lambda x: layers.GRU(UNITS, bidirectional=True)(x),
    "cell_pair": lambda x: CAUSAL["cell"](x) + CAUSAL["cell"](x),
}


def model_of(layer, precision="int8", width=8, **options):
    """With 8 columns of input, only the state's product is large enough to be rounded."""
    with lf.Program() as program:
        lf.output("y", layer(lf.input("x", [-1, width], lod_level=1)))
    return lf.Model(program, precision=precision, **options)


@pytest.mark.parametrize("name", LAYERS)
def test_the_error_does_not_grow_along_a_sequence(name):
    x = rows([2000])
    exact, int8, bfloat16 = (
        model_of(LAYERS[name], precision)(x=x)["y"].numpy()
        for precision in ("float32", "int8", "bfloat16")
    )
    early, late = (error(int8[part], exact[part]) for part in (slice(300), slice(-300, None)))
    assert 1e-4 < late < min(0.01, 1.3 * early)
    assert error(bfloat16, exact) < 0.01


def test_the_inputs_product_is_rounded_too():
    def layer(x):
        return layers.GRU(32, reset_after=True)(x)

    x = rows([50], 400)
    exact, rounded = (model_of(layer, p, 400)(x=x)["y"].numpy() for p in ("float32", "int8"))
    assert 1e-4 < error(rounded, exact) < 0.03


@pytest.mark.parametrize(("width", "units"), [(8, UNITS), (400, 32)])
def test_paddles_rnn(width, units):
    with lf.Program() as program:
        x, first = lf.input("x", [-1, 2, width]), lf.parameter("h", [1, 2, units], lf.uniform(1))
        weights = [lf.parameter(f"w{k}", [3 * units, k], lf.uniform(0.1)) for k in (width, units)]
        lf.output("y", ops.rnn(x, [first], weights, mode="GRU", outputs=("Out",))[0])
    x = np.stack(rows([200, 200], width), 1)
    exact, rounded = (lf.Model(program, precision=p)(x=x)["y"].numpy() for p in ("float32", "int8"))
    assert 1e-4 < error(rounded, exact) < 0.02


def test_small_layers_and_training_stay_in_float32():
    x = rows([20])
    exact, rounded = (model_of(lambda x: layers.LSTM(64)(x), p) for p in ("float32", "int8"))
    np.testing.assert_array_equal(rounded(x=x)["y"].numpy(), exact(x=x)["y"].numpy())
    exact, rounded = (model_of(LAYERS["lstm"], p) for p in ("float32", "int8"))
    assert lf.Trainer(rounded, "y").step(x=x) == lf.Trainer(exact, "y").step(x=x)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("name", LAYERS)
def test_a_sequence_affects_no_other(name, threads):
    model, x = model_of(LAYERS[name], threads=threads), rows([40, 0, 9, 40, 1, *[5] * 100])
    x[2][4, 0] = np.nan
    x[3] *= 1e6
    together = [y.numpy() for y in model(x=x)["y"]]
    assert [i for i, y in enumerate(together) if np.isnan(y).any()] == [2]
    for i in (0, 4, 104):
        np.testing.assert_allclose(together[i], model(x=[x[i]])["y"].numpy(), atol=1e-6)


@pytest.mark.parametrize("name", CAUSAL)
def test_chunks_give_the_whole_call(name):
    model, x = model_of(CAUSAL[name], width=64), rows([200, 200], 64)
    streams = model.streams()
    chunks = [
        streams(["a", "b"], x=[one[begin:end] for one in x])["y"].numpy().reshape(2, -1, UNITS)
        for begin, end in itertools.pairwise([0, 1, 2, 9, 60, 200])
    ]
    whole = model(x=x)["y"].numpy().reshape(2, -1, UNITS)
    np.testing.assert_allclose(np.concatenate(chunks, 1), whole, atol=1e-6)


@pytest.mark.parametrize(
    ("node", "gates"), [("LSTM<", 4), ("GRU<", 3), ("GRU<linear_before_reset = 1,", 3)]
)
def test_batched_onnx_streams_give_the_whole_call(node, gates, tmp_path):
    onnx = pytest.importorskip("onnx")
    states = ["h", "c"][: gates - 2]

    def load(steps, precision):
        first, last = (
            ", ".join(f"float[1, 1, {UNITS}] {name}{suffix}" for name in states)
            for suffix in ("", "N")
        )
        model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 17]>
            layer (float[{steps}, 1, 64] x, {first}) => (float[{steps}, 1, 1, {UNITS}] y, {last}) {{
                y, {"N, ".join(states)}N = {node} hidden_size = {UNITS}>
                    (x, w, r, , , {", ".join(states)})
            }}""")
        for name, width in (("w", 64), ("r", UNITS)):
            values = np.array(rows([gates * UNITS], width)) / 10
            model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
        onnx.save(model, tmp_path / "model.onnx")
        return lf.load(tmp_path / "model.onnx", precision=precision)

    x = np.array(rows([300] * 3, 64))[:, :, None]
    x[2, 7] = np.nan
    streams = load(10, "int8").streams(state={f"{name}N": name for name in states})
    chunks = [streams([0, 1, 2], x=list(part))["y"].numpy() for part in np.split(x, 30, 1)]
    streamed = np.concatenate([y.reshape(3, 10, 1, 1, UNITS) for y in chunks], 1)
    assert np.isnan(streamed[2, 7:]).all()
    zeros = dict.fromkeys(states, np.zeros((1, 1, UNITS), np.float32))
    for i in range(2):
        exact, whole = (load(300, p)(x=x[i], **zeros)["y"].numpy() for p in ("float32", "int8"))
        np.testing.assert_allclose(streamed[i], whole, atol=1e-6)
        assert 1e-4 < error(whole, exact) < 0.02
