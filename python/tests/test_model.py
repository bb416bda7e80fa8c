import json
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lodflow as lf
from lodflow import LoDTensor, layers, ops

WORDS = [[1, 2, 3], [], [4]]


def summer(place="cpu", **options):
    """The sum of the ids of each sequence, by way of a table."""
    with lf.Program() as program:
        words = lf.input("words", dtype="int64", lod_level=1)
        vectors = layers.Embedding(10, 1, "table")(words)
        lf.output("sums", ops.sequence_pool(vectors, pooltype="SUM"))
    model = lf.Model(program, place, **options)
    model.scope["table.weight"] = np.arange(10)
    return model


@pytest.mark.parametrize("name", ["lac-seg", "rumor-lstm", "goal-entity-lstm", "uci-housing"])
def test_fluid_models_give_their_expected_results(models, name, place):
    model = lf.load(models / name / "model", place=place)
    for case in json.loads((models / name / "expected.json").read_text())["cases"]:
        feeds = {
            feed: LoDTensor(value.get("lod", []), np.reshape(value["data"], value["shape"]))
            for feed, value in case["feed"].items()
        }
        results = model(feeds)
        for fetch, expected in case["fetch"].items():
            assert results[fetch].lod == expected.get("lod", [])
            assert_allclose(results[fetch].numpy().ravel(), expected["data"], 1e-5, 1e-5)


@pytest.mark.parametrize(
    "words",
    [
        WORDS,
        [[[1], [2], [3]], [], [[4]]],
        [np.array(sentence, np.uint16) for sentence in WORDS],
        [np.array(sentence) for sentence in WORDS],
        LoDTensor.from_lists(WORDS, dtype="int32"),
        LoDTensor([[0, 3, 3, 4]], np.array([[1, 9], [2, 9], [3, 9], [4, 9]])[:, :1]),
    ],
)
def test_a_feed_takes_many_forms(words, place):
    assert summer(place)(words=words)["sums"].tolist() == [6, 0, 4]


def test_empty_batches_run(place):
    assert summer(place)(words=[])["sums"].shape == (0, 1)
    with lf.Program() as program:
        lf.output("y", ops.sequence_pool(lf.input("x", [-1, 2], lod_level=1)))
    assert lf.Model(program, place)(x=[[], []])["y"].tolist() == [[0, 0], [0, 0]]


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({}, "words"),
        ({"word": WORDS}, "no input 'word'; the inputs are words; did you mean 'words'"),
        ({"words": [1, 2]}, "feed 'words': the lists are nested too little"),
        ({"words": [[1.5]]}, "feed 'words': it holds floating-point"),
        ({"words": "text"}, "feed 'words': a tensor holds numbers"),
        ({"words": np.ones((2, 1), int)}, "no LoD"),
        ({"words": [[10]]}, "10"),
    ],
)
def test_a_bad_feed_is_named_and_the_model_still_works(feeds, message, place):
    model = summer(place)
    with pytest.raises(lf.Error, match=message):
        model(feeds)
    assert model(words=[[5]])["sums"].item() == 5


def test_bad_paths_and_places_are_named(tmp_path):
    with pytest.raises(lf.Error, match="nothing"):
        lf.load(tmp_path / "nothing")
    with pytest.raises(lf.Error, match="unknown place 'gpu'"):
        summer("gpu")
    with pytest.raises(lf.Error, match="cannot fetch 'suns'.*did you mean 'sums'"):
        summer().function("suns")


def test_the_scope_reads_and_sets_copies(place):
    model = summer(place)
    assert list(model.scope) == ["table.weight"] and "words" not in model.scope
    table = np.full((10, 1), 2, np.float32)
    model.scope["table.weight"] = table
    table[:] = 0
    model.scope["table.weight"].numpy()[:] = 0
    assert model(words=WORDS)["sums"].tolist() == [6, 0, 2]
    with pytest.raises(lf.Error, match=r"table.weight.*\[3, 1\]"):
        model.scope["table.weight"] = [1, 2, 3]
    with pytest.raises(KeyError):
        model.scope["words"] = WORDS


def test_results_and_parameters_are_no_views_of_a_feed(place):
    with lf.Program() as program:
        lf.parameter("kept", [2])
        lf.output("same", lf.input("x", [2]))
    model = lf.Model(program, place)
    x = np.ones(2, np.float32)
    result = model.function("same", training=True)(x=x, kept=x)["same"]
    x[:] = 5
    assert result.tolist() == model.scope["kept"].tolist() == [1, 1]


def test_a_change_to_a_shared_matrix_is_seen():
    with lf.Program() as program:
        lf.output("y", lf.input("x", [1, 64]) @ lf.input("w", [64, 64]))
    model = lf.Model(program)
    matrix = np.ones((64, 64), np.float32)
    feeds = {"x": np.ones((1, 64)), "w": LoDTensor([], matrix)}
    assert model(feeds)["y"].numpy().max() == 64
    matrix *= 2
    assert model(feeds)["y"].numpy().max() == 128


def test_results_can_stay_on_the_gpu(gpu):
    sums = summer(gpu, results_on_device=True)(words=LoDTensor.from_lists(WORDS).to(gpu))["sums"]
    assert (sums.place, sums.tolist()) == (gpu, [6, 0, 4])
    assert summer()(words=LoDTensor.from_lists(WORDS).to(gpu))["sums"].tolist() == [6, 0, 4]


def test_threads_share_a_model(place):
    model = summer(place)
    with ThreadPoolExecutor(4) as pool:
        sums = pool.map(lambda n: model(words=[[3] * n])["sums"].item(), range(400))
    assert list(sums) == list(range(0, 1200, 3))


def counter():
    """A model that counts up to `limit`, in a loop."""
    with lf.Program() as program:
        count = ops.fill_constant(shape=[1], dtype="int64")
        limit = lf.input("limit", [1], "int64")
        running = count < limit

        def body():
            ops.less_than(ops.increment(count, into=count), limit, into=running)

        ops.while_(running, sub_block=body)
        lf.output("count", count)
    return lf.Model(program)


def test_a_call_releases_the_gil():
    run = counter()
    feeds = {"limit": LoDTensor([], [500_000])}
    run(limit=1)
    results = []
    thread = threading.Thread(target=lambda: results.append(run(feeds)))
    interval = sys.getswitchinterval()
    # With no forced switches, this thread gets a turn only if the other gives up the GIL.
    sys.setswitchinterval(1000)
    try:
        thread.start()
        finished_first = bool(results)
        thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert not finished_first and results[0]["count"].item() == 500_000


@contextmanager
def ctrl_c_soon():
    timer = threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT))
    previous = signal.getsignal(signal.SIGINT)
    if previous == signal.SIG_IGN:  # As it is for a shell's background job.
        signal.signal(signal.SIGINT, signal.default_int_handler)
    timer.start()
    try:
        yield
    finally:
        timer.join()
        signal.signal(signal.SIGINT, previous)


def test_ctrl_c_stops_a_run_unless_its_handler_returns():
    def run_with_ctrl_c(limit):
        with ctrl_c_soon():
            return run(limit=limit)["count"].item()

    run, handled = counter(), []
    previous = signal.signal(signal.SIGINT, lambda *_: handled.append(run(limit=3)["count"].item()))
    try:
        assert (run_with_ctrl_c(2_000_000), handled) == (2_000_000, [3])
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt) as caught:
            run_with_ctrl_c(2**62)
        assert caught.traceback[-1].name == "__call__"
    finally:
        signal.signal(signal.SIGINT, previous)


def test_ctrl_c_stops_a_compiled_loop_before_its_end():
    """The loop is the last operator of the run, and a run that ends would set `kept`."""
    with lf.Program() as program:
        x, h0 = lf.input("x", [-1, 1], lod_level=1), lf.input("h0", [-1, 1])
        up, down = lf.parameter("up", [1, 2048]), lf.parameter("down", [2048, 1])
        wide = lf.parameter("wide", [2048, 2048])
        lf.parameter("kept", [1], 1.0)
        _, y = lf.scan(lambda h, row: (ops.tanh(ops.tanh(h @ up) @ wide @ down + row),) * 2, h0, x)
        lf.output("y", y)
    model = lf.Model(program)
    run = model.function("y", training=True)
    run(x=[[0.5]], h0=[[0]], kept=[1])
    with pytest.raises(KeyboardInterrupt), ctrl_c_soon():
        run(x=[np.zeros(10_000)], h0=[[0]], kept=[2])
    assert model.scope["kept"].item() == 1


def test_ctrl_c_stops_a_startup_program(tmp_path):
    with lf.Program() as program:
        forever = ops.fill_constant(shape=[1], dtype="bool", value=1)
        kept = lf.parameter("table.weight", [10, 1])

        def body():
            ops.scale(kept, scale=0, into=kept)
            ops.assign(forever, into=forever)

        ops.while_(forever, sub_block=body)
    lf.Model(program).save(tmp_path)
    model = summer()
    with pytest.raises(KeyboardInterrupt) as caught, ctrl_c_soon():
        model.run_startup(tmp_path / "__model__")
    assert caught.value.__context__ is None  # It did not first run into the limit on steps.


def test_special_values_and_large_ids_come_back(place):
    with lf.Program() as program:
        lf.output("same_ids", lf.input("ids", dtype="int64", lod_level=1))
        lf.output("same_x", lf.input("x"))
    ids, x = [[2**53 + 1, -(2**63)], [2**63 - 1]], [np.nan, np.inf, -np.inf]
    results = lf.Model(program, place)(ids=ids, x=x)
    assert results["same_ids"].tolist() == ids
    assert_array_equal(results["same_x"].tolist(), x)


@pytest.mark.parametrize("name", ["folder", "模型.pdmodel"])
def test_a_saved_model_opens_again(tmp_path, name):
    summer().save(tmp_path / name)
    loaded = lf.load(str(tmp_path / name))
    assert (loaded.inputs, loaded.outputs) == (["words"], ["sums"])
    assert loaded(words=WORDS)["sums"].tolist() == [6, 0, 4]
    other = summer()
    other.scope["table.weight"] = np.zeros(10)
    other.load_parameters(tmp_path / name)
    assert_array_equal(other.scope["table.weight"].tolist(), np.arange(10))


def test_a_plugin_adds_a_function_and_its_text_program_trains(root, place):
    plugin = root / "build/lib/libsequence_decay.so"
    if not plugin.exists():
        pytest.skip("`make` has not built the example plug-in")
    lf.load_plugin(plugin)
    assert "sequence_decay" in dir(ops) and "Rate: [width]." in ops.sequence_decay.__doc__
    with lf.Program() as program:
        rate = lf.parameter("rate", [1], 0.5)
        lf.output("y", ops.sequence_decay(lf.input("x", lod_level=1), Rate=rate))
    assert lf.Model(program, place)(x=[[4, 1], [2]])["y"].tolist() == [[4, 3], [2]]

    folder = root / "examples/plugin"
    model = lf.load(folder / "model.pbtxt", place)
    with pytest.raises(lf.Error, match="has set a parameter 'rate'"):
        model.scope["rate"]
    model.run_startup(folder / "startup.pbtxt")
    batch = json.loads((folder / "batch.json").read_text())
    lf.Trainer(model, "loss", learning_rate=0.02).epoch([batch] * 300)
    assert_allclose(model.scope["rate"], [0.5, -0.25], atol=1e-3)


# Paddle 2.6.2 gave these results, for every so many elements.
@pytest.mark.parametrize(
    ("name", "height", "stride", "expected"),
    [
        ("ppocr-cls", 48, 2, [0.5771925, 0.30133674, 0.2313044]),
        ("ppocr-crnn-en", 32, 97 * 48, [0.8579941, 0.95060587, 0.9465499]),
    ],
)
def test_models_that_paddle_2_saved(name, height, stride, expected, models, place):
    images = np.random.RandomState(0).uniform(-1, 1, (3, 3, height, 192))
    (result,) = lf.load(models.parent / "paddle2" / name, place)(x=images).values()
    assert result.numpy().ravel()[::stride] == pytest.approx(expected, abs=1e-4)
