"""Loops, branches and arrays."""

from __future__ import annotations

from functools import partial

from paddle.fluid import layers
from paddle.fluid.framework import Variable

from scenario import LENGTHS, NESTED, Inputs, Results, Rows, add, scenario


def count(value: int) -> Variable:
    counter = layers.fill_constant([1], "int64", value)
    counter.stop_gradient = True
    return counter


@scenario()
def while_with_arrays(s: Inputs) -> Results:
    x, step, steps = s.floats([3]), count(0), count(3)
    states = layers.array_write(x, step)
    more = layers.less_than(step, steps)
    loop = layers.While(more)
    with loop.block():
        new = layers.fc(layers.array_read(states, step) + x, 3, act="tanh")
        layers.array_write(new, layers.increment(step), states)
        layers.less_than(step, steps, cond=more)
    return layers.array_read(states, steps), layers.array_length(states)


# Fluid 1.x has the wrong gradient for a tensor that a loop overwrites.
@scenario(gradients="corrected")
def while_loop(s: Inputs) -> Results:
    x, steps = s.floats([3]), count(3)
    return layers.while_loop(
        lambda step, _: layers.less_than(step, steps),
        lambda step, h: [layers.increment(step), layers.fc(h + x, 3, act="tanh")],
        [count(0), layers.scale(x, 2.0)],
    )[1]


def array_to_tensor(s: Inputs, **options: object) -> Results:
    array = layers.array_write(s.floats([3]), count(0))
    layers.array_write(s.floats([3]), count(1), array)
    return layers.tensor_array_to_tensor(array, **options)


add("array_concat", partial(array_to_tensor, axis=1))
add("array_stack", partial(array_to_tensor, axis=1, use_stack=True))


def if_else(s: Inputs, rows: Rows, choices: list[int]) -> Results:
    x = s.floats([3], rows)
    branches = layers.IfElse(layers.cast(s.given([[choice] for choice in choices]), "bool"))
    with branches.true_block():
        branches.output(layers.fc(branches.input(x), 2, act="tanh"))
    with branches.false_block():
        branches.output(layers.fc(branches.input(x), 2))
    return branches()


add("if_else", partial(if_else, rows=4, choices=[1, 0, 0, 1]))
add("if_else_one_side", partial(if_else, rows=4, choices=[1, 1, 1, 1]))
add("if_else_sequences", partial(if_else, rows=LENGTHS, choices=[0, 1, 0, 1]))


def split_and_merge(s: Inputs, rows: Rows, choices: list[int]) -> Results:
    x, mask = s.floats([3], rows), layers.cast(s.given([[choice] for choice in choices]), "bool")
    true, false = layers.control_flow.split_lod_tensor(x, mask)
    return true, false, layers.control_flow.merge_lod_tensor(layers.tanh(true), false, x, mask)


add("split_and_merge", partial(split_and_merge, rows=LENGTHS, choices=[1, 0, 1, 1]))
add("split_and_merge_nested", partial(split_and_merge, rows=NESTED, choices=[1, 0, 1]))


def cond(s: Inputs, choice: int) -> Results:
    x, y = s.floats([3]), s.floats([3])
    return layers.cond(
        layers.cast(s.given([choice]), "bool"),
        lambda: layers.fc(x, 3, act="tanh") * y,
        lambda: layers.square(x),
    )


add("cond_true", partial(cond, choice=1))
add("cond_false", partial(cond, choice=0))


@scenario()
def cond_nested(s: Inputs) -> Results:
    x, yes, no = s.floats([3]), *(layers.cast(s.given([v]), "bool") for v in (1, 0))
    y = layers.fc(x, 3)
    inner = partial(layers.cond, no, lambda: layers.tanh(y), lambda: y * x)
    return layers.cond(yes, inner, lambda: layers.square(x)) + y


# The operators that Fluid saves add up the gradients of the two values that `h` has in a step.
@scenario(gradients="differences")
def while_overwrites(s: Inputs) -> Results:
    x, step, steps = s.floats([3]), count(0), count(3)
    h, total = layers.scale(x, 2.0), layers.scale(x, 0.5)
    more = layers.less_than(step, steps)
    loop = layers.While(more)
    with loop.block():
        layers.assign(layers.fc(h, 3, act="tanh"), h)
        layers.assign(total + h * x, total)
        layers.less_than(layers.increment(step), steps, cond=more)
    return total


@scenario()
def switch_case(s: Inputs) -> Results:
    x = s.floats([3])
    branches = [lambda: layers.tanh(x), lambda: layers.fc(x, 3), lambda: layers.square(x)]
    return layers.switch_case(s.given([1]), branches)


@scenario(gradients="corrected")
def cond_in_a_loop(s: Inputs) -> Results:
    x, steps = s.floats([3]), count(4)

    def body(step: Variable, h: Variable) -> Results:
        even = layers.equal(step % count(2), count(0))
        new = layers.cond(even, lambda: layers.fc(h, 3, act="tanh"), lambda: h * x)
        return [layers.increment(step), new]

    start = [count(0), layers.scale(x, 2.0)]
    return layers.while_loop(lambda step, _: layers.less_than(step, steps), body, start)[1]


@scenario(gradients="none", inference=False)
def switch(s: Inputs) -> Results:
    choice, result = s.ids(3, 1, []), layers.fill_constant([1], "float32", -1)
    with layers.Switch() as cases:
        for value in range(2):
            with cases.case(layers.equal(choice, count(value))):
                layers.assign(layers.fill_constant([1], "float32", 10 + value), result)
        with cases.default():
            layers.assign(layers.fill_constant([1], "float32", 7), result)
    return result
