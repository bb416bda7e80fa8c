"""InferenceSession, and files that are wrong."""

import subprocess

import numpy as np
import pytest
from onnx_support import assert_agrees, noise, onnx, parsed, sessions

import lodflow as lf
from lodflow.onnx import InferenceSession

LINEAR = (
    "g (float[batch,3] x, int64 k) => (float[batch,2] y, int64 n) { y = MatMul(x, w) n = Neg(k) }"
)


def linear():
    return parsed(LINEAR, w=noise(3, 2))


def opened(model):
    return InferenceSession(model.SerializeToString())


def test_a_session_describes_the_model_as_onnx_runtime_does():
    model = linear()
    onnx.helper.set_model_props(model, {"character": "a\nß"})
    ours, theirs = sessions(model)
    for method in ("get_inputs", "get_outputs"):
        a, b = ([(x.name, x.type, x.shape) for x in getattr(s, method)()] for s in (ours, theirs))
        assert a == b
    assert ours.get_modelmeta().custom_metadata_map == theirs.get_modelmeta().custom_metadata_map


def test_a_session_takes_feeds_in_any_form_and_gives_arrays_of_their_own():
    session, x = opened(linear()), noise(4, 3)
    frozen = x.copy()
    frozen.flags.writeable = False
    for given in (x, frozen, np.asfortranarray(x), x.astype(">f4"), x.tolist()):
        for k in (np.array(5), np.int64(5), 5):
            n, y, again = session.run(["n", "y", "n"], {"k": k, "x": given})
            np.testing.assert_allclose(y, x @ noise(3, 2), atol=1e-6)
            assert (n.shape, n, again) == ((), -5, -5)
    (same,) = opened(parsed("g (float[4,3] x) => (y) { y = Identity(x) }")).run(None, {"x": x})
    assert same.flags.writeable and not np.shares_memory(same, x)
    assert session.run(["y"], {"x": x[:0], "k": 1})[0].shape == (0, 2)


@pytest.mark.parametrize(
    ("outputs", "feeds", "message"),
    [
        (None, {"x": np.ones((1, 3)), "k": 1}, "feed 'x'.*float64, but is declared as float32"),
        (None, {"x": noise(1, 4), "k": 1}, r"feed 'x'.*shape \[1, 4\]"),
        (None, {"x": noise(1, 3), "k": np.int16(1)}, "feed 'k'.*int16"),
        (None, {"x": noise(1, 3), "k": 0.5}, "feed 'k'.*floating"),
        (None, {"x": noise(1, 3)}, "lacks the inputs k"),
        (None, {"x": noise(1, 3), "k": 1, "w": 1}, "no input 'w'"),
        (["z"], {"x": noise(1, 3), "k": 1}, "no output 'z'; the outputs are y, n"),
    ],
)
def test_a_wrong_call_names_the_cause(outputs, feeds, message):
    session = opened(linear())
    with pytest.raises((lf.Error, ValueError), match=message):
        session.run(outputs, feeds)
    assert session.run(["n"], {"x": noise(1, 3), "k": 1}) == [-1]


def test_an_error_in_a_run_names_the_node(place):
    model = parsed("g (float[3] x, int64[2] i) => (y) { [lookup] y = Gather(x, i) }")
    with pytest.raises(lf.Error, match=r"node 'lookup' \(Gather\).*index -4 is outside"):
        sessions(model, place)[0].run(None, {"x": noise(3), "i": np.array([0, -4])})


def test_a_provider_that_is_missing_gives_a_warning_and_the_cpu():
    providers = ["CoreMLExecutionProvider", ("CUDAExecutionProvider", {"device_id": 99})]
    with pytest.warns(UserWarning) as caught:
        session = InferenceSession(linear().SerializeToString(), providers=providers)
    assert len(caught) == 2 and session.get_providers() == ["CPUExecutionProvider"]


def test_the_calls_that_packages_make_around_a_session():
    lf.onnx.disable_telemetry_events()
    options = lf.onnx.SessionOptions()
    options.intra_op_num_threads = -1
    session = InferenceSession(linear().SerializeToString(), options, disabled_optimizers=["x"])
    session.disable_fallback()
    session.set_providers(["CPUExecutionProvider"])
    assert session.get_provider_options() == {"CPUExecutionProvider": {}}
    assert session.run(["n"], {"x": noise(1, 3), "k": 2}) == [-2]


def test_text_that_is_not_utf_8_is_shown_with_escapes():
    model = linear()
    model.producer_name = "caf?"
    saved = model.SerializeToString().replace(b"caf?", b"caf\xe9")
    assert InferenceSession(saved).get_modelmeta().producer_name == r"caf\xe9"
    with pytest.raises(lf.Error, match=r"N\\xe9g"):
        InferenceSession(saved.replace(b"Neg", b"N\xe9g"))


def test_one_message_has_all_that_a_model_needs():
    model = parsed(
        """g (float[1,1,4,4] x, int16[1] small) => (a, b, c, d, e, f) {
        a = Det(x)
        b = com.microsoft.Gelu(a)
        c = Relu<slope=1>(b)
        d = Pad<mode="mirror">(x, pads)
        pooled, e = MaxPool<kernel_shape=[2,2]>(x)
        f = Cast<to=8>(x) }""",
        99,
        pads=np.zeros(8, np.int64),
    )
    with pytest.raises(lf.Error) as refusal:
        opened(model)
    assert str(refusal.value).partition(": ")[2].split("; ") == [
        "opset 99, which is newer than 29",
        "output 1 of MaxPool",
        "the attribute slope of Relu",
        "the mode 'mirror' in Pad",
        "the operator Det",
        "the operator com.microsoft.Gelu",
        "the type int16",
        "the type string in Cast",
    ]


def nested_loops(depth):
    body = "r0 = Concat<axis=0>(v0, v0)"
    for i in range(depth):
        body = f"""r{i + 1} = Loop<body = b (int64 i{i}, bool c{i}, float[?] v{i}) => (c{i}, r{i})
            {{ {body} }}>(n, "", v{i + 1})"""
    return f"g (float[1] v{depth}, int64 n) => (r{depth}) {{ {body} }}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("g (float[1] x) => (a) { a = Add(x, b) b = Exp(a) }", "cycle through"),
        ("g (float[1] x) => (a) { a = Exp(x) a = Log(x) }", "'a' is computed twice"),
        ("g (float[1] x) => (a) { a = Exp(y) }", "'y' is no input"),
        ("g (float[1] x) => (a) { a = Exp(x, x) }", "has 2 inputs"),
        ("g (float[1] x) => (a) { a = Add(x) }", "required input is missing"),
        ("g (float[1] x) => (a) { a = Softmax<axis=0.5>(x) }", "axis is of the wrong kind"),
        ("g (float[2] x, float[3] y) => (a) { a = Add(x, y) }", "computes 'a'.*do not broadcast"),
        ("g (float[1] x) => (int64[1] a) { a = Exp(x) }", "'a' is float32, but is declared"),
        ("g (float[] x) => (a) { a = Exp(x) }", "an input of unknown rank, 'x'"),
        (nested_loops(25), "nest too deeply"),
    ],
    ids=range(10),
)
def test_a_wrong_graph_is_refused(text, message):
    with pytest.raises(lf.Error, match=message):
        opened(parsed(text))


def test_sizes_that_lie_take_no_memory():
    model = linear()
    model.graph.initializer[0].dims[0] = 1 << 40
    with pytest.raises(lf.Error, match="tensor 'w': its shape .* but it has 24"):
        opened(model)
    doublings = " ".join(f"v{i + 1} = Concat<axis=0>(v{i}, v{i})" for i in range(50))
    session = opened(
        parsed(
            f"g () => (n, y) {{ {doublings} n = Size(v50) y = Expand(v1, big) }}",
            v0=noise(1),
            big=np.int64([1 << 50, 1]),
        )
    )
    assert session.run(["n"], {}) == [1 << 50]
    with pytest.raises(lf.Error, match="out of memory"):
        session.run(["y"], {})


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "the model is empty"),
        (linear().SerializeToString()[:-30], "cut off"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html>", "a web page"),
    ],
    ids=range(4),
)
def test_another_file_is_named_for_what_it_is(contents, message, tmp_path):
    (tmp_path / "m.onnx").write_bytes(contents)
    with pytest.raises(lf.Error, match=f"m.onnx: .*{message}"):
        lf.load(tmp_path / "m.onnx")


@pytest.fixture
def external(tmp_path):
    """A model in a folder of its own, with its weights in data.bin."""
    (tmp_path / "model").mkdir()
    path = tmp_path / "model/m.onnx"
    onnx.save(linear(), path, save_as_external_data=True, location="data.bin", size_threshold=0)
    return path


def test_run_program_does_not_overwrite_a_model(external, root, tmp_path):
    np.savez(tmp_path / "feed.npz", x=noise(2, 3), k=np.array(1))
    onnx.save(linear(), tmp_path / "other")
    for file in (external, external.with_name("data.bin"), tmp_path / "other"):
        before = file.read_bytes()
        flags = [f"--program={external}", f"--feed={tmp_path}/feed.npz", f"--output={file}"]
        done = subprocess.run(
            [root / "build/bin/run_program", *flags], capture_output=True, text=True, check=False
        )
        assert done.returncode == 1
        assert file.name in done.stderr
        assert file.read_bytes() == before


def test_external_data_is_read_beside_the_model(external, tmp_path):
    feeds = {"x": noise(2, 3), "k": np.array(1)}
    assert_agrees(external, feeds)
    (tmp_path / "snapshot").mkdir()
    for name in ("m.onnx", "data.bin"):
        (tmp_path / "snapshot" / name).symlink_to(external.with_name(name))
    assert lf.load(tmp_path / "snapshot")(feeds)["y"].shape == (2, 2)
    with pytest.raises(lf.Error, match="load the model by its path"):
        InferenceSession(external.read_bytes())


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("location", "../other.bin", "would lead outside"),
        ("location", "{}/other.bin", "would lead outside"),
        ("location", "link", "is a link that leads outside"),
        ("location", "lost.bin", "cannot open its external data 'lost.bin'"),
        ("location", ".", "no plain file"),
        ("offset", "8", "has only 24"),
        ("offset", "-1", "offset of its external data is '-1'"),
        ("length", "12", "its length is 12"),
    ],
)
def test_external_data_stays_inside_its_folder_and_its_file(
    key, value, message, external, tmp_path
):
    (tmp_path / "other.bin").write_bytes(bytes(24))
    external.with_name("link").symlink_to(tmp_path / "other.bin")
    model = onnx.load(external, load_external_data=False)
    (entry,) = (x for x in model.graph.initializer[0].external_data if x.key == key)
    entry.value = value.format(tmp_path)
    external.write_bytes(model.SerializeToString())
    with pytest.raises(lf.Error, match=message):
        lf.load(external)
