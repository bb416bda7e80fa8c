"""Loops whose step is an ordinary Python function, which is called once, to write the program."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from lodflow import ops
from lodflow._core import Error, RnnStep
from lodflow._current import as_list, current
from lodflow._program import Var

State = TypeVar("State")
Output = TypeVar("Output")


def scan(
    step: Callable[..., tuple[State, Output]],
    initial: Var | int | Sequence[Var | int] | None,
    inputs: Var | Sequence[Var],
    *,
    static: Var | Sequence[Var] | None = None,
    reverse: bool = False,
) -> tuple[State, Output]:
    """Runs `state, output = step(state, input)` along each sequence of `inputs`.

    Returns each sequence's final state, and the outputs as sequences. The state, the input and the
    output may each be a tuple. An initial state has a row for each sequence, or is a width, which
    stands for zeros. `static` has an item for each sequence, and is the step's third argument.
    With `reverse`, sequences run from their end; outputs still line up with their inputs.
    """
    program = current()
    sequences: list[Var] = as_list(inputs)
    firsts: list[Var | int] = as_list(initial)
    for sequence in sequences:
        program._name_of(sequence)
        if reverse and sequence.lod_level > 1:
            raise Error(f"a reversed scan takes one level of sequences, but {sequence} has more")
    if reverse:
        sequences = [ops.sequence_reverse(sequence) for sequence in sequences]
    starts = [program._name_of(x) if isinstance(x, Var) else operator.index(x) for x in firsts]
    constants = [program._name_of(constant) for constant in as_list(static)]
    dtype = next((x.dtype for x in sequences if "float" in x.dtype), "float32")
    returned: list[Any] = []
    collected: list[str] = []

    def body(rnn: RnnStep) -> None:
        with program._nested(per_sequence=True):
            memories = [
                rnn.zero_memory(start, dtype) if isinstance(start, int) else rnn.memory(start)
                for start in starts
            ]
            arguments = [
                _like(initial, map(program._variable, memories)),
                _like(inputs, (program._variable(rnn.input(i)) for i in range(len(sequences)))),
            ]
            if static is not None:
                shrunk = map(rnn.static_input, constants)
                arguments.append(_like(static, map(program._variable, shrunk)))
            returned.extend(_state_and(step(*arguments), "output", len(memories)))
            states, outputs = map(as_list, returned)
            for memory, state in zip(memories, states, strict=True):
                rnn.update(memory, program._name_of(state))
                if state.lod_level:
                    raise Error(f"a state has one row for each sequence, but {state} has a LoD")
            if reverse and any(output.lod_level for output in outputs):
                raise Error("the step of a reversed scan must give rows, not sequences")
            collected.extend(dict.fromkeys(map(program._name_of, outputs + states)))
            for name in collected:
                rnn.output(name)

    names = program._builder.dynamic_rnn([sequence.name for sequence in sequences], body)
    whole = dict(zip(collected, map(program._variable, names), strict=True))
    states, outputs = ([whole[var.name] for var in as_list(part)] for part in returned)
    like = sequences[0] if sequences[0].lod_level == 1 else None
    finals = [
        final_state(state, first if isinstance(first, Var) else None, like=like)
        for state, first in zip(states, firsts, strict=True)
    ]
    if reverse:
        outputs = [ops.sequence_reverse(output) for output in outputs]
    return _like(returned[0], finals), _like(returned[1], outputs)


def final_state(
    states: Var, initial: Var | None, reverse: bool = False, like: Var | None = None
) -> Var:
    """The row that each sequence reaches last; for an empty one its initial row, or zeros.

    If `like` gives the lengths, a compiled loop need not store the states of all steps.
    """
    last = ops.sequence_pool(states, pooltype="FIRST" if reverse else "LAST")
    if initial is None:
        return last
    lengths = ops.sequence_lengths(states if like is None else like)
    column = ops.reshape(lengths, shape=[0] + [1] * (last.ndim - 1))
    ran = ops.greater_than(column, ops.fill_any_like(last, value=0, dtype="int64"))
    return ops.where(last, initial, ran)


def beam_search(
    step: Callable[[Any, Var], tuple[Any, Var]],
    initial: Var | Sequence[Var],
    *,
    start: int,
    end: int,
    beam_size: int,
    max_length: int,
) -> tuple[Var, Var]:
    """Finds the likeliest sequences of tokens for each source, which is a row of `initial`.

    `state, log_probabilities = step(state, tokens)` has a row for each hypothesis. `tokens` holds
    their last tokens, at first `start`, as one sequence for each source; so it can attend to that
    source's own sequence. The state is a variable or a tuple.

    Returns each source's hypotheses, best first, and their log-probabilities. A hypothesis closes
    with the token `end`, unless it reaches `max_length` first.
    """
    if start == end or max_length < 1:
        raise Error("a beam search needs a `start` other than `end`, and a positive `max_length`")
    states = [ops.assign(state) for state in as_list(initial)]
    if not states or any(state.lod_level for state in states):
        raise Error("a beam search needs an initial state with one plain row for each source")

    def for_each_source(shape: list[int], dtype: str, value: int) -> Var:
        return ops.fill_constant_batch_size_like(states[0], shape=shape, dtype=dtype, value=value)

    def counter(value: int) -> Var:
        return ops.fill_constant(shape=[1], dtype="int64", value=value, force_cpu=True)

    ones = for_each_source([-1], "int64", 1)
    tokens = ops.sequence_unpad(for_each_source([-1, 1], "int64", start), ones)
    totals = for_each_source([-1, 1], states[0].dtype, 0)
    position, limit = counter(0), counter(max_length)
    running = ops.less_than(position, limit, force_cpu=True)
    all_tokens = ops.write_to_array(position, tokens)
    all_totals = ops.write_to_array(position, totals)

    def body() -> None:
        state, scores = _state_and(step(_like(initial, states), tokens), "scores", len(states))
        chosen, chosen_totals, parents = ops.beam_search(
            tokens,
            totals,
            ops.lod_reset(ops.elementwise_add(scores, totals), tokens),
            level=0,
            beam_size=beam_size,
            end_id=end,
            outputs=("selected_ids", "selected_scores", "parent_idx"),
        )
        ops.write_to_array(position, chosen, into=all_tokens)
        ops.write_to_array(position, chosen_totals, into=all_totals)
        # A step may hand one state on as another, so all are read before any is written.
        kept = [ops.gather(new, parents) for new in as_list(state)]
        for old, new in zip(states, kept, strict=True):
            ops.assign(new, into=old)
        ops.slice_levels(chosen, begin=0, end=1, into=tokens)
        ops.lod_reset(chosen_totals, tokens, into=totals)
        ops.increment(position, into=position)
        more = ops.less_than(position, limit, force_cpu=True)
        ops.logical_and(more, ops.logical_not(ops.is_empty(chosen)), into=running)

    ops.while_(running, sub_block=body)
    hypotheses, scores = ops.beam_search_decode(
        all_tokens,
        all_totals,
        beam_size=beam_size,
        end_id=end,
        outputs=("SentenceIds", "SentenceScores"),
    )
    return hypotheses, ops.sequence_pool(scores, pooltype="LAST")


def _like(form: object, values: Iterable[Var]) -> Any:
    """The inverse of `as_list(form)`."""
    if isinstance(form, tuple | list):
        return tuple(values)
    return None if form is None else next(iter(values))


def _state_and(result: object, second: str, states: int) -> tuple[Any, Any]:
    if not isinstance(result, tuple) or len(result) != 2:
        raise TypeError(f"a step must return the pair (state, {second}), not {result!r}")
    if len(as_list(result[0])) != states:
        raise Error(f"the step takes {states} state(s), but returns {result[0]!r}")
    return result[0], result[1]
