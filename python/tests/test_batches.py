"""The order of examples: shuffled for training, and kept for inference."""

import numpy as np
import pytest
from tqdm import tqdm

import lodflow as lf
from lodflow import ops

DATA = {"words": [[i] * (1 + i % 3) for i in range(60)], "label": list(range(60))}


class Recorder(lf.Trainer):
    """Notes the batches that it learns from."""

    def __init__(self):
        with lf.Program() as program:
            words = ops.sequence_pool(lf.input("words", lod_level=1))
            loss = ops.mean(words * lf.input("label") * lf.parameter("w", [1]))
        super().__init__(lf.Model(program), loss)

    def step(self, batch):
        self.seen.append(batch)
        return super().step(words=batch["words"], label=batch["label"])

    def order_of(self, batches):
        self.seen = []
        self.epoch(batches)
        return labels_of(self.seen)


def labels_of(batches):
    assert all([words[0] for words in batch["words"]] == batch["label"] for batch in batches)
    return [label for batch in batches for label in batch["label"]]


def test_batches_fill_up_to_the_token_count():
    data = {"text": ["aa", "", "bbb", "cccccc", "d"], "label": np.arange(5)}
    assert [batch["label"] for batch in lf.batches(data, 5)] == [[0, 1, 2], [3], [4]]
    assert lf.batches({"text": []}, 5) == []

    shuffled = lf.batches(DATA, 20, seed=1)
    assert shuffled == lf.batches(DATA, 20, seed=1) != lf.batches(DATA, 20, seed=2)
    assert max(sum(map(len, batch["words"])) for batch in shuffled) == 20
    assert sorted(labels_of(shuffled)) == DATA["label"]


def test_each_epoch_deals_the_examples_anew_and_reproducibly():
    batches, trainer = lf.batches(DATA, 10), Recorder()
    orders = [trainer.order_of(batches) for _ in range(3)]
    assert len({tuple(order) for order in [*orders, DATA["label"]]}) == 4
    assert all(sorted(order) == DATA["label"] for order in orders)
    assert max(sum(map(len, batch["words"])) for batch in trainer.seen) == 10
    assert np.ptp(trainer.seen[0]["label"]) > 10  # Examples have moved, not just batches.
    assert labels_of(batches) == DATA["label"]

    resumed = Recorder()
    resumed.epochs = 2
    assert resumed.order_of(lf.batches(DATA, 10)) == orders[2]


def test_part_of_the_list_is_shuffled_too():
    part = lf.batches(DATA, 10)[2:]
    order = Recorder().order_of(part)
    assert order != sorted(order) == labels_of(part)


def test_batches_that_the_caller_has_added_to_move_as_wholes():
    batches, trainer = lf.batches(DATA, 10), Recorder()
    for batch in batches:
        batch["first"] = batch["label"][0]
    assert trainer.order_of(batches) != DATA["label"]
    assert sorted(trainer.seen, key=lambda batch: batch["first"]) == batches


def test_an_order_that_was_asked_for_is_kept():
    for batches in (lf.batches(DATA, 10, shuffle=False), lf.batches(DATA, 10, seed=3), [DATA]):
        assert Recorder().order_of(batches) == labels_of(batches)
    assert labels_of(lf.batches(DATA, 10, shuffle=False)) == DATA["label"]
    assert labels_of(lf.batches(DATA, 10, shuffle=True)) != DATA["label"]


def test_columns_of_a_table_pair_by_position():
    pandas = pytest.importorskip("pandas")
    table = pandas.DataFrame(DATA).iloc[::-2]
    for data in (table, {"words": list(table.words), "label": table.label}):
        assert labels_of(lf.batches(data, 10)) == list(range(59, 0, -2))
    (batch,) = lf.batches({"words": table.words, "rows": table[["label"]]}, 1000)
    assert np.ravel(batch["rows"]).tolist() == list(table.label)


def test_mistakes_are_named():
    for error, message, data, options in [
        (lf.Error, "equally many", DATA | {"label": [0]}, {}),
        (lf.Error, "not a dict", DATA | {"label": dict.fromkeys(range(60))}, {}),
        (lf.Error, "'label' has no sequences", {"label": [0]}, {}),
        (lf.Error, "shuffle=False", DATA, {"seed": 1, "shuffle": False}),
        (TypeError, "it is no list", DATA["words"], {}),
    ]:
        with pytest.raises(error, match=message):
            lf.batches(data, 5, **options)


def test_a_progress_bar_around_the_list_does_not_stop_the_shuffling():
    def trained(wrap):
        with lf.Program() as program:
            loss = lf.ops.mean((lf.input("x", lod_level=1) - lf.parameter("w", [1])) ** 2)
        model = lf.Model(program)
        data = {"x": [[float(i)] for i in range(20)]}
        lf.Trainer(model, loss, "sgd", 0.1).epoch(wrap(lf.batches(data, 2)))
        return model.scope["w"].item()

    assert trained(lambda batches: tqdm(batches, disable=True)) == trained(list) != trained(iter)
