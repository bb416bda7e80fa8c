"""Programs as operations of PyTorch's autograd."""

from collections.abc import Callable, Sequence
from itertools import compress
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from lodflow import _core
from lodflow._program import Program
from lodflow.torch._sequences import OUTLINES, STEPS, Sequences

Reference = Callable[..., Sequence[Tensor]]

_PLAIN = {Tensor, torch.nn.Parameter}
_KIND = attrgetter("device", "layout", "is_nested")


def is_eager() -> bool:
    """Whether operations just run, and nothing records or transforms them."""
    return not (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack() > 0
        or forward_ad._current_level >= 0
    )


def is_under_compile() -> bool:
    """Whether torch.compile traces the caller, or has skipped it and will trace what it calls."""
    frames = torch._C._dynamo.eval_frame
    return bool(torch.compiler.is_dynamo_compiling() or frames.get_eval_frame_callback())


def can_run(tensors: Sequence[Tensor]) -> bool:
    """Whether these are ordinary tensors, all on the CPU or on one of NVIDIA's GPUs."""
    if not is_eager() or not _PLAIN.issuperset(map(type, tensors)):
        return False
    device = tensors[0].device
    if {*map(_KIND, tensors)} != {(device, torch.strided, False)}:
        return False
    if device.type != "cuda":
        return bool(device.type == "cpu")
    # A graph would replay the uploads of a batch's lengths from memory that has been reused.
    return torch.version.hip is None and not torch.cuda.is_current_stream_capturing()


def matmul_allows_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def precision_for(dtype: torch.dtype, allows_tf32: Callable[[], bool] = matmul_allows_tf32) -> str:
    """For a GPU's products of tensors that PyTorch would multiply in this type."""
    if dtype.is_floating_point and dtype.itemsize == 2:
        return str(dtype).removeprefix("torch.")
    return "tf32" if allows_tf32() else "float32"


def stream_of(device: torch.device) -> int | None:
    """PyTorch's current one, which orders lodflow's kernels among its own."""
    return None if device.index is None else torch._C._cuda_getCurrentRawStream(device.index)


def split(
    program: _core.ProgramDesc,
    inputs: Sequence[str],
    outputs: Sequence[str],
    wanted: Sequence[str],
    device: torch.device,
    threads: int,
    precision: str,
) -> _core.TorchFunction:
    """The program's forward pass, and its backward pass to the inputs that are `wanted`."""
    place = str(device)
    options = _core.Options(place, threads, False, True, 0, True, False, precision)
    model = _core.Model(program, options)
    return _core.TorchFunction(model.split(outputs, wanted, True), inputs, place)


class Runner:
    """Runs a program that has no parameters and no random numbers, in PyTorch's graph.

    `sources` has, for each output, the positions of the inputs that its gradient reaches. Without
    it, each reaches all.
    """

    def __init__(self, program: Program, sources: Sequence[set[int]] = ()) -> None:
        self._sources = sources
        self._program = program._builder.program()
        inputs = self._program.inputs()
        self._inputs = [name for name in inputs if name not in OUTLINES]
        self._takes_outlines = len(self._inputs) < len(inputs)
        self._takes_steps = STEPS in inputs
        self._functions: dict[tuple[Any, ...], _core.TorchFunction] = {}

    def __call__(
        self, batch: Sequences, tensors: Sequence[Tensor], *, precision: str, reference: Reference
    ) -> tuple[Tensor, ...]:
        """`reference(*tensors)` gives the same results by PyTorch, for a second derivative."""
        device = tensors[0].device
        wanted = tuple([t.requires_grad for t in tensors]) if torch.is_grad_enabled() else ()
        key = device, torch.get_num_threads(), precision, wanted
        if (function := self._functions.get(key)) is None:
            names = list(compress(self._inputs, wanted))
            function = split(self._program, self._inputs, self._program.outputs(), names, *key[:3])
            self._functions[key] = function
        others = batch.outlines(device) if self._takes_outlines else {}
        if self._takes_steps:
            others = {STEPS: batch.steps_outline()}
        results: tuple[Tensor, ...]
        if any(wanted):
            call = function, others, stream_of(device), wanted, reference, self._sources
            results = _apply(call, *tensors)
        else:
            results = function.forward(tuple(tensors), others, stream_of(device), 0)[0]
        return results


class _Run(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *tensors: Tensor) -> Any:
        ctx.function, others, stream, ctx.wanted, ctx.reference, ctx.sources = call
        results, kept, ctx.saved = ctx.function.forward(tensors, others, stream, 0)
        ctx.save_for_backward(*kept)
        ctx.set_materialize_grads(False)
        if ctx.sources:
            wanted = set(compress(range(len(tensors)), ctx.wanted))
            ctx.mark_non_differentiable(*compress(results, map(wanted.isdisjoint, ctx.sources)))
        return results

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        kept, (saved, retained) = ctx.saved_tensors, take_saved(ctx)
        given = [cotangent for cotangent in cotangents if cotangent is not None]
        if not given:
            return (None,) * (1 + len(ctx.wanted))
        if torch.is_grad_enabled() or not all(map(_has_memory, given)):
            gradients = _by_reference(ctx.reference, kept, ctx.wanted, cotangents)
        else:
            stream = stream_of(kept[0].device)
            gradients = ctx.function.backward(saved, kept, cotangents, stream, retained)
        found = iter(gradients)
        results = [next(found) if wanted else None for wanted in ctx.wanted]
        if ctx.sources:  # An optimizer treats no gradient and one of zeros differently.
            used = compress(ctx.sources, [cotangent is not None for cotangent in cotangents])
            reached = set[int]().union(*used)
            results = [result if k in reached else None for k, result in enumerate(results)]
        return None, *results


# Function.apply first searches its arguments for functorch's wrappers, which `can_run` refuses.
_apply = super(torch.autograd.Function, _Run).apply


def take_saved(ctx: Any) -> tuple[Any, bool]:
    """What a forward pass saved beside tensors, and whether a later backward pass may need it."""
    saved, retained = ctx.saved, torch._C._autograd._get_current_graph_task_keep_graph()
    if not retained:
        ctx.saved = None  # It holds all the values of a loop that runs step by step.
    return saved, retained


def _has_memory(cotangent: Tensor) -> bool:
    """Those of a Jacobian that is computed by `vmap` have none."""
    return type(cotangent) is Tensor and bool(torch._C._has_storage(cotangent))


def _by_reference(
    reference: Reference,
    kept: Sequence[Tensor],
    wanted: Sequence[bool],
    cotangents: Sequence[Tensor | None],
) -> Any:
    """The same gradients from PyTorch's own code, which can be differentiated again."""
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        # One input may be another, or be computed from it, but each gets only its own gradient.
        inputs = [tensor.view_as(tensor) for tensor in kept[: len(wanted)]]
        pairs = zip(reference(*inputs), cotangents, strict=True)
        used = [(y, dy) for y, dy in pairs if dy is not None and y.requires_grad]
    return torch.autograd.grad(
        [y for y, _ in used],
        list(compress(inputs, wanted)),
        [dy for _, dy in used],
        create_graph=differentiable,
        allow_unused=True,
    )
