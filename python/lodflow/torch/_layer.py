"""A lodflow model as one layer of a PyTorch model."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import chain
from typing import Any, NoReturn

import torch

from lodflow import _arrays, _core
from lodflow._arrays import Array
from lodflow._core import Error
from lodflow._model import Function, Model, Path, Variables
from lodflow._program import Program
from lodflow._tensor import LoDTensor, conform, wants_gradient, wrap


class Layer(torch.nn.Module):
    """Runs a program on PyTorch's tensors, on their device, and passes gradients through it.

    The layer owns copies of the model's parameters, with `_` for each `.` in their names. It takes
    the program's inputs in order or by name, with sequences as jagged nested tensors or lists, and
    returns its output, or a tuple of them. It follows `train()` and `eval()`. A program that
    changes a parameter itself, as running statistics do, is refused.

    The first values of a program's parameters, and dropout, follow `torch.manual_seed`.
    """

    def __init__(self, model: Model | Program) -> None:
        super().__init__()
        if not isinstance(model, Model):
            model = Model(model, seed=_new_seed())
        if not model.outputs:
            raise Error("the program has no outputs; declare one with lodflow.output")
        program = model._model.program
        program.as_layer()  # This refuses what a layer cannot do.
        self._programs = {False: program.to_bytes(), True: program.in_float64().to_bytes()}
        self.register_buffer("_float32", torch.empty(0, dtype=torch.float32), persistent=False)
        self._inputs = model.inputs
        self._attributes = {name: name.replace(".", "_") for name in model.scope}
        for var in program.parameters():
            attribute = self._attributes[var.name]
            if hasattr(self, attribute):
                raise Error(f"the parameter '{var.name}' would hide the layer's `{attribute}`")
            value = torch.from_dlpack(model.scope[var.name])
            trainable = value.is_floating_point() and not var.stop_gradient
            self.register_parameter(attribute, torch.nn.Parameter(value, trainable))

    def forward(self, *arguments: Any, **named: Any) -> Any:
        feeds = dict(zip(self._inputs, arguments, strict=False), **named)
        if len(feeds) != len(arguments) + len(named) or not feeds.keys() <= set(self._inputs):
            given = ", ".join([f"{len(arguments)} by position", *named])
            raise TypeError(f"the layer takes each of {', '.join(self._inputs)} once, not {given}")
        feeds |= {name: getattr(self, attribute) for name, attribute in self._attributes.items()}

        call = _Call(self._program(), self.training)
        unpacked = {name: call.unpack(name, value) for name, value in feeds.items()}
        tensors = {name: rows for name, rows in unpacked.items() if rows is not None}
        if torch.is_grad_enabled():
            call.wanted = tuple(name for name, rows in tensors.items() if rows.requires_grad)
        if _is_random(call.program, call.training):
            call.seed = _new_seed()
        call.unused = _last_backward(call.program).unused
        rows = _Run.apply(call, *tensors.values())
        results = tuple(map(call.nested, rows, call.result_lods))
        return results[0] if len(results) == 1 else results

    def to_model(self, place: str = "cpu", **options: Any) -> Model:
        """A model with copies of the layer's present parameters. The options are Model's."""
        model = Model(_parsed(self._program()), place, **options)
        for name, attribute in self._attributes.items():
            model.scope[name] = getattr(self, attribute)
        return model

    def export(self, path: Path) -> None:
        """Writes the layer with its present parameters, as `Model.export` does."""
        self.to_model().export(path)

    def _program(self) -> bytes:
        """The program in the precision that `double` or `to` has given the layer."""
        if self._float32.dtype not in (torch.float32, torch.float64):
            raise Error(f"the layer computes in float32 or float64, not {self._float32.dtype}")
        return self._programs[self._float32.dtype == torch.float64]


@dataclass
class _Call:
    """What one call of a layer passes around PyTorch's graph, which sees only plain rows."""

    program: bytes
    training: bool
    place: str = "cpu"
    seed: int = 0
    wanted: tuple[str, ...] = ()  # The inputs that need a gradient.
    unused: tuple[int, ...] = ()  # The positions of the floating outputs that get no gradient.
    constants: dict[str, Any] = field(default_factory=dict)
    lods: dict[str, list[Array]] = field(default_factory=dict)
    known_offsets: list[tuple[list[int], torch.Tensor]] = field(default_factory=list)
    result_lods: list[list[list[int]]] = field(default_factory=list)

    def unpack(self, name: str, value: Any) -> torch.Tensor | None:
        """Notes an input, and returns its rows if they are PyTorch's."""
        var = _declaration(self.program, name)
        lod: list[Array] = []
        if isinstance(value, list | tuple) and _holds_tensors(value):
            value, lod = _joined(value, var.lod_level)
        if not isinstance(value, torch.Tensor):
            self.constants[name] = _constant(value, var)
            return None
        if value.is_cuda:
            self.place = str(value.device)
        self.lods[name] = lod
        return self._jagged_rows(name, value) if value.is_nested else value

    def _jagged_rows(self, name: str, nested: Any) -> Any:
        rows, offsets = _arrays.jagged_parts(nested)
        self.lods[name] = [offsets]
        if nested.lengths() is None and len(rows) == len(nested.values()):
            self.known_offsets.append((offsets.tolist(), nested.offsets()))
        return rows

    def stream(self) -> int | None:
        """PyTorch's current one, which orders lodflow's kernels among its own."""
        return None if self.place == "cpu" else torch.cuda.current_stream(self.place).cuda_stream

    def reached(self) -> tuple[str, ...]:
        """The wanted inputs that the used outputs depend on."""
        sources = _sources(self.program, self.unused)
        return tuple(name for name in self.wanted if name in sources)

    def forward(self, tensors: Sequence[torch.Tensor]) -> tuple[list[_core.Tensor], _core.Pullback]:
        pairs = zip(self.lods.items(), tensors, strict=True)
        feeds = self.constants | {name: LoDTensor(lod, rows) for (name, lod), rows in pairs}
        function = _function(self.program, self.place, self.training, self.reached(), self.unused)
        return function._function.forward(function._conformed(feeds), self.stream(), self.seed)

    def nested(self, rows: torch.Tensor, lod: list[list[int]]) -> torch.Tensor:
        if not lod:
            return rows
        if len(lod) > 1:
            raise Error(f"an output has {len(lod)} levels, but a jagged tensor has one")
        # PyTorch combines two jagged tensors only if they share the very same offsets.
        offsets = next((tensor for known, tensor in self.known_offsets if known == lod[0]), None)
        if offsets is None or offsets.device != rows.device:
            offsets = torch.tensor(lod[0], device=rows.device)
            self.known_offsets.insert(0, (lod[0], offsets))
        return torch.nested.nested_tensor_from_jagged(rows, offsets)


def _holds_tensors(value: Any) -> bool:
    """Whether nested lists hold tensors of PyTorch's, or rows that were taken from one."""
    if not isinstance(value, list | tuple):
        return isinstance(value, torch.Tensor) or wants_gradient(value)
    return not set(map(type, value)) <= {int, float} and any(map(_holds_tensors, value))


def _joined(lists: Any, levels: int) -> tuple[torch.Tensor, list[Array]]:
    """The rows of nested lists of tensors, still in PyTorch's graph, and their offsets."""
    sequences, lod = [lists], []
    for _ in range(levels):
        sequences = list(chain.from_iterable(sequences))
        lod.append(_arrays.integers([0, *map(len, sequences)]).cumsum())
    parts = [_stacked(part) for part in sequences if len(part) or isinstance(part, torch.Tensor)]
    return torch.cat([part for part in parts if len(part)] or parts[:1]), lod


def _stacked(rows: Any) -> torch.Tensor:
    if isinstance(rows, list | tuple):
        return torch.stack([_stacked(row) for row in rows])
    if not isinstance(rows, torch.Tensor):
        raise Error(f"a list holds PyTorch's rows, so it cannot also hold a {type(rows).__name__}")
    return rows


def _constant(value: Any, var: _core.VarDesc) -> Any:
    """An input without a gradient. The backward pass reads it again, so that needs a copy."""
    if not torch.is_grad_enabled():
        return value
    if wants_gradient(value):
        raise Error(
            f"no gradient can reach '{var.name}' through a LoDTensor; "
            "pass a jagged tensor, or a list of tensors"
        )
    try:
        rows = wrap(conform(value, var, getattr(value, "place", "cpu")))
    except Error as error:
        raise Error(f"feed '{var.name}': {error}") from None
    return rows.to(rows.place)


def _new_seed() -> int:
    return int(torch.randint(2**63 - 1, (), device="cpu"))


def _memory_of(tensors: Sequence[torch.Tensor]) -> list[tuple[int, int]]:
    return [(tensor.data_ptr(), tensor._version) for tensor in tensors]


class _Run(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results, ctx.pullback = call.forward(tensors)
        rows = tuple(torch.from_dlpack(wrap(result)).to(call.place) for result in results)
        call.result_lods = [result.lod for result in results]
        ctx.call, ctx.floating = call, [part.is_floating_point() for part in rows]
        ctx.mark_non_differentiable(*(part for part in rows if not part.is_floating_point()))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        ctx.memory = _memory_of(tensors) if call.wanted else None
        return rows

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        call, tensors = ctx.call, ctx.saved_tensors
        given = [part for part in cotangents if part is not None]
        # The saved values go now, as PyTorch's do. It does not say whether the graph is retained,
        # so a second backward pass computes them again, from the same seed.
        pullback, ctx.pullback = ctx.pullback, None
        # An unused output must not be differentiated: even a cotangent of zeros can make a NaN.
        unused = tuple(i for i, part in enumerate(cotangents) if part is None and ctx.floating[i])
        if unused != call.unused:
            pullback, call = None, replace(call, unused=unused)
            _last_backward(call.program).unused = unused
        if not given or not call.reached():
            return (None,) * (1 + len(tensors))
        # The saved values include views of the inputs. Hooks may hand back other tensors, whose
        # originals have changed, and sharding may have moved a parameter's memory.
        if pullback is None or ctx.memory != _memory_of(tensors):
            pullback = call.forward(tensors)[1]
        borrowed = [None if part is None else _arrays.from_torch(part) for part in cotangents]
        gradients = dict(zip(call.reached(), pullback.run(borrowed, call.stream()), strict=True))

        def gradient(name: str, like: torch.Tensor) -> Any:
            if name not in gradients:
                return None
            rows = torch.from_dlpack(wrap(gradients[name])).to(like).view_as(like)
            return _Last.apply(rows, *tensors, *given) if torch.is_grad_enabled() else rows

        return None, *map(gradient, call.lods, tensors)


class _Last(torch.autograd.Function):
    """Ties a gradient to what it depends on. `once_differentiable` sees only the cotangents."""

    @staticmethod
    def forward(ctx: Any, gradient: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor) -> NoReturn:
        raise RuntimeError("a lodflow layer has no second derivative")


@lru_cache(maxsize=256)
def _parsed(serialized: bytes) -> _core.ProgramDesc:
    return _core.ProgramDesc.from_bytes(serialized)


def _declaration(serialized: bytes, name: str) -> _core.VarDesc:
    var = _parsed(serialized).find_tensor(name)
    assert var is not None
    return var


def _in_mode(serialized: bytes, training: bool) -> _core.ProgramDesc:
    program = _parsed(serialized).as_layer()
    return program if training else program.in_eval_mode()


@lru_cache(maxsize=256)
def _is_random(serialized: bytes, training: bool) -> bool:
    return _in_mode(serialized, training).is_random()


@dataclass
class _Backward:
    unused: tuple[int, ...] = ()


@lru_cache(maxsize=256)
def _last_backward(serialized: bytes) -> _Backward:
    """A forward pass prepares for a backward pass like the program's last one."""
    return _Backward()


def _outputs(serialized: bytes) -> list[str]:
    return list(dict.fromkeys(_parsed(serialized).outputs()))


@lru_cache(maxsize=256)
def _sources(serialized: bytes, unused: tuple[int, ...]) -> frozenset[str]:
    used = [name for i, name in enumerate(_outputs(serialized)) if i not in unused]
    return frozenset(_parsed(serialized).sources_of(used) if used else ())


@lru_cache(maxsize=256)
def _function(
    serialized: bytes, place: str, training: bool, wanted: tuple[str, ...], unused: tuple[int, ...]
) -> Function:
    """Prepared programs stay out of the layer, so that it can be copied and pickled."""
    program, outputs = _in_mode(serialized, training), _outputs(serialized)
    for i in unused:
        outputs[i] = program.add_detached(outputs[i])
    model = _core.Model(program, _core.Options(place, 0, False, True, 0, True, False))
    return Function(model.split(outputs, wanted, True), Variables(model.program), place)
