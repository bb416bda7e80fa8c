"""Follows the Python code of a step, as a debugger would.

Before each line runs, the guards learn the names in it, and note what those refer to. After it, a
difference from those notes is a side effect. The trace then stops, and the effect is undone, so
that the Python loop starts from where the caller left things.
"""

import dis
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

from lodflow._lines import Line
from lodflow.torch._tracing.errors import Untraceable, is_library
from lodflow.torch._tracing.guards import Guards, is_pure

# These use the attribute that a string names, and those any attribute.
_REFLECTION = {"getattr", "hasattr", "setattr", "delattr", "attrgetter", "methodcaller", "format"}
_WHOLE_REFLECTION = {"vars", "__dict__"}

# Python code catches these in its ordinary course, whatever the sizes of its tensors.
_CONTROL_FLOW = (StopIteration, GeneratorExit, AttributeError, KeyError, ImportError)


@dataclass
class _Names:
    attributes: set[str] = field(default_factory=set)
    variables: set[str] = field(default_factory=set)
    globals: set[str] = field(default_factory=set)
    modules: set[str] = field(default_factory=set)
    texts: set[str] = field(default_factory=set)
    builds_texts: bool = False


def _names_by_line(code: CodeType) -> dict[int | None, _Names]:
    lines = {at: line for start, end, line in code.co_lines() for at in range(start, end, 2)}
    names: dict[int | None, _Names] = defaultdict(_Names)
    for instruction in dis.get_instructions(code):
        own, name = names[lines.get(instruction.offset)], instruction.argval
        is_text = instruction.opcode in dis.hasconst and isinstance(name, str)
        if instruction.opname == "MATCH_CLASS":
            own.attributes.add("__dict__")
        is_format = instruction.opname.startswith("FORMAT_") or name in ("format", "join", "str")
        own.builds_texts |= is_format or (is_text and (not name.isidentifier() or name[-1] == "_"))
        if not isinstance(name, str) or instruction.opname in ("LOAD_CLOSURE", "MAKE_CELL"):
            continue
        if instruction.opname == "IMPORT_NAME":
            own.modules |= {name, name.partition(".")[0]}
        elif instruction.opname.endswith(("_GLOBAL", "_NAME")):
            own.globals.add(name)
        elif instruction.opcode in dis.hasname:
            own.attributes.add(name)
        elif instruction.opcode in dis.hasfree:
            own.variables.add(name)
        elif is_text:
            own.texts.add(name)
    return names


class Watcher:
    def __init__(self, guards: Guards) -> None:
        self.guards = guards
        self.is_paused = True
        self._names: dict[CodeType, dict[int | None, _Names]] = {}
        self._reflects: set[CodeType] = set()
        self._line: Line | None = None
        self._raised: Line | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        self.guards.start()
        debugger = sys.gettrace()
        sys.settrace(self._on_call)
        self.is_paused = False
        try:
            yield
            self.is_paused = True
            self._refuse_changes()
            if self._raised:
                raise Untraceable(
                    "it catches an error, which may not occur in a real call", self._raised
                )
        finally:
            self.is_paused = True
            sys.settrace(debugger)
            self.guards.restore()

    def paused(self) -> "_Pause":
        """For the tracer's own work."""
        return _Pause(self)

    def _refuse_changes(self) -> None:
        if label := self.guards.changed():
            raise Untraceable(f"it changes `{label}`", self._line)

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        module = frame.f_globals.get("__name__") or ""
        if self.is_paused or module.startswith(__package__):
            return None
        with self.paused():
            if not is_library(module):
                self.guards.use_attributes([frame.f_code.co_name])
                self.guards.enter(frame.f_code)
                return self._on_line
            caller = frame.f_back.f_globals.get("__name__") if frame.f_back else None
            if not is_pure(module) and not is_library(caller):
                raise Untraceable(f"it calls `{module}.{frame.f_code.co_name}`")
            if "importlib" not in module and module != "warnings":
                return self._on_library_call(frame, module)
        # What runs during an import, or to show a warning, is no part of the step.
        self.is_paused, frame.f_trace_lines = True, False
        return self._until_return

    def _until_return(self, frame: FrameType, event: str, argument: Any) -> Any:
        self.is_paused = event != "return"
        return self._until_return

    def _on_library_call(self, frame: FrameType, module: str) -> None:
        """A library's names apply to its arguments alone. Otherwise one `nn.Sequential` would have
        every module of the model checked."""
        code, arguments = frame.f_code, list(frame.f_locals.values())
        texts = [text for text in arguments if isinstance(text, str)]
        self.guards.enter(code)
        self.guards.use_attributes_of(arguments, [*code.co_names, *texts])
        if not module.startswith("torch") and {*code.co_names} & (_REFLECTION | _WHOLE_REFLECTION):
            self.guards.reflect(arguments, set(), set(), all=True)  # As `dataclasses.asdict` does.
        if module == "torch.nn.modules.module":
            hooks = [name for name in code.co_names if name.startswith("_global_")]
            self.guards.use_globals(frame.f_globals, hooks)

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        with self.paused():
            self._refuse_changes()
            code = frame.f_code
            if event == "line":
                self._line = Line(code.co_filename, frame.f_lineno)
                if code not in self._names:
                    self._names[code] = _names_by_line(code)
                self._report(frame, self._names[code][frame.f_lineno])
            elif event == "exception" and not issubclass(argument[0], _CONTROL_FLOW):
                self._raised = Line(code.co_filename, frame.f_lineno)
            elif event == "return":
                self._line = _calling_line(frame) or self._line
        return self._on_line

    def _report(self, frame: FrameType, names: _Names) -> None:
        guards = self.guards
        for module in names.modules:
            guards.use_module(module)
        guards.use_variables(names.variables)
        guards.use_globals(frame.f_globals, names.globals)
        guards.use_attributes(names.attributes - {"__dict__"})
        # The arguments of such a function may be on later lines.
        used = names.globals | names.attributes
        if used & (_REFLECTION | _WHOLE_REFLECTION):
            self._reflects.add(frame.f_code)
        if frame.f_code in self._reflects:
            values = [*frame.f_locals.values(), *map(frame.f_globals.get, names.globals)]
            texts = names.texts | {value for value in values if isinstance(value, str)}
            is_whole = names.builds_texts or bool(used & _WHOLE_REFLECTION)
            guards.reflect(values, names.attributes - {"__dict__"}, texts, is_whole)


def _calling_line(frame: FrameType) -> Line | None:
    """The user's line to which a frame returns, unless that is outside the step."""
    caller = frame.f_back
    while caller is not None and caller.f_trace is None:
        caller = caller.f_back
    is_watched = caller is not None and isinstance(getattr(caller.f_trace, "__self__", 0), Watcher)
    return Line(caller.f_code.co_filename, caller.f_lineno) if caller and is_watched else None


class _Pause:
    """It is no generator, since the code of `contextlib` would itself be watched."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher

    def __enter__(self) -> None:
        self._was_paused, self._watcher.is_paused = self._watcher.is_paused, True

    def __exit__(self, *exception: object) -> None:
        self._watcher.is_paused = self._was_paused
