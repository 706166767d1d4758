"""Builds a block again, with other values for some of its own, which simplifies it further."""

from collections.abc import Mapping, Sequence

from ..graph import Block, Kind, Node, Shape, Span, Value, prune
from .builder import Builder, Fill

VOTE = "vote"
"""This map marks a member's own share of an `any` over the batch. A copy drops the mark."""


class Copier:
    """It knows the copy of each value so far. Any other value stands for itself.

    A copier that is `shallow` passes over loops and branches, and knows nothing of their results.
    """

    def __init__(self, copies: Mapping[Value, Value] | None = None, shallow: bool = False) -> None:
        self.copies, self._is_shallow = dict(copies or {}), shallow

    def shape(self, value: Value) -> Shape:
        """Returns the shape of the value's copy, with as many axes as the value has."""
        return value.shape

    def value(self, builder: Builder, value: Value) -> Value:
        return builder.known(self.copies.get(value, value))

    def whole(self, block: Block) -> Block:
        results = self.block(builder := Builder(), block)
        return prune(Block(builder.nodes, results))

    def block(self, builder: Builder, block: Block) -> list[Value]:
        for node in block.nodes:
            if not (node.blocks and self._is_shallow):
                operands = [self.value(builder, each) for each in node.operands]
                results = self.node(builder, node, operands)
                self.copies.update(zip(node.results, results, strict=True))
        return [self.value(builder, each) for each in block.results]

    def fill(self, node: Node, number: int) -> Fill:
        """Returns what copies one of the node's blocks."""

        def fill(builder: Builder, arguments: Sequence[Value]) -> list[Value]:
            self.copies.update(zip(node.arguments, arguments, strict=True))
            return self.block(builder, node.blocks[number])

        return fill

    def node(self, builder: Builder, node: Node, operands: list[Value]) -> Sequence[Value]:
        shape = self.shape(node.results[0]) if node.results else ()
        match node.kind:
            case Kind.MAP if node.detail[0] == VOTE:
                return operands
            case Kind.MAP:
                result = builder.map(node.detail, *operands, dtype=node.results[0].dtype)
                return [builder.broadcast(result, shape)]
            case Kind.TAKE:
                source = self.shape(node.operands[0])
                return [builder.take(operands[0], source, shape, node.detail, operands[1:])]
            case Kind.RESHAPE:
                return [builder.reshape(operands[0], shape)]
            case Kind.PLACE:
                pairs = zip(node.detail, shape, strict=True)
                spans = [Span(x.start, min(x.length, size), x.stride) for x, size in pairs]
                return [builder.place(operands[0], operands[1], shape, spans)]
            case Kind.SCATTER:
                return [builder.scatter(operands, shape, self.shape(node.operands[1]), node.detail)]
            case Kind.REDUCE:
                return builder.reduce(operands, self.shape(node.operands[0]), node.detail)
            case Kind.LOOP:
                fixed = self.fixed_carries(builder, node, operands)
                return builder.loop(operands, self.fill(node, 0), self.fill(node, 1), fixed)
            case Kind.BRANCH:
                return builder.branch(operands[0], self.fill(node, 0), self.fill(node, 1))
            case _:
                builder.check(operands[0])
                return ()

    def fixed_carries(self, builder: Builder, loop: Node, firsts: Sequence[Value]) -> set[int]:
        """Returns the positions of the carries that are known never to change."""
        pairs = enumerate(zip(loop.arguments, loop.blocks[1].results, strict=True))
        return {position for position, (old, new) in pairs if old is new}


class Simplifier(Copier):
    """It also finds the carries that start as a constant and stay so, as long as the others do."""

    def fixed_carries(self, builder: Builder, loop: Node, firsts: Sequence[Value]) -> set[int]:
        passed_on = super().fixed_carries(builder, loop, firsts)
        hoped = {position for position, first in enumerate(firsts) if _is_constant(first)}
        while hoped - passed_on:
            given = {loop.arguments[i]: firsts[i] for i in hoped | passed_on}
            news = Copier(self.copies | given, shallow=True).block(Builder(builder), loop.blocks[1])
            if not (changed := {i for i in hoped if news[i] is not firsts[i]}):
                break
            hoped -= changed
        return hoped | passed_on


def _is_constant(value: Value) -> bool:
    take = value.made_by(Kind.TAKE)
    return (take.operands[0] if take else value).number is not None
