"""The loop compiler's reports, told at the lines of the user's own code."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from lodflow import _core
from lodflow._lines import Line, Lines

LoopPath = Literal["plain", "step by step", "whole batch", "cell", "parallel scan", "Python loop"]

# In the order of LoopReport::Path.
_PATHS: tuple[LoopPath, ...] = ("plain", "step by step", "whole batch", "cell", "parallel scan")

# Every message of the library names an operator in this way; see OpDesc::Where.
_POSITION = re.compile(r"block (\d+), operator (\d+)")
_OPERATOR = re.compile(_POSITION.pattern + r" \((\S+)\):? ")


@dataclass(frozen=True)
class LoopReport:
    """The path that one loop takes. `str` gives it as text.

    Attributes:
        path: "whole batch", "parallel scan", "cell", "step by step" or "plain". A scan in PyTorch
            may also be a "Python loop".
        line: The `file`, `number` and `text` of the line that built the loop, if that is known.
        obstacle: What keeps the loop from a faster path, or "".
        operator: The type of the operator that is the obstacle, if one is.
        obstacle_line: The line that added that operator.
    """

    path: LoopPath
    line: Line | None
    obstacle: str
    operator: str | None
    obstacle_line: Line | None
    _text: str = field(repr=False)

    def __str__(self) -> str:
        return self._text


class Explanation(tuple[LoopReport, ...]):
    """A report for each loop of a program. It prints as text."""

    __slots__ = ()

    def __repr__(self) -> str:
        return "\n".join(map(str, self)) or "the program has no loop"


def explain(
    program: _core.ProgramDesc, lines: Lines, fetches: Sequence[str] = (), optimize: bool = True
) -> Explanation:
    return Explanation(_report(r, lines) for r in program.explain_loops(fetches, optimize))


def _report(report: _core.LoopReport, lines: Lines) -> LoopReport:
    culprit = _OPERATOR.match(report.obstacle)
    return LoopReport(
        path=_PATHS[report.path],
        line=lines.of(report.block, report.index),
        obstacle=report.obstacle[culprit.end() if culprit else 0 :],
        operator=culprit[3] if culprit else None,
        obstacle_line=_line_at(culprit, lines) if culprit else None,
        _text="\n".join(with_lines(sentence, lines) for sentence in str(report).splitlines()),
    )


def _line_at(position: re.Match[str], lines: Lines) -> Line | None:
    return lines.of(int(position[1]), int(position[2]))


def with_lines(sentence: str, lines: Lines) -> str:
    """Puts a file and line in place of each position, and quotes those lines below."""
    named = [_line_at(position, lines) for position in _POSITION.finditer(sentence)]
    quoted = [f"\n    {line.text}" for line in dict.fromkeys(named) if line and line.text]
    return _POSITION.sub(lambda at: str(_line_at(at, lines) or at[0]), sentence) + "".join(quoted)
