"""The program that is being built. Operators and variables both need it, and it needs neither."""

from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from lodflow._core import Error

if TYPE_CHECKING:
    from lodflow._program import Program

building: ContextVar["Program"] = ContextVar("program")


def current() -> "Program":
    program = building.get(None)
    if program is None:
        raise Error("no program is being built; do this inside `with lodflow.Program():`")
    return program


def as_list(values: Any) -> list[Any]:
    """One thing, a tuple or list of them, or None, as a list."""
    if values is None:
        return []
    return list(values) if isinstance(values, tuple | list) else [values]
