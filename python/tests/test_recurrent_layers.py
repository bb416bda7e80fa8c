"""layers.LSTM, GRU and RNN, and the weights that they take from PyTorch, against PyTorch."""

import json
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lodflow as lf
from lodflow import layers, ops

torch = pytest.importorskip("torch")
nn = torch.nn

LENGTHS = [3, 0, 5, 1]
KINDS = {
    "lstm": ("LSTM", {}, {}),
    "gru": ("GRU", {}, {"reset_after": True}),
    "tanh": ("RNN", {}, {}),
    "relu": ("RNN", {"nonlinearity": "relu"}, {}),
}


def twins(kind, reverse=False, **options):
    """A layer of ours and a module in float64, from 3 to 5 units."""
    name, shared, own = KINDS[kind]
    torch.manual_seed(0)
    layer = getattr(layers, name)(5, reverse=reverse, name="net", **shared, **own, **options)
    return layer, getattr(nn, name)(3, 5, **shared, **options).double()


def as_list(states):
    return list(states) if isinstance(states, tuple) else [states]


def run_module(module, rows, firsts, reverse=False):
    """Each sequence by itself. An empty one, which PyTorch refuses, keeps its first state."""
    outputs, finals = [], []
    for i, sequence in enumerate(rows.split(LENGTHS)):
        state = tuple(first[:, i] for first in firsts)
        if len(sequence):
            steps = sequence.flip(0) if reverse else sequence
            output, state = module(steps, state if len(state) > 1 else state[0])
            outputs.append(output.flip(0) if reverse else output)
        finals.append(as_list(state))
    return [torch.cat(outputs), *(torch.stack(kind, 1) for kind in zip(*finals, strict=True))]


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"num_layers": 2, "reverse": True}, {"num_layers": 3, "bidirectional": True}],
    ids=["one", "reversed", "bidirectional"],
)
@pytest.mark.parametrize("kind", KINDS)
def test_outputs_states_and_gradients_are_pytorchs(kind, options, given, place):
    count = options.get("num_layers", 1) * (2 if options.get("bidirectional") else 1)
    names = ["h", "c"] if kind == "lstm" else ["h"]
    with lf.Program() as program:
        layer, module = twins(kind, **options)
        x = lf.input("x", [-1, 3], "float64", lod_level=1)
        firsts = [lf.input(name, [count, -1, 5], "float64") for name in names if given]
        initial = (tuple(firsts) if kind == "lstm" else firsts[0]) if given else None
        y, finals = layer(x, initial, return_state=True)
        results = [y, *as_list(finals)]
        loss = sum((ops.sin(result) * (i + 1)).sum() for i, result in enumerate(results))
    model = lf.Model(program, place)
    model.load_torch(layer, module)

    rows = torch.randn(sum(LENGTHS), 3, dtype=torch.float64, requires_grad=True)
    starts = [(torch.randn(count, 4, 5).double() * given).requires_grad_() for _ in names]
    expected = run_module(module, rows, starts, options.get("reverse", False))
    sum((result.sin() * (i + 1)).sum() for i, result in enumerate(expected)).backward()
    leaves = {"x": rows} | (dict(zip(names, starts, strict=True)) if given else {})
    feeds = {name: leaf.detach().numpy() for name, leaf in leaves.items()}
    feeds["x"] = lf.LoDTensor.from_lengths([LENGTHS], feeds["x"])
    found = model.function(results)(feeds)
    assert [result.lengths for result in found.values()] == [[LENGTHS]] + [[]] * len(names)
    for result, tensor in zip(found.values(), expected, strict=True):
        assert_allclose(result.numpy(), tensor.detach(), 1e-9, 1e-12)
    if kind != "lstm":
        leaves |= {f"net.{name}": tensor for name, tensor in module.named_parameters()}
    gradients = model.gradients(loss, list(leaves))(feeds)
    for name, leaf in leaves.items():
        assert_allclose(gradients[f"{name}@GRAD"].numpy(), leaf.grad, 1e-9, 1e-12, err_msg=name)


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_step_in_a_scan_is_pytorchs_and_compiles(kind, depth, place):
    states = 2 if kind == "lstm" else 1
    with lf.Program() as program:
        layer, module = twins(kind, num_layers=depth)
        widths = (5,) * states * depth if states * depth > 1 else 5
        finals, y = lf.scan(layer.step, widths, lf.input("x", [-1, 3], "float64", lod_level=1))
        results = [y, *(ops.stack(as_list(finals)[i::states]) for i in range(states))]
    model = lf.Model(program, place)
    model.load_torch(layer, module.state_dict())
    assert model.explain()[0].path == "cell", model.explain()
    rows = torch.randn(sum(LENGTHS), 3, dtype=torch.float64)
    expected = run_module(module, rows, [torch.zeros(depth, 4, 5).double()] * states)
    found = model.function(results)(x=lf.LoDTensor.from_lengths([LENGTHS], rows.numpy()))
    for result, tensor in zip(found.values(), expected, strict=True):
        assert_allclose(result.numpy(), tensor.detach(), 1e-9, 1e-12)


def test_a_deep_gru_of_the_default_formula(place):
    with lf.Program() as program:
        layer = layers.GRU(5, num_layers=2, bidirectional=True, name="net")
        x = lf.input("x", [-1, 3], "float64", lod_level=1)
        results = layer(x, lf.input("h", [4, -1, 5], "float64"), return_state=True)
    model, random = lf.Model(program, place), np.random.default_rng(0)
    for name, value in model.scope.items():
        model.scope[name] = random.normal(size=value.shape)
    sequences, h = [random.normal(size=(n, 3)) for n in LENGTHS], random.normal(size=(4, 4, 5))
    y, finals = model.function(results)(x=sequences, h=h).values()

    def run(rows, state, form):
        roles = ("input_weight", "weight", "bias")
        given, weight, bias = (model.scope[form.format(role)].numpy() for role in roles)
        # The operator reads the memory of its weight as two matrices.
        gates, candidate = weight.ravel()[:50].reshape(5, 10), weight.ravel()[50:].reshape(5, 5)
        states = [state]
        for row in rows @ given + bias:
            update, reset = np.split(1 / (1 + np.exp(-row[:10] - states[-1] @ gates)), 2)
            new = np.tanh(row[10:] + (reset * states[-1]) @ candidate)
            states.append((1 - update) * states[-1] + update * new)
        return np.array(states)

    for i, rows in enumerate(sequences):
        for depth, suffix in enumerate(["", "_l1"]):
            ahead = run(rows, h[2 * depth, i], "net.{}" + suffix)
            back = run(rows[::-1], h[2 * depth + 1, i], "net.reverse_{}" + suffix)
            assert_allclose(finals.numpy()[2 * depth :][:2, i], [ahead[-1], back[-1]], 1e-9)
            rows = np.hstack([ahead[1:], back[:0:-1]])
        assert_allclose(y[i].numpy(), rows, 1e-9)


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_one_layer_takes_first_states_of_two_axes(kind, place):
    with lf.Program() as program:
        layer, module = twins(kind)
        h = lf.input("h", [-1, 5], "float64")
        x = lf.input("x", [-1, 3], "float64", lod_level=1)
        lf.output("y", layer(x, (h, h) if kind == "lstm" else h))
    model = lf.Model(program, place)
    model.load_torch(layer, module)
    rows, first = torch.randn(9, 3).double(), torch.randn(1, 4, 5).double()
    y = model(x=lf.LoDTensor.from_lengths([LENGTHS], rows.numpy()), h=first[0].numpy())["y"]
    expected = run_module(module, rows, [first] * (2 if kind == "lstm" else 1))[0]
    assert_allclose(y.numpy(), expected.detach(), 1e-9, 1e-12)


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_dropout_comes_between_the_layers_and_only_in_training(kind, place):
    # Dropping everything is not random, so that it can be compared.
    with lf.Program() as program:
        layer, module = twins(kind, num_layers=2, dropout=1.0)
        x = lf.input("x", [-1, 3], "float64", lod_level=1)
        y, finals = layer(x, return_state=True)
        stepped = lf.scan(layer.step, (5,) * (4 if kind == "lstm" else 2), x)[1]
    model = lf.Model(program, place)
    model.load_torch(layer, module)
    rows = torch.randn(6, 3).double()
    for training in (True, False):
        output, states = module.train(training)(rows)
        function = model.function([y, stepped, as_list(finals)[0]], training=training)
        expected = output, output, as_list(states)[0][:, None]
        for result, tensor in zip(function(x=[rows.numpy()]).values(), expected, strict=True):
            assert_allclose(result.numpy(), tensor.detach(), 1e-9, 1e-12)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(20, 6, padding_idx=0)
        self.lstm = nn.LSTM(6, 3, num_layers=2, dropout=0.5, bidirectional=True, bias=False)
        self.gru = nn.GRU(6, 4, num_layers=2)
        self.head = nn.Linear(4, 4)

    def forward(self, words):
        return self.head(self.gru(self.lstm(self.table(words))[0])[0])


@pytest.mark.parametrize("as_source", [lambda module: module, nn.Module.state_dict])
def test_an_exported_model_gives_pytorchs_results(as_source, place, root, tmp_path):
    torch.manual_seed(0)
    tagger = Tagger().eval()
    with lf.Program() as program:
        parts = {
            "table": layers.Embedding(20, 6),
            "lstm": layers.LSTM(3, num_layers=2, dropout=0.5, bidirectional=True),
            "gru": layers.GRU(4, num_layers=2, reset_after=True),
            "head": layers.Linear(4),
        }
        x = lf.input("words", dtype="int64", lod_level=1)
        for layer in parts.values():
            x = layer(x)
        lf.output("scores", x)
    model = lf.Model(program, place)
    for name, layer in parts.items():
        model.load_torch(layer, as_source(tagger), prefix=name)
    model.export(tmp_path / "tagger")

    words = [[3, 0, 19], [7], [1, 2, 3, 4, 5]]
    expected = torch.cat([tagger(torch.tensor(sentence)) for sentence in words]).detach()
    assert_allclose(lf.load(tmp_path / "tagger", place)(words=words)["scores"], expected, 0, 1e-6)
    feed = {"words": np.concatenate(words), "words.lod0": [0, 3, 4, 9]}
    np.savez(tmp_path / "feed.npz", **feed)
    flags = [f"--program={tmp_path}/tagger", f"--feed={tmp_path}/feed.npz", f"--place={place}"]
    printed = subprocess.check_output([root / "build/bin/run_program", *flags])
    assert_allclose(json.loads(printed)["scores"]["data"], expected.ravel(), 0, 1e-6)


def test_half_precision_weights_are_widened():
    with lf.Program() as program:
        layer = layers.Linear(2, bias=False, name="net")
        layer(lf.input("x", [-1, 3]))
    model, module = lf.Model(program), nn.Linear(3, 2, bias=False).bfloat16()
    model.load_torch(layer, module)
    assert_array_equal(model.scope["net.weight"], module.weight.detach().float().T)


def without(key, module):
    return {name: tensor for name, tensor in module.state_dict().items() if name != key}


@pytest.mark.parametrize(
    ("layer", "source", "message"),
    [
        (lambda: layers.GRU(5), lambda: nn.GRU(3, 5), "reset_after=True"),
        (lambda: layers.LSTM(5), lambda: nn.GRU(3, 5), "takes an nn.LSTM, not a GRU"),
        (lambda: layers.LSTM(5), lambda: nn.GRU(3, 5).state_dict(), r"\[20, 3\], not \[15, 3\]"),
        (lambda: layers.LSTM(5), lambda: nn.LSTM(4, 5), r"'weight_ih_l0' in the shape \[20, 3\]"),
        (lambda: layers.LSTM(5), lambda: nn.LSTM(3, 5, 2), "num_layers is 1, but .* is 2"),
        (lambda: layers.LSTM(5), lambda: nn.LSTM(3, 5, bidirectional=True), "weights are bidir"),
        (lambda: layers.RNN(5, bidirectional=True), lambda: nn.RNN(3, 5), "layer is bidir"),
        (lambda: layers.LSTM(5), lambda: nn.LSTM(3, 5, proj_size=2), "proj_size"),
        (
            lambda: layers.LSTM(5, num_layers=2),
            lambda: nn.utils.parametrizations.weight_norm(nn.LSTM(3, 5, 2), "weight_hh_l0"),
            "pruned or parametrized",
        ),
        (lambda: layers.LSTM(5), lambda: without("bias_hh_l0", nn.LSTM(3, 5)), "'bias_hh_l0'"),
        (lambda: layers.LSTM(5), lambda: Tagger().state_dict(), "only table.weight, lstm"),
        (lambda: layers.RNN(5), lambda: nn.RNN(3, 5, nonlinearity="relu"), "tanh, not relu"),
        (lambda: layers.Linear(5), lambda: nn.Linear(3, 5, bias=False), "needs 'bias'"),
        (lambda: layers.Linear(5, bias=False), lambda: nn.Linear(3, 5), "no place for bias"),
        (lambda: layers.Linear(5), lambda: nn.Linear(5, 3), r"\[5, 3\], not \[3, 5\]"),
        (lambda: layers.Embedding(9, 5), lambda: nn.Embedding(9, 5, max_norm=1), "max_norm"),
        (lambda: layers.Attention(4), lambda: nn.Linear(3, 4), "only an Embedding"),
    ],
)
def test_weights_that_do_not_match_are_refused_and_change_nothing(layer, source, message):
    with lf.Program() as program:
        layer = layer()
        ids = isinstance(layer, layers.Embedding)
        layer(lf.input("x", [-1, 3], "int64" if ids else "float32", lod_level=1))
    model = lf.Model(program)
    before = dict(model.scope)
    with pytest.raises(lf.Error, match=f"into {layer.name}: .*{message}"):
        model.load_torch(layer, source())
    for name, value in before.items():
        assert_array_equal(model.scope[name], value)


def test_other_mistakes():
    with lf.Program():
        foreign = layers.Linear(2)
        foreign(lf.input("x", [-1, 3]))
    with lf.Program() as program:
        x, h = lf.input("x", [-1, 3], lod_level=1), lf.input("h", [-1, 5])
        own, unused, deep = layers.Linear(2), layers.Linear(2), layers.GRU(5, num_layers=2)
        own(x)
        model, module = lf.Model(program), nn.Linear(3, 2)
        for error, message, mistake in [
            (lf.Error, "not a layer of this model", lambda: model.load_torch(foreign, module)),
            (lf.Error, "not a layer of this model", lambda: model.load_torch(unused, module)),
            (TypeError, "expected a layer", lambda: model.load_torch(module, own)),
            (TypeError, "module or a state_dict", lambda: model.load_torch(own, "weights.pt")),
            (lf.Error, "head", lambda: model.load_torch(own, module, "head")),
            (lf.Error, "starts with 'head.'", lambda: model.load_torch(own, {}, "head")),
            (lf.Error, "at least 1", lambda: layers.LSTM(5, num_layers=0)),
            (lf.Error, "more than one", lambda: layers.LSTM(5, dropout=0.1)),
            (lf.Error, "from 0 to 1", lambda: layers.LSTM(5, num_layers=2, dropout=2)),
            (lf.Error, "'tanh' or 'relu'", lambda: layers.RNN(5, nonlinearity="gelu")),
            (lf.Error, r"\[2, sequences, 5\]", lambda: deep(x, h)),
            (lf.Error, r"\[2, sequences, 5\]", lambda: deep(x, ops.stack([h, h, h]))),
            (lf.Error, "the pair", lambda: layers.LSTM(5)(x, h)),
            (lf.Error, r"has 2 state\(s\), not 1", lambda: deep.step(h, x)),
            (lf.Error, "bidirectional", lambda: layers.GRU(5, bidirectional=True).step(h, x)),
        ]:
            with pytest.raises(error, match=message):
                mistake()
