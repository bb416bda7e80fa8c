"""Makes the functions of `lodflow.ops` from the operators' schemas."""

import keyword
import os
import re
from collections.abc import Callable, Sequence
from functools import cache
from inspect import Parameter, Signature
from typing import TYPE_CHECKING, Any

import numpy as np

from lodflow import _core
from lodflow._arrays import dtype_name
from lodflow._core import Attribute, AttrSpec, Error, SlotSpec
from lodflow._current import as_list, current

if TYPE_CHECKING:
    from lodflow._program import Program

# The functions of `ops` that _functions.py makes of several operators.
COMPOSED = ("maximum", "minimum", "rms_norm")


def load_plugin(path: str | os.PathLike[str]) -> None:
    """Loads a shared library of operators, which models can then use and `ops` then has."""
    _core.load_plugin(os.path.expanduser(path))
    function.cache_clear()


def identifier(name: str) -> str:
    name = re.sub(r"\W|^(?=\d)", "_", name)
    return name + "_" if keyword.iskeyword(name) else name


def listed() -> list[str]:
    """The functions' names, without those of the operators that only backward and passes emit."""
    types = _core.operator_types()
    derived = {f"{type}_{suffix}" for type in types for suffix in ("grad", "pair")}
    return sorted({identifier(type) for type in types if type not in derived}.union(COMPOSED))


@cache
def function(name: str) -> Callable[..., Any]:
    types = {key: type for type in _core.operator_types() for key in (identifier(type), type)}
    if name not in types and name in COMPOSED:  # A plug-in's operator of that name comes first.
        from lodflow import _functions

        composed: Callable[..., Any] = getattr(_functions, name)
        return composed
    if name not in types:
        import difflib

        similar = difflib.get_close_matches(name, listed(), 1)
        hint = f"; is it '{similar[0]}'?" if similar else ""
        raise AttributeError(f"there is no operator '{name}'{hint}")
    schema = Schema(types[name])

    def add(*arguments: Any, **keywords: Any) -> Any:
        try:
            given = schema.signature.bind(*arguments, **keywords).arguments
        except TypeError as error:
            known = list(schema.signature.parameters)
            hint = "".join(_core.suggestion(key, known) for key in keywords if key not in known)
            raise TypeError(f"{name}{schema.signature}: {error}{hint}") from None
        return schema.add(current(), given)

    add.__name__ = add.__qualname__ = name
    add.__module__ = "lodflow.ops"
    add.__doc__ = schema.doc()
    add.__signature__ = schema.signature  # type: ignore[attr-defined]
    return add


class Schema:
    def __init__(self, type: str) -> None:
        self.type = type
        slots = [slot for slot in _core.operator_slots(type) if not slot.is_summary]
        inputs = [slot for slot in slots if not slot.is_output]
        self.inputs = sorted(inputs, key=lambda slot: slot.is_optional)
        self.outputs = [slot for slot in slots if slot.is_output]
        self.main = min(self.outputs, key=lambda slot: slot.is_optional, default=None)
        self.attributes = _core.operator_attrs(type)

        # A slot, an attribute and our own keywords may have one name; the later gets a `_`.
        self.keywords: dict[SlotSpec | AttrSpec | str, str] = {}
        parameters = []
        takes_list = any(slot.is_list and not slot.is_optional for slot in inputs)

        def declare(key: SlotSpec | AttrSpec | str, default: object) -> None:
            name = identifier(key if isinstance(key, str) else key.name)
            while name in self.keywords.values():
                name += "_"
            self.keywords[key] = name
            # In `concat(x, y)`, y must not be taken for the optional axis.
            positional = isinstance(key, SlotSpec) and not (takes_list and key.is_optional)
            kind = Parameter.POSITIONAL_OR_KEYWORD if positional else Parameter.KEYWORD_ONLY
            parameters.append(Parameter(name, kind, default=default))

        for slot in self.inputs:
            declare(slot, None if slot.is_optional else Parameter.empty)
        for spec in self.attributes:
            declare(spec, Parameter.empty if spec.fallback is None else _value(spec.fallback))
        if any(slot.is_list for slot in self.outputs):
            declare("count", None)
        declare("outputs", None)
        declare("into", None)
        self.signature = Signature(parameters)

    def doc(self) -> str:
        sections: dict[str, Sequence[SlotSpec | AttrSpec]] = {
            "Inputs": self.inputs,
            "Attributes": self.attributes,
            "Outputs": self.outputs,
        }
        text = _core.operator_doc(self.type)
        for title, specs in sections.items():
            lines = "".join(f"\n    {spec.name}: {spec.doc}" for spec in specs)
            text += f"\n\n{title}:{lines}" if specs else ""
        if self.main is not None and len(self.outputs) > 1:
            text += f"\n\nReturns {self.main.name}, unless `outputs` names others."
        return text

    def add(self, program: "Program", given: dict[str, Any]) -> Any:
        values = {key: given.get(name) for key, name in self.keywords.items()}
        inputs = {
            slot.name: [program._name_of(var) for var in as_list(values[slot]) or [None]]
            for slot in self.inputs
            if values[slot] is not None or not slot.is_optional
        }
        attributes = {
            spec.name: self._attribute(program, spec, values[spec])
            for spec in self.attributes
            if values[spec] is not None
        }

        slots = {slot.name: slot for slot in self.outputs}
        wanted = as_list(values["outputs"]) or ([self.main.name] if self.main else [])
        if unknown := [name for name in wanted if name not in slots]:
            raise Error(f"{self.type} has no output {unknown[0]}; it has {', '.join(slots)}")
        outputs = {}
        if values["into"] is not None:
            outputs[wanted[0]] = [program._name_of(var) for var in as_list(values["into"])]
        for slot in self.outputs:
            if slot.name not in outputs and (slot.name in wanted or not slot.is_optional):
                count = self._count(given, values["count"]) if slot.is_list else 1
                outputs[slot.name] = [program._builder.local(self.type) for _ in range(count)]
        state = {}
        if any(slots[name].is_state for name in outputs):
            state = program._builder.state_of(self.type, inputs, outputs, attributes)
            if values["into"] is not None:
                state.pop(wanted[0], None)
            outputs |= {slot: [parameter] for slot, parameter in state.items()}
        program._builder.write(self.type, inputs, outputs, attributes)

        results = [
            [(program._declared if slot in state else program._variable)(x) for x in outputs[slot]]
            for slot in wanted
        ]
        shaped = [r if slots[s].is_list else r[0] for s, r in zip(wanted, results, strict=True)]
        if values["into"] is not None:
            shaped[0] = values["into"]
        if isinstance(values["outputs"], tuple | list):
            return tuple(shaped)
        return shaped[0] if shaped else None

    def _count(self, given: dict[str, Any], count: int | None) -> int:
        if count is None and self.type == "split":
            count = given.get("num") or len(given.get("sections") or ())
        if not count:
            raise Error(f"{self.type} has a list of outputs; say how many, with `count`")
        return count

    def _attribute(self, program: "Program", spec: AttrSpec, value: Any) -> Attribute:
        if spec.name == "sub_block":

            def body() -> None:
                with program._nested(per_sequence=False):
                    value()

            return program._builder.block(body)
        if spec.name.endswith("dtype") and not isinstance(value, int):
            return Attribute.of_dtype(dtype_name(value))
        if isinstance(value, np.ndarray | np.generic):
            value = value.tolist()
        if isinstance(value, int) and spec.fallback is not None and spec.fallback.reals:
            value = float(value)
        try:
            return Attribute(value)
        except TypeError:
            raise TypeError(
                f"attribute {spec.name} of {self.type} takes numbers or text, not {value!r}"
            ) from None


def _value(attribute: Attribute) -> object:
    values: Sequence[object] = attribute.integers or attribute.reals or attribute.strings
    if attribute.is_list:
        return tuple(values)
    return bool(values[0]) if attribute.is_bool else values[0]
