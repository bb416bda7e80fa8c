"""A small tagger and its batches."""

import numpy as np

import lodflow as lf
from lodflow import layers, ops


def tagger(place="cpu", loss_of=layers.cross_entropy, recurrent=False):
    with lf.Program() as program:
        x = layers.Embedding(7, 4, "body.words")(lf.input("ids", dtype="int64", lod_level=1))
        if recurrent:
            cell = layers.GRU(4)
            x = lf.scan(lambda h, row: cell.step(h, row), 4, layers.LSTM(4)(x))[1]
        hidden = ops.tanh(layers.Linear(4, name="body.dense")(x))
        scores = layers.Linear(3, name="bodyguard")(hidden)
        loss = loss_of(scores, lf.input("labels", dtype="int64", lod_level=1))
    return lf.Model(program, place), loss, scores


def row_losses(scores, labels):
    return ops.softmax_with_cross_entropy(scores, labels)


BATCHES = [
    {"ids": [[1, 2, 3, 4, 5], [6]], "labels": [[0, -100, 2, 1, 1], [2]]},
    {"ids": [[3, 3]], "labels": [[-100, -100]]},
    {"ids": [[], [0, 2]], "labels": [[], [1, 0]]},
]


WHOLE = {name: [x for batch in BATCHES for x in batch[name]] for name in BATCHES[0]}


def assert_same_parameters(model, other):
    for name, value in model.scope.items():
        np.testing.assert_allclose(value.numpy(), np.asarray(other[name]), atol=3e-6, err_msg=name)
