"""Streams of models over sequences. The reference is one call on the whole."""

import os
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from stream_support import WIDTH, check_streams, random_causal_program

import lodflow as lf
from lodflow import layers, ops


def rows(*lengths, width=4, seed=0):
    generator = np.random.default_rng(seed)
    return [generator.standard_normal((length, width), np.float32) for length in lengths]


def model_of(build, place="cpu", **options):
    with lf.Program() as program:
        lf.output("y", build(lf.input("x", [-1, 4], lod_level=1)))
    return lf.Model(program, place, **options)


def tagger(place="cpu"):
    return model_of(lambda x: layers.Conv1d(3, 3)(layers.LSTM(5)(x)), place)


def joined(*results, position=0):
    return np.concatenate([result["y"][position].numpy() for result in results])


@pytest.mark.parametrize("seed", range(int(os.environ.get("LODFLOW_RANDOM_STEPS", 1)) * 60))
def test_random_causal_models_with_random_cuts(seed, place):
    draw = random.Random(seed)
    model = lf.Model(random_causal_program(draw), place, optimize=seed % 6 > 0)
    lengths = [0, 1, 2, *(draw.randint(3, 30) for _ in range(3))]
    generator = np.random.default_rng(seed)
    sequences = {
        "x": rows(*lengths, width=WIDTH, seed=seed),
        "ids": [generator.integers(0, 5, (length, 1)) for length in lengths],
    }
    check_streams(model, sequences, {"context": rows(len(lengths), width=WIDTH)[0]}, draw)


def test_final_states_lengths_and_tokens(place):
    with lf.Program() as program:
        ids = lf.input("ids", [-1, 1], "int64", lod_level=1)
        x = layers.Embedding(5, 4)(ids)
        _, (h, c) = layers.LSTM(3, num_layers=2)(x, return_state=True)
        _, last = layers.GRU(3, reset_after=True)(x, return_state=True)
        lf.output("class", layers.Linear(2)(h[-1] + c[0] + ops.tanh(last)[0]))
        lf.output("total", lf.scan(lambda h, x: (h + x, h), 4, x)[0])
        lf.output("length", ops.sequence_lengths(x))
        lf.output(
            "pairs",
            ops.sequence_enumerate(ops.sequence_erase(ids, tokens=[0]), win_size=2, pad_value=9),
        )
    ids = [np.random.default_rng(n).integers(0, 5, (n, 1)) for n in (0, 1, 9, 20)]
    check_streams(lf.Model(program, place), {"ids": ids}, {}, random.Random(0))


def test_a_first_state_with_layers_is_remembered(place):
    with lf.Program() as program:
        x, first = lf.input("x", [-1, 4], lod_level=1), lf.input("first", [2, -1, 3])
        y = layers.GRU(3, num_layers=2)(ops.sequence_shift(x, shift=-2), first)
        lf.output("y", y * lf.input("gain", [1]))
    model, x = lf.Model(program, place), rows(1, 5)
    first = np.stack(rows(2, 2, width=3))
    streams = model.streams()
    start = streams(["a", "b"], x=x, first=first, gain=[2.0])
    end = streams.close(["b", "a"])
    whole = model(x=x, first=first, gain=[2.0])
    np.testing.assert_allclose(end["y"][1], whole["y"][0], atol=1e-6)
    np.testing.assert_allclose(
        np.concatenate([start["y"][1], end["y"][0]]), whole["y"][1], atol=1e-6
    )

    streams(["a"], x=x[:1], first=first[:, :1], gain=[2.0])
    streams(["b"], x=x[:1], first=first[:, :1], gain=[3.0])
    with pytest.raises(lf.Error, match="'gain', in which the streams 'a' and 'b' differ"):
        streams(["a", "b"], x=x)
    with pytest.raises(lf.Error, match="'first', which the stream 'c' has never had"):
        streams(["c"], x=x[:1], gain=[1.0])


def _beam(x):
    def step(state, _):
        return state, ops.log_softmax(state)

    state = ops.sequence_pool(x, pooltype="LAST")
    return lf.beam_search(step, state, start=0, end=1, beam_size=2, max_length=3)[1]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: layers.LSTM(3, bidirectional=True)(x), r"\(lstm\) needs the future"),
        (lambda x: layers.GRU(3, reverse=True)(x), r"\(gru\) needs the future"),
        (lambda x: layers.RNN(3, bidirectional=True)(x), r"\(sequence_rnn\) needs the future"),
        (lambda x: layers.Attention(4)(x), r"\(sequence_attention\) needs the future"),
        (lambda x: layers.CRF().decode(x), r"\(crf_decoding\).*needs the future"),
        (lambda x: ops.sequence_softmax(x[:, :1]), r"\(sequence_softmax\).*the future"),
        (lambda x: lf.scan(lambda h, x: (h + x, h), 4, x, reverse=True)[1], "sequence_reverse"),
        (
            lambda x: x - ops.sequence_expand_as(ops.sequence_pool(x), x),
            r"future.*\(sequence_pool\)",
        ),
        (lambda x: layers.GRU(4)(x, ops.sequence_pool(x)), r"\(gru\) may need the future"),
        (lambda x: layers.Attention(4, causal=True)(layers.Conv1d(4, 1, stride=2)(x), x), "future"),
        (lambda x: x - x.mean(0), r"\(reduce_mean\).*mix the streams"),
        (lambda x: ops.cumsum(x, axis=0), r"\(cumsum\).*mix the streams"),
        (lambda x: ops.flip(ops.sequence_pool(x), axis=[0]), r"\(flip\).*mix the streams"),
        (lambda x: lf.scan(lambda h, x: (h + x.mean(0), h), 4, x)[1], "step.*mix the streams"),
        (_beam, r"\(while\) is no scan"),
    ],
)
def test_refusals_name_the_operator(build, message):
    with pytest.raises(lf.Error, match=message):
        model_of(build).streams()


def test_a_window_bounds_the_keys(place):
    def attend(window):
        return model_of(lambda x: layers.Attention(4, 2, True, window=window)(x), place)

    streams = attend(None).streams(window=4)
    check_streams(attend(4), {"x": rows(40, 3)}, {}, random.Random(0), streams)
    sizes = set()
    for chunk in rows(5, 50, 1):
        streams(["a"], x=[chunk])
        sizes.add(len(streams.save("a")))
    assert len(sizes) == 1


def test_a_failed_call_changes_no_stream(place):
    with lf.Program() as program:
        x, ids = lf.input("x", [-1, 4], lod_level=1), lf.input("ids", [-1, 1], "int64", lod_level=1)
        lf.output("y", layers.GRU(4)(x) + layers.Embedding(3, 4)(ids))
    streams = lf.Model(program, place).streams(max_streams=3)
    streams(["a", "b"], x=rows(1, 2), ids=[[0], [1, 2]])
    before = [streams.save(key) for key in "ab"]
    for keys, feeds, message in [
        (["a", "c"], {"x": rows(1, 1), "ids": [[0], [7]]}, "7"),
        (["a", "b"], {"x": rows(1, 2), "ids": [[0, 1], [2]]}, "are paired"),
        (["c", "a", "c"], {"x": rows(1, 1, 1), "ids": [[0]] * 3}, "'c' is given twice"),
        (["a", "c", "d"], {"x": rows(1, 1, 1), "ids": [[0]] * 3}, "'d': max_streams is 3"),
        (["a", "b"], {"x": rows(1), "ids": [[0]]}, "1 chunks, but there are 2 keys"),
        (["a"], {"x": rows(1, width=5), "ids": [[0]]}, r"\[1, 5\]"),
        (["a"], {"x": rows(1)}, "needs the input 'ids'"),
        (["a"], {"z": rows(1)}, "no input 'z'"),
    ]:
        with pytest.raises(lf.Error, match=message):
            streams(keys, feeds)
    for end in (streams.close, streams.reset):
        with pytest.raises(lf.Error, match="no open stream 'c'"):
            end(["a", "c"])
    with pytest.raises(lf.Error, match="7"):
        streams.close(["a"], x=rows(1), ids=[[7]])
    assert list(streams) == ["a", "b"] and [streams.save(key) for key in "ab"] == before


def test_a_nan_stays_in_its_stream_and_ends_with_it(place):
    model = model_of(
        lambda x: layers.Attention(4, 1, True, window=3)(layers.Conv1d(4, 3)(layers.LSTM(4)(x))),
        place,
    )
    streams, (x,) = model.streams(), rows(6)
    bad = np.full_like(x, np.nan)
    first = streams(["bad", "good", "worse"], x=[bad, x, bad])
    streams.reset(["bad"])
    streams.close(["worse"])
    last = streams.close(["bad", "good", "new"], x=[x, x[:0], x])
    whole = model(x=[x])["y"].numpy()
    assert np.isnan(first["y"][0]).all()
    for ours in (last["y"][0], joined(first, last, position=1), last["y"][2]):
        np.testing.assert_allclose(ours, whole, atol=1e-6)


def test_results_are_the_callers_own():
    streams = model_of(lambda x: ops.sequence_pool(x, pooltype="LAST")).streams()
    (x,) = rows(2)
    streams(["a"], x=[x])["y"].numpy()[:] = 0
    np.testing.assert_array_equal(streams(["a"], x=[[]])["y"], x[1:])


def test_a_long_sum_does_not_drift():
    streams = model_of(lambda x: ops.sequence_pool(x, pooltype="SUM")).streams()
    streams(["a"], x=[np.full((1, 4), 2.0**24, np.float32)])
    for _ in range(10):
        total = streams(["a"], x=[np.ones((1, 4), np.float32)])["y"]
    assert total.tolist() == [[2**24 + 10] * 4]


def test_another_process_goes_on(tmp_path, place):
    model, (x,) = tagger(place), rows(7)
    streams = model.streams()
    first = streams([5], x=[x[:4]])
    model.export(tmp_path / "model")
    (tmp_path / "state").write_bytes(streams.save(5))
    np.save(tmp_path / "rest.npy", x[4:])
    script = """
import numpy as np, lodflow
streams = lodflow.load("model").streams()
streams.restore("moved", open("state", "rb").read())
np.save("y.npy", streams.close(["moved"], x=[np.load("rest.npy")])["y"].numpy())
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    ours = np.concatenate([first["y"].numpy(), np.load(tmp_path / "y.npy")])
    np.testing.assert_allclose(ours, model(x=[x])["y"].numpy(), atol=1e-6)


def test_a_bad_saved_state_is_refused():
    streams = tagger().streams()
    streams(["a"], x=rows(3))
    saved = streams.save("a")
    for damaged in (saved[:-1], saved[:200] + bytes([saved[200] ^ 1]) + saved[201:], saved + b"\n"):
        with pytest.raises(lf.Error, match="damaged or cut short"):
            streams.restore("b", damaged)
    with pytest.raises(lf.Error, match="not a saved stream"):
        streams.restore("b", b"")
    with pytest.raises(lf.Error, match=r"another model.*\[-1, 5\].*\[-1, 6\]"):
        model_of(lambda x: layers.Conv1d(3, 3)(layers.LSTM(6)(x))).streams().restore("b", saved)
    assert list(streams) == ["a"]


def test_threads_serve_their_own_streams(place):
    model = tagger(place)
    shared = model.streams()

    def serve(seed):
        streams, (x,) = shared if seed % 2 else model.streams(), rows(60, seed=seed)
        parts = [streams([seed], x=[x[t : t + 1]]) for t in range(60)]
        np.testing.assert_allclose(
            joined(*parts, streams.close([seed])), model(x=[x])["y"].numpy(), atol=1e-6
        )

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, range(8)))


def test_streams_follow_the_parameters():
    model = model_of(lambda x: layers.Linear(1, bias=False, name="out")(x))
    streams, ones = model.streams(), np.ones((1, 4), np.float32)
    for value in (1, 2):
        model.scope["out.weight"] = np.full((4, 1), value)
        assert streams(["a"], x=[ones])["y"].tolist() == [[4 * value]]


def test_the_forms_of_a_call():
    model, x = tagger(), np.stack(rows(3, 3))
    expected = model(x=list(x))["y"].numpy()
    as_tensor = lf.LoDTensor.from_lengths([3, 3], x.reshape(6, 4))
    for form in (x, x.tolist(), tuple(x.astype(float)), as_tensor, list(np.asfortranarray(x))):
        np.testing.assert_allclose(
            model.streams().close(range(2), x=form)["y"].numpy(), expected, atol=1e-6
        )
    streams = model.streams()
    assert streams(["a", "b"], x=x[:, 0])["y"].lengths == [[0, 0]]
    assert streams([], x=[])["y"].shape == (0, 3) and streams.close([])["y"].shape == (0, 3)
    with pytest.raises(TypeError, match="a list of keys"):
        streams("ab", x=list(x))
    with pytest.raises(lf.Error, match="each needs a chunk"):
        streams(["a"], x=x[0])


def test_paired_inputs_are_cut_alike_despite_look_ahead():
    model = model_of(lambda x: layers.Conv1d(4, 3)(x) + lf.input("z", [-1, 4], lod_level=1))
    streams = model.streams()
    with pytest.raises(lf.Error, match="paired, but the stream 'b' has chunks of 6 and 2"):
        streams(["a", "b"], x=rows(3, 6), z=rows(3, 2))
    assert len(streams) == 0


def test_a_state_outlives_an_edit_that_keeps_its_tensors():
    (x,) = rows(3)
    trained = model_of(lambda x: layers.LSTM(3)(ops.dropout(ops.dropout(x)))).streams()
    served = model_of(lambda x: layers.LSTM(3)(x)).streams()
    trained(["a"], x=[x])
    served.restore("a", trained.save("a"))
    assert served.save("a") == trained.save("a")


def test_rows_and_views_of_a_dict_are_chunks():
    model, (x,) = model_of(lambda x: layers.GRU(3)(x)), rows(2)
    wanted = model(x=[x[:1], x[1:]])["y"].numpy()
    for chunks in ({"a": x[0], "b": x[1]}, {"a": x[:1], "b": x[1:]}):
        ours = model.streams()(chunks.keys(), x=chunks.values())["y"]
        np.testing.assert_allclose(ours.numpy(), wanted, atol=1e-6)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_reset_a_stream_that_was_busy():
    model, (x,) = model_of(lambda x: layers.GRU(32)(x), threads=1), rows(20_000)
    streams, stop = model.streams(), threading.Event()
    wanted = streams(["a"], x=[x[:2]])["y"].numpy()

    def serve():
        while not stop.is_set():
            streams(["a"], x=[x])

    with ThreadPoolExecutor(1) as pool:
        pool.submit(serve)
        statuses = []
        for _ in range(5):
            if (child := os.fork()) == 0:
                same = False
                try:
                    streams.reset(["a"])
                    same = np.array_equal(streams.close(["a"], x=[x[:2]])["y"].numpy(), wanted)
                finally:
                    os._exit(not same)
            statuses.append(os.waitpid(child, 0)[1])
        stop.set()
    assert statuses == [0] * 5


def test_a_stream_of_format_1_goes_on(root):
    model = lf.load(root / "tests/compatibility/streamed")
    streams, x = model.streams(), np.sin(np.arange(36, dtype="f")).reshape(9, 4)
    streams.restore("a", (root / "tests/compatibility/stream").read_bytes())
    ours, whole = streams.close(["a"], x=[x[5:]]), model(x=[x])
    np.testing.assert_allclose(ours["y"].numpy(), whole["y"].numpy()[4:], atol=1e-6)
    np.testing.assert_allclose(ours["mean"].numpy(), whole["mean"].numpy(), atol=1e-6)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"dilation": 2, "groups": 2}, {"stride": 2}, {"groups": 4}, {"stride": 3, "groups": 4}],
)
def test_the_convolution_is_pytorchs(options, causal, place):
    torch = pytest.importorskip("torch")
    reach = 2 * options.get("dilation", 1)
    module = torch.nn.Conv1d(4, 4, 3, padding=0 if causal else reach // 2, **options)
    with lf.Program() as program:
        layer, x = (
            layers.Conv1d(4, 3, causal=causal, **options),
            lf.input("x", [-1, 4], lod_level=1),
        )
        loss = (lf.output("y", layer(x)) ** 2).sum()
    model = lf.Model(program, place)
    model.load_torch(layer, module)
    sequences = [torch.tensor(x, requires_grad=True) for x in rows(1, 8, 300)]
    theirs = torch.cat(
        [module(torch.nn.functional.pad(x.T, (reach * causal, 0))).T for x in sequences]
    )
    (theirs**2).sum().backward()
    feeds = {"x": [x.detach().numpy() for x in sequences]}
    ours = model(feeds) | model.gradients(loss, ["x", "conv1d_0.weight"])(feeds)
    np.testing.assert_allclose(ours["y"], theirs.detach(), atol=1e-5)
    np.testing.assert_allclose(ours["x@GRAD"], torch.cat([x.grad for x in sequences]), atol=1e-4)
    np.testing.assert_allclose(
        ours["conv1d_0.weight@GRAD"].numpy().T, module.weight.grad, atol=1e-3
    )
