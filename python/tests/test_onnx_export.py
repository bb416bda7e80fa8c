"""Exported models, in ONNX Runtime, against lodflow's own results."""

import itertools
import json
import re
import subprocess

import numpy as np
import pytest

import lodflow as lf
from lodflow import layers, ops

onnx = pytest.importorskip("onnx")
ort = pytest.importorskip("onnxruntime")

# The lengths of each batch that a model is tried on.
BATCHES = [3, 0, 5, 1, 5, 0], [4], [0, 0], []
WEIGHTS = itertools.count()


def opened(path):
    onnx.checker.check_model(path, full_check=True)
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    return ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def padded(name, batch):
    """Pads further than is needed, with what would spoil any result that it reached."""
    rows = batch.numpy()
    if not batch.lod:
        return {name: rows}
    lengths = np.array(batch.lengths[0], np.int64)
    steps = lengths.max(initial=0) + 2
    poison = np.nan if rows.dtype.kind == "f" else 10**9
    cells = np.full((len(lengths), steps, *rows.shape[1:]), poison).astype(rows.dtype)
    cells[np.arange(steps) < lengths[:, None]] = rows
    return {name: cells, f"{name}.lengths": lengths}


def assert_gives(session, feeds, expected, tolerance=1e-5):
    inputs = {}
    for name, batch in feeds.items():
        inputs |= padded(name, batch)
    names = [output.name for output in session.get_outputs()]
    declared = {input.name for input in session.get_inputs()}
    inputs = {name: value for name, value in inputs.items() if name in declared}
    results = dict(zip(names, session.run(None, inputs), strict=True))
    for name, wanted in expected.items():
        result = results.pop(name)
        if wanted.lod:
            lengths = results.pop(f"{name}.lengths")
            assert (lengths.tolist(), lengths.dtype) == (wanted.lengths[0], np.int64), name
            inside = np.arange(result.shape[1]) < lengths[:, None]
            assert not result[~inside].any(), name
            result = result[inside]
        assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype), name
        np.testing.assert_allclose(result, wanted.numpy(), tolerance, tolerance, err_msg=name)
    assert not results


def tensors(stored):
    return {
        name: lf.LoDTensor(t["lod"], np.array(t["data"], t["dtype"]).reshape(t["shape"]))
        for name, t in stored.items()
    }


class Inputs:
    """Declares each input when a test first uses it, and makes up batches for it."""

    # x, y and ids have the same lengths, and memory has others. h and c have a row for each.
    def __getattr__(self, name):
        shape, dtype, levels = {
            "x": ([-1, 6], "float32", 1),
            "y": ([-1, 6], "float32", 1),
            "ids": ([-1, 1], "int64", 1),
            "memory": ([-1, 6], "float32", 1),
            "h": ([-1, 4], "float32", 0),
            "c": ([-1, 4], "float32", 0),
            "images": ([-1, 4, 7, 6], "float32", 0),
            "any_images": ([-1, 4, -1, -1], "float32", 0),
        }[name]
        setattr(self, name, lf.input(name, shape, dtype, levels))
        return getattr(self, name)

    def batch(self, lengths, random):
        feeds = {}
        for name, var in vars(self).items():
            own = [(length + 2) % 5 for length in lengths] if name == "memory" else lengths
            sizes = [7 if size < 0 else size for size in var.shape[1:]]
            shape = [sum(own) if var.lod_level else len(own), *sizes]
            rows = random.integers(0, 5, shape) if name == "ids" else random.normal(size=shape)
            feeds[name] = lf.LoDTensor.from_lengths([own] * var.lod_level, rows.astype(var.dtype))
        return feeds


def weight(*shape, dtype="float32"):
    return lf.parameter(f"w{next(WEIGHTS):06}", shape, dtype=dtype)


def built(build):
    inputs = Inputs()
    with lf.Program() as program:
        results = build(inputs)
        for i, result in enumerate(results if isinstance(results, list | tuple) else [results]):
            lf.output(f"out{i}", ops.assign(result))
    model = lf.Model(program)
    random = np.random.default_rng(0)
    for name in model.scope:
        value = model.scope[name]
        model.scope[name] = random.uniform(-0.6, 0.6, value.shape).astype(value.dtype)
    return model, inputs


@pytest.fixture
def check(tmp_path):
    """Compares a model on each batch, and returns the types of its nodes."""

    def run(build, batches=BATCHES):
        model, inputs = built(build)
        path = tmp_path / "model.onnx"
        model.export(path)
        session, random = opened(path), np.random.default_rng(1)
        for lengths in batches:
            feeds = inputs.batch(lengths, random)
            assert_gives(session, feeds, model(feeds))
        return [node.op_type for node in onnx.load(path).graph.node]

    return run


def cases(**builds):
    return pytest.mark.parametrize("build", builds.values(), ids=builds.keys())


def each(names, *operands, **attributes):
    return [getattr(ops, name)(*operands, **attributes) for name in names.split()]


def integer(*values):
    return ops.assign_value(shape=[len(values)], dtype="int64", int64_values=list(values))


@pytest.mark.parametrize(
    "name", ["lac-seg", "rumor-lstm", "srl-db-lstm", "goal-entity-lstm", "uci-housing"]
)
def test_a_fluid_model_gives_its_expected_results(name, models, tmp_path):
    model = lf.load(models / name / "model")
    model.export(tmp_path / "model.onnx")
    session = opened(tmp_path / "model.onnx")

    for case in json.loads((models / name / "expected.json").read_text())["cases"]:
        feeds = tensors(case["feed"])
        assert_gives(session, feeds, tensors(case["fetch"]))
    random = np.random.default_rng(0)
    for lengths in BATCHES:
        batch = {}
        for key, like in feeds.items():
            rows = random.choice(like.numpy(), sum(lengths) if like.lod else len(lengths))
            batch[key] = lf.LoDTensor.from_lengths([lengths] if like.lod else [], rows)
        assert_gives(session, batch, model(batch))


def test_a_model_of_paddle_2_gives_the_same_results(models, tmp_path):
    model = lf.load(models / "conv-bn-combined/model.pdmodel")
    model.export(tmp_path / "model.onnx")
    images = np.random.default_rng(0).normal(size=(2, 3, 224, 224)).astype("float32")
    feeds = {"image": lf.LoDTensor([], images)}
    assert_gives(opened(tmp_path / "model.onnx"), feeds, model(feeds))


def test_the_tagger_of_the_readme_gives_the_same_tags(root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    blocks = re.findall(r"```python\n(.*?)```", (root / "README.md").read_text(), re.DOTALL)
    exec(next(block for block in blocks if "CRF" in block), names)
    names["model"].export("tagger.onnx")
    session = opened("tagger.onnx")
    assert [
        (value.name, value.shape) for value in session.get_inputs() + session.get_outputs()
    ] == [
        ("words", ["words.batch", "words.steps", 1]),
        ("words.lengths", ["words.batch"]),
        ("best", ["words.batch", "words.steps", 1]),
        ("best.lengths", ["words.batch"]),
    ]
    texts = [[], *names["texts"][:200], []]
    ids = np.array([[word] for text in texts for word in text])
    feeds = {"words": lf.LoDTensor.from_lengths([list(map(len, texts))], ids)}
    assert_gives(session, feeds, names["model"](feeds))


@cases(
    plain=lambda i: each(
        "abs atan ceil cos erf exp expm1 floor gelu hard_sigmoid hard_swish leaky_relu logsigmoid "
        "reciprocal relu relu6 rint rnn_memory_helper sigmoid sign silu sin soft_relu softplus "
        "softsign square stanh tanh tanh_shrink elu swish",
        i.x * 3,
    ),
    positive=lambda i: each("log log1p rsqrt sqrt", abs(i.x)),
    tiny=lambda i: [small * 1e9 for small in each("log1p expm1", i.x * 1e-9)],
    halves=lambda i: each("round rint", ops.rint(i.x * 4) / 2),
    settings=lambda i: [
        ops.brelu(i.x, t_min=-0.5, t_max=1),
        ops.clip(i.x, min=-0.5, max=1),
        ops.divide_by(i.x, divisor=3),
        ops.dropout(i.x, dropout_prob=0.25),
        ops.elu(i.x, alpha=0.5),
        ops.gelu(i.x, approximate=True),
        ops.hard_swish(i.x, threshold=2, scale=3, offset=1),
        ops.pow(i.x, factor=3),
        ops.scale(i.x, scale=2, bias=1, bias_after_scale=False),
        ops.scale(i.x, weight(1), bias=1),
        ops.scale(i.ids, scale=2.5, bias=-1.5),
        ops.soft_relu(i.x, threshold=1),
        ops.softplus(i.x, beta=2, threshold=1),
        ops.swish(i.x, beta=2),
        ops.increment(weight(1), step=2),
        layers.dropout(i.x, 0.5),
        i.x.astype("int32"),
    ],
    arithmetic=lambda i: [
        *each("elementwise_add elementwise_sub elementwise_mul elementwise_div", i.x, i.y),
        *each("elementwise_max elementwise_min elementwise_mod", i.x, i.y),
        abs(i.x) ** i.y,
        ops.elementwise_add(i.images, weight(4), axis=1),
        ops.elementwise_mul(i.x, i.y[:, 0], axis=0),
        ops.sum([i.x, i.y, i.x]),
    ],
    integers=lambda i: [
        result
        for version in (0, 2006000)
        for result in each(
            "elementwise_mod elementwise_floordiv", i.ids - 3, integer(2), paddle_version=version
        )
    ],
    logic=lambda i: [
        *each("equal not_equal less_than less_equal greater_than greater_equal", i.ids, integer(2)),
        *each("logical_and logical_or logical_xor", i.x > 0, i.y > 0),
        ~(i.x > 0),
        ops.where(i.x, i.y, i.x > 0),
        ops.where(i.x > 1, i.y > 0, i.x > 0),
        ops.select(i.x, weight(6), i.ids > 1),
    ],
    constants=lambda i: [
        *each("fill_zeros_like fill_zeros_like2 shape size", i.x),
        ops.fill_any_like(i.x, value=3, dtype="int64"),
        ops.fill_constant(shape=[2, 3], value=1.5),
        ops.fill_constant(shape=[1], dtype="int64", str_value=str(2**60 + 1)) - 2**60,
        ops.fill_constant(ops.shape(i.x), ValueTensor=weight(1), shape=[]),
        ops.fill_constant_batch_size_like(i.x, shape=[2, -1], output_dim_idx=1, value=2),
        ops.range(integer(1), integer(8), integer(3)),
    ],
    products=lambda i: [
        layers.Linear(3)(i.x),
        ops.mul(i.images, weight(7, 6, 2), x_num_col_dims=2, y_num_col_dims=2),
        ops.fc(i.x, weight(6, 3), weight(3), activation_type="tanh"),
        ops.matmul(i.x, weight(3, 6), transpose_Y=True, alpha=2),
        ops.matmul_v2(i.x, weight(6)),
        ops.bmm(i.x.reshape(-1, 2, 3), i.y.reshape(-1, 3, 2)),
    ],
    embeddings=lambda i: [
        ops.lookup_table(weight(5, 3), i.ids, padding_idx=2),
        ops.lookup_table_v2(weight(5, 3), i.ids),
        ops.one_hot(i.ids - 1, depth=3, allow_out_of_range=True),
        ops.one_hot_v2(i.ids, depth=5, dtype="int64"),
    ],
    norms=lambda i: [
        *each("softmax log_softmax", i.x),
        ops.layer_norm(i.x, weight(6), weight(6), epsilon=0.1),
        ops.layer_norm(i.images, begin_norm_axis=2),
        ops.batch_norm(i.x, weight(6), weight(6), weight(6), abs(weight(6))),
        ops.batch_norm(
            i.images, weight(6), weight(6), weight(6), abs(weight(6)), data_layout="NHWC"
        ),
        ops.prelu(i.images, weight(4), mode="channel"),
        ops.prelu(i.x, weight(1)),
        ops.norm(i.x, axis=-1),
        ops.p_norm(i.x, porder=3),
        ops.cos_sim(i.x * (i.ids > 1), i.y),
        ops.rms_norm(i.x, weight(6)),
    ],
    reductions=lambda i: [
        *each("reduce_sum reduce_mean reduce_prod reduce_max reduce_min", i.x, dim=[-1]),
        *each("reduce_amax reduce_amin", i.images, dim=[1, 3], keep_dim=True),
        *each("reduce_any reduce_all reduce_sum", i.x > -1, dim=[1]),
        *each("arg_max arg_min", i.x, axis=-1, dtype="int32"),
        ops.cumsum(i.x, reverse=True, exclusive=True),
        i.x.var(1),
    ],
    shapes=lambda i: [
        *each("reshape reshape2", i.x, shape=[0, 2, -1]),
        *each("unsqueeze unsqueeze2", i.any_images, axes=[1, -1]),
        *each("squeeze squeeze2", i.ids, axes=[1]),
        *each("flatten flatten2", i.images, axis=2),
        *each("transpose transpose2", i.images, axis=[0, 2, 3, 1]),
        ops.flatten_contiguous_range(i.any_images, start_axis=2, stop_axis=3),
        ops.reshape(i.h, Shape=integer(-1, 2)),
    ],
    joins=lambda i: [
        ops.concat([i.x, i.y], axis=-1),
        ops.concat([i.x, i.memory], axis=0),
        ops.stack([i.x, i.y], axis=1),
        ops.stack([weight(1), weight(1)], scalar_inputs=["X"]),
        *i.x.split(3),
        *ops.split(i.x, axis=1, sections=[1, -1, 2], count=3),
        *ops.unstack(i.h, axis=1, count=4),
        *ops.unbind(i.h, axis=1, count=4),
        ops.expand(i.x, expand_times=[1, 2]),
        ops.tile(i.h, repeat_times=[2, 1, 3]),
        ops.expand_v2(i.ids, shape=[-1, 3]),
        ops.expand_as_v2(i.ids, i.x),
        ops.broadcast_with(i.ids, shape=[3]),
        ops.pad(i.x, paddings=[0, 0, 1, 2], pad_value=7),
    ],
    indices=lambda i: [
        i.x[:, 1:-1],
        i.x[:, -1],
        i.x[:, ::-2],
        i.x[:, [0, -1]],
        i.images[:, [0, 1], [2, 3]],
        weight(5, 3)[i.ids],
        ops.reverse(i.x, axis=[1]),
        ops.index_select(i.x, integer(2, 0), dim=1),
        ops.gather(i.x, integer(1), axis=1, scalar_inputs=["Index"]),
        ops.take(i.x, integer(-1, 0), axis=1),
        ops.tril_triu(i.images, diagonal=1),
    ],
)
def test_dense_operators(build, check):
    check(build)


@cases(
    over_all_rows=lambda i: [i.x.sum(), ops.mean(i.x), i.x.max(0), i.x.argmax(), i.x[0]],
    best=lambda i: [
        *ops.top_k(i.x, k=2, outputs=("Out", "Indices")),
        *ops.top_k_v2(i.x, k=2, axis=0, largest=False, outputs=("Out", "Indices")),
    ],
)
def test_operators_that_need_rows(build, check):
    check(build, BATCHES[:2])


@cases(
    conv2d=lambda i: [
        ops.conv2d(i.images, weight(6, 2, 3, 2), weight(6), groups=2, paddings=[1, 0, 2, 1]),
        ops.conv2d(i.images, weight(2, 6, 2, 2), dilations=[2, 1], data_format="NHWC"),
        ops.depthwise_conv2d(i.images, weight(4, 1, 3, 3), groups=4, paddings=[1, 2]),
        *(
            ops.conv2d(images, weight(2, 4, 4, 2), strides=strides, padding_algorithm=algorithm)
            for images in (i.images, i.any_images)
            for strides in ([1, 1], [2, 2])
            for algorithm in ("VALID", "SAME", "SAME_LOWER")
        ),
    ],
    conv1d=lambda i: ops.conv1d(i.images[:, :, 0], weight(3, 4, 2), paddings=[2, 0], strides=[2]),
    pool2d=lambda i: [
        ops.pool2d(i.images, pooling_type=kind, **options)
        for kind in ("max", "avg")
        for options in (
            {"ksize": [2, 3], "strides": [2, 2], "ceil_mode": True},
            {"ksize": [3, 3], "paddings": [1, 1], "exclusive": False},
            {"ksize": [2, 2], "padding_algorithm": "SAME", "data_format": "NHWC"},
            {"ksize": [1, 3], "adaptive": True},
            {"ksize": [2, 2], "global_pooling": True},
        )
    ],
    pool2d_of_any_size=lambda i: [
        ops.pool2d(
            i.any_images, pooling_type=kind, ksize=[4, 3], strides=[2, 2], padding_algorithm="SAME"
        )
        for kind in ("max", "avg")
    ],
    pool1d=lambda i: [
        ops.pool1d(i.images, axis=2, ksize=2, stride=2, ceil_mode=True, pooling_type="avg"),
        ops.pool1d(i.x, ksize=2, dilation=2, paddings=[1, 0]),
    ],
)
def test_windows(build, check):
    check(build, BATCHES[:2])


def crf_on_padded(i):
    scores, lengths = ops.sequence_pad(i.x, weight(1), padded_length=6, outputs=("Out", "Length"))
    tags = ops.sequence_pad(i.ids, integer(0), padded_length=6)[:, :, 0]
    return [
        ops.crf_decoding(scores, weight(8, 6), Length=lengths),
        ops.crf_decoding(scores, weight(8, 6), tags, lengths),
        *ops.viterbi_decode(scores, weight(6, 6), lengths, outputs=("Scores", "Path")),
        *ops.viterbi_decode(
            scores, weight(6, 6), lengths, include_bos_eos_tag=False, outputs=("Scores", "Path")
        ),
    ]


@cases(
    pools=lambda i: [
        ops.sequence_pool(x, pooltype=kind, pad_value=7)
        for kind in ("AVERAGE", "SUM", "SQRT", "MAX", "FIRST", "LAST")
        for x in (i.x, i.x.reshape(-1, 2, 3))
    ],
    softmax=lambda i: ops.sequence_softmax(i.x[:, :1]),
    convolutions=lambda i: [
        ops.sequence_conv(i.x, weight(18, 2), contextLength=3, contextStart=-1),
        ops.sequence_conv(
            i.x,
            weight(24, 2),
            weight(3, 6),
            contextLength=4,
            contextStart=-2,
            paddingTrainable=True,
        ),
        ops.row_conv(i.x, weight(3, 6)),
    ],
    attention=lambda i: [
        layers.Attention(4, heads=2, causal=causal)(i.x, memory)
        for causal in (False, True)
        for memory in (None, i.memory)
    ]
    + [ops.sequence_attention(i.x, i.memory, i.memory[:, :3], num_heads=3, scale=2)]
    + [ops.rotary_embedding(i.x, ops.cos(i.x[:, :3]), ops.sin(i.x[:, 3:]))]
    + [ops.sequence_positions(i.x, i.x[:, :1] > 0)]
    + [
        layers.Attention(4, causal=causal, window=2)(i.x, memory)
        for memory in (None, i.memory)
        for causal in (False, True)
    ],
    conv1d=lambda i: [
        layers.Conv1d(4, 3)(i.x),
        layers.Conv1d(6, 2, causal=True, dilation=2, groups=6)(i.x),
        layers.Conv1d(4, 4, stride=2, groups=2)(i.x),
        ops.sequence_conv1d(i.x, weight(4, 6, 2)),
    ],
    crf=lambda i: [
        layers.CRF().decode(i.x),
        ops.crf_decoding(i.x, weight(8, 6), i.ids),
        ops.crf_decoding(ops.rint(i.x), ops.rint(weight(8, 6))),
    ],
    crf_on_padded=crf_on_padded,
    moves=lambda i: [
        *each("sequence_reverse sequence_lengths sequence_positions", i.x),
        ops.sequence_shift(i.x, shift=2, fill_value=7),
        ops.sequence_shift(i.ids, shift=-1),
        ops.sequence_enumerate(i.ids, win_size=3, pad_value=9),
        ops.sequence_expand(i.h, i.x),
        ops.sequence_expand(i.memory, i.x),
        ops.sequence_expand_as(i.h, i.x),
        ops.sequence_concat([i.x, i.memory, i.y]),
        ops.sequence_reshape(i.x, new_dim=2),
        ops.sequence_slice(i.x, *[ops.sequence_lengths(i.x) // 2] * 2),
        ops.lod_reset(ops.sequence_expand(i.h, i.x), i.x),
        ops.sequence_erase(i.ids, tokens=[1, 3]),
        ops.ctc_align(i.ids // 2, blank=1),
    ],
    padding=lambda i: [
        *ops.sequence_pad(i.x, weight(6), outputs=("Out", "Length")),
        ops.sequence_unpad(ops.sequence_pad(i.x, weight(1)), ops.sequence_lengths(i.x) // 2),
        ops.sequence_mask(ops.sequence_lengths(i.x)),
        ops.sequence_mask(i.h * 2, integer(4)),
        ops.sequence_mask(integer(3), scalar_inputs=["X"]),
        ops.sequence_mask(i.ids, maxlen=3, out_dtype="float32"),
    ],
)
def test_sequence_operators(build, check):
    check(build)


@pytest.mark.parametrize(
    ("layer", "options", "node"),
    [
        (layers.LSTM, {}, "LSTM"),
        (layers.GRU, {}, "GRU"),
        (layers.GRU, {"reset_after": True}, "GRU"),
        (layers.RNN, {}, "RNN"),
        (layers.RNN, {"nonlinearity": "relu"}, "RNN"),
    ],
)
def test_a_recurrent_layer_becomes_onnxs_own(layer, options, node, check):
    nodes = check(lambda i: layer(4, num_layers=2, bidirectional=True, **options)(i.x))
    assert nodes.count(node) == 4
    assert not {"Loop", "EyeLike"} & set(nodes)

    def with_states(i):
        first = (i.h, i.c) if layer is layers.LSTM else i.h
        y, last = layer(4, reverse=True, **options)(i.x, first, return_state=True)
        return [y, *(last if layer is layers.LSTM else [last])]

    check(with_states)


ACTIVATIONS = "sigmoid", "tanh", "relu", "identity"


@pytest.mark.parametrize("reverse", [False, True])
def test_fluids_layers_with_every_activation(reverse, check):
    def build(i):
        x = layers.Linear(16)(i.x)
        for k, gate in enumerate(ACTIVATIONS):
            for step in range(3):
                other, last = ACTIVATIONS[(k + step) % 3], ACTIVATIONS[(k + 2 * step + 1) % 3]
                common = {"is_reverse": reverse, "gate_activation": gate}
                lstm = {"candidate_activation": other, "cell_activation": last, **common}
                yield ops.lstm(x / 4 if step else x, weight(4, 16), weight(1, 28), i.h, i.c, **lstm)
                gru = {"activation": other, "origin_mode": step == 1, **common}
                yield ops.gru(x[:, :12] / 4, weight(4, 12) / 2, i.h, weight(1, 12), **gru)
        yield ops.gru(layers.Linear(12)(i.x), weight(4, 12), is_reverse=reverse)
        weights = weight(3, 16), weight(4, 3), weight(1, 28)
        limits = {"cell_clip": 0.5, "proj_clip": 0.1, "is_reverse": reverse}
        yield from ops.lstmp(x, *weights, outputs=("Projection", "Cell"), **limits)

    check(lambda i: list(build(i)))


def torch_lstm(i):
    weights = [[weight(*shape) for _ in range(2)] for shape in ([16, 6], [16, 4], [16])]
    first = ops.stack([i.h, i.c])
    return ops.sequence_rnn(
        i.x, *weights[:2], Bias=weights[2], C0=first, outputs=("Out", "LastH", "LastC")
    )


def paddle_rnn(i):
    x, lengths = ops.sequence_pad(i.x, weight(1), padded_length=6, outputs=("Out", "Length"))
    weights = [weight(12, width) for width in (6, 4, 6, 4, 8, 4, 8, 4)]
    y, states = ops.rnn(
        x.swapaxes(0, 1),
        [ops.stack([i.h, i.c, -i.h, -i.c])],
        weights + [weight(12) for _ in range(8)],
        SequenceLength=lengths,
        mode="GRU",
        num_layers=2,
        is_bidirec=True,
        outputs=("Out", "State"),
        count=1,
    )
    return [y, *states]


def in_float64(i):
    weights = weight(2, 6, dtype="float64")
    return ops.gru(i.x.astype("float64"), weights, activation="relu")


@cases(torch_lstm=torch_lstm, paddle_rnn=paddle_rnn, in_float64=in_float64)
def test_other_recurrent_operators(build, check):
    check(build)


def scanned(step, initial, inputs, **options):
    state, output = lf.scan(step, initial, inputs, **options)
    return [*(state if isinstance(state, tuple) else [state]), output]


def attending(i):
    def step(h, x, memory):
        queries = ops.sequence_expand_as(layers.Linear(6)(h), memory)
        shares = ops.sequence_softmax((memory * queries).sum(1, keepdims=True))
        context = ops.sequence_pool(memory * shares, pooltype="SUM")
        h = ops.tanh(layers.Linear(4)(ops.concat([x, context], axis=1)))
        return h, h

    return scanned(step, i.h, i.x, static=i.memory)


def scan_in_a_scan(i):
    def step(h, x, memory):
        h, _ = lf.scan(layers.GRU(4).step, ops.tanh(h + x[:, :4]), memory)
        return h, h

    return scanned(step, 4, i.x, static=i.memory)


def lstm_unit_step(state, x):
    h, c = state
    c, h = ops.lstm_unit(layers.Linear(16)(ops.concat([x, h], axis=1)), c, outputs=("C", "H"))
    return (h, c), h


@cases(
    lstm=lambda i: scanned(layers.LSTM(4).step, (i.h, 4), i.x),
    reversed_gru=lambda i: scanned(layers.GRU(4).step, i.h, i.x, reverse=True),
    lstm_unit=lambda i: scanned(lstm_unit_step, (4, 4), i.x),
    # Padding would divide by zero.
    integers=lambda i: scanned(lambda h, n: (h + 1, 9 // n), i.h, i.ids + 1),
    across_sequences=lambda i: scanned(lambda h, x: (h + x.sum(0), h.cumsum(0)), 6, i.x),
    static_rows=lambda i: scanned(lambda h, x, c: (h * c + x[:, :4], h), 4, i.x, static=i.c),
    attending=attending,
    scan_in_a_scan=scan_in_a_scan,
)
def test_scans(build, check):
    assert "Loop" in check(build)


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("fixtures/attention_seq2seq.gradients", "array_to_lod_tensor_0.tmp_0"),
        ("fixtures/transformer.inference", "softmax_0.tmp_0"),
        ("paddle2_fixtures/classifier.jit", ()),
        ("paddle2_fixtures/encoder_causal.jit", ()),
        ("paddle2_fixtures/tagger.jit", ()),
    ],
)
def test_a_program_that_paddle_wrote(name, output, root, tmp_path):
    folder = root / "tests/fluid" / name
    model = lf.load(folder)
    model.export(tmp_path / "model.onnx", output)
    session = opened(tmp_path / "model.onnx")
    for line in (folder / "feed.jsonl").read_text().splitlines():
        feeds = tensors(json.loads(line))
        assert_gives(session, feeds, model.function(output or model.outputs)(feeds))


def test_a_scalar_output_stays_one(tmp_path):
    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, []) for name in "xy")
    graph = onnx.helper.make_graph([onnx.helper.make_node("Neg", ["x"], ["y"])], "g", [x], [y])
    onnx.save(onnx.helper.make_model(graph), tmp_path / "old.onnx")
    lf.load(tmp_path / "old.onnx").export(tmp_path / "new.onnx")
    (result,) = opened(tmp_path / "new.onnx").run(None, {"x": np.array([2], "float32")})
    assert result.tolist() == -2


def test_an_input_may_have_no_steps_and_an_output_is_as_wide_as_its_input(tmp_path):
    model, _ = built(lambda i: layers.LSTM(4)(i.x))
    model.export(tmp_path / "model.onnx")
    session = opened(tmp_path / "model.onnx")
    for steps in 0, 3:
        feeds = {"x": np.ones((2, steps, 6), "float32"), "x.lengths": np.zeros(2, "int64")}
        assert session.run(None, feeds)[0].tolist() == np.zeros((2, steps, 4)).tolist()
    with pytest.raises(Exception, match="invalid index"):
        session.run(None, feeds | {"x.lengths": np.array([4, 1])})


def test_one_message_lists_all_that_is_lacking(tmp_path):
    def build(i):
        nested = lf.input("nested", lod_level=2)
        return [
            ops.tanh(ops.edit_distance(i.ids, i.ids)),
            layers.CRF().loss(i.x, i.ids),
            ops.layer_norm(i.x, outputs=("Y", "Mean"))[1],
            ops.strided_slice(i.x, axes=[1], starts=[4], ends=[0], strides=[-1]),
            ops.concat([i.x, i.y], AxisTensor=integer(1)),
            ops.shape(weight(1), scalar_inputs=["Input"]),
            ops.sequence_pool(nested),
            ops.reshape(i.x, Shape=integer(-1, 3)),
        ]

    path = tmp_path / "model.onnx"
    path.write_text("old")
    with pytest.raises(lf.Error) as refusal:
        built(build)[0].export(path)
    for lack in (
        "edit_distance",
        "linear_chain_crf",
        "layer_norm (with the output Mean)",
        "strided_slice (with a negative step)",
        "concat (with the input AxisTensor)",
        "shape (with scalar_inputs = ",
        "sequences of sequences",
        "reshape (of sequences, to a number of rows",
    ):
        assert lack in str(refusal.value)
    assert "tanh" not in str(refusal.value)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_loop_that_is_no_scan_is_refused(tmp_path):
    def build(i):
        def step(h, tokens):
            return h, ops.log_softmax(layers.Linear(5)(h))

        return lf.beam_search(step, i.h, start=0, end=1, beam_size=2, max_length=3)

    with pytest.raises(lf.Error, match=r"beam_search; .*while \(it is no scan, since"):
        built(build)[0].export(tmp_path / "model.onnx")


def test_what_a_file_cannot_say_is_refused(tmp_path):
    path = tmp_path / "model.onnx"
    model, _ = built(lambda i: ops.tanh(i.x))
    with pytest.raises(lf.Error, match="export it instead"):
        model.save(path)
    with pytest.raises(lf.Error, match="name of another input"):
        model.export(path, outputs="x")

    def counting(i):
        calls = weight(1)
        return i.x + ops.increment(calls, into=calls)

    with pytest.raises(lf.Error, match="update of the parameter"):
        built(counting)[0].export(path)
    assert not path.exists()


def test_the_command_exports_too(root, tmp_path):
    def run(*flags):
        command = [root / "build/bin/run_program", "--program=saved", *flags]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)

    model, inputs = built(lambda i: [layers.GRU(4)(i.x), layers.CRF().loss(i.x, i.ids)])
    model.save(tmp_path / "saved")
    assert run("--save=x.onnx", "--fetch=out0").returncode == 0
    feeds = inputs.batch(BATCHES[0], np.random.default_rng(0))
    assert_gives(opened(tmp_path / "x.onnx"), feeds, {"out0": model(feeds)["out0"]})

    # The refusal comes before any training.
    refused = run("--save=y.onnx", "--minimize=out1", "--feed=missing.jsonl")
    assert refused.returncode == 1
    assert "linear_chain_crf" in refused.stderr
    assert not (tmp_path / "y.onnx").exists()
