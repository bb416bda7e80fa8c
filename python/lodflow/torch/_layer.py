"""A lodflow model as one layer of a PyTorch model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import chain
from typing import Any, NoReturn

import torch

from lodflow import _arrays, _core
from lodflow._arrays import Array
from lodflow._core import Error
from lodflow._model import Model, Path
from lodflow._program import Program
from lodflow._tensor import conform, wants_gradient, wrap
from lodflow.torch._autograd import split, stream_of, take_saved
from lodflow.torch._sequences import on_host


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

        gpus = (x.device for x in _tensors_in(list(feeds.values())) if x.is_cuda)
        call = _Call(self._program(), self.training, next(gpus, torch.device("cpu")))
        unpacked = {name: call.unpack(name, value) for name, value in feeds.items()}
        tensors = {name: rows for name, rows in unpacked.items() if rows is not None}
        call.inputs = tuple(tensors)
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
    device: torch.device
    seed: int = 0
    inputs: tuple[str, ...] = ()  # Those that are PyTorch's tensors.
    wanted: tuple[str, ...] = ()  # Those that need a gradient.
    unused: tuple[int, ...] = ()  # The positions of the floating outputs that get no gradient.
    others: dict[str, _core.Tensor] = field(default_factory=dict)  # Other feeds, and LoDs.
    known_offsets: list[tuple[list[int], torch.Tensor]] = field(default_factory=list)
    result_lods: list[list[list[int]]] = field(default_factory=list)

    def unpack(self, name: str, value: Any) -> torch.Tensor | None:
        """Notes an input, and returns its rows if they are PyTorch's."""
        var = _declaration(self.program, name)
        lod: list[Array] = []
        if isinstance(value, list | tuple) and _holds_tensors(value):
            value, lod = _joined(value, var.lod_level)
        elif isinstance(value, torch.Tensor) and value.is_nested:
            value, lod = self._jagged_rows(value)
        try:
            if not isinstance(value, torch.Tensor):
                self.others[name] = _constant(value, var, str(self.device))
                return None
            if lod:
                self.others[name] = _core.outline((len(value), 0), None, "cpu").with_lod(lod, False)
            return _conformed(value, var, self.device)
        except Error as error:
            raise Error(f"feed '{name}': {error}") from None

    def _jagged_rows(self, nested: Any) -> tuple[torch.Tensor, list[Array]]:
        rows, offsets = _arrays.jagged_parts(nested, on_host)
        if nested.lengths() is None and len(rows) == len(nested.values()):
            self.known_offsets.append((offsets.tolist(), nested.offsets()))
        return rows, [offsets]

    def reached(self) -> tuple[str, ...]:
        """The wanted inputs that the used outputs depend on."""
        sources = _sources(self.program, self.unused)
        return tuple(name for name in self.wanted if name in sources)

    def function(self) -> _core.TorchFunction:
        key = self.program, self.training, self.inputs, self.reached(), self.unused
        return _function(*key, self.device, torch.get_num_threads())

    def forward(self, tensors: Sequence[torch.Tensor]) -> Any:
        stream = stream_of(self.device)
        return self.function().forward(tuple(tensors), self.others, stream, self.seed)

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


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple) and not set(map(type, value)) <= {int, float}:
        yield from chain.from_iterable(map(_tensors_in, value))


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


def _conformed(rows: torch.Tensor, var: _core.VarDesc, device: torch.device) -> torch.Tensor:
    """As `conform`, but inside PyTorch's graph."""
    dtype = getattr(torch, var.dtype)
    if (rows.dtype, rows.dim(), rows.layout) != (dtype, len(var.shape), torch.strided):
        rows = rows.reshape(conform(rows, var, str(device)).shape)
    return rows.to(device, dtype)


def _constant(value: Any, var: _core.VarDesc, place: str) -> _core.Tensor:
    """An input without a gradient. The backward pass may read it after its owner has reused it."""
    if torch.is_grad_enabled() and wants_gradient(value):
        raise Error(
            f"no gradient can reach '{var.name}' through a LoDTensor; "
            "pass a jagged tensor, or a list of tensors"
        )
    rows = conform(value, var, place)
    return (
        wrap(rows).to(rows.place)._tensor if rows.is_borrowed and torch.is_grad_enabled() else rows
    )


def _new_seed() -> int:
    return int(torch.randint(2**63 - 1, (), device="cpu"))


class _Run(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results, kept, ctx.saved = call.forward(tensors)
        call.result_lods = ctx.saved.result_lods
        ctx.call, ctx.floating = call, [rows.is_floating_point() for rows in results]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*kept)
        return tuple(rows.to(call.device) for rows in results)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        call, kept, (saved, retained) = ctx.call, ctx.saved_tensors, take_saved(ctx)
        tensors, given = kept[: len(call.inputs)], [part for part in cotangents if part is not None]
        # An unused output must not be differentiated: even a cotangent of zeros can make a NaN.
        unused = tuple(i for i, part in enumerate(cotangents) if part is None and ctx.floating[i])
        if unused != call.unused:
            saved, call = None, replace(call, unused=unused)
            _last_backward(call.program).unused = unused
        if not given or not call.reached():
            return (None,) * (1 + len(tensors))
        if saved is None:
            _, kept, saved = call.forward(tensors)
        stream = stream_of(call.device)
        found = call.function().backward(saved, tuple(kept), cotangents, stream, retained)
        gradients = dict(zip(call.reached(), found, strict=True))

        def gradient(name: str, like: torch.Tensor) -> Any:
            if name not in gradients:
                return None
            rows = gradients[name].to(call.device).view_as(like)
            return _Last.apply(rows, *tensors, *given) if torch.is_grad_enabled() else rows

        return None, *map(gradient, call.inputs, tensors)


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
    serialized: bytes,
    training: bool,
    inputs: tuple[str, ...],
    wanted: tuple[str, ...],
    unused: tuple[int, ...],
    device: torch.device,
    threads: int,
) -> _core.TorchFunction:
    """Prepared programs stay out of the layer, so that it can be copied and pickled."""
    program, outputs = _in_mode(serialized, training), _outputs(serialized)
    for i in unused:
        outputs[i] = program.add_detached(outputs[i])
    return split(program, inputs, outputs, wanted, device, threads, "float32")
