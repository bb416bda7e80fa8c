"""Whole ONNX models: published ones, and those that PyTorch exports."""

import json
import pickle
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx_support import assert_agrees, assert_same, noise, sessions

import lodflow as lf

# Other shapes than those of inputs.json, where a model takes any.
PUBLISHED = {
    "dtln-1": {},
    "dtln-2": {},
    "ecg-rpeaks": {"bidirectional_input": [1, 1000, 1]},
    "g2p-id-bert": {"input_1": [3, 32]},
    "gtcrn": {},
    "nnsplit-en": {"input": [3, 14]},
    "plcmos": {"degraded_audio": [1, 1, 20, 257]},
    "silero-vad": {"input": [3, 576], "state": [2, 3, 128]},
    "silero-vad-whisper": {"input": [5, 576]},
    "thai2rom-decoder": {"encoder_outputs": [1, 4, 256], "mask": [1, 4]},
    "thai2rom-encoder": {"input_tensor": [1, 15]},
}


@pytest.fixture
def published(models):
    return models.parent / "onnx"


def described(folder):
    return json.loads((folder / "inputs.json").read_text())


def feeds_of(folder, random, shapes=None):
    feeds = {}
    for name, x in described(folder)["inputs"].items():
        shape = (shapes or {}).get(name, x["shape"])
        drawn = (
            np.full(shape, x["value"])
            if "value" in x
            else random.uniform(x["low"], x["high"], shape)
        )
        feeds[name] = drawn.astype(x["dtype"])
    return feeds


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_model_agrees_with_onnx_runtime(name, published, place):
    random = np.random.default_rng(0)
    feeds = (feeds_of(published / name, random, shapes) for shapes in (None, PUBLISHED[name]))
    assert_agrees(published / name / "model.onnx", *feeds, place=place, tolerance=1e-4)


@pytest.mark.parametrize(
    "name", ["dtln-1", "dtln-2", "gtcrn", "silero-vad", "silero-vad-whisper", "thai2rom-decoder"]
)
def test_a_state_that_is_fed_back_stays_close(name, published, place):
    random, folder = np.random.default_rng(1), published / name
    both = sessions(folder / "model.onnx", place)
    outputs = [output.name for output in both[0].get_outputs()]
    state, states = described(folder)["state"], [{}, {}]
    for _ in range(1000 if place == "cpu" else 50):
        feeds = feeds_of(folder, random, {"input": [2, 576]} if "whisper" in name else None)
        results = [
            session.run(None, feeds | own) for session, own in zip(both, states, strict=True)
        ]
        states = [{x: own[outputs.index(y)] for y, x in state.items()} for own in results]
        assert_same(*results, tolerance=2e-3)


@pytest.mark.parametrize("name", ["g2p-id-bert", "silero-vad", "thai2rom-decoder"])
def test_the_plan_for_a_shape_gives_the_bits_of_the_general_one(name, published):
    random, model = np.random.default_rng(2), lf.load(published / name)
    model(feeds_of(published / name, random))
    feeds = feeds_of(published / name, random, PUBLISHED[name])
    with ThreadPoolExecutor(4) as pool:
        calls = list(pool.map(lambda _: model(feeds), range(40)))
    for output in model.outputs:
        assert len({call[output].numpy().tobytes() for call in calls}) == 1
    plain = lf.load(published / name, optimize=False)(feeds)
    assert_same([calls[0][y].numpy() for y in plain], [y.numpy() for y in plain.values()])


def test_a_scalar_input_chooses_the_branch_in_each_call(published, place):
    state = noise(2, 1, 128)
    feeds = [
        {"input": noise(1, size), "state": state, "sr": np.array(rate)}
        for size, rate in [(576, 16000), (288, 8000)]
    ]
    assert_agrees(published / "silero-vad/model.onnx", *feeds * 20, place=place, tolerance=1e-4)


def test_an_imported_model_is_an_ordinary_one(published, tmp_path, root):
    model = lf.load(published / "silero-vad/model.onnx", threads=1)
    feeds = {"input": noise(1, 576), "state": noise(2, 1, 128), "sr": 16000}
    assert (model.inputs, model.outputs) == (["input", "state", "sr"], ["output", "stateN"])
    expected = model(feeds)["output"].numpy()
    model.save(tmp_path / "saved")
    for copy in (lf.load(tmp_path / "saved"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(copy(feeds)["output"].numpy(), expected)

    line = json.dumps({name: np.asarray(value).tolist() for name, value in feeds.items()})
    command = [root / "build/bin/run_program", f"--program={published}/silero-vad", "--feed=-"]
    printed = subprocess.run(command, input=line, capture_output=True, text=True, check=True).stdout
    np.testing.assert_allclose(json.loads(printed)["output"]["data"], expected.ravel(), rtol=1e-6)
    listing = subprocess.check_output(
        [root / "build/bin/inspect_program", published / "dtln-1/model.onnx"], text=True
    )
    assert "sequence_rnn" in listing


def test_gradients_flow_through_an_imported_model(published):
    model = lf.load(published / "silero-vad-whisper")
    feeds = {"input": noise(3, 576) / 4, "h": noise(1, 1, 128) / 4, "c": noise(1, 1, 128, seed=1)}
    slope = model.gradients("hn", "c")(feeds)["c@GRAD"].numpy()
    step = 1e-2 * np.sign(slope)
    up, down = (model(feeds | {"c": feeds["c"] + d})["hn"].numpy().sum() for d in (step, -step))
    assert (up - down) / 2 == pytest.approx((slope * step).sum(), rel=0.02)


def torch_models(torch):
    nn = torch.nn

    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv1d(8, 8, 3, padding=2, dilation=2), nn.BatchNorm1d(8)
            self.gru = nn.GRU(8, 6, 2, batch_first=True, bidirectional=True)
            self.up = nn.ConvTranspose1d(12, 4, 5, stride=2, padding=1)

        def forward(self, x):
            y = self.gru(self.norm(self.conv(x.transpose(1, 2))).relu().transpose(1, 2))[0]
            return self.up(y.transpose(1, 2)).log_softmax(1)

    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)

        def forward(self, x):
            steps = torch.ones_like(x[0, :, 0]).cumsum(0)
            mask = torch.full((x.shape[1], x.shape[1]), -torch.inf).triu(1)
            y = self.layer(x + steps.sin()[:, None], mask)
            return nn.functional.pad(y, (0, 0, 2, 0), mode="replicate")

    return {"tagger": Tagger, "decoder": Decoder}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["tagger", "decoder"])
def test_a_model_that_pytorch_exports_agrees(name, tmp_path):
    torch = pytest.importorskip("torch")
    pytest.importorskip("onnxscript")
    torch.manual_seed(0)
    model, x = torch_models(torch)[name]().eval(), noise(2, 7, 8)
    batch = {0: torch.export.Dim.AUTO}
    torch.onnx.export(
        model, (torch.from_numpy(x),), tmp_path / "m.onnx", dynamic_shapes=(batch,), verbose=False
    )
    assert_agrees(tmp_path / "m.onnx", {"x": x}, {"x": noise(3, 7, 8)})
