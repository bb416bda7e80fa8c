"""DynamicRNN and StaticRNN."""

from __future__ import annotations

from functools import partial

from paddle.fluid import layers
from paddle.fluid.framework import Variable

from scenario import LENGTHS, NESTED, WITH_EMPTY, Inputs, Results, add, parameter, scenario

WIDTH = 3


def simple_rnn(x: Variable, initial: Variable | None = None) -> Variable:
    rnn = layers.DynamicRNN()
    with rnn.block():
        step = rnn.step_input(x)
        h = rnn.memory(initial, [WIDTH], value=0.5, need_reorder=initial is not None)
        new = layers.fc([step, h], WIDTH, act="tanh")
        rnn.update_memory(h, new)
        rnn.output(new)
    return rnn()


add("dynamic_rnn", lambda s: simple_rnn(s.floats([2], LENGTHS)))
add("dynamic_rnn_initial", lambda s: simple_rnn(s.floats([2], LENGTHS), s.floats([WIDTH])))
add("dynamic_rnn_empty", lambda s: simple_rnn(s.floats([2], WITH_EMPTY)))
add("dynamic_rnn_stacked", lambda s: simple_rnn(simple_rnn(s.floats([2], LENGTHS))))
add("dynamic_rnn_last", lambda s: layers.sequence_last_step(simple_rnn(s.floats([2], LENGTHS))))


@scenario()
def dynamic_rnn_two_memories(s: Inputs) -> Results:
    x, gate, static = s.floats([2], LENGTHS), s.floats([1], LENGTHS), s.floats([2])
    rnn = layers.DynamicRNN()
    with rnn.block():
        step = layers.elementwise_mul(rnn.step_input(x), rnn.step_input(gate), axis=0)
        step = layers.concat([step, rnn.static_input(static)], 1)
        h, c = rnn.memory(shape=[WIDTH]), rnn.memory(shape=[WIDTH])
        new_h, new_c = layers.lstm_unit(step, h, c)
        rnn.update_memory(h, new_h)
        rnn.update_memory(c, new_c)
        rnn.output(new_h, new_c)
    return rnn()


@scenario()
def dynamic_rnn_embedding(s: Inputs) -> Results:
    """The loop's own lookup shares a table with one outside."""
    ids = s.ids(20, LENGTHS)
    embed = partial(layers.embedding, size=[20, WIDTH], param_attr="table")
    initial = embed(s.ids(20))
    rnn = layers.DynamicRNN()
    with rnn.block():
        step = embed(rnn.step_input(ids))
        h = rnn.memory(initial, need_reorder=True)
        new = layers.fc([step, h], WIDTH, act="tanh")
        rnn.update_memory(h, new)
        rnn.output(new)
    return layers.mean(layers.square(rnn()))


# Fluid's inference model returns more rows than its own LoD has.
@scenario(inference=False)
def dynamic_rnn_with_branches(s: Inputs) -> Results:
    x, choices = s.floats([WIDTH], LENGTHS), s.ids(2, LENGTHS)
    rnn = layers.DynamicRNN()
    with rnn.block():
        step, choice = rnn.step_input(x), layers.cast(rnn.step_input(choices), "bool")
        h = rnn.memory(shape=[WIDTH], value=0.5)
        mixed = step + h
        branches = layers.IfElse(choice)
        with branches.true_block():
            branches.output(layers.fc(branches.input(mixed), WIDTH, act="tanh"))
        with branches.false_block():
            branches.output(layers.scale(branches.input(mixed), 0.5))
        new = branches()[0]
        rnn.update_memory(h, new)
        rnn.output(new)
    return rnn()


@scenario()
def dynamic_rnn_outer_tensor(s: Inputs) -> Results:
    """The loop reads a computed tensor that is also used after it, and outputs its old state."""
    x, scale = s.floats([WIDTH], LENGTHS), layers.tanh(parameter(WIDTH))
    rnn = layers.DynamicRNN()
    with rnn.block():
        step, h = rnn.step_input(x), rnn.memory(shape=[WIDTH], value=0.5)
        rnn.update_memory(h, layers.tanh(h * scale + step))
        rnn.output(h * step)
    return rnn() * scale


def two_levels(s: Inputs, inner: str) -> Results:
    """A loop over the sentences of documents, around one over their words."""
    x = s.floats([2], NESTED)
    rnn = layers.DynamicRNN()
    with rnn.block():
        sentence = rnn.step_input(x)
        h = rnn.memory(shape=[WIDTH], value=0.1)
        if inner == "pool":
            words = layers.fc(sentence, WIDTH, act="tanh")
        else:
            fresh = layers.fill_constant_batch_size_like(h, [-1, WIDTH], "float32", 0.5)
            words = simple_rnn(sentence, h if inner == "carried" else fresh)
        new = layers.fc([layers.sequence_last_step(words), h], WIDTH, act="tanh")
        rnn.update_memory(h, new)
        rnn.output(new, words)
    return rnn()


for inner in ("pool", "loop", "carried"):
    add(f"two_levels_{inner}", partial(two_levels, inner=inner))


def time_major(s: Inputs, width: int) -> Variable:
    """Five steps of four sequences."""
    return s.floats([4, width], 5)


def simple_static_rnn(x: Variable, initial: Variable, reverse: bool = False) -> Variable:
    rnn = layers.StaticRNN()
    with rnn.step():
        h = rnn.memory(initial)
        new = layers.fc([rnn.step_input(x), h], WIDTH, act="tanh")
        rnn.update_memory(h, new)
        rnn.step_output(new)
    x.block.ops[-1]._set_attr("reverse", reverse)
    return rnn()


add("static_rnn", lambda s: simple_static_rnn(time_major(s, 2), s.floats([WIDTH])))
add("static_rnn_constant_state", lambda s: simple_static_rnn(time_major(s, 2), s.targets([WIDTH])))
add("static_rnn_reverse", lambda s: simple_static_rnn(time_major(s, 2), s.floats([WIDTH]), True))


@scenario()
def static_rnn_two_memories(s: Inputs) -> Results:
    x, gate, static = time_major(s, 2), time_major(s, 1), s.floats([2])
    rnn = layers.StaticRNN()
    with rnn.step():
        step = rnn.step_input(x)
        h, c = (rnn.memory(shape=[-1, WIDTH], batch_ref=step, init_value=0.2) for _ in range(2))
        mixed = layers.elementwise_mul(step + static, rnn.step_input(gate), axis=0)
        new_h, new_c = layers.lstm_unit(mixed, h, c)
        rnn.update_memory(h, new_h)
        rnn.update_memory(c, new_c)
        rnn.output(new_h, layers.scale(h, 2.0), new_c)
    hidden, previous, _ = rnn()
    return hidden, previous


@scenario()
def static_rnn_no_memory(s: Inputs) -> Results:
    x = time_major(s, 2)
    rnn = layers.StaticRNN()
    with rnn.step():
        rnn.step_output(layers.fc(rnn.step_input(x), WIDTH, act="tanh", param_attr="shared"))
    return rnn(), layers.fc(s.floats([2]), WIDTH, param_attr="shared")


@scenario()
def static_rnn_cells(s: Inputs) -> Results:
    """layers.rnn masks the steps past each length."""
    x, lengths = s.floats([5, 2]), s.given([3, 5, 1, 2])
    forward, _ = layers.rnn(layers.GRUCell(WIDTH), x, sequence_length=lengths)
    cell = layers.LSTMCell(WIDTH)
    backward, last = layers.rnn(cell, forward, sequence_length=lengths, is_reverse=True)
    return [backward, *last]
