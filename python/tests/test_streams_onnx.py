"""Streams of ONNX models. The reference is a session of ONNX Runtime for each stream."""

import json
import random

import numpy as np
import pytest

import lodflow as lf

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


class Reference:
    def __init__(self, file, state, first):
        self.session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
        self.state, self.first, self.kept = state, first, {}

    def __call__(self, key, **feeds):
        names = [output.name for output in self.session.get_outputs()]
        arrays = self.session.run(names, feeds | self.kept.get(key, self.first))
        results = dict(zip(names, arrays, strict=True))
        self.kept[key] = {fed: results.pop(output) for output, fed in self.state.items()}
        return results


def graph(tmp_path, text, **weights):
    """From ONNX's own syntax, with random weights of the given shapes."""
    model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 17]> ' + text)
    generator = np.random.default_rng(0)
    for name, shape in weights.items():
        values = generator.standard_normal(shape, np.float32) / 2
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.save(model, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=1e-4 * max(1, abs(theirs).max()), strict=True)


@pytest.mark.parametrize("name", ["silero-vad", "silero-vad-whisper", "dtln-1", "dtln-2", "gtcrn"])
def test_published_models(models, name, place):
    folder = models.parent / "onnx" / name
    described = json.loads((folder / "inputs.json").read_text())
    state, inputs = described["state"], described["inputs"]
    fixed = {
        n: np.full(x["shape"], x["value"], x["dtype"]) for n, x in inputs.items() if "value" in x
    }
    reference = Reference(folder / "model.onnx", state, {n: fixed.pop(n) for n in state.values()})
    ((signal, frame),) = [(n, x) for n, x in inputs.items() if "low" in x]
    streams = lf.load(folder / "model.onnx", place).streams(state=state)
    (output,) = streams.outputs
    draw, generator = random.Random(0), np.random.default_rng(0)
    for turn in range(8):
        keys = draw.sample(range(9), draw.randint(1, 9))
        shapes = [(draw.randint(0, 3), *frame["shape"][1:]) for _ in keys]
        chunks = [generator.uniform(frame["low"], frame["high"], s).astype("f") for s in shapes]
        results = streams(keys, {signal: chunks} | fixed)[output]
        for key, chunk, ours in zip(keys, chunks, results, strict=True):
            theirs = [reference(key, **{signal: x[None]}, **fixed)[output] for x in chunk]
            assert_close(ours.numpy(), np.concatenate(theirs)) if theirs else None
            assert len(ours) == len(chunk)
        (streams.close if turn % 2 else streams.reset)(keys[:1])
        reference.kept.pop(keys[0], None)
    assert "in batches" in streams.explain()
    assert "one by one" not in streams.explain() and "once for each" not in streams.explain()


def test_silero_in_each_form_and_at_both_rates(models):
    file, state = models.parent / "onnx/silero-vad/model.onnx", {"stateN": "state"}
    model, x = lf.load(file), noise(3, 576) / 4
    reference = Reference(file, state, {"state": np.zeros((2, 1, 128), "f")})
    rates = [16000, 8000, 16000]
    theirs = [
        reference(i, input=x[i : i + 1], sr=np.array(rates[i]))["output"].item() for i in range(3)
    ]
    for form in (x, list(x), list(x[:, None]), x.tolist(), x[:, None].astype(float)):
        ours = model.streams(state=state)([0, 1, 2], input=form, sr=rates)["output"]
        np.testing.assert_allclose(ours.numpy().ravel(), theirs, atol=1e-5)

    streams = model.streams(state=state)
    bad = np.where([[True], [False], [False]], np.nan, x)
    ours = streams([0, 1, 2], input=bad, sr=16000)["output"].numpy()
    assert np.isnan(ours[0]) and ours[2] == pytest.approx(theirs[2], abs=1e-5)
    assert "in batches" in streams.explain()


GRU = """g (float[{x}] x, float[1, B, 5] h) => (float[{y}] y, float[1, B, 5] hn) {{
    {before} steps, hn = GRU <hidden_size = 5> (t, w, r, , , h)
    axes = Constant <value_ints = [1]> () all = Squeeze(steps, axes) {after} }}"""
LAYOUTS = {
    "time first": {
        "x": "T, B, 4",
        "y": "T, B, 5",
        "before": "t = Identity(x)",
        "after": "y = Identity(all)",
    },
    "batch first": {
        "x": "B, T, 4",
        "y": "B, T, 5",
        "before": "t = Transpose <perm = [1, 0, 2]> (x)",
        "after": "y = Transpose <perm = [1, 0, 2]> (all)",
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_chunks_of_any_length(tmp_path, layout, place):
    file = graph(tmp_path, GRU.format(**LAYOUTS[layout]), w=(1, 15, 4), r=(1, 15, 5))
    reference = Reference(file, {"hn": "h"}, {"h": np.zeros((1, 1, 5), "f")})
    streams, axis = lf.load(file, place).streams(state={"hn": "h"}), int(layout == "time first")
    for turn in range(20):
        lengths = [1 + turn, 3, 3, 1, 1, 21 + turn]
        chunks = [noise(length, 4, seed=turn * 6 + i) for i, length in enumerate(lengths)]
        for key, ours in enumerate(streams(range(6), x=chunks)["y"]):
            assert_close(
                ours.numpy(), reference(key, x=np.expand_dims(chunks[key], axis))["y"].squeeze(axis)
            )
    whole = np.expand_dims(noise(3, 4), axis)
    assert_close(streams([0], x=[whole])["y"].numpy(), reference(0, x=whole)["y"])
    assert "in batches" in streams.explain() and "any but these 32" in streams.explain()


def test_results_have_rows_for_frames_even_if_there_are_none(tmp_path):
    file = graph(tmp_path, GRU.format(**LAYOUTS["batch first"]), w=(1, 15, 4), r=(1, 15, 5))
    streams = lf.load(file).streams(state={"hn": "h"})
    results = [streams(["a"], x=x) for x in ([noise(0, 4)], [noise(2, 4)], noise(1, 4), [[]])]
    shapes = [result["y"].numpy().shape for result in [*results, streams.close(["a"])]]
    assert shapes == [(0, 5), (2, 5), (1, 5), (0, 5), (0, 5)]


def test_an_item_for_each_key_serves_all_its_frames(tmp_path):
    text = """g (float[1, 4] x, float[1, 4] e, float[1, 4] s) => (float[1, 4] y, float[1, 4] sn) {
        y = Mul(x, e) sn = Add(s, y) }"""
    streams = lf.load(graph(tmp_path, text)).streams(state={"sn": "s"})
    x, e = [noise(3, 4), noise(0, 4), noise(2, 4)], noise(3, 4, seed=1)
    for form in (e, list(e), e.tolist()):
        ours = streams(range(3), x=x, e=form)["y"].numpy()
        assert_close(ours, np.concatenate([x[0] * e[0], x[2] * e[2]]))


# Simply enlarging the first axis would let one of a batch of streams see another.
@pytest.mark.parametrize(
    ("body", "verdict"),
    [
        ("m = ReduceMean(x) y = Sub(x, m)", "in batches"),
        ("y = Softmax <axis = 0> (x)", "in batches"),
        ("t = Transpose(x) p = MatMul(w, t) y = Transpose(p)", "in batches"),
        (
            "t = Transpose(x) p = MatMul(t, s) q = Add(p, w) y = ReduceMax <axes = [0]> (q)",
            "in batches",
        ),
        (
            "t = Transpose(x) k = Constant <value_ints = [4]> () "
            "v, i = TopK <axis = 0> (t, k) y = Transpose(v)",
            "once for each",
        ),
        (
            "z = Constant <value_float = 0.0> () m = ReduceSum <keepdims = 0> (x) "
            "c = Less(m, z) y = If (c) "
            "<then_branch = a () => (float[1, 4] o) { o = Neg(x) }, "
            "else_branch = b () => (float[1, 4] o) { o = Exp(x) }>",
            "one by one",
        ),
    ],
)
def test_no_graph_mixes_streams(tmp_path, body, verdict, place):
    text = "g (float[1, 4] x, float[1, 4] s) => (float[1, 4] y, float[1, 4] sn)"
    text += f" {{ {body} sn = Add(s, y) }}"
    file = graph(tmp_path, text, w=(4, 4))
    reference = Reference(file, {"sn": "s"}, {"s": np.zeros((1, 4), "f")})
    streams = lf.load(file, place).streams(state={"sn": "s"})
    for turn in range(3):
        x = noise(5, 4, seed=turn)
        theirs = np.concatenate([reference(key, x=x[key : key + 1])["y"] for key in range(5)])
        assert_close(streams(range(5), x=x)["y"].numpy(), theirs)
    assert verdict in streams.explain()


GROWING = """g (float[1, 4] x, float[P, 4] past) => (float[1, 4] y, float[Q, 4] present) {
    present = Concat <axis = 0> (past, x) y = ReduceMean <axes = [0]> (present) }"""


def test_a_state_that_grows_needs_its_first_value(tmp_path, place):
    model, x = lf.load(graph(tmp_path, GROWING), place), noise(50, 4)
    with pytest.raises(lf.Error, match="needs an initial value"):
        model.streams(state={"present": "past"})(["a"], x=[x])
    streams = model.streams(state={"present": "past"}, initial={"past": np.zeros((0, 4))})
    for ours in streams(["a", "b"], x=[x, x])["y"]:
        assert_close(ours.numpy(), x.cumsum(0) / np.arange(1, 51, dtype="f")[:, None])


def test_a_failure_in_a_later_frame_changes_no_stream(tmp_path, place):
    text = """g (int64[1] id, float[1, 4] s) => (float[1, 4] y, float[1, 4] sn) {
        row = Gather(w, id) sn = Add(s, row) y = Neg(sn) }"""
    streams = lf.load(graph(tmp_path, text, w=(3, 4)), place).streams(state={"sn": "s"})
    first = streams(["a", "b"], id=[[0, 1], [2]])["y"]
    before = streams.save("a")
    with pytest.raises(lf.Error, match="9"):
        streams(["a", "c"], id=[[0, 1], [2, 9]])
    assert list(streams) == ["a", "b"] and streams.save("a") == before
    streams.restore("copy", before)
    again = streams(["copy", "a", "b"], id=[[2], [2], []])["y"].numpy()
    assert_close(again, np.stack([first.numpy()[1:].sum(0)] * 2))


def test_mistakes_in_the_state(tmp_path):
    model = lf.load(
        graph(tmp_path, GRU.format(**LAYOUTS["time first"]), w=(1, 15, 4), r=(1, 15, 5))
    )
    for options, message in [
        ({}, r"state must be named, from an output \(y, hn\) to an input \(x, h\)"),
        ({"state": {"h": "hn"}}, "must change places"),
        ({"state": {"hm": "h"}}, "the outputs are y, hn"),
        ({"state": {"hn": "g"}}, "the inputs are x, h"),
        ({"state": {"hn": "h"}, "initial": {"h": np.zeros((1, 1, 4))}}, "initial value of 'h'"),
        ({"state": {"hn": "h"}, "window": 3}, "window"),
    ]:
        with pytest.raises(lf.Error, match=message):
            model.streams(**options)
    with pytest.raises(lf.Error, match="'h' is state"):
        model.streams(state={"hn": "h"})(["a"], x=[noise(2, 1, 4)], h=np.zeros((1, 1, 5)))
    with pytest.raises(lf.Error, match=r"declared as \[-1, -1, 4\], which chunks of \[-1, 3\]"):
        model.streams(state={"hn": "h"})(["a"], x=[noise(2, 3)])
