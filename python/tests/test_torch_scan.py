"""`lodflow.torch.scan`: its forms of input, when it traces, and when it runs the Python loop."""

import functools
import gc
import operator
import random
import sys
import types
import warnings
import weakref
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from scan_support import assert_close, check, gradients, loop, noise  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402
from torch.nn.utils import rnn  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

import lodflow as lf  # noqa: E402
import lodflow.torch as lft  # noqa: E402
from lodflow.torch import _scan  # noqa: E402

pytestmark = [pytest.mark.usefixtures("torch_place"), pytest.mark.filterwarnings("error:the step")]

T, B, H = 5, 3, 4


@pytest.fixture
def traces(monkeypatch):
    """A list that grows with each trace."""
    made, trace = [], _scan.trace
    monkeypatch.setattr(_scan, "_cache", {})
    monkeypatch.setattr(_scan, "trace", lambda *a, **k: made.append(1) or trace(*a, **k))
    return made


def twice(h):
    return h, h


# Forms of input.


def in_form(form, x, lengths):
    """The inputs and options for padded x, and a function from outputs to a list of sequences."""
    parts = [x[:n, b] for b, n in enumerate(lengths)]
    if form == "padded":
        is_padding = torch.arange(len(x))[:, None] >= torch.tensor(lengths)
        poisoned = x.masked_fill(is_padding[..., None], torch.nan if x.is_floating_point() else -9)

        def unpadded(y):
            assert not y[is_padding].any()
            return [y[:n, b] for b, n in enumerate(lengths)]

        return poisoned, {"lengths": lengths}, unpadded
    if form == "packed":
        with torch.device("cpu"):
            packed = rnn.pack_sequence(parts, enforce_sorted=False)

        def unpacked(y):
            return [rnn.pad_packed_sequence(y)[0][:n, b] for b, n in enumerate(lengths)]

        return packed, {}, unpacked
    offsets = torch.tensor([0, *np.cumsum(lengths)])
    jagged = torch.nested.nested_tensor_from_jagged(torch.cat(parts), offsets)
    return jagged, {}, lambda y: list(y.values().split(lengths))


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("form", ["padded", "packed", "jagged"])
def test_each_sequence_runs_as_if_alone(form, reverse, compiled):
    lengths = [2, 4, 1 if form == "packed" else 0, 3]
    cell, table, calls = nn.GRUCell(H, H), nn.Embedding(5, H), []
    h, x, static, ids = noise(4, H), noise(T, 4, H), noise(4, H), torch.randint(5, (T, 4, 1))

    def step(h, rows, static):
        if not compiled:
            calls.append(1)
        h = cell(rows[0].abs().log() + table(rows[1][:, 0]), h) * static
        return h, h + 1

    def alone(b, n):
        rows = x[:n, b : b + 1], ids[:n, b : b + 1]
        return loop(step, h[b : b + 1], rows, static[b : b + 1], reverse)

    def scanned():
        inputs, options, unwrap = in_form(form, x, lengths)
        inputs = inputs, in_form(form, ids, lengths)[0]
        with warnings.catch_warnings():
            warnings.simplefilter("error" if compiled else "ignore")
            last, y = lft.scan(step, h, inputs, static=static, reverse=reverse, **options)
        assert type(y) is type(inputs[0])
        return last, unwrap(y)

    runs = [alone(b, n) if n else (h[b : b + 1], x[:0, :1]) for b, n in enumerate(lengths)]
    expected = torch.cat([last for last, _ in runs]), [y[:, 0] for _, y in runs]
    sources = [h, x, static, *cell.parameters(), table.weight]
    assert_close(scanned(), expected)
    first = [gradients(results, sources, create_graph=True) for results in (scanned(), expected)]
    assert_close(gradients(scanned(), sources), first[1])
    if form != "jagged":  # Through a jagged tensor, PyTorch has no second derivative.
        assert_close(*[gradients(found, sources) for found in first], 2e-3)


def test_trees_and_rows_of_any_shape():
    State = namedtuple("State", "total grid unused")

    def step(state, inputs):
        total = state.total + inputs["number"]
        grid = state.grid.tanh() * inputs["parts"][0] + total[:, None, None]
        return State(total, grid, None), {
            "a": [total, None],
            "b": (grid.flatten(1), inputs["number"]),
        }

    state = State(noise(B), noise(B, 2, 3), None)
    inputs = {"number": noise(T, B), "parts": [noise(T, B, 2, 3), None]}
    check(step, state, inputs)
    last, y = lft.scan(step, state, inputs)
    assert type(last) is State and last.unused is None and y["a"][1] is None


def test_weights_may_be_assembled_in_place():
    block, gain = noise(2, 2), noise(2)

    def step(h, x):
        matrix, rows = torch.zeros(H, H), torch.zeros(x.shape[0], H)
        corner = matrix[2:]
        matrix[:2, :2] = block
        matrix[2:, 2:] += block.T
        rows[:, :2] = gain
        rows[:, 2:] = x @ corner.T
        return twice((h @ matrix + rows).tanh())

    check(step, noise(B, H), noise(T, B, H), [block, gain])


def test_results_may_be_changed_in_place():
    def step(h, x):
        h = h.sin() + x
        y = h.tanh()
        return h, (y, y, h, x)

    h, x = noise(B, H), noise(T, B, H)
    found = []
    for run in lft.scan, loop:
        last, outputs = run(step, h, x)
        results = [y.mul_(k + 2) for k, y in enumerate(outputs)], last
        found.append([results, x.clone(), gradients(results, [h, x])])
    assert_close(*found)


@pytest.mark.parametrize("lengths", [None, [40] * 7 + [39]])
def test_what_it_saves_for_the_backward_pass(lengths):
    cell, x, keep = nn.LSTMCell(32, 32), noise(40, 8, 32), torch.rand(40, 8, 1).round()

    def step(state, rows):
        state = cell(rows[0], [part * rows[1] for part in state])
        return state, state[0]

    def run(function, **options):
        sizes = {}

        def count(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            results = function(step, [torch.zeros(8, 32)] * 2, (x, keep), **options)
        return results, sum(sizes.values()) / x.nbytes

    (ours, size), (theirs, _) = run(lft.scan, lengths=lengths), run(loop)
    # The gates, two more rows, the mask, and x, which padding makes it copy. Weights take one.
    assert size < (11 if lengths else 10)
    for _ in range(2):  # The first pass must leave what the second needs.
        pair = [gradients(y[1][:39], [x], retain_graph=True) for y in (ours, theirs)]
        assert_close(*pair)


@pytest.mark.parametrize("compiled", [True, False])
def test_a_step_may_update_the_dict_that_it_gets(compiled):
    def step(state, x, log):
        if not compiled:
            log.append(1)
        state["a"] = state.pop("a").tanh() + x
        state["b"] = state["b"] * state["a"]
        return state, state

    def plain(state, x):
        a = state["a"].tanh() + x
        return twice({"b": state["b"] * a, "a": a})

    warnings.filterwarnings("error" if compiled else "ignore", "the step")
    first, x, log = {"a": noise(B, H), "b": noise(B, H)}, noise(T, B, H), []
    state = dict(first)
    last, y = lft.scan(step, state, x, static=log)
    assert last is state and len(log) == (0 if compiled else T)
    assert_close(({"b": last["b"], "a": last["a"]}, y), loop(plain, first, x))
    last = lft.scan(step, dict(first), x, static=log, lengths=[2] * B)[0]
    assert_close(last["b"], loop(plain, first, x[:2])[0]["b"])


def test_threads_may_trace_and_run_at_once(traces, torch_place):
    net, batches = Net(), [noise(T, count, H) for count in range(1, 9)]

    def run(x):
        with torch.device(torch_place):
            return net(x)

    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(run, batches)), [net(x, loop) for x in batches])


def test_gradients_reach_only_what_the_used_results_depend_on():
    cell, head = nn.GRUCell(H, H), nn.Linear(H, 2)

    def step(state, x):
        h = cell(x, state[0])
        return (h, state[1] + x), (head(h), h.detach(), (h > 0) * x)

    zeros = torch.zeros(B, H)
    (h, total), outputs = lft.scan(step, (zeros, zeros), torch.randn(T, B, H))
    assert [y.requires_grad for y in (h, total, *outputs)] == [True, False, True, False, False]
    h.sum().backward()
    assert head.weight.grad is None and cell.weight_hh.grad.any()


def test_steps_that_lack_a_part():
    h, x = noise(B, H), noise(T, B, H)
    check(lambda state, x: (None, x.tanh()), None, x, path="whole batch")
    check(lambda h, x: twice(h.sin()), h, x)
    check(lambda h, x: (x, h), h, x, path="parallel scan")
    check(lambda h, x: (h, h * x), h, x, path=None)
    check(lambda s, x: ((s[1], s[0] + x), torch.ones(x.shape[0], 2)), (h, h), x)
    check(lambda s, x: ((s[1], s[0] + x), s[0]), (h, h), x, path="parallel scan")
    for f, path in (torch.sin, "cell"), (torch.neg, "parallel scan"):
        check(lambda h, x, f=f: twice(f(h + x).detach()), h, x, path=path)


@pytest.mark.parametrize("shape", [(0, B), (T, 0)])
def test_a_batch_with_no_rows(shape):
    h = noise(shape[1], H)
    last, y = lft.scan(lambda h, x: (h + x, h[:, :2]), h, noise(*shape, H))
    assert torch.equal(last, h) and y.shape == (*shape, 2)


def test_bad_arguments_are_named():
    h, x = noise(B, H), noise(T, B, H)
    with pytest.raises(TypeError, match=r"pair \(state, output\)"):
        lft.scan(lambda h, x: h + x, h, x)
    with pytest.raises(lf.Error, match="needs an input"):
        lft.scan(lambda h, x: (h, h), h, ())
    with pytest.raises(lf.Error, match="2 lengths, but 3 sequences"):
        lft.scan(lambda h, x: (h, h), h, x, lengths=[1, 2])
    with pytest.raises(lf.Error, match="every input"):
        lft.scan(lambda h, x: (h, h), h, (x, x[1:]))
    with pytest.raises(lf.Error, match="needs a row for each of the 3 sequences"):
        lft.scan(lambda h, x: (h, x), h[None], x, lengths=[1, 2, 3])
    with pytest.raises(RuntimeError, match="must match the size"):
        lft.scan(lambda h, x: (h + x[:, :3], h), h, x)


# Types.


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float64, None), (torch.float16, 0.02), (torch.bfloat16, 0.1)]
)
def test_other_types(dtype, tolerance):
    cell = nn.GRUCell(H, H).to(dtype)
    h, x = (part.detach().to(dtype).requires_grad_() for part in (noise(B, H), noise(T, B, H)))
    check(lambda h, x: twice(cell(x, h) * 0.1), h, x, cell.parameters(), tolerance=tolerance)


def test_autocast(torch_place):
    cell, head = nn.LSTMCell(H, H), nn.Linear(H, 2)

    def step(state, x):
        state = cell(x, state)
        return state, head(state[0])

    with torch.autocast(torch_place.split(":")[0], torch.bfloat16):
        weights = [*cell.parameters(), *head.parameters()]
        check(step, (noise(B, H), noise(B, H)), noise(T, B, H), weights, tolerance=0.1)


def test_inference_mode_and_then_training():
    cell = nn.GRUCell(H, H)

    def step(h, x):
        return twice(cell(x, h) * torch.tensor([1.0, 2, 3, 4]).tanh())

    with torch.inference_mode():
        check(step, torch.randn(B, H), torch.randn(T, B, H))
    check(step, noise(B, H), noise(T, B, H), cell.parameters())


# When it traces.


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.embed = nn.GRUCell(H, H), nn.Linear(H, H)
        self.calls = 0

    def forward(self, x, run=lft.scan):
        self.calls += 1
        count, context, gain = x.shape[1], self.embed(x[0]), x.mean()

        def step(h, row):
            h = self.cell(row + context, h).view(count, 2, -1).flip(1).reshape(h.shape[0], H)
            return twice(h * gain + torch.ones(count, H, device=x.device) * self.embed.bias)

        return run(step, x.new_zeros(count, H), x)


def test_one_trace_serves_every_batch_and_every_model(traces):
    for net in Net(), Net():
        for steps, count in (5, 3), (2, 7), (2, 1), (1, 2), (3, H), (4, 13):
            x = noise(steps, count, H)
            sources = [x, *net.parameters()]
            assert_close(gradients(net(x), sources), gradients(net(x, loop), sources))
    assert len(traces) == 1


BY_SIZE = {
    "divides": lambda h, x: h + x / x.shape[0],
    "reciprocal": lambda h, x: h + x * (1.0 / x.size(0)),
    "branches": lambda h, x: h + x if x.shape[0] in (1, H) else h - x,
    "length": lambda h, x: h + x if len(x) > 2 else h - x,
    "numbers": lambda h, x: h + x * torch.arange(x.shape[0])[:, None],
    "squeezes": lambda h, x: h + x * x[:, :1].squeeze().dim(),
    "mean": lambda h, x: h + x.mean(0),
    "total": lambda h, x: h / h.norm() + x,
    "gram": lambda h, x: (h @ x.T).softmax(1) @ x,
    "rolls": lambda h, x: h.roll(1, 0) + x,
    "first": lambda h, x: h[:1] + x,
    "reshapes": lambda h, x: h.reshape(H, -1).T + x,
    "softmax": lambda h, x: h.softmax(0) + x,
}


@pytest.mark.parametrize("counts", [(1, 2, H, 13), (H, 2, 1)])
@pytest.mark.parametrize("name", BY_SIZE)
def test_a_step_that_depends_on_the_batch(name, counts, traces):
    warnings.filterwarnings("ignore", "the step")
    for count in counts:
        h, x = noise(count, H), noise(2, count, H)
        step = lambda h, x: twice(BY_SIZE[name](h, x))  # noqa: E731
        assert_close(lft.scan(step, h, x), loop(step, h, x))


@pytest.mark.parametrize("counts", [(H, 2, 1), (1, 2, H)])
def test_captured_rows_are_told_from_weights(counts, traces):
    w = noise(H, H)
    for count in counts:
        rows = noise(count, H)
        step = lambda h, x, rows=rows: twice((h @ w + rows @ w).tanh() + x)  # noqa: E731
        check(step, noise(count, H), noise(T, count, H), [w, rows])


RATE = 1.0
settings = types.ModuleType("settings")


def rate_of_helper():
    return RATE


@dataclass(slots=True)
class Slots:
    rate: float


class Scaler:
    rate = 1.0

    @property
    def doubled(self):
        return 2 * self.rate

    def __call__(self, h, x):
        return twice(h * self.doubled + x)


def captured_values():
    """Steps, each with a function that sets the value which it reads."""
    rate, table, items, array = 1.0, {"a": {"rate": 1.0}}, [1.0], np.ones(2)
    slots, scaler, module, space = Slots(1.0), Scaler(), nn.Module(), types.SimpleNamespace()
    layers = nn.Sequential(nn.Identity(), nn.LeakyReLU(1.0))
    module.rate_1 = settings.rate = 1.0
    getter = operator.attrgetter("rate")

    class Subscaler(Scaler):
        pass

    def set_rate(value):
        nonlocal rate
        rate = value

    def default(h, x, rate=1.0):
        return twice(h * rate + x)

    def using(read):
        return lambda h, x: twice(h * read() + x)

    partial = functools.partial(default, rate=1.0)
    return {
        "closure": (lambda h, x: twice(h * rate + x), set_rate),
        "global": (using(rate_of_helper), lambda v: globals().update(RATE=v)),
        "default": (default, lambda v: setattr(default, "__defaults__", (v,))),
        "partial": (partial, lambda v: partial.keywords.update(rate=v)),
        "dict": (using(lambda: table["a"].get("rate")), lambda v: table["a"].update(rate=v)),
        "list": (using(lambda: sum(items)), items.append),
        "array": (using(lambda: float(array.sum())), array.fill),
        "slots": (using(lambda: slots.rate), lambda v: setattr(slots, "rate", v)),
        "instance": (scaler, lambda v: setattr(scaler, "rate", v)),
        "class": (Scaler(), lambda v: setattr(Scaler, "rate", v)),
        "subclass": (Subscaler(), lambda v: setattr(Subscaler, "rate", v)),
        "library": (using(lambda: asdict(slots)["rate"]), lambda v: setattr(slots, "rate", v)),
        "getter": (using(lambda: getter(slots)), lambda v: setattr(slots, "rate", v)),
        "python_module": (using(lambda: settings.rate), lambda v: setattr(settings, "rate", v)),
        "absent": (using(lambda: getattr(space, "k", 1.0)), lambda v: setattr(space, "k", v)),
        "built_name": (
            using(lambda: getattr(module, f"rate_{len(items)}")),
            lambda v: setattr(module, "rate_1", v),
        ),
        "layer": (
            lambda h, x: twice(layers(h + x)),
            lambda v: setattr(layers[1], "negative_slope", v),
        ),
        "new_layer": (lambda h, x: twice(layers(h + x)), lambda v: layers.append(nn.ELU(v))),
        "hook": (
            lambda h, x: twice(layers(h + x)),
            lambda v: layers[0].register_forward_hook(lambda module, args, y: y * v),
        ),
    }


@pytest.mark.parametrize("name", captured_values())
def test_a_changed_value_is_seen(name, traces, monkeypatch):
    monkeypatch.setattr(Scaler, "rate", 1.0)
    monkeypatch.setitem(globals(), "RATE", 1.0)
    step, change = captured_values()[name]
    h, x = noise(B, H), noise(T, B, H)
    for value in 0.5, 0.25, None:
        assert_close([lft.scan(step, h, x) for _ in range(2)], [loop(step, h, x)] * 2)
        if value:
            change(value)
    assert len(traces) == 3


def test_changed_parameters_are_seen(traces):
    layer = nn.Linear(H, H)

    def agrees(dtype=torch.float32):
        h, x = noise(B, H).to(dtype), noise(T, B, H).to(dtype)
        check(lambda h, x: twice(layer(h).tanh() + x), h, x, layer.parameters())

    agrees()
    layer.weight.data.mul_(2)
    agrees()
    layer.weight.data = torch.randn(H, H).T
    agrees()
    layer.weight = nn.Parameter(torch.randn(H, H))
    agrees()
    assert len(traces) == 1
    for is_trained in False, True:
        layer.weight.requires_grad_(is_trained)
        agrees()
    layer.bias = None
    agrees()
    layer.double()
    agrees(torch.float64)


def test_tied_weights_may_come_apart():
    pair = [noise(H)] * 2
    for _ in range(2):
        h, x = noise(B, H), noise(T, B, H)
        check(lambda h, x: twice(h.sin() * pair[0] + x * pair[1]), h, x, pair)
        pair[1] = noise(H)


def test_a_value_that_keeps_changing_runs_as_the_loop_until_it_settles(traces, monkeypatch):
    monkeypatch.setattr(_scan, "MAX_DEBT", 2 * _scan.CALLS_PER_TRACE)
    h, x = noise(B, H), noise(T, B, H)
    with pytest.warns(UserWarning, match="`rate` keeps changing") as caught:
        for rate in np.linspace(0.1, 0.9, 8).tolist():
            step = lambda h, x: twice(h * rate + x)  # noqa: B023, E731
            assert_close(lft.scan(step, h, x), loop(step, h, x))
    assert len(caught) == 1 and len(traces) == 4
    for _ in range(_scan.MIN_PAUSE):
        lft.scan(step, h, x)
    check(step, h, x, path="parallel scan")
    assert len(traces) == 5


def test_the_cache_is_bounded_and_keeps_nothing_alive(traces, monkeypatch):
    monkeypatch.setattr(_scan, "MAX_SIGNATURES", 2)
    net, x = Net(), noise(T, B, H)
    gradients(net(x), [x])
    held = [weakref.ref(part) for part in (net, net.cell, net.cell.weight_hh, x)]
    del net, x
    gc.collect()
    assert [part() for part in held] == [None] * 4
    for width in 1, 2, 3:
        lft.scan(lambda h, x: (None, x + 1), None, noise(T, B, width))
    assert len(_scan._cache) == 2


# Side effects.

COUNTER = 0


def effects():
    """Steps, each with a function that gives what it has done."""
    log, table, count, module, array = [], {}, 0, nn.Module(), np.zeros(1)
    module.register_buffer("total", torch.zeros(H))
    norm, hooked, numbers = nn.BatchNorm1d(H), nn.Tanh(), iter(range(99))
    hooked.register_forward_hook(lambda *_: log.append(1))

    def counts(h, x):
        nonlocal count
        count += 1
        return h * count

    def counts_globally(h, x):
        global COUNTER
        COUNTER += 1
        return h * COUNTER

    def keeps(h, x):
        module.last = 1 + getattr(module, "last", torch.zeros(H))
        return h * module.last

    def tries(h, x):
        try:
            return h.view(2, H)
        except RuntimeError:
            return -h

    @functools.cache
    def cached():
        return {"rate": 2}

    def catches(h, x):
        try:
            return h * h.max().item()
        except Exception:
            return h

    return {
        "append": (lambda h, x: log.append(h) or h, lambda: len(log)),
        "dict": (lambda h, x: table.setdefault(len(table), h), lambda: len(table)),
        "counter": (counts, lambda: count),
        "global": (counts_globally, lambda: COUNTER),
        "attribute": (keeps, lambda: module.last.tolist()),
        "buffer": (lambda h, x: h + module.total.add_(1), lambda: module.total.tolist()),
        "array": (lambda h, x: h * np.add(array, 1, out=array)[0], array.tolist),
        "state": (lambda h, x: h.mul_(2), list),
        "batch_norm": (lambda h, x: norm(h), lambda: norm.running_mean.tolist()),
        "hook": (lambda h, x: hooked(h), lambda: len(log)),
        "iterator": (lambda h, x: h * next(numbers), lambda: next(numbers)),
        "random": (lambda h, x: h * random.random(), random.random),
        "numpy_random": (lambda h, x: h * np.random.rand(), np.random.rand),
        "new_generator": (lambda h, x: h * np.random.RandomState(0).rand(), list),
        "shared_noise": (lambda h, x: h * torch.rand(H), lambda: torch.rand(1).item()),
        "item": (catches, list),
        "caught": (tries, list),
        "cached": (lambda h, x: h * cached()["rate"], list),
        "product": (lambda h, x: h * ((x.long() + 3) * 2**60 % 7), list),
        "quotient": (lambda h, x: h * (x.round() // 0.1), list),
        "wraps": (lambda h, x: h * (x.long() * 1 + 200).to(torch.int8), list),
        "tolist": (lambda h, x: h * h.tolist()[0][0], list),
        "listed": (lambda h, x: h * torch.tensor([h[0, 0], x[1, 1], 1, 2]), list),
        "selected": (lambda h, x: h + h[x > 0].sum(), list),
        "counted": (lambda h, x: h * h[x > 0].numel(), list),
        "branch": (lambda h, x: h if x.sum() > 0 else -h, list),
        "print": (lambda h, x: print("step") or h, list),
        "unknown": (lambda h, x: h.sort(1).values, list),
    }


@pytest.mark.parametrize("name", effects())
def test_side_effects_are_those_of_the_loop(name, traces, capsys):
    def outcome(run):
        globals()["COUNTER"] = 0
        for seed in torch.manual_seed, random.seed, np.random.seed:
            seed(0)
        function, effect = effects()[name]
        step = lambda h, x: twice(function(h, x) + x)  # noqa: E731
        results = [run(step, torch.randn(n, H), torch.randn(n, n, H)) for n in (3, 2, 5)]
        return [part.tolist() for pair in results for part in pair], effect(), capsys.readouterr()

    with pytest.warns(UserWarning, match=r"(?s)Python loop.*test_torch_scan.py:\d+: ") as caught:
        assert outcome(lft.scan) == outcome(loop)
    assert len(caught) == 1 and len(traces) <= 2


def test_backward_hooks_run_at_every_step():
    layer, seen = nn.Linear(H, H), []
    layer.register_full_backward_hook(lambda *_: seen.append(1))

    def step(h, x):
        h = h + x
        h.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
        return h, h

    check(step, noise(B, H), noise(T, B, H), path="Python loop")
    check(lambda h, x: twice(layer(h + x)), noise(B, H), noise(T, B, H), path="Python loop")
    assert len(seen) == 2 * T


@pytest.mark.parametrize(
    ("first", "each", "dtype"),
    [(2**60, 1, torch.int64), (0, 2**60 + 1, torch.int64), (2**30, 2**29, torch.int32)],
)
def test_large_integers_run_as_the_loop(first, each, dtype, traces):
    def step(total, x):
        return total + x, total != total + x

    total, x = torch.full((B, 1), first, dtype=dtype), torch.full((T, B, 1), each, dtype=dtype)
    with pytest.warns(UserWarning, match="too large"):
        pairs = zip(lft.scan(step, total, x), loop(step, total, x), strict=True)
    assert all(torch.equal(*pair) for pair in pairs)


def test_a_step_may_hold_a_compiled_module():
    cell = torch.compile(nn.Linear(H, H), backend="eager")
    check(
        lambda h, x: twice(cell(h).tanh() + x), noise(B, H), noise(T, B, H), cell.parameters(), None
    )


def test_a_state_may_start_as_none():
    cell = nn.LSTMCell(H, H)
    step = lambda state, x: (state := cell(x, state), state[0])  # noqa: E731
    check(step, None, noise(T, B, H), cell.parameters(), "Python loop")


def test_explain_names_the_line():
    def step(h, x):
        h = h + x
        h = h.cumsum(1)
        return h, h

    def reads(h, x):
        return h * x.sum(1)[0].item(), h

    (report,) = lft.explain(step, noise(B, H), noise(T, B, H))
    assert (report.path, report.obstacle_line.text) == ("step by step", "h = h.cumsum(1)")
    assert "lft.explain(step" in report.line.text
    (report,) = lft.explain(reads, noise(B, H), noise(T, B, H))
    assert report.path == "Python loop" and ".item()" in report.obstacle_line.text


def test_a_debugger_keeps_its_trace_function():
    old, debugger = sys.gettrace(), lambda *_: None
    sys.settrace(debugger)
    try:
        lft.scan(lambda h, x: twice(h - x), noise(B, H), noise(T, B, H))
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(old)


# Noise.

DRAWS = {
    "dropout": (lambda h: F.dropout(h + 1, 0.2), 1, 0.5),
    "fused_dropout": (lambda h: torch.native_dropout(h + 1, 0.2, True)[0], 1, 0.5),
    "randn_like": (lambda h: torch.randn_like(h) * 2, 0, 2),
    "rand": (lambda h: torch.rand(h.shape), 0.5, 12**-0.5),
    "in_place": (lambda h: h.new_empty(h.size(0), H).normal_(3, 2), 3, 2),
    "normal": (lambda h: torch.normal(h + 1, 3.0), 1, 3),
    "zoneout": (lambda h: torch.bernoulli(h + 0.2), 0.2, 0.4),
    "rsample": (lambda h: torch.distributions.Normal(h - 1, h + 2).rsample(), -1, 2),
    "gumbel": (lambda h: F.gumbel_softmax(h, hard=True), 1 / H, (H - 1) ** 0.5 / H),
    "categorical": (
        lambda h: torch.distributions.OneHotCategorical(logits=h).sample(),
        1 / H,
        (H - 1) ** 0.5 / H,
    ),
}


@pytest.mark.parametrize("name", DRAWS)
def test_noise_is_new_for_every_step_and_sequence(name):
    draw, mean, deviation = DRAWS[name]
    h, x = torch.zeros(60, H), torch.zeros(60, 60, H)

    def run(seed):
        torch.manual_seed(seed)
        return lft.scan(lambda h, x: (h + x, (draw(h), draw(h))), h, x)[1]

    y, other = run(1)
    assert torch.equal(y, run(1)[0]) and not torch.equal(y, run(2)[0]) and not torch.equal(y, other)
    assert abs(y.mean() - mean) < 0.05 * deviation
    assert all(abs(y.var(axis).mean().sqrt() / deviation - 1) < 0.05 for axis in (0, 1))


def test_dropout_follows_the_mode_and_its_own_mask():
    dropout = nn.Dropout(0.5)
    h, x = torch.zeros(B, H), torch.ones(T, B, H, requires_grad=True)
    for is_training in True, False, True:
        dropout.train(is_training)
        y = lft.scan(lambda h, x: (h, dropout(h + x)), h, x)[1]
        assert set(y.flatten().tolist()) == ({0, 2} if is_training else {1})
        assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_sees_the_same_noise(reentrant, traces):
    cell, x = nn.GRUCell(H, H), noise(T, B, H)

    def run(x):
        return lft.scan(lambda h, x: twice(F.dropout(cell(x, h))), x.new_zeros(B, H), x)[1]

    found = []
    for function in lambda x: checkpoint(run, x, use_reentrant=reentrant), run:
        torch.manual_seed(1)
        function(x).square().sum().backward()
        found.append([x.grad, cell.weight_hh.grad])
        x.grad = cell.weight_hh.grad = None
    assert_close(*found)


# Where lodflow cannot run.


def test_transforms_run_the_loop_with_no_warning():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(H, H)

        def forward(self, x, lengths):
            step = lambda h, x: twice(self.layer(h).tanh() + x)  # noqa: E731
            return lft.scan(step, torch.zeros_like(x[0]), x, lengths=lengths)[1]

    model, x, lengths = Model(), noise(T, B, H), torch.tensor([2, 5, 0])
    expected = model(x, lengths)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert_close(compiled(x, lengths), expected)
    assert_close(torch.export.export(model, (x, lengths.flip(0))).module()(x, lengths), expected)
    assert_close(torch.vmap(model, (0, None))(x[None], lengths)[0], expected)
    slope = torch.func.grad(lambda x: model(x, lengths).sum())(x)
    assert_close(slope, torch.autograd.grad(expected.sum(), x))
    assert model.to("meta")(x.to("meta"), [2, 5, 0]).shape == expected.shape


def test_torch_compile_runs_the_program_between_its_graphs(traces):
    net, x = Net(), noise(T, B, H)
    compiled = torch.compile(net, backend="eager")
    assert_close(gradients(compiled(x), [x]), gradients(net(x, loop), [x]))
    assert len(traces) == 1


def test_a_step_may_hold_a_scan_or_a_layer_of_ours():
    layer = lft.GRU(H, H)

    def step(h, x):
        h = lft.scan(lambda h, x: (h.tanh() + x, None), h, x.transpose(0, 1))[0]
        return twice(layer(h[None])[0][0])

    with torch.backends.cudnn.flags(enabled=False):
        check(step, noise(B, H), noise(T, B, 2, H), layer.parameters())


def test_a_cuda_graph_captures_the_loop(torch_place):
    if torch_place == "cpu":
        pytest.skip("CUDA graphs need a GPU")
    h, x, graph = torch.randn(B, H), torch.randn(T, B, H), torch.cuda.CUDAGraph()
    step = lambda h, x: twice(h.tanh() + x)  # noqa: E731
    loop(step, h, x)
    with torch.cuda.graph(graph):
        results = lft.scan(step, h, x)
    x.normal_()
    graph.replay()
    assert_close(results, loop(step, h, x))
