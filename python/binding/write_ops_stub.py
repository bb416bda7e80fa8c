"""Writes the type stub of lodflow.ops, from the schemas of the built-in operators."""

import sys
from inspect import Parameter
from pathlib import Path

from lodflow import _core, _operators, ops

# Operators such as `range` and `slice` hide built-in names, but none hides those used here.
HEADER = f"""{ops.__doc__!r}

from collections.abc import Callable, Sequence
from typing import Any, overload

from numpy.typing import DTypeLike

from lodflow._program import Var

def __getattr__(name: str) -> Callable[..., Any]: ...
"""


def slot_type(slot: _core.SlotSpec) -> str:
    return ("Sequence[Var]" if slot.is_list else "Var") + (" | None" if slot.is_optional else "")


def attribute_type(name: str, default: object) -> str:
    if name == "sub_block":
        return "Callable[[], object]"
    if name.endswith("dtype"):
        return "DTypeLike | int"
    if default is Parameter.empty:
        return "Any"
    return "Sequence[Any]" if isinstance(default, tuple) else type(default).__name__


def overloads(name: str, schema: _operators.Schema) -> str:
    types = {schema.keywords[slot]: slot_type(slot) for slot in schema.inputs}
    types |= {"count": "int | None", "into": "Var | Sequence[Var] | None"}
    positional, keywords = [], []
    for parameter in schema.signature.parameters.values():
        annotation = types.get(parameter.name) or attribute_type(parameter.name, parameter.default)
        text = f"{parameter.name}: {annotation}"
        text += "" if parameter.default is Parameter.empty else " = ..."
        if parameter.kind is Parameter.POSITIONAL_OR_KEYWORD:
            positional.append(text)
        elif parameter.name != "outputs":
            keywords.append(text)
    main = "None" if schema.main is None else "list[Var]" if schema.main.is_list else "Var"
    shared = ", ".join([*positional, "*", *keywords])
    return (
        f"\n@overload\ndef {name}({shared}, outputs: str | None = ...) -> {main}:\n"
        f"    {schema.doc()!r}\n"
        f"@overload\ndef {name}({shared}, outputs: tuple[str, ...]) -> tuple[Any, ...]: ...\n"
    )


def main(path: Path) -> None:
    types = {_operators.identifier(type): type for type in _core.operator_types()}
    stubs = [f"from lodflow._functions import {name} as {name}\n" for name in _operators.COMPOSED]
    for name in _operators.listed():
        if name in types:
            stubs.append(overloads(name, _operators.Schema(types[name])))
    path.write_text(HEADER + "".join(stubs), encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
