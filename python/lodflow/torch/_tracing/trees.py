"""Nested tuples, named tuples, lists and dicts, in which None is an empty branch."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Size, Tensor
from torch.nn.utils.rnn import PackedSequence

# A hashable outline of a tree: LEAF, None, or a type with its keys and their structures.
Structure = Any
LEAF = "leaf"


def flatten(tree: Any, leaves: list[Any]) -> Structure:
    """Appends the tree's leaves to `leaves`."""
    if type(tree) is not Tensor:
        if tree is None:
            return None
        if isinstance(tree, dict):
            return type(tree), tuple(tree), tuple([flatten(x, leaves) for x in tree.values()])
        if isinstance(tree, tuple | list) and not isinstance(tree, PackedSequence | Size):
            return type(tree), None, tuple([flatten(x, leaves) for x in tree])
    leaves.append(tree)
    return LEAF


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    return _built(structure, iter(leaves))


def _built(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is LEAF:
        return next(leaves)
    if structure is None:
        return None
    kind, keys, parts = structure
    items = [_built(part, leaves) for part in parts]
    if keys is not None:
        tree = kind()
        tree.update(zip(keys, items, strict=True))
        return tree
    return kind(*items) if hasattr(kind, "_fields") else kind(items)


def leaves_of(tree: Any) -> list[Any]:
    leaves: list[Any] = []
    flatten(tree, leaves)
    return leaves


def tensors_of(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves_of(tree) if isinstance(leaf, Tensor)]


def mapped(function: Any, tree: Any) -> Any:
    """The tree with `function` applied to each of its tensors."""
    leaves: list[Any] = []
    structure = flatten(tree, leaves)
    return unflatten(structure, [function(x) if isinstance(x, Tensor) else x for x in leaves])


def overwritten(container: Any, contents: Any) -> Any:
    """The same list or dict, with the other's items."""
    if isinstance(container, dict):
        container.update(contents)
    else:
        container[:] = contents
    return container


def paths(structure: Structure) -> list[tuple[Any, ...]]:
    """The keys that lead to each leaf. A list and a tuple of the same leaves have equal paths."""
    if structure is None or structure is LEAF:
        return [] if structure is None else [()]
    _, keys, parts = structure
    pairs = zip(range(len(parts)) if keys is None else keys, parts, strict=True)
    return [(key, *path) for key, part in pairs for path in paths(part)]
