"""CRF, CTC and the metrics."""

from __future__ import annotations

from functools import partial

from paddle import fluid
from paddle.fluid import layers

from scenario import LENGTHS, WITH_EMPTY, Inputs, Results, Rows, add, operator, scenario

TAGS = 4


def crf(s: Inputs, rows: Rows) -> Results:
    emission, label = s.floats([TAGS], rows), s.ids(TAGS, rows)
    transition = fluid.ParamAttr("transition")
    return [
        layers.linear_chain_crf(emission, label, transition),
        layers.crf_decoding(emission, transition),
        layers.crf_decoding(emission, transition, label),
    ]


add("crf", partial(crf, rows=LENGTHS))
add("crf_empty", partial(crf, rows=WITH_EMPTY))


@scenario()
def crf_padded(s: Inputs) -> Results:
    emission, label = s.floats([5, TAGS]), s.ids(TAGS, width=[5])
    length = s.given([[3], [5], [1], [2]])
    transition = fluid.ParamAttr("transition")
    return [
        layers.linear_chain_crf(emission, layers.unsqueeze(label, [2]), transition, length),
        layers.crf_decoding(emission, transition, length=length),
        layers.crf_decoding(emission, transition, label, length),
    ]


def ctc(s: Inputs, labels: list[int], **options: object) -> Results:
    label = s.given([[v] for v in labels], [[2, 1, 3]], "int32")
    return layers.warpctc(s.floats([4], [[5, 2, 7]]), label, **options)


add("warpctc", partial(ctc, labels=[1, 2, 3, 2, 2, 1]))
add("warpctc_last_blank", partial(ctc, labels=[0, 0, 1, 2, 0, 1], blank=3))
add("warpctc_norm_by_times", partial(ctc, labels=[1, 2, 3, 2, 2, 1], norm_by_times=True))
add(
    "ctc_greedy_decoder",
    lambda s: layers.ctc_greedy_decoder(s.floats([3], [[6, 1, 8]]), 0),
    gradients="none",
)
add(
    "ctc_align_unmerged",
    lambda s: operator(
        "ctc_align",
        {"Input": s.ids(3, LENGTHS)},
        {"Output": "int64"},
        blank=1,
        merge_repeated=False,
    ),
    gradients="none",
)


@scenario()
def warpctc_padded(s: Inputs) -> Results:
    logits, label = s.floats([2, 4], 5), s.ids(3, 2, [3], "int32")
    return layers.warpctc(logits, label, 3, False, s.given([5, 4]), s.given([3, 1]))


@scenario(gradients="none")
def padded_metrics(s: Inputs) -> Results:
    a, b = s.ids(5, 3, [6]), s.ids(5, 3, [6])
    lengths, others = s.given([6, 2, 4]), s.given([3, 6, 4])
    return [
        *layers.edit_distance(a, b, input_length=lengths, label_length=others),
        *layers.chunk_eval(a, b, "IOB", 2, seq_length=lengths),
    ]


def edit_distance(s: Inputs, **options: object) -> Results:
    return layers.edit_distance(s.ids(3, [[4, 0, 6, 2]]), s.ids(3, [[5, 2, 3, 4]]), **options)


add("edit_distance", partial(edit_distance, normalized=False), gradients="none")
add("edit_distance_normalized", edit_distance, gradients="none")
add(
    "edit_distance_ignored",
    partial(edit_distance, normalized=False, ignored_tokens=[0]),
    gradients="none",
)


def chunk_eval(s: Inputs, scheme: str, roles: int) -> Results:
    guess, label = (s.ids(2 * roles + 1, [[60, 1, 90, 49]]) for _ in range(2))
    return [
        *layers.chunk_eval(guess, label, scheme, 2),
        *layers.chunk_eval(guess, label, scheme, 2, excluded_chunk_types=[1]),
    ]


for scheme, roles in {"IOB": 2, "IOE": 2, "IOBES": 4, "plain": 1}.items():
    add(f"chunk_eval_{scheme}", partial(chunk_eval, scheme=scheme, roles=roles), gradients="none")


def auc(s: Inputs, **options: object) -> Results:
    total, recent, _ = layers.auc(layers.softmax(s.targets([2], 30)), s.ids(2, 30), **options)
    return total, recent


add("auc", auc, gradients="none")
add("auc_window", partial(auc, num_thresholds=20, slide_steps=2), gradients="none")
add("accuracy", lambda s: layers.accuracy(s.floats([5], 9), s.ids(5, 9), k=2), gradients="none")
