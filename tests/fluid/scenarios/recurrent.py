"""The recurrent operators. Fluid loses the gradient of Cell, so those scenarios stop it."""

from __future__ import annotations

from functools import partial

from paddle.fluid import layers

from scenario import LENGTHS, WITH_EMPTY, Inputs, Results, Rows, add, scenario

WIDTH = 5
PROJECTION = 3


def lstm(s: Inputs, rows: Rows = LENGTHS, initial: bool = False, **options: object) -> Results:
    x = s.floats([4 * WIDTH], rows)
    h, c = (s.floats([WIDTH], len(rows[0])) if initial else None for _ in range(2))
    hidden, cell = layers.dynamic_lstm(x, 4 * WIDTH, h, c, **options)
    cell.stop_gradient = True
    return hidden, cell


add("lstm", lstm)
add("lstm_no_peepholes", partial(lstm, use_peepholes=False))
add("lstm_reverse", partial(lstm, is_reverse=True))
add("lstm_initial", partial(lstm, initial=True))
add("lstm_initial_reverse", partial(lstm, initial=True, is_reverse=True, use_peepholes=False))
add("lstm_empty", partial(lstm, rows=WITH_EMPTY))
add("lstm_relu_candidate", partial(lstm, candidate_activation="relu", cell_activation="sigmoid"))
add("lstm_tanh_gates", partial(lstm, gate_activation="tanh", cell_activation="identity"))
add(
    "lstm_cell_gradient",
    lambda s: layers.dynamic_lstm(s.floats([8], LENGTHS), 8),
    gradients="differences",
)


def lstmp(s: Inputs, initial: bool = False, **options: object) -> Results:
    x = s.floats([4 * WIDTH], LENGTHS)
    if initial:
        options.update(h_0=s.floats([PROJECTION]), c_0=s.floats([WIDTH]))
    projection, cell = layers.dynamic_lstmp(x, 4 * WIDTH, PROJECTION, **options)
    cell.stop_gradient = True
    return projection, cell


add("lstmp", lstmp)
add("lstmp_reverse", partial(lstmp, is_reverse=True, use_peepholes=False))
add("lstmp_initial", partial(lstmp, initial=True))
add("lstmp_identity", partial(lstmp, proj_activation="identity"))
add("lstmp_activations", partial(lstmp, proj_activation="sigmoid", candidate_activation="relu"))
add("lstmp_cell_activation", partial(lstmp, cell_activation="sigmoid"))
add("lstmp_cell_clip", partial(lstmp, cell_clip=0.3))
add("lstmp_proj_clip", partial(lstmp, proj_clip=0.05))


def gru(s: Inputs, rows: Rows = LENGTHS, initial: bool = False, **options: object) -> Results:
    x = s.floats([3 * WIDTH], rows)
    h = s.floats([WIDTH], len(rows[0])) if initial else None
    return layers.dynamic_gru(x, WIDTH, h_0=h, **options)


add("gru", gru)
add("gru_origin_mode", partial(gru, origin_mode=True))
add("gru_reverse", partial(gru, is_reverse=True))
add("gru_initial", partial(gru, initial=True))
add("gru_initial_origin_mode", partial(gru, initial=True, origin_mode=True, is_reverse=True))
add("gru_empty", partial(gru, rows=WITH_EMPTY))
add("gru_activations", partial(gru, gate_activation="tanh", candidate_activation="relu"))


@scenario()
def lstm_unit(s: Inputs) -> Results:
    return layers.lstm_unit(s.floats([3]), s.floats([WIDTH]), s.floats([WIDTH]), forget_bias=0.7)


def gru_unit(s: Inputs, **options: object) -> Results:
    hidden, *rest = layers.gru_unit(s.floats([3 * WIDTH]), s.floats([WIDTH]), 3 * WIDTH, **options)
    for variable in rest:
        variable.stop_gradient = True
    return [hidden, *rest]


add("gru_unit", gru_unit)
add("gru_unit_origin_mode", partial(gru_unit, origin_mode=True))
add("gru_unit_activations", partial(gru_unit, activation="relu", gate_activation="tanh"))
add("gru_unit_no_bias", partial(gru_unit, bias_attr=False))
