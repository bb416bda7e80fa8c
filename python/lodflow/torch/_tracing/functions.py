"""Follows the calls of PyTorch's functions, for what cannot be seen of them as operators."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from lodflow.torch._tracing.composites import COMPOSITES
from lodflow.torch._tracing.errors import Untraceable, reads_values
from lodflow.torch._tracing.integers import run_ahead
from lodflow.torch._tracing.selections import Selections, is_masking
from lodflow.torch._tracing.sizes import Sizes
from lodflow.torch._tracing.tensors import Tensors
from lodflow.torch._tracing.trees import flatten, mapped, tensors_of, unflatten

_READING = set(
    "tolist numpy data_ptr untyped_storage storage __array__ __dlpack__ __repr__ __format__ "
    "__cuda_array_interface__ __reduce_ex__ __deepcopy__ apply_ map_".split()
)
_AUTOGRAD = set("backward grad grad_fn register_hook retain_grad requires_grad_ is_leaf".split())
# While PyTorch makes a tensor from a list, the operators that read its items are not reported.
_CONVERSIONS = {"__float__", "__int__", "__index__", "__bool__", "item"}
_FROM_LISTS = {"tensor", "as_tensor", "asarray", "new_tensor", "new"}
_INDEXING = {"__getitem__", "__setitem__"}
_SHAPELESS = {"dtype", "device", "is_cuda", "is_cpu", "requires_grad", "is_floating_point", "new"}
_SIZES = {"shape", "size", "numel", "nelement"}


class Functions(TorchFunctionMode):
    def __init__(self, known: Tensors, selections: Selections, sizes: Sizes) -> None:
        super().__init__()
        self._known = known
        self._selections = selections
        self._sizes = sizes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        known, kwargs = self._known, kwargs or {}
        if known.watcher.is_paused:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        is_property = name == "__get__"
        name = getattr(func.__self__, "__name__", "") if is_property else name
        with known.watcher.paused():
            if name == "_is_all_true":  # With this, torch.distributions checks its arguments.
                return bool(func(*args))
            tensors = tensors_of((args, kwargs))
            if name not in _SHAPELESS and not name.startswith("new_"):
                known.shaped.update(map(id, tensors[:1] if name in ("to", "type_as") else tensors))
            if any(id(tensor) in known.stand_ins for tensor in tensors):
                args, kwargs = mapped(lambda x: known.stand_ins.get(id(x), x), (args, kwargs))
            self._check(name, [*args, *kwargs.values()])

        if name in _INDEXING and is_masking(*args[:2]):
            return self._masked(*args)
        if not is_property and func in COMPOSITES:
            return self._composite(func, name, args, kwargs)
        result = args[0].detach() if name == "data" else func(*args, **kwargs)
        if name == "__len__":  # Python makes a plain int of it.
            self._sizes.is_tested |= result % known.graph.count == 0
        return self._sizes.watched(result) if name in _SIZES else result

    def _check(self, name: str, arguments: list[Any]) -> None:
        if name in _READING:
            raise reads_values()
        if name in _AUTOGRAD:
            raise Untraceable("it has a backward hook, or works on PyTorch's graph in another way")
        if name == "__set__":
            raise Untraceable("it sets a property of a tensor")
        if name in _SIZES or name in ("__len__", "dim", "ndim"):
            self._selections.refuse(arguments[:1])
        if name in _CONVERSIONS:
            self._known.require_constants(tensors_of(arguments))
        elif name in _FROM_LISTS:
            self._known.require_constants(
                tensors_of([x for x in arguments if not torch.is_tensor(x)])
            )
        elif name in _INDEXING:
            parts = arguments[1] if isinstance(arguments[1], tuple) else arguments[1:2]
            self._known.require_constants(tensors_of([x for x in parts if isinstance(x, list)]))

    def _masked(self, x: Tensor, mask: Tensor, *assigned: Any) -> Tensor | None:
        """`x[mask]`, or an assignment to it."""
        if not assigned:
            copy = x.clone()
            with self._known.watcher.paused():
                self._selections.mark(copy, mask)
            return copy
        with self._known.watcher.paused():
            self._selections.check_assignment(x, mask, *assigned)
        with self._selections.assigning():
            x.copy_(torch.where(mask[(..., *[None] * (x.dim() - mask.dim()))], assigned[0], x))
        return None

    def _composite(self, function: Any, name: str, args: Any, kwargs: Any) -> Any:
        if function is functional.batch_norm:  # PyTorch's own may change the running statistics.
            return COMPOSITES[function](*args, **kwargs)
        with self._known.watcher.paused():
            native = function(*args, **kwargs)
            if name == "one_hot" and run_ahead(self._known, function, name, args, kwargs, native):
                return native
        # Under autocast, PyTorch's own kernel may give another type than its parts do.
        parts: list[Tensor] = []
        structure = flatten(COMPOSITES[function](*args, **kwargs), parts)
        pairs = zip(parts, tensors_of(native), strict=True)
        return unflatten(structure, [part.to(like.dtype) for part, like in pairs])
