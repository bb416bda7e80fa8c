"""What ONNX's own tests leave out, against ONNX Runtime."""

import numpy as np
import pytest
from onnx_support import assert_agrees, noise, onnx, parsed, sessions

import lodflow as lf


def operators_of(model):
    text = lf.onnx.InferenceSession(model.SerializeToString())._model.program.text()
    types = [line.split('"')[1] for line in text.splitlines() if line.startswith('    type: "')]
    return [name for name in types if name not in ("feed", "fetch", "assign")]


def random_window(random, axes):
    def each(low, high, count=axes):
        return random.integers(low, high + 1, count).tolist()

    return each(1, 4), each(1, 3), each(1, 2), each(0, 2, 2 * axes)


@pytest.mark.parametrize("seed", range(60))
def test_random_convolutions(seed, place):
    random = np.random.default_rng(seed)
    axes, groups, transposed = 1 + seed % 2, int(random.choice([1, 1, 2, 5])), seed % 3 == 0
    kernel, strides, dilations, pads = random_window(random, axes)
    channels, filters = random.choice([1, 2, 9, 13], 2).tolist()
    extra = f", output_padding={[s - 1 for s in strides]}" if transposed and seed % 4 else ""
    dims = ",".join("abcd"[: 2 + axes])
    shape = (groups * channels, filters) if transposed else (groups * filters, channels)
    model = parsed(
        f"""g (float[{dims}] x) => (y) {{
            c = Conv{"Transpose" * transposed}<group={groups}, strides={strides},
                dilations={dilations}, pads={pads}{extra}>(x, w, b)
            n = BatchNormalization(c, scale, b, mean, variance)
            y = LeakyRelu(n) }}""",
        w=noise(*shape, *kernel),
        **{name: noise(groups * filters, seed=i) for i, name in enumerate(["b", "scale", "mean"])},
        variance=np.exp(noise(groups * filters)),
    )
    sizes = [[2, groups * channels, *random.choice([7, 8, 16, 33, 70], axes)] for _ in range(2)]
    sizes.append([1, groups * channels, *[9] * (axes - 1), 1100])
    assert_agrees(model, *({"x": noise(*size)} for size in sizes), place=place)
    assert transposed or operators_of(model) == [f"conv{axes}d", "leaky_relu"]


@pytest.mark.parametrize(("dilation", "height", "width"), [(1, 9, 300), (2, 21, 16), (3, 31, 40)])
def test_filters_of_three_rows_over_many_channels(dilation, height, width, place):
    model = parsed(
        f"""g (float[a,17,c,d] x) => (y, z) {{
            c = Conv<dilations=[{dilation},1], pads=[2,1,0,1]>(x, w, b) y = Tanh(c)
            r = Relu(c) z = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r) }}""",
        w=noise(33, 17, 3, 3) / 10,
        b=noise(33),
    )
    assert_agrees(model, {"x": noise(2, 17, height, width)}, place=place)


@pytest.mark.parametrize(
    ("cell", "gates", "units"), [("LSTM", 4, 16), ("GRU", 3, 32), ("LSTM", 4, 5)]
)
def test_a_long_dense_batch_keeps_its_states_from_part_to_part(cell, gates, units, place):
    lstm = cell == "LSTM"
    model = parsed(
        f"""g (float[t,n,3] x, float[2,n,{units}] h) => (y, yh) {{
            y, yh = {cell}<hidden_size={units}, direction="bidirectional"
                {", linear_before_reset=1" * (not lstm)}>(x, w, r, b, "", h{", h" * lstm}) }}""",
        w=noise(2, units * gates, 3) / 2,
        r=noise(2, units * gates, units) / 8,
        b=noise(2, 2 * units * gates),
    )
    feeds = ({"x": noise(t, n, 3), "h": noise(2, n, units)} for t, n in [(301, 7), (3, 3000)])
    assert_agrees(model, *feeds, place=place)


@pytest.mark.parametrize("seed", range(20))
def test_random_pools(seed, place):
    random = np.random.default_rng(seed)
    kernel, strides, dilations, pads = random_window(random, 2)
    pads = [min(pad, size - 1) for pad, size in zip(pads, kernel * 2, strict=True)]
    tiled = seed % 5 == 0
    window = (
        "kernel_shape=[2,4], strides=[2,4]"
        if tiled
        else (f"kernel_shape={kernel}, strides={strides}, dilations={dilations}, pads={pads}")
    )
    model = parsed(
        f"""g (float[a,b,c,d] x) => (y, z) {{ y = MaxPool<{window}, ceil_mode={seed % 2}>(x)
            z = AveragePool<{window}, ceil_mode={seed % 2},
                            count_include_pad={seed // 2 % 2}>(x) }}""",
        19,
    )
    assert_agrees(model, {"x": noise(2, 3, 9, 300)}, {"x": noise(1, 2, 12, 11)}, place=place)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("cell", "gates", "attributes", "activations"),
    [
        ("LSTM", 4, "", []),
        ("LSTM", 4, ", clip=0.7", ["HardSigmoid", "Tanh", "Softsign"]),
        ("LSTM", 4, ", input_forget=1", []),
        ("GRU", 3, ", linear_before_reset=1", []),
        ("GRU", 3, "", []),
        ("RNN", 1, "", ["Relu"]),
        ("RNN", 1, "", ["Sigmoid"]),
    ],
)
def test_recurrent_layers_with_lengths(cell, gates, attributes, activations, direction, place):
    ways, lstm = 1 + (direction == "bidirectional"), cell == "LSTM"
    if activations:
        attributes += f", activations={activations * ways}".replace("'", '"')
    if "HardSigmoid" in activations:
        attributes += f", activation_alpha={[0.3] * ways}, activation_beta={[0.4] * ways}"
    model = parsed(
        f"""g (float[t,n,3] x, int32[n] lengths, float[{ways},n,5] h) => (y, yh{", yc" * lstm}) {{
            y, yh{", yc" * lstm} = {cell}<hidden_size=5, direction="{direction}"{attributes}>(
                x, w, r, b, lengths, h{", h" * lstm}) }}""",
        w=noise(ways, 5 * gates, 3) / 2,
        r=noise(ways, 5 * gates, 5) / 2,
        b=noise(ways, 10 * gates),
    )
    feeds = [
        {"x": noise(4, len(n), 3), "lengths": np.array(n, np.int32), "h": noise(ways, len(n), 5)}
        for n in ([2, 4, 0, 1], [4])
    ]
    feeds[0]["x"][2:, 0] = np.nan
    assert_agrees(model, *feeds, place=place)


def test_a_convolution_keeps_an_infinity_and_leaves_other_images_alone():
    text = "g (float[n,17,20,40] x) => (y) { y = Conv<pads=[1,1,1,1]>(x, w) }"
    ours, theirs = sessions(parsed(text, w=noise(33, 17, 3, 3) / 10))
    x = noise(3, 17, 20, 40)
    clean = ours.run(None, {"x": x})[0]
    x[1, 3, 8, 20] = np.inf
    found = ours.run(None, {"x": x})[0]
    assert np.isinf(found).sum() == 33 * 9
    np.testing.assert_allclose(found, theirs.run(None, {"x": x})[0], atol=1e-4)
    np.testing.assert_array_equal(found[::2], clean[::2])


def test_onnxs_default_gru_needs_no_loop(place):
    model = parsed(
        """g (float[t,n,3] x, float[2,n,5] h) => (y, yh) {
            y, yh = GRU<hidden_size=5, direction="bidirectional">(x, w, r, "", "", h) }""",
        w=noise(2, 15, 3),
        r=noise(2, 15, 5) / 2,
    )
    feeds = [{"x": noise(t, n, 3), "h": noise(2, n, 5)} for t, n in [(6, 3), (1, 1)]]
    assert_agrees(model, *feeds, place=place)
    assert operators_of(model).count("gru") == 2
    y, last = sessions(model, place)[0].run(None, {"x": noise(0, 3, 3), "h": noise(2, 3, 5)})
    assert y.shape == (0, 2, 3, 5)
    np.testing.assert_array_equal(last, noise(2, 3, 5))


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_from_none_to_all(largest, place):
    model = parsed(f"""g (float[a,n,b] x, int64[1] k) => (y, i) {{
        y, i = TopK<axis=1, largest={largest}>(x, k) }}""")
    sizes = [(100, 33), (1025, 40), (777, 777), (64, 64), (5000, 4097), (5, 0), (0, 0)]
    feeds = [{"x": (noise(2, n, 3) * 20).round(), "k": np.array([k])} for n, k in sizes]
    assert_agrees(model, *feeds, place=place, tolerance=0)


@pytest.mark.parametrize("length", [8, 9, 20, 21])
def test_fourier_transforms_cut_and_pad_as_numpy_does(length, place):
    model = parsed(
        """g (float[a,n,1] x, float[a,n,2] z) => (half, whole, back, real) {
            half = DFT<onesided=1>(x, length) whole = DFT(z, length)
            back = DFT<inverse=1>(z, length) real = DFT<inverse=1, onesided=1>(z, length) }""",
        20,
        length=length,
    )
    x, z = noise(2, 10, 1), noise(2, 10, 2)
    provider = "CPUExecutionProvider" if place == "cpu" else "CUDAExecutionProvider"
    session = lf.onnx.InferenceSession(model.SerializeToString(), providers=[provider])
    found = [y @ [1, 1j][: y.shape[-1]] for y in session.run(None, {"x": x, "z": z})]
    others = (np.fft.fft, np.fft.ifft, np.fft.irfft)
    expected = [np.fft.rfft(x[..., 0], length), *(f(z @ [1, 1j], length) for f in others)]
    for ours, numpys in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, numpys, atol=1e-5)


def test_a_spectrogram_has_a_limit_on_its_frames(place):
    text = "g (float[a,n,1] x) => (y) { w = HannWindow(size) y = STFT(x, step, w) }"
    model = parsed(text, size=400, step=160)
    feeds = [{"x": noise(2, n, 1)} for n in (4000, 400, 721)]
    assert_agrees(model, *feeds, place=place, tolerance=1e-4)
    with pytest.raises(lf.Error, match="shorter than a frame"):
        sessions(model, place)[0].run(None, {"x": noise(1, 399, 1)})
    with pytest.raises(lf.Error, match="more than 4096 points"):
        sessions(parsed(text, size=4097, step=160))


def test_the_extremes_of_long_rows_keep_a_nan(place):
    model = parsed(
        """g (float[a,n] x) => (y, z) { y = ReduceMax(x, one) z = ReduceMin(x, one) }""", one=[1]
    )
    x = noise(4, 70)
    x[1, 17] = x[2, 69] = np.nan
    largest, smallest = sessions(model, place)[0].run(None, {"x": x})
    np.testing.assert_array_equal(largest, x.max(1, keepdims=True))
    np.testing.assert_array_equal(smallest, x.min(1, keepdims=True))


def test_a_loop_swaps_grows_and_stops_early(place):
    model = parsed("""g (float[2] a, float[2] b, int64 most) => (p, q, grown, stacked) {
        start = Constant<value = bool {1}>()
        p, q, grown, stacked = Loop<body = body (int64 i, bool c, float[2] u, v, float[n] list)
                => (bool more, float[2] v2, float[2] u2, float[m] longer, float total) {
            v2 = Identity(v)
            u2 = Add(u, b)
            longer = Concat<axis=0>(list, u)
            total = ReduceSum<keepdims=0>(longer)
            bound = Constant<value = float {20}>()
            more = Less(total, bound)
        }>(most, start, a, b, a) }""")
    feeds = [
        {"a": np.float32([1, 2]), "b": np.float32([0.5, 1]), "most": np.array(most)}
        for most in (3, 100, 1, 0)
    ]
    assert_agrees(model, *feeds, place=place)


def test_a_scan_along_another_axis_and_backwards(place):
    model = parsed(
        """g (float[n,3] h, float[n,t,3] x) => (last, y) {
        last, y = Scan<num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1],
                       scan_output_axes=[1], scan_output_directions=[1],
            body = body (float[n,3] s, float[n,3] u) => (float[n,3] next, float[n,3] out) {
                product = MatMul(s, w)
                sum = Add(product, u)
                next = Tanh(sum)
                out = Neg(next) }>(h, x) }""",
        w=noise(3, 3),
    )
    assert_agrees(
        model, *({"h": noise(n, 3), "x": noise(n, t, 3)} for n, t in [(2, 5), (1, 1)]), place=place
    )


SQUEEZE_IF_ONE = """
    size = Shape<start=-1>(x)
    one = Constant<value_ints=[1]>()
    is_one = Equal(size, one)
    y = If<then_branch = t () => (squeezed) { last = Constant<value_ints=[-1]>()
                                              squeezed = Squeeze(x, last) },
           else_branch = e () => (same) { same = Identity(x) }>(is_one)"""


@pytest.mark.parametrize("squeeze", [SQUEEZE_IF_ONE, "y = Squeeze(x)"])
def test_a_rank_may_depend_on_the_run(squeeze, place):
    model = parsed(f"g (float[m,n] x) => (z) {{ {squeeze} z = Exp(y) }}")
    shapes = [(1, 1), (2, 1), (1, 3), (2, 3)]
    assert_agrees(model, *({"x": noise(*shape)} for shape in shapes), place=place)


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize(("order", "good", "bad"), [("[0]", 1, 3), ("[1,0]", 3, 1)])
def test_only_one_rank_may_fit_what_follows(order, good, bad, inside):
    nodes = SQUEEZE_IF_ONE
    if inside:
        nodes = f"""yes = Constant<value = bool {{1}}>()
            y = If<then_branch = a () => (inner) {{ {nodes.replace("y = If", "inner = If")} }},
                   else_branch = b () => (other) {{ other = Identity(x) }}>(yes)"""
    model = parsed(f"g (float[2,n] x) => (z) {{ {nodes} z = Transpose<perm={order}>(y) }}")
    ours = lf.onnx.InferenceSession(model.SerializeToString())
    x = noise(2, good)
    np.testing.assert_array_equal(ours.run(None, {"x": x})[0], x.squeeze().T)
    with pytest.raises(lf.Error, match="cannot remove the axes|depends on the run|cannot run"):
        ours.run(None, {"x": noise(2, bad)})


@pytest.mark.parametrize(
    "ending",
    [
        "q = Div(d, s) scaled = Mul(q, gamma) y = Add(beta, scaled)",
        """r = Reciprocal(s) f = Mul(r, gamma) shift = Mul(m, f) offset = Sub(beta, shift)
           scaled = Mul(x, f) y = Add(scaled, offset)""",
    ],
)
def test_a_norm_that_is_spelled_out_becomes_one_operator(ending, place):
    model = parsed(
        f"""g (float[n,t,6] x) => (y) {{ m = ReduceMean<axes=[-1]>(x) d = Sub(x, m) p = Pow(d, two)
            v = ReduceMean<axes=[2]>(p) e = Add(v, epsilon) s = Sqrt(e) {ending} }}""",
        13,
        two=np.float32(2),
        epsilon=np.float32(0.1),
        gamma=noise(6),
        beta=noise(6, seed=1),
    )
    assert operators_of(model) == ["layer_norm"]
    assert_agrees(model, {"x": noise(2, 3, 6)}, place=place)


def test_a_convolution_with_two_readers_keeps_its_weights():
    model = parsed(
        "g (float[1,2,n] x) => (c, y) { c = Conv(x, w) y = Mul(c, k) }",
        w=noise(3, 2, 2),
        k=noise(3, 1),
    )
    assert operators_of(model) == ["conv1d", "elementwise_mul"]
    assert_agrees(model, {"x": noise(1, 2, 20)})


def random_copy(random, name, x, earlier, constants):
    """A node that rearranges the array `x`, whose name is the last of `earlier`."""
    source, axis = list(earlier)[-1], int(random.integers(x.ndim))

    def constant(values):
        constants[f"c{len(constants)}"] = np.int64(values)
        return f"c{len(constants) - 1}"

    size, step = x.shape[axis], int(random.choice([1, 1, 2, -1]))
    alike = [other for other, y in earlier.items() if y.shape == x.shape]
    pads = [int(random.integers(min(2, n))) for n in x.shape * 2]
    mode = random.choice(["constant", "reflect", "edge"])
    bounds = [size // 3, size] if step > 0 else [-1, -99]
    nodes = [
        f"Transpose<perm={random.permutation(x.ndim).tolist()}>({source})",
        f"Slice({source}, {', '.join(constant([n]) for n in [*bounds, axis, step])})",
        f"Concat<axis={axis}>({source}, {random.choice(alike)})",
        f"Gather<axis={axis}>({source}, {constant(random.integers(-size, size, 3))})",
        f'Pad<mode="{mode}">({source}, {constant(pads)})',
        f"Reshape({source}, {constant([size, 1, -1])})",
        f"Neg({source})",
    ]
    return f"{name} = {random.choice(nodes)}"


@pytest.mark.parametrize("seed", range(25))
def test_random_chains_of_copies(seed, place):
    random, x = np.random.default_rng(seed), noise(3, 4, 5)
    values, constants, nodes = {"x": x}, {}, []
    for i in range(7):
        nodes.append(random_copy(random, f"v{i}", list(values.values())[-1], values, constants))
        outputs = ", ".join(f"v{k}" for k in sorted({i // 2, i}))
        model = parsed(f"g (float[a,4,c] x) => ({outputs}) {{ {' '.join(nodes)} }}", **constants)
        values[f"v{i}"] = onnx.reference.ReferenceEvaluator(model).run(None, {"x": x})[-1]
    assert_agrees(model, {"x": x}, place=place, tolerance=0)


def test_dividing_by_a_constant_rounds_once():
    model = parsed("g (float[n] x) => (y) { q = Div(x, k) y = Floor(q) }", k=np.float32(41))
    assert_agrees(model, {"x": np.arange(1000, dtype=np.float32) * 41}, tolerance=0)


def test_nodes_may_come_in_any_order_and_have_any_name(tmp_path):
    model = parsed(
        "g (float[2] feed) => (y, feed, fetch, w) { y = Add(fetch, w) fetch = Exp(feed) }",
        w=noise(2),
    )
    for name in (model.graph.initializer[0], model.graph.output[3]):
        name.name = "../a/b"
    model.graph.node[0].input[1] = "../a/b"
    x = noise(2)
    onnx.save(model, tmp_path / "m.onnx")
    lf.load(tmp_path / "m.onnx").save(tmp_path / "saved")
    found = lf.load(tmp_path / "saved")(feed=x)
    assert list(found) == ["y", "feed", "fetch", "../a/b"]
    np.testing.assert_allclose(found["y"].numpy(), np.exp(x) + noise(2), atol=1e-6)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.onnx", "saved"]


def test_multinomial_draws_in_proportion(place):
    model = parsed("g (float[1,3] x) => (y) { y = Multinomial<sample_size=4000>(x) }")
    session = sessions(model, place)[0]
    first, second = (session.run(None, {"x": np.log(np.float32([[2, 5, 3]]))})[0] for _ in range(2))
    assert first.dtype == np.int32 and (first != second).any()
    np.testing.assert_allclose(np.bincount(first[0]) / 4000, [0.2, 0.5, 0.3], atol=0.03)
