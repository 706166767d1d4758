"""Notes what a traced call does to copies of its objects, and does the same to the real ones."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from ..._base.libraries import flax
from ..._base.types import Leaf, PyTree
from .forms import Copy


class Graph(NamedTuple):
    """How Flax puts together the objects that a call returns or rewrites."""

    definition: Any
    rewrites: bool
    """Whether the arguments have changed in more than the values of their Variables."""
    structure: Any
    """That of the result, with each object as a leaf."""
    containers: tuple[tuple[int, str], ...]
    """The object and the name of each static container that the call has left where it was."""


class ChangesContainer(Exception):
    """The function changes a list or a dictionary in place, which others may share."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Outcome:
    """What the compiled function returns."""

    result: PyTree
    """With a graph, this is the result's leaves, with None for each object, and the graph's."""
    values: tuple[PyTree, ...]
    indices: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    """Which Variable takes each value."""
    graph: Graph | None = dataclasses.field(metadata={"static": True})
    untouched: tuple[int, ...] = dataclasses.field(metadata={"static": True}, default=())
    """The positions of the kept leaves that stay in their objects."""


def observe(call: Callable[..., PyTree], copy: Copy) -> Outcome:
    """Makes the call on the copy."""
    objects = copy.objects
    variables = {i: each for i, each in enumerate(objects) if flax.is_variable(type(each))}
    old_values = {i: jax.tree.flatten(each.get_raw_value()) for i, each in variables.items()}
    old_statics, old_holdings = flax.snapshot(objects)
    old_containers = _static_containers(copy)
    result = call(*copy.args, **copy.kwargs)
    if copy.has_changed_container():
        raise ChangesContainer
    statics, holdings = flax.snapshot(objects)
    is_alike = statics == old_statics and _are_same(holdings, old_holdings)
    if not is_alike or copy.has_changed_metadata() or not copy.donors <= variables.keys():
        now = _static_containers(copy)
        left = tuple(place for place, old in old_containers.items() if now.get(place) is old)
        return _outcome(result, objects, {}, rewrites=True, containers=left)
    values = {
        i: each.get_raw_value()
        for i, each in variables.items()
        if i in copy.donors or _has_changed(each.get_raw_value(), *old_values[i])
    }
    holders = enumerate(copy.holders)
    untouched = tuple(i for i, holder in holders if holder and holder.owner not in values)
    return dataclasses.replace(_outcome(result, objects, values, False), untouched=untouched)


def rebuild(outcome: Outcome, graph: Graph, objects: tuple[Any, ...]) -> PyTree:
    """Has Flax rewrite the real objects or make new ones, and returns the call's result."""
    leaves, arrays = outcome.result
    # Flax would put copies in their place, and the user may hold the originals.
    own = [(vars(objects[i]), name, vars(objects[i])[name]) for i, name in graph.containers]
    nodes = iter(flax.merge(graph.definition, arrays, objects, graph.rewrites))
    for attributes, name, container in own:
        attributes[name] = container
    return graph.structure.unflatten([next(nodes) if leaf is None else leaf for leaf in leaves])


def _static_containers(copy: Copy) -> dict[tuple[int, str], Any]:
    unopened = set(map(id, copy.statics.values()))

    def is_static(container: Any) -> bool:
        leaves = jax.tree.leaves(container, is_leaf=flax.is_object)
        return not any(isinstance(x, jax.Array) or flax.is_object(x) for x in leaves)

    return {
        (index, name): value
        for index, each in enumerate(copy.objects)
        if not flax.is_variable(type(each))
        for name, value in vars(each).items()
        if type(value) in (list, dict, tuple) and (id(value) in unopened or is_static(value))
    }


def _outcome(
    result: PyTree,
    objects: Sequence[Any],
    values: dict[int, PyTree],
    rewrites: bool,
    containers: tuple[tuple[int, str], ...] = (),
) -> Outcome:
    leaves, structure = jax.tree.flatten(result, is_leaf=flax.is_object)
    nodes = [leaf for leaf in leaves if flax.is_object(leaf)]
    if not rewrites and _are_new_variables(nodes, objects):
        return Outcome(result, tuple(values.values()), tuple(values), None)
    definition, arrays = flax.split(nodes, objects, rewrites)
    others = [None if flax.is_object(leaf) else leaf for leaf in leaves]
    graph = Graph(definition, rewrites, structure, containers)
    return Outcome((others, arrays), tuple(values.values()), tuple(values), graph)


def _are_new_variables(nodes: Sequence[Any], objects: Sequence[Any]) -> bool:
    """Such as gradients. Nothing else refers to them, so they can be returned as pytrees."""
    is_unshared = len({*map(id, nodes), *map(id, objects)}) == len(nodes) + len(objects)
    return is_unshared and all(flax.is_variable(type(node)) for node in nodes)


def _has_changed(value: PyTree, old_leaves: Sequence[Leaf], old_structure: Any) -> bool:
    leaves, structure = jax.tree.flatten(value)
    return structure != old_structure or not _are_same(leaves, old_leaves)


def _are_same(new: Sequence[Any], old: Sequence[Any]) -> bool:
    return [*map(id, new)] == [*map(id, old)]
