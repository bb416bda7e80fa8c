"""What stops a trace, and the line of the user's code at which it stopped."""

import sys
from types import FrameType

from lodflow._lines import Line

# Their code keeps caches and settings of its own, on which no result depends.
_LIBRARIES = {"einops", "lodflow", "numpy", "opt_einsum", "torch", "typing_extensions"}
_LIBRARIES |= sys.stdlib_module_names


def is_library(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES


def users_line() -> Line | None:
    """The innermost line that is being run outside the libraries."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_library(frame.f_globals.get("__name__")):
        frame = frame.f_back
    return None if frame is None else Line(frame.f_code.co_filename, frame.f_lineno)


class Untraceable(BaseException):
    """The step must run as a Python loop. A step's own `except Exception` must not catch this."""

    def __init__(self, reason: str, line: Line | None = None, is_error: bool = False) -> None:
        super().__init__(reason)
        self.is_error = is_error  # Whether the step raised, which it may not do in another call.
        self.reason = reason
        self.line = line or users_line()


def reads_values() -> Untraceable:
    return Untraceable("it reads the values of a tensor in Python, as `.item()` and `if` do")


def mixes_sequences() -> Untraceable:
    return Untraceable("it combines the rows of different sequences")
