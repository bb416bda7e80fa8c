import copy
import gc
import pickle
import sys

import numpy as np
import pytest

import lodflow as lf
from lodflow import LoDTensor, layers, ops

torch = pytest.importorskip("torch")
Layer = pytest.importorskip("lodflow.torch").Layer


def jagged(values, offsets, **options):
    offsets = torch.tensor(offsets, device=values.device)
    return torch.nested.nested_tensor_from_jagged(values, offsets, **options)


@pytest.mark.parametrize("dtype", ["bool", "int32", "float16", "bfloat16", "float64"])
def test_dlpack_shares_memory_both_ways(dtype, place):
    source = torch.ones(3, 2, dtype=getattr(torch, dtype), device=place)
    tensor = LoDTensor([[0, 1, 3]], source)
    assert (tensor.dtype, tensor.place, tensor[0].tolist()) == (dtype, place, [[1, 1]])
    back = torch.from_dlpack(tensor[1])
    assert (back.data_ptr(), back.dtype) == (source[1].data_ptr(), source.dtype)


def test_other_layouts_and_widths_are_converted(place):
    base = torch.arange(6, device=place).reshape(2, 3)
    negated = torch.complex(base.float(), base.float()).conj().imag
    for source in (base.T, base.to(torch.int16), base.float().requires_grad_(), negated, base[:0]):
        assert LoDTensor.from_torch(source).numpy().tolist() == source.tolist()
    assert LoDTensor.from_torch(base.to(torch.int16)).place == place
    for source in (base.to_sparse(), base.to(torch.complex64)):
        with pytest.raises(lf.Error):
            LoDTensor.from_torch(source)


def test_jagged_tensors_go_both_ways(place):
    values = torch.arange(10.0, device=place).reshape(5, 2)
    tensor = LoDTensor.from_torch(jagged(values, [0, 2, 2, 5]))
    assert tensor.lod == [[0, 2, 2, 5]]
    back = tensor.to_torch()
    assert back.values().data_ptr() == values.data_ptr()
    assert [part.tolist() for part in back.unbind()] == tensor.tolist()

    holes = jagged(values, [1, 3, 5], lengths=torch.tensor([1, 2], device=place))
    assert LoDTensor.from_torch(holes).tolist() == [[[2, 3]], [[6, 7], [8, 9]]]
    assert LoDTensor.from_torch(jagged(values, [1, 2, 3])).tolist() == [[[2, 3]], [[4, 5]]]
    with pytest.raises(lf.Error, match="ragged on axis 1"):
        LoDTensor.from_torch(back.transpose(1, 2))
    with pytest.raises(lf.Error, match="one level"):
        LoDTensor.from_lists([[[1]]]).to_torch()


def test_a_model_takes_tensors_whose_work_is_still_queued(place):
    with lf.Program() as program:
        lf.output("y", ops.sequence_pool(lf.input("x", lod_level=1), pooltype="SUM"))
    model = lf.Model(program, place)
    size = 64 if place == "cpu" else 4096
    rows = torch.zeros(4, 1, device=place)
    x = LoDTensor([[0, 1, 4]], rows)
    square = torch.ones(size, size, device=place)
    for factor in (1, 2, 3):
        rows.copy_((square @ square)[:4, :1] * factor)
        assert model(x=x)["y"].tolist() == [size * factor, 3 * size * factor]
    assert model(x=jagged(rows.int(), [0, 1, 4]))["y"].tolist() == [3 * size, 9 * size]


def cell_program():
    with lf.Program() as program:
        x = lf.input("x", [-1, 2], "float64", lod_level=1)
        h0 = lf.input("h0", [-1, 2], "float64")
        w = lf.parameter("cell.w", [2, 2], dtype="float64")
        last, states = lf.scan(lambda h, row: (ops.tanh(row + h @ w),) * 2, h0, x)
        lf.output("states", states)
        lf.output("last", last)
        lf.output("best", ops.arg_max(last, axis=1))
    return program


def test_a_layer_matches_the_same_loop_in_pytorch(place):
    layer = Layer(cell_program()).to(place)
    values, h0 = (torch.randn(n, 2, dtype=torch.float64, device=place) for n in (5, 3))
    leaves = values.requires_grad_(), h0.requires_grad_(), layer.cell_w
    x = jagged(values, [0, 2, 2, 5])
    states, last, best = layer(x, h0=h0)
    loss = (states * x).values().sum() + last.square().sum()

    expected = 0
    for h, sequence in zip(h0, values.split([2, 0, 3]), strict=True):
        for row in sequence:
            h = torch.tanh(row + h @ layer.cell_w)
            expected = expected + (h * row).sum()
        expected = expected + h.square().sum()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, leaves) for y in (loss, expected)))
    assert best.tolist() == last.argmax(1).tolist() and not best.requires_grad


def test_pytorch_lets_go_of_every_tensor_that_it_was_given(place):
    def use():
        layer = Layer(cell_program()).to(place)
        values = torch.randn(5, 2, dtype=torch.float64, device=place, requires_grad=True)
        states, last, _ = layer(jagged(values, [0, 2, 2, 5]), h0=values[:3])
        (states.values().sum() + last.sum()).backward()
        LoDTensor([[0, 5]], values.grad).to_torch()
        LoDTensor([], values.grad).__dlpack__()  # Nothing takes this capsule.

    # Each instance holds a reference to its class.
    counts = []
    for _ in range(3):
        use()
        gc.collect()
        counts.append(sys.getrefcount(lf._core.Tensor))
    assert counts[1] == counts[2]


def test_pytorch_trains_and_copies_a_layer(place):
    with lf.Program() as program:
        x = layers.Embedding(4, 8)(lf.input("words", dtype="int64", lod_level=1))
        lf.output("y", ops.sequence_pool(layers.LSTM(8)(x), pooltype="LAST"))
    torch.manual_seed(0)
    net = torch.nn.Sequential(Layer(program), torch.nn.Linear(8, 1)).to(place)
    words, target = [[0, 1], [1, 0], [2, 3, 3]], torch.tensor([[0.4], [-0.4], [0.1]], device=place)
    optimizer = torch.optim.Adam(net[0].parameters(), 0.05)
    for _ in range(150):
        optimizer.zero_grad()
        (net(words) - target).square().sum().backward()
        optimizer.step()
    np.testing.assert_allclose(copy.deepcopy(net)(words).tolist(), target.tolist(), atol=0.05)


def dropped():
    with lf.Program() as program:
        lf.output("y", layers.dropout(lf.input("x", [-1, 64]) * lf.parameter("w", [64], 3), 0.5))
    return Layer(program)


def test_dropout_has_one_mask_both_ways(place):
    layer, x = dropped().to(place), torch.ones(4, 64, device=place, requires_grad=True)
    y = layer(x)
    assert set(y.flatten().tolist()) == {0, 6}
    for retain in (True, False):
        assert torch.equal(torch.autograd.grad(y.sum(), x, retain_graph=retain)[0], y)
    y = torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=True)
    y.sum().backward()
    assert torch.equal(x.grad, y)


def test_dropout_follows_the_seed_and_the_mode(place):
    layer, x = dropped().to(place), torch.ones(4, 64, device=place)
    torch.manual_seed(1)
    first, second = layer(x), layer(x)
    torch.manual_seed(1)
    assert torch.equal(layer(x), first) and not torch.equal(first, second)
    state = torch.get_rng_state()
    assert torch.equal(layer.eval()(x), 3 * x)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_layer_runs_forward_once(place, capfd):
    with lf.Program() as program:
        x = ops.print(lf.input("x"), message="forward ran", print_phase="FORWARD")
        lf.output("y", ops.exp(x))
    Layer(program)(torch.ones(1, 1, device=place, requires_grad=True)).sum().backward()
    assert "".join(capfd.readouterr()).count("forward ran") == 1


def test_an_unused_output_passes_on_no_gradient(place, capfd):
    with lf.Program() as program:
        x = ops.print(lf.input("x"), message="forward ran", print_phase="FORWARD")
        lf.output("a", x * lf.parameter("u", [1], 2))
        lf.output("b", ops.log(x) * lf.parameter("z", [1], 3))
    layer = Layer(program).to(place)
    x = torch.tensor([[0.0], [1.0]], device=place, requires_grad=True)
    for _ in range(2):
        capfd.readouterr()
        layer(x)[0].sum().backward()
    assert "".join(capfd.readouterr()).count("forward ran") == 1
    assert layer.z.grad is None and layer.u.grad.item() == 2 and x.grad.tolist() == [[4], [4]]

    a, b = layer(x + 1)
    assert torch.autograd.grad(b.sum(), x, retain_graph=True)[0].tolist() == [[3], [1.5]]
    assert torch.autograd.grad((a + b).sum(), x)[0].tolist() == [[5], [3.5]]


def test_a_change_between_the_two_passes_is_noticed():
    layer = dropped()
    y = layer(torch.ones(1, 64, requires_grad=True))
    with torch.no_grad():
        layer.w.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_backward_reads_the_tensors_that_pytorch_has_saved(place):
    layer, x = dropped().to(place).eval(), torch.ones(1, 64, device=place, requires_grad=True)
    scaled = 2 * x
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        y = layer(scaled)
    scaled.detach().zero_()
    assert set(torch.autograd.grad(y.sum(), layer.w)[0].tolist()) == {2}

    layer.w.data = layer.w.data.clone()
    y = layer(x)
    layer.w.data.fill_(float("nan"))
    layer.w.untyped_storage().resize_(1024)  # This moves the memory.
    layer.w.data.fill_(3)
    assert set(torch.autograd.grad(y.sum(), x)[0].flatten().tolist()) == {3}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_a_layer_runs_on_the_current_stream():
    layer = dropped().cuda().eval()
    layer(torch.ones(4, 64, device="cuda", requires_grad=True)).sum().backward()
    activities = [torch.profiler.ProfilerActivity.CUDA]
    with (
        torch.cuda.stream(torch.cuda.Stream()),
        torch.profiler.profile(activities=activities) as run,
    ):
        x = torch.zeros(4, 64, device="cuda")
        torch.cuda._sleep(100_000_000)
        y = layer(x.add_(1).requires_grad_())
        y.sum().backward()
        assert set(y.flatten().tolist()) == set(x.grad.flatten().tolist()) == {3}
    kernels = [event for event in run.events() if event.device_type.name == "CUDA"]
    ours, sleeping = (
        {event.device_resource_id for event in kernels if part in event.name}
        for part in ("lodflow", "spin_kernel")
    )
    assert len(ours) == 1 and ours == sleeping


def test_a_layer_refuses_what_it_cannot_differentiate():
    with lf.Program() as program:
        count = lf.parameter("count", [1])
        lf.output("y", lf.input("x") + ops.increment(count, into=count))
    with pytest.raises(lf.Error, match="changes the parameter 'count'"):
        Layer(program)
    with pytest.raises(TypeError, match="each of x, h0 once"):
        Layer(cell_program())([[]], x=[[]])


def pooled(lod_level=1, dtype="float32"):
    with lf.Program() as program:
        x = lf.input("x", [-1, 2], dtype, lod_level) * lf.parameter("w", [2], lf.uniform(1), dtype)
        for _ in range(lod_level):
            x = ops.sequence_pool(x, pooltype="SUM")
        lf.output("y", x / 3)
    return program


@pytest.mark.parametrize(
    ("lod_level", "arrange"),
    [
        (0, lambda rows: list(rows)),
        (1, lambda rows: [rows[:2], [], rows[2:]]),
        (1, lambda rows: ([rows[0], rows[1]], rows[:0], [list(rows[2])])),
        (2, lambda rows: [[rows[:1], rows[1:2]], [], [rows[2:]]]),
    ],
)
def test_gradients_reach_the_tensors_in_a_list(lod_level, arrange, place):
    layer = Layer(pooled(lod_level)).to(place)
    rows = torch.ones(3, 2, device=place, requires_grad=True)
    y = layer(arrange(rows))
    y.sum().backward()
    counts = torch.tensor([[2], [0], [1]] if lod_level else [[1]] * 3, device=place)
    torch.testing.assert_close(y, counts * layer.w / 3)
    torch.testing.assert_close(rows.grad, layer.w.expand(3, 2) / 3)


def test_a_layer_refuses_rows_that_have_left_the_graph():
    layer, rows = Layer(pooled()), torch.ones(3, 2, requires_grad=True)
    whole = LoDTensor([[0, 2, 3]], rows)
    for x in (
        whole,
        whole[:1].to("cpu"),
        LoDTensor.from_lengths([3], rows * 2),
        LoDTensor.from_padded(rows[None], [3]),
        LoDTensor.from_torch(jagged(rows, [0, 3])),
        LoDTensor.from_lists(list(whole)),
    ):
        with pytest.raises(lf.Error, match="no gradient can reach 'x'"):
            layer(x)
        with torch.no_grad():
            layer(x)
    for x in (list(whole), [rows, [[1, 2]]]):
        with pytest.raises(lf.Error, match="a list holds"):
            layer(x)
    assert layer(LoDTensor([[0, 3]], rows.detach())).requires_grad


@pytest.mark.parametrize("arrange", [lambda rows: [rows], lambda rows: LoDTensor([[0, 3]], rows)])
def test_an_array_may_be_reused_before_the_backward_pass(arrange, place):
    layer, rows = Layer(pooled()).to(place), np.ones((3, 2), np.float32)
    y = layer(arrange(rows))
    rows[:] = 100
    y.sum().backward()
    assert layer.w.grad.tolist() == pytest.approx([1, 1])


def test_a_layer_computes_in_the_precision_that_it_is_given(place):
    layer = Layer(pooled(0)).to(place).double()
    x = torch.randn(3, 2, dtype=torch.float64, device=place, requires_grad=True)
    torch.testing.assert_close(layer(x), x * layer.w / 3, rtol=1e-14, atol=0)
    assert torch.autograd.gradcheck(layer, x)
    assert layer.float()(x.float()).dtype == torch.float32
    with pytest.raises(lf.Error, match="not torch.float16"):
        layer.half()(x)


def test_a_doubled_loop_matches_the_single_one(place):
    with lf.Program() as program:
        x = layers.Embedding(4, 3)(lf.input("words", dtype="int64", lod_level=1))
        lf.output("y", lf.scan(layers.GRU(2).step, 2, layers.LSTM(2)(x * (x > 0)))[0])
    layer, words = Layer(program).to(place), [[1, 2], [3]]
    single = layer(words)
    torch.testing.assert_close(layer.double()(words), single.double(), rtol=1e-4, atol=1e-5)


def test_first_values_follow_pytorchs_seed():
    def two_layers(seed):
        torch.manual_seed(seed)
        return [Layer(pooled()).w.tolist() for _ in range(2)]

    first, second = two_layers(1)
    assert first != second and two_layers(1) == [first, second] != two_layers(2)


def test_a_trained_layer_is_pickled_and_exported(place, tmp_path):
    layer, x = Layer(pooled()).to(place), [[[3, 6]]]
    twin = pickle.loads(pickle.dumps(layer))
    assert twin(x).tolist() == layer(x).tolist()
    with torch.no_grad():
        layer.w.fill_(2)
    layer.export(tmp_path)
    assert lf.load(tmp_path)(x=x)["y"].tolist() == layer(x).tolist() == [[2, 4]] != twin(x).tolist()


def test_a_second_derivative_is_refused():
    with lf.Program() as program:
        lf.output("y", ops.tanh(lf.input("x")))
    x = torch.zeros(1, 1, requires_grad=True)
    (slope,) = torch.autograd.grad(Layer(program)(x).sum(), x, create_graph=True)
    assert slope.item() == 1
    with pytest.raises(RuntimeError, match="no second derivative"):
        (slope.square() + x).sum().backward()
