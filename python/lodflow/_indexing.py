"""`x[index]` on a variable, with NumPy's meaning.

Slices and integers are applied first, then the new axes are inserted, and then the arrays pick.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from lodflow import ops
from lodflow._arithmetic import cast, is_var, variable
from lodflow._current import current
from lodflow._shapes import END, reshape, transpose, unsqueeze

if TYPE_CHECKING:
    from lodflow._program import Var

# After `_parts`: None, a slice, an int, or an array or variable of integers.
Part = Any

# No axis is this long, and the operators can add two such numbers in 64 bits.
_FAR = 2**61


def getitem(x: "Var", index: Any) -> "Var":
    """Takes integers, slices, `...`, None, arrays of integers or bool, and integer variables."""
    given = [_checked(part) for part in (index if isinstance(index, tuple) else (index,))]
    parts = _parts(x, given)
    x = _cut(x, [part for part in parts if part is not None])
    left = [part for part in parts if not isinstance(part, int)]
    added = [axis for axis, part in enumerate(left) if part is None]
    # If integers have removed every axis, the result has one of size 1 already.
    x = unsqueeze(x, added[1:] if len(added) == len(left) else added)
    arrays = {axis: part for axis, part in enumerate(left) if _is_array(part)}
    if not arrays:
        return x
    # The arrays' shape takes their place if they stand together, and else goes first. For this
    # rule NumPy counts integers as arrays.
    picking = [i for i, part in enumerate(given) if _is_array(part) or isinstance(part, int)]
    together = picking[-1] - picking[0] < len(picking)
    return _pick(x, arrays, min(arrays) if together else 0)


def _is_array(part: Part) -> bool:
    return is_var(part) or isinstance(part, np.ndarray)


def _checked(part: Any) -> Any:
    if part is None or part is Ellipsis:
        return part
    if isinstance(part, slice):
        bounds = part.start, part.stop, part.step
        if any(map(is_var, bounds)):
            raise TypeError("the bounds of a slice must be integers; ops.slice takes variables")
        start, stop, step = (None if n is None else operator.index(n) for n in bounds)
        if step == 0:
            raise ValueError("the step of a slice cannot be 0")
        return slice(start, stop, step)
    if is_var(part):
        current()._name_of(part)
        if part.dtype == "bool":
            raise TypeError(f"{part} is a mask, which cannot be an index; choose with ops.where")
        if "int" not in part.dtype:
            raise IndexError(f"an index must hold integers, unlike {part}")
        return part
    array = np.asarray(part)
    if array.size == 0 and not isinstance(part, np.ndarray):
        return array.astype(np.int64)
    if array.dtype.kind not in ("iub" if array.ndim else "iu"):
        raise IndexError(f"an index is an integer, a slice, ..., None or an array, not {part!r}")
    return array if array.ndim else int(array)


def _parts(x: "Var", given: Sequence[Any]) -> list[Part]:
    """One part for each axis, and the Nones between them. No index on a known size is negative."""

    def is_mask(part: Any) -> bool:
        return isinstance(part, np.ndarray) and part.dtype == bool

    ellipses = sum(part is Ellipsis for part in given)
    used = sum(p.ndim if is_mask(p) else p is not None and p is not Ellipsis for p in given)
    if ellipses > 1:
        raise IndexError("an index can have only one ...")
    if used > x.ndim:
        raise IndexError(f"{used} indices are too many for {x}")
    sizes = iter(x.shape)
    parts: list[Part] = []
    for part in given if ellipses else [*given, Ellipsis]:
        if part is None:
            parts.append(None)
        elif part is Ellipsis:
            parts += [slice(None) for _ in zip(range(x.ndim - used), sizes, strict=False)]
        elif is_mask(part):
            covered = tuple(next(sizes) for _ in part.shape)
            if covered != part.shape:
                raise IndexError(f"a mask of the shape {part.shape} does not fit {covered} in {x}")
            parts += part.nonzero()
        else:
            parts.append(_within(part, next(sizes)))
    return parts


def _within(part: Part, size: int) -> Part:
    if isinstance(part, slice) or is_var(part):
        return part
    limit = size if size >= 0 else _FAR
    values = np.asarray(part)
    if (outside := values[(values < -limit) | (values >= limit)]).size:
        raise IndexError(f"index {outside[0]} is outside an axis of size {size}")
    values = values.astype(np.int64)
    if size >= 0:
        values = np.where(values < 0, values + size, values)
    return int(values) if isinstance(part, int) else values


def _cut(x: "Var", parts: Sequence[Part]) -> "Var":
    """Applies the slices and integers among the parts, of which there is one for each axis."""
    flipped, removed, ranges = [], [], {}
    for axis, part in enumerate(parts):
        if isinstance(part, int):
            removed.append(axis)
            ranges[axis] = part, part + 1, 1
        elif isinstance(part, slice):
            start, stop, step = part.start, part.stop, part.step or 1
            if step < 0:
                # Index i of an axis is index ~i of its mirror image, whatever the size is.
                flipped.append(axis)
                start, stop = (None if bound is None else ~bound for bound in (start, stop))
            if start is not None or stop is not None or abs(step) > 1:
                ranges[axis] = start or 0, END if stop is None else stop, abs(step)
    if flipped:
        x = ops.flip(x, axis=flipped)
    if strided := {axis: ranges.pop(axis) for axis in list(ranges) if ranges[axis][2] > 1}:
        starts, ends, steps = _columns(strided)
        x = ops.strided_slice(x, axes=list(strided), starts=starts, ends=ends, strides=steps)
    if ranges:
        starts, ends, _ = _columns(ranges)
        x = ops.slice(x, axes=list(ranges), starts=starts, ends=ends, decrease_axis=removed)
    return x


def _columns(ranges: dict[int, tuple[int, int, int]]) -> list[list[int]]:
    """The starts, the ends and the steps, in the range of an attribute."""
    return [[max(-_FAR, min(n, _FAR)) for n in ns] for ns in zip(*ranges.values(), strict=True)]


def _pick(x: "Var", arrays: dict[int, Part], place: int) -> "Var":
    """Indexes some axes by arrays, whose common shape comes at `place` in the result."""
    indices = _broadcast([_positions(x, axis, array) for axis, array in arrays.items()])
    shape = indices[0].shape
    if len(indices) == 1 and len(shape) == 1 and place in arrays:
        picked = ops.gather(x, indices[0], axis=place)
        return _with_lod(picked, indices[0]) if place == 0 else picked
    if place > 0 and min(*shape, *x.shape[place:]) > 0:
        return _pick_within_rows(x, indices, place)
    others = [axis for axis in range(x.ndim) if axis not in arrays]
    picked = ops.gather_nd(transpose(x, *arrays, *others), ops.stack(indices, axis=-1))
    order = list(range(len(shape), picked.ndim))
    order[place:place] = range(len(shape))
    return _with_lod(transpose(picked, order), x if place > 0 else indices[0])


def _pick_within_rows(x: "Var", indices: list["Var"], place: int) -> "Var":
    """Leaves the rows on the first axis throughout, so that the loop compiler sees them stay."""
    before, after = [0] * place, x.shape[place + len(indices) :]
    sizes = x.shape[place : place + len(indices)]
    count = math.prod(sizes)
    # Picking from a table of the entries' numbers checks each index against its own axis.
    numbers = ops.range(*(variable(np.array(n, np.int64)) for n in (0, count, 1)))
    chosen = ops.gather_nd(reshape(numbers, sizes), ops.stack(indices, axis=-1))
    entries = ops.reshape(x, shape=[*before, count, *after])
    picked = ops.gather(entries, reshape(chosen, -1), axis=place)
    return ops.reshape(picked, shape=[*before, *chosen.shape, *after])


def _positions(x: "Var", axis: int, array: Part) -> "Var":
    """Indices as an int64 variable, counted from the start of the axis."""
    index = cast(variable(array), "int64")
    if not is_var(array) and (array >= 0).all():
        return index
    size = x.shape[axis] if x.shape[axis] >= 0 else cast(ops.shape(x)[axis], "int64")
    return index + cast(index < 0, "int64") * size


def _broadcast(indices: list["Var"]) -> list["Var"]:
    if len(indices) == 1:
        return indices
    known = [tuple(1 if size < 0 else size for size in index.shape) for index in indices]
    try:
        np.broadcast_shapes(*known)
    except ValueError:
        shapes = " and ".join(str(index.shape) for index in indices)
        raise IndexError(f"indices of the shapes {shapes} do not broadcast") from None
    zeros = functools.reduce(operator.add, indices) * 0
    return [zeros + index for index in indices]


def _with_lod(x: "Var", like: "Var") -> "Var":
    return ops.lod_reset(x, like) if like.lod_level else x
