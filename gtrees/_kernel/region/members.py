"""Turns a region into the work of one member of its batch, by giving each batch axis size one."""

from collections.abc import Sequence

from ..graph import BOOL, INDEX, Kind, Node, Output, Region, Shape, Value, Walk, leaf
from . import votes
from .axes import BatchAxis, is_any
from .builder import ZERO, Builder
from .copier import VOTE, Copier, Simplifier


def split(region: Region, batch: Sequence[BatchAxis]) -> Region:
    """Raises `Unsupported` if the members would depend on each other."""
    splitter = _Splitter(batch)
    body = Simplifier().whole(votes.settle(splitter.whole(region.body)))
    outputs = [Output(each.shape, splitter.numbers(each)) for each in region.body.results]
    return Region(body, outputs, tuple(each.size for each in batch))


class _Splitter(Copier):
    """A member reads its own part of each leaf."""

    def __init__(self, batch: Sequence[BatchAxis]) -> None:
        super().__init__()
        self._numbers = {axis: number for number, each in enumerate(batch) for axis in each.axes}
        self._coordinates = [leaf(Kind.COORDINATE, (), INDEX, i) for i in range(len(batch))]

    def numbers(self, value: Value) -> tuple[int | None, ...]:
        """Returns which batch axis each of the value's axes is, if any."""
        return tuple(self._numbers.get((value, d)) for d in range(len(value.shape)))

    def shape(self, value: Value) -> Shape:
        return tuple(1 if (value, d) in self._numbers else n for d, n in enumerate(value.shape))

    def value(self, builder: Builder, value: Value) -> Value:
        if not value.is_leaf or not value.shape:
            return super().value(builder, value)
        starts = [ZERO if x is None else self._coordinates[x] for x in self.numbers(value)]
        walks = list(map(Walk, range(len(starts))))
        return builder.take(value, value.shape, self.shape(value), walks, starts)

    def node(self, builder: Builder, node: Node, operands: list[Value]) -> Sequence[Value]:
        results = super().node(builder, node, operands)
        if not is_any(node) or node.detail.is_shortcut or results[0].number is not None:
            return results
        voters = {self.numbers(node.operands[0])[axis] for axis in node.detail.axes} - {None}
        if not voters:
            return results
        return builder.add(Kind.MAP, results, (VOTE, frozenset(voters)), results[0].shape, BOOL)
