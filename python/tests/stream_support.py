"""Random causal models, and a check of their streams against one call on whole sequences."""

import numpy as np

import lodflow as lf
from lodflow import layers, ops

WIDTH = 6


def _scan(x, context, draw):
    def cell(state, row):
        h, total = state
        h = ops.tanh(layers.Linear(WIDTH)(ops.concat([row, h], axis=1)))
        return (h, total * 0.5 + h), h + total

    def linear(h, row, item):
        gate = ops.sigmoid(layers.Linear(WIDTH)(row) + item)
        h = gate * h + (1 - gate) * row
        return h, h

    def matrix(s, row):
        s = s * 0.9 + row[:, :, None] * ops.tanh(row)[:, None, :]
        return s, ops.tanh(s.sum(1))

    kind = draw.randrange(3)
    if kind == 0:
        return lf.scan(cell, (context, WIDTH), x)[1]
    if kind == 1:
        return lf.scan(linear, WIDTH, x, static=context)[1]
    return lf.scan(matrix, context[:, :, None] * context[:, None, :], x)[1]


def _recurrent(x, context, draw):
    depth, kind = draw.choice([1, 2]), draw.randrange(4)
    first = draw.choice([None, ops.stack([context] * depth)])
    if kind == 0:
        return layers.LSTM(WIDTH, num_layers=depth)(x, (first, first))
    if kind == 3:
        return layers.RNN(WIDTH, num_layers=depth)(x, first)
    return layers.GRU(WIDTH, num_layers=depth, reset_after=kind == 1)(x, first)


def _convolution(x, _, draw, stride=1):
    options = {"dilation": draw.randint(1, 3), "groups": draw.choice([1, 2, WIDTH])}
    causal = draw.random() < 0.5
    return layers.Conv1d(WIDTH, draw.randint(1, 4), causal=causal, stride=stride, **options)(x)


def _context_window(x, _, draw):
    length, start = draw.randint(1, 3), draw.randint(-4, 2)
    weight = lf.parameter(f"window_{draw.random()}", [length * WIDTH, WIDTH])
    outside = max(0, -start) + max(0, start + length - 1)
    trained = outside > 0 and draw.random() < 0.5
    padding = lf.parameter(f"padding_{draw.random()}", [outside, WIDTH]) if trained else None
    options = {"contextLength": length, "contextStart": start, "paddingTrainable": trained}
    return ops.sequence_conv(x, weight, padding, **options)


def _positions(x, *_):
    return x + ops.sin(ops.cast(ops.sequence_positions(x), out_dtype="float32"))


def _branches(x, context, draw):
    left, right = (draw.choice(BLOCKS)(x, context, draw) for _ in range(2))
    return draw.choice([left * right, ops.where(left, right, left > right)]) + x


BLOCKS = [
    _scan,
    _recurrent,
    _convolution,
    _context_window,
    _positions,
    lambda x, _, draw: ops.row_conv(x, lf.parameter(f"row_{draw.random()}", [3, WIDTH])),
    lambda x, _, draw: ops.sequence_shift(
        x, shift=draw.randint(-3, 3), fill_value=draw.choice([0, 2])
    ),
    lambda x, _, draw: layers.Attention(WIDTH, 2, True, window=draw.choice([None, 1, 5]))(x),
    lambda x, context, _: x * ops.sequence_expand_as(context, x),
    lambda x, *_: ops.tanh(layers.dropout(layers.Linear(WIDTH)(x), 0.5)),
]


def random_causal_program(draw):
    """Its inputs are the sequences `x` and `ids`, and `context`, which has a row for each."""
    with lf.Program() as program:
        x = lf.input("x", [-1, WIDTH], lod_level=1)
        ids = lf.input("ids", [-1, 1], "int64", lod_level=1)
        context = lf.input("context", [-1, WIDTH])
        x = x + layers.Embedding(5, WIDTH)(ids)
        for _ in range(draw.randint(1, 4)):
            x = draw.choice([*BLOCKS, _branches, _branches])(x, context, draw)
            if draw.random() < 0.2:
                x = _convolution(x, context, draw, stride=draw.randint(2, 3))
        lf.output("y", x)
        kind = draw.choice(["SUM", "AVERAGE", "SQRT", "MAX", "FIRST", "LAST"])
        lf.output("pooled", ops.tanh(ops.sequence_pool(x, pooltype=kind, pad_value=3)) + context)
    return program


def check_streams(model, sequences, items, draw, streams=None, tolerance=2e-5):
    """Cuts and interleaves the sequences at random. `items` are the inputs with a row for each."""
    expected = model(sequences | items)
    streams = streams or model.streams()
    lengths = [len(rows) for rows in next(iter(sequences.values()))]
    done = dict.fromkeys(range(len(lengths)), 0)
    got = {name: [[] for _ in lengths] for name in expected}
    while done:
        keys = draw.sample(sorted(done), draw.randint(1, len(done)))
        closes = all(done[key] == lengths[key] and key in streams for key in keys)
        if closes:
            results = streams.close(keys)
            ends = {}
        else:
            ends = {
                key: min(done[key] + draw.choice([0, 1, 1, 2, 7]), lengths[key]) for key in keys
            }
            feeds = {
                n: [x[key][done[key] : ends[key]] for key in keys] for n, x in sequences.items()
            }
            if any(key not in streams for key in keys):
                feeds |= {name: x[keys] for name, x in items.items()}
            results = streams(keys, feeds)
        for position, key in enumerate(keys):
            for name, result in results.items():
                got[name][key].append(result[position].numpy())
            done.pop(key) if closes else done.update({key: ends[key]})
        if not closes and draw.random() < 0.1:
            streams.restore(keys[0], streams.save(keys[0]))
    assert len(streams) == 0
    for name, whole in expected.items():
        for key, parts in enumerate(got[name]):
            ours = np.concatenate(parts) if whole.num_levels else parts[-1]
            wanted = whole[key].numpy()
            scale = max(1, np.abs(wanted).max(initial=0))
            np.testing.assert_allclose(ours, wanted, atol=tolerance * scale, rtol=0, strict=True)
