"""The sequence operators."""

from __future__ import annotations

from functools import partial

from paddle.fluid import layers

from scenario import (
    LENGTHS,
    NESTED,
    WITH_EMPTY,
    Inputs,
    Results,
    Rows,
    add,
    operator,
    parameter,
    scenario,
)


def pool(s: Inputs, kind: str, rows: Rows) -> Results:
    return layers.sequence_pool(s.floats([3], rows), kind, pad_value=2.0)


for kind in ("sum", "average", "sqrt", "max", "first", "last"):
    add(f"sequence_pool_{kind}", partial(pool, kind=kind, rows=WITH_EMPTY))
    add(f"sequence_pool_{kind}_nested", partial(pool, kind=kind, rows=NESTED))

add("sequence_softmax", lambda s: layers.sequence_softmax(s.floats([1], WITH_EMPTY)))
add("sequence_softmax_flat", lambda s: layers.sequence_softmax(s.floats([], LENGTHS)))
add("sequence_softmax_nested", lambda s: layers.sequence_softmax(s.floats([1], NESTED)))
add(
    "sequence_concat",
    lambda s: layers.sequence_concat([s.floats([2], LENGTHS), s.floats([2], [[1, 0, 2, 2]])]),
)


def expand(s: Inputs, x: Rows, y: Rows, level: int = -1) -> Results:
    return layers.sequence_expand(s.floats([2], x), s.ids(9, y), level)


add("sequence_expand_rows", partial(expand, x=6, y=WITH_EMPTY))
add("sequence_expand_sequences", partial(expand, x=[[2, 1, 1, 3]], y=[[2, 0, 1, 3]]))
add("sequence_expand_top_level", partial(expand, x=[[1, 3, 2]], y=NESTED, level=0))
add("sequence_expand_last_level", partial(expand, x=6, y=NESTED))
add("sequence_expand_as", lambda s: layers.sequence_expand_as(s.floats([2]), s.ids(9, LENGTHS)))
add("sequence_reverse", lambda s: layers.sequence_reverse(s.floats([2], WITH_EMPTY)))
add(
    "sequence_slice",
    lambda s: layers.sequence_slice(
        s.floats([2], LENGTHS), s.given([[1], [0], [2], [0]]), s.given([[2], [1], [1], [2]])
    ),
)
add("sequence_reshape_narrow", lambda s: layers.sequence_reshape(s.floats([4], WITH_EMPTY), 2))
add("sequence_reshape_wide", lambda s: layers.sequence_reshape(s.floats([3], [[2, 4]]), 6))
add(
    "sequence_pad",
    lambda s: layers.sequence_pad(s.floats([2], WITH_EMPTY), parameter(1, trainable=False)),
)
add(
    "sequence_pad_row",
    lambda s: layers.sequence_pad(s.floats([2], LENGTHS), parameter(2, trainable=False), 6),
)
add("sequence_unpad", lambda s: layers.sequence_unpad(s.floats([5, 2]), s.given([2, 0, 5, 1])))
add("sequence_unpad_flat", lambda s: layers.sequence_unpad(s.floats([5]), s.given([2, 3, 5, 1])))
add("sequence_mask", lambda s: layers.sequence_mask(s.given([2, 0, 3])), gradients="none")
add(
    "sequence_mask_maxlen",
    lambda s: [
        layers.sequence_mask(s.given([[2], [5]]), 4, "float32"),
        layers.sequence_mask(s.given([1, 2]), s.given([3], dtype="int32"), "int32"),
    ],
    gradients="none",
)
add(
    "sequence_erase",
    lambda s: [
        operator("sequence_erase", {"X": s.ids(4, rows)}, {"Out": "int64"}, tokens=[1, 3])[0]
        for rows in (WITH_EMPTY, NESTED)
    ],
    gradients="none",
)
add(
    "sequence_enumerate",
    lambda s: layers.sequence_enumerate(s.ids(9, WITH_EMPTY), 3, pad_value=11),
    gradients="none",
)
add(
    "sequence_scatter",
    lambda s: layers.sequence_scatter(s.floats([3]), s.ids(3, LENGTHS), s.floats([1], LENGTHS)),
)
add("lod_reset_attribute", lambda s: layers.lod_reset(s.floats([2], LENGTHS), None, [0, 4, 10]))
add("lod_reset_like", lambda s: layers.lod_reset(s.floats([2], 13), s.ids(9, NESTED)))
add(
    "lod_reset_offsets",
    lambda s: layers.lod_reset(s.floats([2], 5), s.given([0, 2, 5], dtype="int32")),
)
add("lod_append", lambda s: layers.lod_append(s.floats([2], [[1, 2]]), [0, 1, 2, 3]))
add("row_conv", lambda s: layers.row_conv(s.floats([3], LENGTHS), 2))
add("sequence_conv", lambda s: layers.sequence_conv(s.floats([3], WITH_EMPTY), 4, 3))
add("sequence_conv_even", lambda s: layers.sequence_conv(s.floats([3], LENGTHS), 2, 4))
add(
    "sequence_conv_ahead",
    lambda s: layers.sequence_conv(s.floats([3], LENGTHS), 2, 2, padding_start=1),
    gradients="corrected",  # Fluid's gradient of the filter is wrong if the window starts ahead.
)


@scenario()
def sequence_conv_trainable_padding(s: Inputs) -> Results:
    inputs = {
        "X": s.floats([3], LENGTHS),
        "Filter": parameter(12, 2),
        "PaddingData": parameter(3, 3),
    }
    attrs = {"contextLength": 4, "contextStart": -2, "paddingTrainable": True}
    return operator("sequence_conv", inputs, {"Out": "float32"}, **attrs)
