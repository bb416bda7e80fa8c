import copy
import io
import pickle
import warnings
import weakref

import pytest

import lodflow as lf

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

from torch import nn  # noqa: E402
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pack_sequence  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

import lodflow.torch as lft  # noqa: E402
from lodflow.torch import _rnn  # noqa: E402

KINDS = {
    "lstm": ("LSTM", {}),
    "gru": ("GRU", {}),
    "tanh": ("RNN", {}),
    "relu": ("RNN", {"nonlinearity": "relu"}),
    "projection": ("LSTM", {"proj_size": 3}),
}
LENGTHS = [3, 7, 1, 7, 4]
WITH_CUDNN = ("autocast", "tf32", "eval_mode", "second_derivative", "cuda_graph", "own_test_inputs")


@pytest.fixture(autouse=True)
def on_the_engine(monkeypatch, request):
    """Small layers would be left to PyTorch, and be compared with themselves."""
    torch.manual_seed(0)
    # cuDNN's tanh is less accurate than the tests ask for.
    monkeypatch.setattr(
        torch.backends.cudnn, "enabled", any(word in request.node.name for word in WITH_CUDNN)
    )
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    if "by_default" not in request.node.name:
        monkeypatch.setattr(_rnn, "is_faster", lambda *_: True)


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


def layers(kind, place="cpu", dtype=torch.float32, width=6, **options):
    name, own = KINDS[kind]
    theirs = getattr(nn, name)(4, width, **own, **options).to(place, dtype)
    ours = getattr(lft, name)(4, width, **own, **options).to(place, dtype)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def noise(layer, *shape):
    like = layer.weight_hh_l0
    return torch.randn(shape, device=like.device, dtype=like.dtype, requires_grad=True)


def first_states(layer, *batch):
    cells = layer.num_layers * (1 + layer.bidirectional)
    h = noise(layer, cells, *batch, layer.proj_size or layer.hidden_size)
    return (h, noise(layer, cells, *batch, layer.hidden_size)) if layer.mode == "LSTM" else h


def plain(results):
    y, states = results
    y = y.data if isinstance(y, PackedSequence) else y.values() if y.is_nested else y
    return [y, *tree_leaves(states)]


def with_gradients(results, layer, *inputs):
    generator = torch.Generator().manual_seed(1)
    loss = sum((y * torch.randn(y.shape, generator=generator).to(y)).sum() for y in results)
    sources = [x for x in tree_leaves(inputs) if x is not None]
    return [*results, *torch.autograd.grad(loss, [*sources, *layer.parameters()])]


def ran_on_engine(y):
    nodes, fresh = set(), {y.grad_fn}
    while fresh:
        nodes |= fresh
        fresh = {source for node in fresh for source, _ in node.next_functions} - nodes - {None}
    return any(type(node).__name__ == "_RunBackward" for node in nodes)


def expect_same(ours, theirs, call, *inputs, tolerance=3e-5):
    mine = plain(call(ours))
    assert ran_on_engine(mine[0])
    expected = with_gradients(plain(call(theirs)), theirs, *inputs)
    assert_close(with_gradients(mine, ours, *inputs), expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bias": False, "batch_first": True},
        {"num_layers": 3, "bidirectional": True},
        {"num_layers": 2, "batch_first": True, "dtype": torch.float64},
    ],
    ids=["plain", "no_bias", "stack", "double"],
)
def test_dense_and_unbatched(kind, place, options):
    ours, theirs = layers(kind, place, **options)
    tolerance = 1e-12 if "dtype" in options else 3e-5
    x = noise(ours, 5, 7, 4)
    for hx in (None, first_states(ours, x.shape[not ours.batch_first])):
        expect_same(ours, theirs, lambda net, hx=hx: net(x, hx), x, hx, tolerance=tolerance)
    x, hx = noise(ours, 5, 4), first_states(ours)
    expect_same(ours, theirs, lambda net: net(x, hx), x, hx, tolerance=tolerance)


# These take each of the GPU's paths, and the CPU's with and without cooperating threads.
@pytest.mark.parametrize("width, batch", [(100, 70), (300, 3), (520, 2), (520, 40), (16, 1100)])
@pytest.mark.parametrize("kind", ["lstm", "gru", "tanh"])
def test_sizes(kind, place, width, batch):
    ours, theirs = layers(kind, place, width=width, bidirectional=True)
    x, hx = noise(ours, 9, batch, 4), first_states(ours, batch)
    expect_same(ours, theirs, lambda net: net(x, hx), x, hx, tolerance=5e-4)
    lengths = torch.randint(1, 10, (batch,))
    pack = lambda: pack_padded_sequence(x, lengths, enforce_sorted=False)  # noqa: E731
    expect_same(ours, theirs, lambda net: net(pack(), hx), x, hx, tolerance=5e-4)


@pytest.mark.parametrize("is_sorted", [False, True])
def test_packed(kind, place, is_sorted):
    ours, theirs = layers(kind, place, num_layers=2, bidirectional=True)
    lengths = sorted(LENGTHS, reverse=True) if is_sorted else LENGTHS
    x, hx = noise(ours, 7, 5, 4), first_states(ours, 5)
    pack = lambda: pack_padded_sequence(x, lengths, enforce_sorted=is_sorted)  # noqa: E731
    expect_same(ours, theirs, lambda net: net(pack(), hx), x, hx)
    assert_close(tuple(ours(pack())[0]), tuple(theirs(pack())[0]))


def one_by_one(theirs, sequences, hx):
    """The outputs and the last states, from a call of PyTorch's layer for each sequence."""
    outputs, states = [], []
    for i, x in enumerate(sequences):
        first = [state[:, i].contiguous() for state in tree_leaves(hx)]
        y, last = x.new_zeros(0, first[0].shape[-1] * (1 + theirs.bidirectional)), first
        if len(x):
            y, last = theirs(x, tuple(first) if theirs.mode == "LSTM" else first[0])
        outputs.append(y)
        states.append(tree_leaves(last))
    return outputs, [torch.stack(state, 1) for state in zip(*states, strict=True)]


@pytest.mark.parametrize("engine", [True, False], ids=["engine", "fallback"])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("lengths", [[3, 0, 6, 1], [0, 0, 0, 0], [7, 7, 7, 7]], ids=str)
def test_lengths_skip_the_padding(kind, place, lengths, batch_first, engine, monkeypatch):
    monkeypatch.setattr(_rnn, "can_run", lambda _: engine)
    ours, theirs = layers(kind, place, bidirectional=True, batch_first=batch_first)
    x, hx = noise(ours, 4, 7, 4), first_states(ours, 4)
    padding = (torch.arange(7) >= torch.tensor(lengths)[:, None]).to(place)
    padded = x.masked_fill(padding[..., None], torch.nan)
    y, last = ours(padded if batch_first else padded.transpose(0, 1), hx, lengths=lengths)
    assert ran_on_engine(y) == engine
    found = [y if batch_first else y.transpose(0, 1), *tree_leaves(last)]
    outputs, states = one_by_one(theirs, [x[i, :n] for i, n in enumerate(lengths)], hx)
    y = torch.stack([nn.functional.pad(y, (0, 0, 0, 7 - len(y))) for y in outputs])
    unused = 0 * sum(part.sum() for part in (x, *theirs.parameters()))
    expected = with_gradients([y + unused, *states], theirs, x, hx)
    assert_close(with_gradients(found, ours, x, hx), expected, atol=3e-5, rtol=3e-5)


@pytest.mark.parametrize("engine", [True, False], ids=["engine", "fallback"])
@pytest.mark.parametrize("gaps", [False, True])
def test_jagged(kind, place, gaps, engine, monkeypatch):
    monkeypatch.setattr(_rnn, "can_run", lambda _: engine)
    ours, theirs = layers(kind, place, bidirectional=True)
    rows, hx = noise(ours, 9, 4), first_states(ours, 3)
    offsets = torch.tensor([0, 4, 4, 9], device=place)
    lengths = [2, 0, 4] if gaps else [4, 0, 5]
    given = torch.tensor(lengths, device=place) if gaps else None
    x = torch.nested.nested_tensor_from_jagged(rows, offsets, given)
    y, last = ours(x, hx)
    assert y.shape[:2] == x.shape[:2]
    spans = [slice(start, start + n) for start, n in zip([0, 4, 4], lengths, strict=True)]
    found = [torch.cat([y.values()[span] for span in spans]), *tree_leaves(last)]
    outputs, states = one_by_one(theirs, [rows[span] for span in spans], hx)
    expected = with_gradients([torch.cat(outputs), *states], theirs, rows, hx)
    assert_close(with_gradients(found, ours, rows, hx), expected, atol=3e-5, rtol=3e-5)


def test_each_result_alone_has_its_gradient(kind, place):
    ours, theirs = layers(kind, place, num_layers=2)
    x = noise(ours, 5, 3, 4)
    for k in range(len(plain(theirs(x)))):
        found = with_gradients(plain(ours(x))[k : k + 1], ours, x)
        assert_close(found, with_gradients(plain(theirs(x))[k : k + 1], theirs, x))


def test_a_malformed_packed_sequence_is_refused():
    for sizes in ([1, 2], [2, 2]):
        with pytest.raises(lf.Error, match="rows"):
            lft.GRU(4, 6)(PackedSequence(torch.zeros(3, 4), torch.tensor(sizes)))


def test_frozen_weights_and_no_grad(place):
    ours, theirs = layers("gru", place, bidirectional=True)
    x = noise(ours, 5, 3, 4).detach()
    for net in (ours, theirs):
        net.weight_hh_l0.requires_grad_(False)
        net.bias_ih_l0_reverse.requires_grad_(False)
        net(x)[0].sum().backward()
    assert_close([p.grad for p in ours.parameters()], [p.grad for p in theirs.parameters()])
    with torch.inference_mode():
        assert_close(ours(x), theirs(x))


def test_dropout_has_pytorchs_masks_on_the_cpu(kind):
    ours, theirs = layers(kind, num_layers=3, dropout=0.5, bidirectional=True)
    x, hx = noise(ours, 7, 5, 4), first_states(ours, 5)

    def call(net):
        torch.manual_seed(2)
        return net(pack_padded_sequence(x, LENGTHS, enforce_sorted=False), hx)

    expect_same(ours, theirs, call, x, hx)


def test_dropout_is_only_for_training(place):
    ours, theirs = layers("lstm", place, num_layers=2, dropout=0.5)
    x = noise(ours, 5, 3, 4)
    assert not torch.equal(ours(x)[0], ours(x)[0])
    theirs.dropout = 0.0
    expect_same(ours.eval(), theirs, lambda net: net(x), x)


@pytest.mark.parametrize("steps", [1, 40])
def test_backward_in_eval_mode_by_default(place, steps):
    ours, theirs = layers("lstm", place)
    x = noise(ours, steps, 3, 4)
    found = with_gradients(plain(ours.eval()(x)), ours, x)
    assert_close(found, with_gradients(plain(theirs(x)), theirs, x), atol=3e-5, rtol=3e-5)


@pytest.mark.parametrize("batch_first", [False, True])
def test_a_call_that_is_left_to_pytorch_has_its_results(kind, place, batch_first, monkeypatch):
    monkeypatch.setattr(_rnn, "is_faster", lambda *_: False)
    ours, theirs = layers(kind, place, num_layers=2, bidirectional=True, batch_first=batch_first)
    x = noise(ours, 2, 3, 4)
    for hx in (None, first_states(ours, 2 if batch_first else 3)):
        assert not ran_on_engine(ours(x, hx)[0])
        assert_close(ours(x, hx), theirs(x, hx), rtol=0, atol=0)


def test_a_batch_of_sentences_runs_on_the_engine_by_default(place):
    net = lft.LSTM(64, 64).to(place)
    x = pack_sequence([torch.randn(n, 64, device=place) for n in range(40, 8, -1)])
    assert ran_on_engine(net(x)[0].data)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bits_are_rounded_once(kind, place, dtype):
    ours, theirs = layers(kind, place, dtype, num_layers=2)
    x = noise(ours, 30, 3, 4)
    found = with_gradients(plain(ours(x)), ours, x)
    assert {y.dtype for y in found} == {dtype}
    exact = plain(theirs.double()(x.double()))
    assert_close(found[: len(exact)], exact, check_dtype=False, rtol=0.01, atol=2e-3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("narrow_input", [False, True])
def test_autocast(kind, place, dtype, narrow_input):
    ours, theirs = layers(kind, place)
    x = noise(ours, 7, 5, 4).to(dtype if narrow_input else torch.float32)
    pack = lambda x: pack_padded_sequence(x, LENGTHS, enforce_sorted=False)  # noqa: E731
    with torch.autocast(torch.device(place).type, dtype):
        found, usual = plain(ours(pack(x))), plain(theirs(pack(x)))
    assert ran_on_engine(found[0])
    assert [y.dtype for y in found] == [y.dtype for y in usual]
    expected = with_gradients(plain(theirs(pack(x.float()))), theirs)
    assert_close(with_gradients(found, ours), expected, check_dtype=False, rtol=0.03, atol=0.03)


def test_tf32_follows_pytorchs_setting(gpu):
    ours, theirs = layers("lstm", gpu, width=512)
    x = noise(ours, 5, 300, 4)
    exact = theirs.double()(x.double())[0]
    errors = []
    for torch.backends.cudnn.allow_tf32 in (False, True):
        errors.append((ours(x)[0] - exact).abs().max())
    assert errors[0] < 1e-6 < errors[1] < 1e-3


def test_retained_graphs_and_changes_in_place(place):
    ours, theirs = layers("gru", place)
    x = noise(ours, 5, 3, 4)
    y, h = ours(x)
    loss = y.relu_().sum() + h.mul_(2).sum()
    first = torch.autograd.grad(loss, x, retain_graph=True)
    y, h = theirs(x)
    assert_close(first, torch.autograd.grad(y.relu().sum() + 2 * h.sum(), x))
    assert_close(torch.autograd.grad(loss, x), first, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="second time"):
        torch.autograd.grad(loss, x)

    y = ours(x)[0]
    with torch.no_grad():
        ours.weight_hh_l0.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_weights_that_are_edited_or_replaced(place):
    ours, theirs = layers("lstm", place)
    x = noise(ours, 5, 3, 4)
    ours(x)
    for net in (ours, theirs):
        net.weight_ih_l0.data.mul_(2)
        net.bias_hh_l0 = nn.Parameter(torch.ones(24, device=place))
    ours.weight_hh_l0.data = ours.weight_hh_l0.data.T.contiguous().T
    theirs.flatten_parameters()
    expect_same(ours, theirs, lambda net: net(x), x)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(kind, place, reentrant):
    ours, _ = layers(kind, place, num_layers=2, dropout=0.3)
    x, gradients = noise(ours, 7, 5, 4), []
    run = lambda x: ours(x, lengths=LENGTHS)[0]  # noqa: E731
    for call in (run, lambda x: checkpoint(run, x, use_reentrant=reentrant)):
        torch.manual_seed(3)
        ours.zero_grad()
        call(x).square().sum().backward()
        gradients.append([p.grad for p in ours.parameters()])
    assert_close(*gradients, rtol=0, atol=0)


def test_saved_values_are_pytorchs_to_move_and_free(place):
    ours, theirs = layers("lstm", place)
    x, originals = noise(ours, 50, 3, 4), []

    def pack(tensor):
        originals.append((weakref.ref(tensor), tensor.nbytes))
        return tensor.detach().to("cpu", copy=True)

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor.to(place)):
        found = plain(ours(x))
    assert sum(size for tensor, size in originals if tensor() is None) >= 4 * found[0].nbytes
    expected = with_gradients(plain(theirs(x)), theirs, x)
    assert_close(with_gradients(found, ours, x), expected, atol=3e-5, rtol=3e-5)


@pytest.mark.parametrize("form", ["dense", "lengths", "packed", "jagged"])
def test_second_derivative(kind, place, form):
    ours, _ = layers(kind, place, torch.float64, width=4)
    ours.weight_hh_l0.requires_grad_(False)

    def call(x):
        if form == "packed":
            return plain(ours(pack_padded_sequence(x, [2, 3], enforce_sorted=False)))[:2]
        if form == "jagged":
            return ours(torch.nested.as_nested_tensor([x[:2, 0], x[:, 1]], layout=torch.jagged))[1]
        return plain(ours(x, lengths=[2, 3] if form == "lengths" else None))[:2]

    if form == "jagged":  # PyTorch's jagged tensors have no second derivative.
        x = noise(ours, 3, 2, 4)
        loss = tree_leaves(call(x))[0].square().sum()
        first = torch.autograd.grad(loss, ours.weight_ih_l0, create_graph=True)
        assert first[0].requires_grad
        return assert_close(first, torch.autograd.grad(loss, ours.weight_ih_l0))
    assert torch.autograd.gradgradcheck(call, noise(ours, 3, 2, 4), fast_mode=True)


def test_jacobians():
    ours, theirs = layers("gru")
    x = noise(ours, 3, 2, 4)
    jacobian = torch.autograd.functional.jacobian
    expected = jacobian(lambda x: theirs(x)[0], x)
    assert_close(jacobian(lambda x: ours(x)[0], x, vectorize=True), expected)
    assert_close(torch.func.jacrev(lambda x: ours(x)[0])(x), expected)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(4, 6, bidirectional=True), nn.GRU(12, 3)

    def forward(self, x):
        return self.gru(self.lstm(x)[0].relu())[0]


class Doubling(nn.LSTM):
    def forward(self, x):
        return super().forward(2 * x)


def test_accelerate_keeps_everything_but_the_class():
    model, x, calls = Tagger(), torch.randn(5, 3, 4), []
    model.gru.register_forward_hook(lambda *_: calls.append(1))
    expected, parameters, names = model(x), list(model.parameters()), list(model.state_dict())
    assert lft.accelerate(lft.accelerate(model)) is model
    assert (type(model.lstm), type(model.gru)) == (lft.LSTM, lft.GRU)
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert list(model.state_dict()) == names
    assert_close(model(x), expected)
    assert len(calls) == 2
    with pytest.raises(TypeError, match="expected a torch.nn.Module"):
        lft.accelerate(model.state_dict())


@pytest.mark.parametrize("make", [nn.LSTM, Doubling])
def test_subclasses_and_copies(make):
    layer, x = make(4, 6), torch.randn(5, 3, 4)
    expected = layer(x)
    lft.accelerate(layer)
    file = io.BytesIO()
    torch.save(layer, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for net in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), loaded):
        assert isinstance(net, make) and ran_on_engine(net(x)[0])
        assert_close(net(x), expected)
        assert type(lft.restore(net)) is make and not ran_on_engine(net(x)[0])


def test_parametrized_weights():
    ours, theirs = layers("lstm")
    ours = copy.deepcopy(theirs)
    for net in (ours, theirs):
        nn.utils.parametrizations.weight_norm(net, "weight_hh_l0")
    x = noise(theirs, 5, 3, 4)
    expect_same(lft.accelerate(ours), theirs, lambda net: net(x), x)
    assert type(nn.utils.parametrize.remove_parametrizations(ours, "weight_hh_l0")) is lft.LSTM


JIT = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript")


@pytest.mark.parametrize(
    "way",
    [*(pytest.param(way, marks=JIT) for way in ("script", "trace")), "export", "fx", "compile"],
)
def test_graphs_of_a_model(way):
    model, x = Tagger(), torch.randn(5, 3, 4)
    expected = model(x)
    lft.accelerate(model)
    with warnings.catch_warnings(action="ignore"):
        graph = {
            "script": lambda: torch.jit.script(model),
            "trace": lambda: torch.jit.trace(model, torch.zeros_like(x)),
            "export": lambda: torch.export.export(model, (torch.zeros_like(x),)).module(),
            "fx": lambda: torch.fx.symbolic_trace(model),
            "compile": lambda: torch.compile(model, backend="eager"),
        }[way]()
        assert_close(graph(x), expected)
        assert ran_on_engine(graph(x)) == (way in ("fx", "compile"))


@JIT
def test_a_trace_follows_new_lengths():
    class Last(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru = lft.GRU(4, 6)

        def forward(self, x, lengths):
            return self.gru(x, lengths=lengths)

    model, x, lengths = Last(), torch.randn(7, 5, 4), torch.tensor(LENGTHS)
    with warnings.catch_warnings(action="ignore"):
        traced = torch.jit.trace(model, (x, lengths))
    assert_close(traced(x, lengths.flip(0) - 1), model(x, lengths.flip(0) - 1))


def test_another_device():
    y, (h, _) = lft.LSTM(4, 6, device="meta")(torch.empty(5, 3, 4, device="meta"))
    assert (y.shape, h.shape, y.device.type) == ((5, 3, 6), (1, 3, 6), "meta")


def test_distributed_data_parallel(tmp_path):
    ours, theirs = layers("lstm")
    x = noise(ours, 5, 3, 4)
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        shared = nn.parallel.DistributedDataParallel(ours, gradient_as_bucket_view=True)
        for net in (shared, theirs) * 2:
            net(x)[0].sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert_close([p.grad for p in ours.parameters()], [p.grad for p in theirs.parameters()])


@pytest.mark.parametrize(
    "x, hx",
    [
        (torch.zeros(5, 3, 9), None),
        (torch.zeros(5, 3, 4, 1), None),
        (torch.zeros(0, 3, 4), None),
        (torch.zeros(5, 3, 4).double(), None),
        (torch.zeros(5, 3, 4).long(), None),
        (torch.zeros(5, 3, 4), (torch.zeros(1, 3, 6), torch.zeros(1, 2, 6))),
        (torch.zeros(5, 3, 4), (torch.zeros(1, 3, 6), torch.zeros(1, 3, 6).double())),
        (torch.zeros(5, 3, 4), torch.zeros(1, 3, 6)),
        (torch.zeros(5, 4), (torch.zeros(1, 1, 6),) * 2),
    ],
)
@pytest.mark.parametrize("faster", [False, True])
def test_mistakes_get_pytorchs_errors(x, hx, faster, monkeypatch):
    monkeypatch.setattr(_rnn, "is_faster", lambda *_: faster)
    ours, theirs = layers("lstm")
    with pytest.raises(Exception) as usual:
        theirs(x, hx)
    with pytest.raises(usual.type) as raised:
        ours(x, hx)
    assert str(raised.value) == str(usual.value)


@pytest.mark.parametrize(
    "lengths, message",
    [
        ([1, 2], "2 lengths, but 3 sequences"),
        ([1, 2, 6], "a length is 6"),
        ([1, -2, 3], "a length is -2"),
        ([1.5, 2, 3], "`lengths` must be one integer for each sequence"),
        (torch.ones(3, 1, dtype=int), "`lengths` must be one integer"),
        (torch.ones(3, dtype=bool), "`lengths` must be one integer"),
    ],
)
def test_bad_lengths(lengths, message):
    with pytest.raises(lf.Error, match=message):
        lft.GRU(4, 6)(torch.zeros(5, 3, 4), lengths=lengths)


def test_pytorchs_own_test_inputs(place, monkeypatch):
    monkeypatch.setattr(torch.backends, "disable_global_flags", lambda: None)
    pytest.importorskip("expecttest", reason="PyTorch's test inputs need expecttest")
    from torch.testing._internal.common_modules import module_db

    count = 0
    for info in module_db:
        if info.module_cls not in (nn.LSTM, nn.GRU, nn.RNN):
            continue
        for sample in info.module_inputs_func(info, place, torch.float64, True, True):
            made, given = sample.constructor_input, sample.forward_input
            theirs = info.module_cls(*made.args, **made.kwargs).to(place, torch.float64)
            ours = getattr(lft, info.module_cls.__name__)(*made.args, **made.kwargs)
            ours.to(place, torch.float64).load_state_dict(theirs.state_dict())
            expect_same(
                ours,
                theirs,
                lambda net, given=given: net(*given.args, **given.kwargs),
                tolerance=1e-12,
            )
            count += 1
    assert count > 50


def test_it_is_queued_on_pytorchs_stream_and_never_waits(gpu):
    ours, theirs = layers("lstm", gpu, bidirectional=True)
    source = noise(ours, 7, 5, 4)
    packed = pack_padded_sequence(source.detach(), [7, 7, 4, 3, 1])
    cotangents = with_gradients(plain(theirs(packed)), theirs)[:3]
    expected = torch.autograd.grad(plain(theirs(packed)), list(theirs.parameters()), cotangents)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for cycles in (0, 0, 10**9):
            rows = torch.zeros_like(packed.data)
            torch.cuda._sleep(cycles)
            awake = torch.cuda.current_stream().record_event()
            rows.copy_(packed.data)
            results = plain(ours(PackedSequence(rows, packed.batch_sizes)))
            found = torch.autograd.grad(results, list(ours.parameters()), cotangents)
        assert not awake.query()
        assert_close(found, expected, atol=3e-5, rtol=3e-5)


def test_its_gpu_memory_is_pytorchs(gpu):
    ours, _ = layers("lstm", gpu, width=64)
    x = noise(ours, 100, 50, 4)
    before = torch.cuda.memory_allocated()
    y = ours(x)[0]
    assert torch.cuda.memory_allocated() - before > 5 * y.nbytes
    assert y.untyped_storage().resizable()
    torch.autograd.grad(y.sum(), x)
    del y
    assert torch.cuda.memory_allocated() == before


def test_a_cuda_graph_gets_pytorchs_kernels(gpu):
    ours, theirs = layers("gru", gpu)
    x, graph = noise(ours, 5, 3, 4).detach(), torch.cuda.CUDAGraph()
    with torch.no_grad():
        theirs(x)
        with torch.cuda.graph(graph):
            y = ours(x)[0]
        x.normal_()
        graph.replay()
        assert_close(y, theirs(x)[0])


@pytest.mark.parametrize("indices", [[0, 0, 1], [0, 3, 1]])
def test_indices_that_are_no_permutation_give_no_plausible_state(indices, torch_place):
    layer, order = lft.GRU(2, 3), torch.tensor(indices)
    packed = PackedSequence(torch.randn(5, 2), torch.tensor([3, 2], device="cpu"), order, order)
    if torch_place == "cpu":
        with pytest.raises(lf.Error, match="each of 3 rows once"):
            layer(packed)
    else:
        assert layer(packed)[1][0, 2].isnan().all()
