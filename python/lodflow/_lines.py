"""The line of the user's code that each operator of a program stands for."""

import linecache
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any, NamedTuple

_PACKAGE = os.path.dirname(__file__) + os.sep


class Line(NamedTuple):
    """A line of source code."""

    file: str
    number: int

    @property
    def text(self) -> str:
        """Empty if Python cannot find the source."""
        return linecache.getline(self.file, self.number).strip()

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


def caller() -> Line | None:
    """The innermost line that is being run outside this package."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return None if frame is None else Line(frame.f_code.co_filename, frame.f_lineno)


_stated: ContextVar[Line | None] = ContextVar("line", default=None)


@contextmanager
def standing_for(line: Line | None) -> Iterator[None]:
    """For a front end that adds operators after the code that they stand for has run."""
    token = _stated.set(line)
    try:
        yield
    finally:
        _stated.reset(token)


class Lines:
    """The lines of a program's operators, by block and index.

    They are kept beside the program, and a pickle leaves them out, so that no file tells of the
    folders of the machine that wrote it.
    """

    def __init__(self) -> None:
        self._blocks: dict[int, list[Line | None]] = {}

    def note(self, block: int, index: int) -> None:
        """The builder calls this when it has inserted an operator."""
        lines = self._blocks.setdefault(block, [])
        lines += [None] * (index - len(lines))  # An unpickled program has operators with no line.
        lines.insert(index, _stated.get() or caller())

    def of(self, block: int, index: int) -> Line | None:
        lines = self._blocks.get(block, [])
        return lines[index] if 0 <= index < len(lines) else None

    def copy(self) -> "Lines":
        other = Lines()
        other._blocks = {block: lines.copy() for block, lines in self._blocks.items()}
        return other

    def __deepcopy__(self, memo: object) -> "Lines":
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return Lines, ()
