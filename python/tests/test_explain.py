"""What `explain` tells of a program's loops, and at which lines."""

import copy
import inspect
import pickle

import pytest

import lodflow as lf
from lodflow import layers, ops
from lodflow._lines import Line, standing_for


def fast(h, x):
    h = ops.tanh(layers.Linear(4)(h) + x)
    return h, h


def slow(h, x):
    mixed = h + x
    h = mixed - ops.reduce_mean(mixed, dim=[0], keep_dim=True)  # The obstacle.
    return h, h


def stateless(state, x):
    return state, x * 2


def three_loops():
    with lf.Program() as program:
        x = lf.input("x", [-1, 4], lod_level=1)
        _, a = lf.scan(fast, 4, x)  # The first.
        lf.output("a", a)
        _, b = lf.scan(slow, 4, a)  # The second.
        # An input goes before all the other operators, and so moves them.
        _, c = lf.scan(stateless, None, lf.input("z", lod_level=1))  # The third.
        lf.output("b", b)
        lf.output("c", c)
    return program


def line_with(comment, function):
    source, first = inspect.getsourcelines(function)
    (offset,) = (i for i, text in enumerate(source) if comment in text)
    return Line(__file__, first + offset)


@pytest.mark.parametrize("holder", [lambda program: program, lf.Model])
@pytest.mark.parametrize("copied", [lambda x: x, copy.copy, copy.deepcopy])
def test_reports_name_the_users_lines(holder, copied):
    first, second, third = copied(holder(three_loops())).explain()
    assert (first.path, second.path, third.path) == ("cell", "step by step", "whole batch")
    assert first.line == line_with("The first", three_loops)
    assert second.line == line_with("The second", three_loops)
    assert third.line == line_with("The third", three_loops)
    assert (first.obstacle, first.operator, first.obstacle_line) == ("", None, None)
    assert second.obstacle == "it is not known to work on each row alone"
    assert second.operator == "reduce_mean"
    assert second.obstacle_line == line_with("The obstacle", slow)


def test_the_text_quotes_the_lines():
    explanation = lf.Model(three_loops()).explain()
    loop, obstacle = line_with("The second", three_loops), line_with("The obstacle", slow)
    assert str(explanation[1]).splitlines() == [
        f"{__file__}:{loop.number}: runs step by step",
        "    _, b = lf.scan(slow, 4, a)  # The second.",
        "  operators moved before the loop: 0; after it: 0",
        f"  obstacle: {__file__}:{obstacle.number} (reduce_mean): "
        "it is not known to work on each row alone",
        "    h = mixed - ops.reduce_mean(mixed, dim=[0], keep_dim=True)  # The obstacle.",
    ]
    assert str(explanation) == repr(explanation) == "\n".join(map(str, explanation))
    assert str(lf.Program().explain()) == "the program has no loop"


def test_fetches_and_options_count():
    model = lf.Model(three_loops())
    assert [report.obstacle for report in model.explain("a")] == ["", *["no result needs it"] * 2]
    with pytest.raises(lf.Error, match="no variable 'nothing'"):
        model.explain("nothing")
    plain = lf.Model(three_loops(), optimize=False).explain()
    assert {(report.path, report.obstacle) for report in plain} == {
        ("plain", "the option `optimize` is off")
    }


def test_no_file_holds_a_path_and_a_loaded_model_names_operators(tmp_path):
    program = three_loops()
    model = lf.Model(program)
    model.save(tmp_path / "saved")
    model.export(tmp_path / "exported")
    stored = [file.read_bytes() for file in tmp_path.glob("*/*")]
    stored += [pickle.dumps(model), pickle.dumps(program), str(program).encode()]
    assert not any(b"test_explain" in data for data in stored)
    for opened in (lf.load(tmp_path / "exported"), pickle.loads(pickle.dumps(model))):
        report = opened.explain()[1]
        assert (report.path, report.line, report.operator) == ("step by step", None, "reduce_mean")
        assert str(report).startswith("block 0, operator ")
        assert "obstacle: block 2, operator " in str(report)


def test_an_unpickled_program_has_the_lines_of_what_is_added_to_it():
    with pickle.loads(pickle.dumps(three_loops())) as program:
        lf.scan(slow, 4, lf.input("more", [-1, 4], lod_level=1))
    *old, new = program.explain()
    assert [report.line for report in old] == [None] * 3
    assert new.line.text.startswith("lf.scan(slow, 4, lf.input(")
    assert new.obstacle_line == line_with("The obstacle", slow)


def test_a_front_end_states_the_line():
    def step(h, x):
        with standing_for(Line("cell.py", 7)):
            return slow(h, x)

    with lf.Program() as program, standing_for(Line("model.py", 30)):
        lf.scan(step, 4, lf.input("x", [-1, 4], lod_level=1))
    (report,) = program.explain()
    assert (report.line, report.obstacle_line) == (("model.py", 30), ("cell.py", 7))
