"""What a step can read besides its arguments, and a function that checks that it is unchanged.

As the watcher reports the names that the running code uses, `Guards` follows them from the step:
through closures, globals, defaults, attributes and containers. Each thing found gets a variable and
a condition in a function such as this one, which takes some microseconds:

    def check(v0, v1, count):
        if not (v0.__code__ is k0): return 0
        v2 = v0.__closure__[0].cell_contents
        if not (type(v2) is k1()): return 2
        v3 = v2.__dict__['rate']
        if not (type(v3) is k2 and v3 == k3): return 4
        v4 = v2._parameters['weight']
        ...
        return [v4]

The function keeps no object of the user's alive. It finds the tensors anew for each call.
"""

import enum
import functools
import operator
import re
import sys
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import numpy.random  # NumPy would load it only when the step runs, too late for it to be found.
import torch
from torch import Tensor

from lodflow.torch._tracing.errors import Untraceable, is_library

# The tensors, or else the number of the line that failed.
Check = Callable[[Any, Any, int], list[Tensor] | int]

MAX_LINES = 20_000
MAX_ARRAY_BYTES = 1 << 20

# Modules of the standard library whose functions have no effect, and always give the same result.
PURE_MODULES = frozenset(
    "abc builtins cmath collections contextlib copy copyreg dataclasses enum functools importlib "
    "frozen_importlib frozen_importlib_external inspect itertools math numbers operator re "
    "statistics string types typing warnings weakref".split()
)
IMPURE_BUILTINS = frozenset({"breakpoint", "eval", "exec", "globals", "input", "open", "print"})

_NUMBERS = (int, float, complex, np.number)
_CONSTANTS: tuple[type, ...] = (type(...), np.bool_, str, bytes, range, frozenset, enum.Enum)
_CONSTANTS += (torch.dtype, torch.device, torch.Size, torch.finfo, torch.iinfo)
_CONTAINERS = (dict, list, tuple, deque, set)
_DESCRIPTORS = (types.GetSetDescriptorType, types.MemberDescriptorType)
_ABSENT: Any = object()


def is_pure(module: str) -> bool:
    """Whether the user's code may call into this module of a library."""
    top = module.partition(".")[0]
    if top in sys.stdlib_module_names:
        return top.lstrip("_") in PURE_MODULES
    return is_library(module) and ".random" not in module


def names_in(text: str) -> set[str]:
    """The attributes that a string such as "a.b" or "{0.a}" may stand for."""
    return set(re.findall(r"[^\W\d]\w*", text))


class _Line(NamedTuple):
    code: str
    label: str  # How the user would write what it is about.
    is_condition: bool = False
    # A quantity is a number, a size or a shape. It may change from call to call.
    is_quantity: bool = False


class _Watch(NamedTuple):
    label: str
    is_unchanged: Callable[[], bool]
    restore: Callable[[], object]


@dataclass(eq=False)
class _Found:
    variable: str
    value: Any
    label: str
    followed: set[str] = field(default_factory=set)
    attributes: dict[str, list["_Found"]] = field(default_factory=dict)


class Guards:
    def __init__(self, step: Any, others: tuple[Any, ...]) -> None:
        self.tensors: list[Tensor] = []
        self.integer_cells: dict[int, types.CellType] = {}  # By the line that checks the value.
        self._tensor_lines: list[int] = []
        self._lines: list[_Line] = []
        self._constants: dict[str, Any] = {}
        self._watches: list[_Watch] = []
        self._found: dict[int, _Found] = {}
        self._names: set[str] = set()
        self._texts: set[str] = set()  # The strings that have been found.
        self._variables: set[str] = set()  # Those of closures.
        self._globals: dict[int, set[str]] = {}  # For each namespace.
        self._namespaces: dict[int, _Found] = {}
        self._running: set[int] = set()  # The code objects that have been entered.
        self._roots = step, others

    def start(self) -> None:
        self._visit("step", self._roots[0], "step")
        self._visit("others", self._roots[1], "static")

    # What the watcher reports.

    def enter(self, code: types.CodeType) -> None:
        if id(code) not in self._running:
            self._running.add(id(code))
            self._follow_functions()

    def use_attributes(self, names: Iterable[str]) -> None:
        """The user's code is about to use these names, of any object."""
        if new := set(names) - self._names:
            self._names |= new
            for found in list(self._found.values()):
                self._follow(found, new)

    def use_variables(self, names: Iterable[str]) -> None:
        if new := set(names) - self._variables:
            self._variables |= new
            self._follow_functions()

    def use_globals(self, namespace: dict[str, Any], names: Iterable[str]) -> None:
        self._globals.setdefault(id(namespace), set()).update(names)
        if id(namespace) not in self._namespaces:
            # Only a module's namespace lasts anyway. Others are reached through their functions.
            module = sys.modules.get(namespace.get("__name__", ""))
            if getattr(module, "__dict__", None) is not namespace:
                return
            self._namespaces[id(namespace)] = _Found(self._constant(namespace), namespace, "")
        self._follow_globals(self._namespaces[id(namespace)])

    def use_module(self, name: str) -> None:
        """The user's code is about to import it."""
        if module := sys.modules.get(name):
            self._visit(self._constant(module), module, name)

    def use_attributes_of(self, values: Iterable[Any], names: Collection[str]) -> list[_Found]:
        """Names that apply only to these objects, and to what they lead to. Returns all those."""
        reached = [self._found[id(value)] for value in values if id(value) in self._found]
        for found in reached:
            self._follow(found, names)
            parts = [part for name in names for part in found.attributes.get(name, [])]
            reached += [part for part in dict.fromkeys(parts) if part not in reached]
        return reached

    def reflect(self, values: list[Any], names: set[str], texts: set[str], all: bool) -> None:
        """The code may pass the texts, or `all` names, to a function such as `getattr`."""
        self.use_attributes(names_in(" ".join(texts | self._texts)))
        for found in self.use_attributes_of(values, names):
            if all and not _is_ours(found.value):
                self._follow(found, _slots_of(found.value))
            if not _has_attributes(found.value):
                continue
            if all:
                self._visit(f"vars({found.variable})", vars(found.value), found.label, True)
            for table in _tables_of(found.value):
                for text in sorted(texts - getattr(found.value, table).keys()):
                    self._require(f"{text!r} not in {found.variable}.{table}", found.label)

    # Side effects.

    def changed(self) -> str | None:
        """The first thing that has been changed since it was found."""
        return next((watch.label for watch in self._watches if not watch.is_unchanged()), None)

    def restore(self) -> None:
        for watch in reversed(self._watches):
            if not watch.is_unchanged():
                watch.restore()

    def close(self) -> None:
        """Lets go of the user's objects. `check` can still be called."""
        self._roots = None, ()
        for held in self.tensors, self.integer_cells, self._watches, self._found, self._namespaces:
            held.clear()

    # The result.

    def label(self, line: int) -> str | None:
        """What a line of the check is about, if that is a quantity."""
        return self._lines[line].label if self._lines[line].is_quantity else None

    def check(self, shapes: Mapping[int, str] | None, counts: Collection[int] = ()) -> Check:
        """`shapes` has the source text of the shape of each tensor whose shape matters, and the
        lines `counts` are about the number of sequences. With no shapes, no quantity is checked."""
        lines = dict(enumerate(self._lines))
        for k, line in enumerate(self._tensor_lines):
            shape = (shapes or {}).get(k)
            code = f"{lines[line].code}.shape == {shape}" if shape else "True"
            lines[line] = lines[line]._replace(code=code)
        for line in counts:
            variable = lines[line].code.split()[0]
            lines[line - 1] = lines[line - 1]._replace(code=f"type({variable}) is int")
            lines[line] = lines[line]._replace(code=f"{variable} == count")
        body = [
            f"if not ({line.code}): return {k}" if line.is_condition else line.code
            for k, line in lines.items()
            if shapes is not None or not line.is_quantity
        ]
        body.append(f"return [{', '.join(self._lines[k].code for k in self._tensor_lines)}]")
        source = "def check(step, others, count):\n try:\n  " + "\n  ".join(body)
        source += "\n except (AttributeError, LookupError, TypeError, ValueError):\n  return 0"
        namespace = dict(self._constants)
        exec(compile(source, "<guards of a step>", "exec"), namespace)
        result: Check = namespace.pop("check")
        return result

    # The walk.

    def _constant(self, value: Any) -> str:
        name = f"k{len(self._constants)}"
        self._constants[name] = value
        return name

    def _same(self, value: Any) -> str:
        """The source text of this very object, which is not kept alive if that can be helped."""
        try:
            return self._constant(weakref.ref(value)) + "()"
        except TypeError:
            return self._constant(value)

    def _require(self, condition: str, label: str, is_quantity: bool = False) -> None:
        self._lines.append(_Line(condition, label, True, is_quantity))

    def _visit(self, source: str, value: Any, label: str, perhaps: bool = False) -> _Found | None:
        """With `perhaps`, nothing says that the step uses the value."""
        if len(self._lines) > MAX_LINES:
            raise Untraceable(f"it can reach too many Python values, through `{label}`")
        if known := self._found.get(id(value)):
            self._require(f"{source} is {known.variable}", label)
            return known
        if value is None or isinstance(value, bool):
            self._require(f"{source} is {value}", label)
            return None
        variable = f"v{len(self._lines)}"
        self._lines.append(_Line(f"{variable} = {source}", label))
        self._require(f"type({variable}) is {self._same(type(value))}", label)
        if isinstance(value, _CONSTANTS + _NUMBERS):
            is_quantity = isinstance(value, (*_NUMBERS, torch.Size))
            equal = f"== {self._constant(value)}" if value == value else f"!= {variable}"
            self._require(f"{variable} {equal}", label, is_quantity)
            self._texts.update([value] if isinstance(value, str) else [])
            return None
        found = _Found(variable, value, label)
        if not (is_known := self._open(found, perhaps)) and not perhaps:
            raise Untraceable(f"it uses `{label}`, whose effects cannot be traced")
        if is_known:
            self._follow(found, self._names.copy())
        return found

    def _open(self, found: _Found, perhaps: bool) -> bool:
        """Visits the parts that are used without being named. False if the value is opaque."""
        variable, value, label = found.variable, found.value, found.label
        owner = getattr(value, "__self__", None) if callable(value) else None
        is_builtin = isinstance(value, types.BuiltinFunctionType)
        parts: tuple[str, ...] = ()
        if isinstance(value, types.FunctionType):
            self._require(f"{variable}.__code__ is {self._constant(value.__code__)}", label)
        elif isinstance(value, types.MethodType):
            parts = "__self__", "__func__"
        elif is_builtin and not isinstance(owner, types.ModuleType | None) and not _is_ours(value):
            self._require(f"{variable}.__name__ == {value.__name__!r}", label)
            parts = ("__self__",)
        elif isinstance(value, functools.partial):
            parts = "func", "args", "keywords"
        elif isinstance(value, staticmethod | classmethod):
            parts = ("__func__",)
        elif isinstance(value, property):
            parts = "fget", "fset"
        elif isinstance(value, slice):
            parts = "start", "stop", "step"
        elif isinstance(value, type) and _is_ours(value) and not is_pure(value.__module__):
            return False
        elif isinstance(value, type | types.ModuleType) or _is_ours(value):
            self._require(f"{variable} is {self._same(value)}", label)
        elif not isinstance(value, (Tensor, np.ndarray, weakref.ref, *_CONTAINERS)) and (
            _is_opaque(type(value)) or isinstance(value, torch.jit.ScriptModule)
        ):
            return False
        if type(value) is not tuple:  # Equal tuples may or may not be one object.
            self._found[id(value)] = found

        for part in parts:
            self._visit(f"{variable}.{part}", getattr(value, part), _label_of(value, part, label))
        if isinstance(value, types.FunctionType):
            self._follow_function(found)
        elif isinstance(value, operator.attrgetter | operator.methodcaller):
            self.use_attributes(names_in(repr(value)))
        elif isinstance(value, weakref.ref):
            self._visit(f"{variable}()", value(), label, perhaps)
        elif isinstance(value, Tensor):
            self._open_tensor(variable, value, label)
        elif isinstance(value, np.ndarray):
            self._open_array(variable, value, label)
        elif isinstance(value, _CONTAINERS):
            self._open_container(variable, value, label, perhaps)
        return True

    def _open_tensor(self, variable: str, tensor: Tensor, label: str) -> None:
        if isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin):
            raise Untraceable(f"it initializes `{label}`")
        for name in "dtype", "device", "requires_grad":
            self._require(f"{variable}.{name} == {self._constant(getattr(tensor, name))}", label)
        self.tensors.append(tensor)
        self._tensor_lines.append(len(self._lines))
        self._require(variable, f"the shape of {label}", True)  # `check` completes this.

    def _open_array(self, variable: str, array: Any, label: str) -> None:
        if array.nbytes > MAX_ARRAY_BYTES or array.dtype.hasobject:
            raise Untraceable(f"it uses the NumPy array `{label}`, which is too large to check")
        old, contents = array.copy(), array.tobytes()
        described = self._constant((array.dtype, array.shape, contents))
        parts = f"{variable}.dtype, {variable}.shape, {variable}.tobytes()"
        self._require(f"({parts}) == {described}", label, True)
        self._watch(label, lambda: array.tobytes() == contents, lambda: np.copyto(array, old))

    def _open_container(self, variable: str, container: Any, label: str, perhaps: bool) -> None:
        def contents() -> list[Any]:
            pairs = dict.items(container) if isinstance(container, dict) else [container]
            return [part for pair in pairs for part in pair]

        def restore() -> None:
            container.clear()
            pairs = zip(old[::2], old[1::2], strict=False)
            fill = container.extend if isinstance(container, list | deque) else container.update
            fill(pairs if isinstance(container, dict) else old)

        old = contents()
        if not isinstance(container, tuple):
            self._watch(label, lambda: _are_same(contents(), old), restore)
        self._require(f"len({variable}) == {len(container)}", f"the length of {label}", True)
        if isinstance(container, set | dict) and container:
            keys = list(container)
            if not all(
                isinstance(key, (*_CONSTANTS, *_NUMBERS, tuple, type, type(None))) for key in keys
            ):
                raise Untraceable(f"it uses `{label}`, whose keys are not plain values")
            self._require(f"list({variable}) == {self._constant(keys)}", label, True)
        if isinstance(container, dict):
            for key, item in list(dict.items(container)):
                source = f"dict.__getitem__({variable}, {self._constant(key)})"
                self._visit(source, item, f"{label}[{key!r}]", perhaps)
        elif not isinstance(container, set):
            for k, item in enumerate(old):
                self._visit(f"{variable}[{k}]", item, f"{label}[{k}]", perhaps)

    def _watch(self, label: str, is_unchanged: Callable[[], bool], restore: Any) -> None:
        self._watches.append(_Watch(label, is_unchanged, restore))

    def _watch_entry(self, table: Any, name: str, label: str, owner: Any = None) -> Any:
        """Returns the entry. A class's table can be changed only through its `owner`."""
        old = table.get(name, _ABSENT)

        def restore() -> None:
            if owner is not None:
                delattr(owner, name) if old is _ABSENT else setattr(owner, name, old)
            else:
                table.pop(name) if old is _ABSENT else table.__setitem__(name, old)

        self._watch(label, lambda: table.get(name, _ABSENT) is old, restore)
        return old

    def _watch_attribute(self, owner: Any, name: str, label: str) -> Any:
        """The same for a slot, or for the contents of a closure's cell."""

        def current() -> Any:
            with suppress(AttributeError, ValueError):
                return getattr(owner, name)
            return _ABSENT

        def restore() -> None:
            delattr(owner, name) if old is _ABSENT else setattr(owner, name, old)

        old = current()
        self._watch(label, lambda: current() is old, restore)
        return old

    def _follow(self, found: _Found, names: Iterable[str]) -> None:
        if type(found.value) in (*_CONTAINERS, OrderedDict) or _is_ours(found.value):
            return
        for name in sorted(set(names) - found.followed):
            found.followed.add(name)
            label = f"{found.label}.{name}"
            places = self._own_places(found, name, label) + self._class_places(found, name, label)
            parts = [self._visit(at, entry, label) for at, entry in places if entry is not _ABSENT]
            found.attributes[name] = [part for part in parts if part is not None]

    def _own_places(self, found: _Found, name: str, label: str) -> list[tuple[str, Any]]:
        """The source text and the entry of each place where an object may keep an attribute."""
        value, variable = found.value, found.variable
        if not _has_attributes(value) and not isinstance(value, types.ModuleType):
            return []
        tables = {table: getattr(value, table) for table in _tables_of(value)}
        exists = any(name in table for table in [*tables.values(), *map(vars, type(value).__mro__)])
        if exists and name not in vars(value) and not isinstance(value, Tensor):
            self._require(f"{name!r} not in {variable}.__dict__", label)  # That would hide it.
        return [
            (f"{variable}.{key}[{name!r}]", self._watch_entry(table, name, label))
            for key, table in tables.items()
        ]

    def _class_places(self, found: _Found, name: str, label: str) -> list[tuple[str, Any]]:
        value, places = found.value, []
        kinds = (value if isinstance(value, type) else type(value)).__mro__
        for k, kind in enumerate(kinds):
            if is_library(kind.__module__):
                continue
            entry = self._watch_entry(vars(kind), name, label, kind)
            if entry is _ABSENT and any(name in vars(base) for base in kinds[k:]):
                self._require(f"{name!r} not in {self._same(kind)}.__dict__", label)
            elif isinstance(entry, types.MemberDescriptorType) and not isinstance(value, type):
                slot = self._watch_attribute(value, name, label)
                places.append((f"{found.variable}.{name}", slot))
            elif entry is not _ABSENT and not isinstance(entry, _DESCRIPTORS):
                places.append((f"{self._same(kind)}.__dict__[{name!r}]", entry))
        return places

    def _follow_globals(self, namespace: _Found) -> None:
        for name in sorted(self._globals.get(id(namespace.value), set()) - namespace.followed):
            namespace.followed.add(name)
            entry = self._watch_entry(namespace.value, name, name)
            if entry is not _ABSENT:
                self._visit(f"{namespace.variable}[{name!r}]", entry, name)
            elif name in IMPURE_BUILTINS:
                raise Untraceable(f"it calls `{name}`")

    def _follow_functions(self) -> None:
        for found in list(self._found.values()):
            if isinstance(found.value, types.FunctionType):
                self._follow_function(found)

    def _follow_function(self, found: _Found) -> None:
        function, variable = found.value, found.variable
        if id(function.__code__) not in self._running:
            return
        namespace = function.__globals__
        trusted = is_library(namespace.get("__name__"))
        if not trusted and "()" not in found.followed:
            found.followed.add("()")
            for part in "__defaults__", "__kwdefaults__":
                self._visit(f"{variable}.{part}", getattr(function, part), "a default argument")
            source = f"{variable}.__globals__"
            first = self._namespaces.setdefault(id(namespace), _Found(source, namespace, ""))
            if first.variable != source:
                self._require(f"{source} is {first.variable}", found.label)
            self._follow_globals(first)
        for k, name in enumerate(function.__code__.co_freevars):
            if f"({name})" in found.followed or not (trusted or name in self._variables):
                continue
            found.followed.add(f"({name})")
            cell = function.__closure__[k]
            contents = self._watch_attribute(cell, "cell_contents", name)
            if contents is not _ABSENT:
                source = f"{variable}.__closure__[{k}].cell_contents"
                self._visit(source, contents, name, perhaps=trusted)
            if isinstance(contents, int) and not isinstance(contents, bool):
                self.integer_cells[len(self._lines) - 1] = cell


def _are_same(some: list[Any], others: list[Any]) -> bool:
    return list(map(id, some)) == list(map(id, others))


def _label_of(value: Any, part: str, label: str) -> str:
    return "self" if part == "__self__" and isinstance(value, types.MethodType) else label


def _has_attributes(value: Any) -> bool:
    """Whether it is an instance with a `__dict__`."""
    return not isinstance(value, type | types.ModuleType) and bool(type(value).__dictoffset__)


def _slots_of(value: Any) -> list[str]:
    entries = [pair for kind in type(value).__mro__ for pair in vars(kind).items()]
    slots = [name for name, entry in entries if isinstance(entry, types.MemberDescriptorType)]
    return [name for name in slots if not name.startswith("__")]


def _tables_of(value: Any) -> list[str]:
    """The dicts in which an object keeps its own attributes."""
    is_module = isinstance(value, torch.nn.Module)
    return ["__dict__", "_parameters", "_buffers", "_modules"] if is_module else ["__dict__"]


def _is_opaque(kind: type) -> bool:
    """Whether its objects may have state that Python cannot see, as iterators and files do."""
    is_heap_type = 1 << 9
    return any(
        not base.__flags__ & is_heap_type
        or isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
        for base in kind.__mro__
        if base not in (object, types.SimpleNamespace)
    )


def _is_ours(value: Any) -> bool:
    """Whether it is a part of a library that never changes, so that its identity says all."""
    if isinstance(value, types.ModuleType):
        return value.__name__.partition(".")[0] in ("torch", "lodflow")
    if isinstance(value, types.BuiltinFunctionType):
        module = value.__module__ or ""
        return bool(module) and is_pure(module) and value.__name__ not in IMPURE_BUILTINS
    if isinstance(value, type):
        return is_library(value.__module__)
    kind = type(value)
    if isinstance(value, Tensor | np.ndarray | torch.Generator | torch.ScriptModule):
        return False
    if kind.__module__ == "builtins":
        return "descriptor" in kind.__name__
    settled = ("torch", "numpy", "operator", "re", "typing", "_abc")
    if kind.__name__ == "_lru_cache_wrapper":  # What one of the user's has kept cannot be seen.
        return is_library(value.__module__)
    return kind.__name__ == "_tuplegetter" or (
        kind.__module__.partition(".")[0] in settled
        and is_pure(kind.__module__)
        and _is_opaque(kind)
    )
