"""Tells whether a pytree can be built again, later, from its leaves and an equal structure."""

import operator
import types
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from .._base.types import Leaf
from . import lists

_LIBRARIES = ("equinox.", "flax.", "gtrees.", "jax.", "jaxlib.")


def node_data(structure: Any) -> Iterator[Any]:
    """Yields the class and the metadata of each node of a pytree that is not built in."""
    waiting = [structure]
    while waiting:
        waiting += (node := waiting.pop()).children()
        if (found := node.node_data()) and found[0] not in (tuple, list, dict, type(None)):
            yield found


def keeps_leaves(tree: Any, leaves: Sequence[Leaf]) -> bool:
    """Takes a tree that was built of the leaves. A constructor may have computed others."""
    again = jax.tree.leaves(tree)
    return len(again) == len(leaves) and all(map(operator.is_, again, leaves))


def objects_in(tree: Any, structure: Any) -> list[Any]:
    """Returns the objects in a tree's metadata for which an equal one may not do.

    It leaves out those that a rule only makes as it takes the tree apart.
    """
    if not (found := list(_objects(tuple(node_data(structure))))):
        return []
    again = list(_objects(tuple(node_data(jax.tree.structure(tree)))))
    addresses = set(map(id, again))
    return [each for each in found if id(each) in addresses]


def _objects(data: Any) -> Iterator[Any]:
    kind = type(data)
    if kind in (tuple, list, dict):
        for each in data.values() if kind is dict else data:
            yield from _objects(each)
    is_plain = kind in (tuple, types.FunctionType, types.MethodType) or issubclass(kind, type)
    if not (is_plain or lists.is_constant(data) or kind.__module__.startswith(_LIBRARIES)):
        yield data
