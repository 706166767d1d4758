"""Unrolls the short loops over small arrays, such as a Runge-Kutta step's over its stages.

Their indices then become constants, so that their arrays stay in registers and their tables fold.
"""

import functools
from collections.abc import Sequence

from ..graph import Kind, Node, Region, Value, constant, counters, walk
from . import folding
from .builder import TRUE, Builder
from .copier import Copier

_MOST_TRIPS = 8
_MOST_NODES = 640
_MOST_ELEMENTS = 64


def unrolled(region: Region) -> Region:
    if not any(node.kind is Kind.LOOP and _counter(node) for node in walk(region.body)):
        return region
    return region._replace(body=_Unroller().whole(region.body))


def _counter(loop: Node) -> tuple[int, range] | None:
    """Returns the position of a counter and the values that it may take, if they are few."""
    nodes = [node for each in loop.blocks for node in walk(each)]
    sizes = (each.size for node in nodes for each in (*node.operands, *node.results))
    is_flat = not any(node.blocks or node.kind is Kind.CHECK for node in nodes)
    if not is_flat or max(sizes, default=0) > _MOST_ELEMENTS:
        return None
    found = (
        (position, range(folding.bounds(loop.operands[position])[0], bound))
        for position, bound in counters(loop)
    )
    most = min(_MOST_TRIPS, _MOST_NODES // max(len(nodes), 1))
    short = [each for each in found if each[1].stop - each[1].start <= most]
    # One whose start is not known would leave the others' values open, but not the other way round.
    return max(short, key=lambda each: loop.operands[each[0]].number is None, default=None)


class _Unroller(Copier):
    """Each trip becomes a branch, and most of their conditions fold."""

    def node(self, builder: Builder, node: Node, operands: list[Value]) -> Sequence[Value]:
        if node.kind is not Kind.LOOP or (counter := _counter(node)) is None:
            return super().node(builder, node, operands)
        (position, counts), carries, goes_on = counter, operands, TRUE
        for count in (constant(each, operands[position].dtype) for each in counts):
            has_begun = builder.map("le", operands[position], count)
            given = [count if i == position else each for i, each in enumerate(carries)]
            (wants_to,) = self.fill(node, 0)(builder, given)
            goes_on = builder.map("and", goes_on, builder.map("select", has_begun, wants_to, TRUE))
            trip = functools.partial(self._trip, node, given)
            is_made = builder.map("and", has_begun, goes_on)
            carries = builder.branch(is_made, trip, lambda *_, kept=carries: kept)
        return carries

    def _trip(
        self, loop: Node, carries: Sequence[Value], builder: Builder, _: Sequence[Value]
    ) -> Sequence[Value]:
        return self.fill(loop, 1)(builder, carries)
