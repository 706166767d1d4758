"""Finds the axes along which a region's work falls apart into independent members.

Each node *links* the axes of its values that it treats element by element, and *pins* all others.
A set of linked axes without a pin is a batch axis. Only an `any` may reduce it, as the test of a
loop under `vmap` does, and votes.py decides whether that keeps the members apart.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..graph import BOOL, Block, Kind, Node, Value, Walk, walk
from .builder import FALSE, ZERO

Axis = tuple[Value, int]


class BatchAxis(NamedTuple):
    """The axes of values that are one and the same axis of the region's loops."""

    size: int
    axes: frozenset[Axis]
    is_pinned_outside: bool
    """Whether work outside the loops mixes the members, so that only the loops could be split."""


def batch_axes(body: Block) -> list[BatchAxis]:
    """Returns the largest first."""
    links = _Links()
    links.add_block(body, is_in_loop=False)
    sets: dict[Axis, list[Axis]] = {}
    for axis in list(links.parents):
        sets.setdefault(links.root(axis), []).append(axis)
    inside, outside = ({links.root(each) for each in links.pins[x]} for x in (True, False))
    carries = {carry for node in walk(body) for carry in node.arguments}
    found = [
        BatchAxis(root[0].shape[root[1]], frozenset(axes), root in outside)
        for root, axes in sets.items()
        if root not in inside
        and len(values := {value for value, _ in axes}) == len(axes)
        and not carries.isdisjoint(values)
    ]
    return sorted((each for each in found if each.size), key=lambda each: -each.size)


def is_any(node: Node) -> bool:
    if node.kind is not Kind.REDUCE or node.results[0].dtype != BOOL:
        return False
    return node.detail.combiner.function == "or" and node.operands[1] is FALSE


class _Links:
    """Disjoint sets of axes."""

    def __init__(self) -> None:
        self.parents: dict[Axis, Axis] = {}
        self.pins: dict[bool, list[Axis]] = {True: [], False: []}
        """The key says whether the node that pins them is in a loop."""

    def root(self, axis: Axis) -> Axis:
        parents = self.parents
        while (parent := parents.setdefault(axis, axis)) != axis:
            parents[axis] = axis = parents[parent]
        return axis

    def add_block(self, block: Block, is_in_loop: bool) -> None:
        for node in block.nodes:
            self.pins[is_in_loop] += self._add(node)
            for inner in node.blocks:
                self.add_block(inner, is_in_loop or node.kind is Kind.LOOP)

    def _link(self, one: Axis, other: Axis) -> None:
        self.parents[self.root(other)] = self.root(one)

    def _link_all(self, first: Value, others: Iterable[Value]) -> None:
        """Each of the others is a scalar, or has the first one's shape."""
        for other in others:
            for axis in range(len(other.shape)):
                self._link((first, axis), (other, axis))

    def _link_some(self, one: Value, other: Value, pairs: Sequence[tuple[int, int]]) -> list[Axis]:
        """Returns the axes that are in no pair."""
        for d, e in pairs:
            self._link((one, d), (other, e))
        linked = {axis for d, e in pairs for axis in ((one, d), (other, e))}
        return [(x, d) for x in (one, other) for d in range(len(x.shape)) if (x, d) not in linked]

    def _add(self, node: Node) -> list[Axis]:
        """Links the node's axes, and returns those that it pins."""
        operands, results = node.operands, node.results
        match node.kind:
            case Kind.MAP:
                self._link_all(results[0], operands)
            case Kind.TAKE:
                (x, *starts), walked = operands, {each.axis for each in node.detail}
                self._link_all(results[0], starts)
                rest = self._link_some(x, results[0], _whole(x, results[0], node.detail, starts))
                return [(value, d) for value, d in rest if value is x or d in walked]
            case Kind.SCATTER:
                (x, update, valid, *starts), walks = operands, list(map(Walk, node.detail.axes))
                self._link_all(results[0], [x])
                self._link_all(update, [valid, *starts])
                pairs = _whole(x, update, walks, starts)
                return self._link_some(results[0], update, pairs)
            case Kind.RESHAPE:
                return self._link_some(operands[0], results[0], _kept(operands[0], results[0]))
            case Kind.PLACE:
                self._link_all(results[0], operands[:1])
                long = [d for d, span in enumerate(node.detail) if span.length > 1]
                shape, piece = results[0].shape, operands[1]
                pairs = [(d, e) for e, d in enumerate(long) if piece.shape[e] == shape[d]]
                return self._link_some(results[0], piece, pairs)
            case Kind.REDUCE:
                self._link_all(operands[0], operands[1:])
                self._link_all(results[0], results[1:])
                kept = [d for d in range(len(operands[0].shape)) if d not in node.detail.axes]
                rest = self._link_some(results[0], operands[0], list(enumerate(kept)))
                return [] if is_any(node) else rest
            case Kind.LOOP:
                alike = zip(node.arguments, operands, node.blocks[1].results, results, strict=True)
                for carry, *others in alike:
                    self._link_all(carry, others)
            case Kind.BRANCH:
                for result, *others in zip(results, *(x.results for x in node.blocks), strict=True):
                    self._link_all(result, others)
        return []


def _whole(
    x: Value, window: Value, walks: Sequence[Walk], starts: Sequence[Value]
) -> list[tuple[int, int]]:
    """Returns the pairs of axes along which the window is all of the array, in its order."""
    return [
        (d, axis)
        for d, ((axis, stride), start) in enumerate(zip(walks, starts, strict=True))
        if axis is not None and stride == 1 and start is ZERO and x.shape[d] == window.shape[axis]
    ]


def _kept(old: Value, new: Value) -> list[tuple[int, int]]:
    """Returns the pairs of axes that a reshape neither splits nor merges."""
    places = {(math.prod(new.shape[:e]), size): e for e, size in enumerate(new.shape)}
    keys = ((math.prod(old.shape[:d]), size) for d, size in enumerate(old.shape))
    return [(d, places[key]) for d, key in enumerate(keys) if key in places]
