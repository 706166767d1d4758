"""Makes nodes. It folds constants, and makes nothing twice.

The shapes that its methods take may have axes of size one, which it drops.
"""

import functools
import math
from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any

import numpy as np

from ..graph import (
    BOOL,
    INDEX,
    Block,
    Combiner,
    Kind,
    Node,
    Reduction,
    Scattering,
    Shape,
    Span,
    Value,
    Walk,
    conjuncts,
    constant,
    is_static,
    leaf,
    squeezed,
)
from . import folding

Fill = Callable[["Builder", Sequence[Value]], Sequence[Value]]
"""It takes a block's builder and its arguments, adds its nodes, and returns its results."""

ZERO, TRUE, FALSE = constant(0, INDEX), constant(True), constant(False)
_PREDICATES = frozenset({"eq", "ne", "lt", "le", "gt", "ge", "is_finite"})


class Builder:
    """The nodes of one block. It knows those of the blocks around it too."""

    def __init__(self, outer: "Builder | None" = None) -> None:
        self.nodes: list[Node] = []
        self._made: dict[Hashable, Sequence[Value]] = dict(outer._made) if outer else {}
        self._facts: dict[Value, Value] = dict(outer._facts) if outer else {}

    def assume(self, condition: Value, truth: bool) -> None:
        """Has all that is built from now on take a scalar for true or for false."""
        for each in (condition, *conjuncts(condition)) if truth else (condition,):
            if each.number is None:
                self._facts[each] = constant(truth)

    def known(self, value: Value) -> Value:
        return self._facts.get(value, value)

    def add(
        self, kind: Kind, operands: Sequence[Value], detail: Any, shape: Shape, *dtypes: np.dtype
    ) -> Sequence[Value]:
        """Adds a node as it is, unless there is an equal one."""
        key = kind, *operands, detail, shape, dtypes
        if key not in self._made:
            node = Node(kind, operands, detail)
            node.results = self._made[key] = [Value(shape, each, node) for each in dtypes]
            self.nodes.append(node)
        return self._made[key]

    def map(self, function: str, *operands: Value, dtype: np.dtype | None = None) -> Value:
        shape = max((each.shape for each in operands), key=len)
        dtype = dtype or (BOOL if function in _PREDICATES else operands[-1].dtype)
        if 0 in shape:
            return leaf(Kind.EMPTY, shape, dtype)
        operands = tuple(self.known(_unbroadcast(each)) for each in operands)
        result = folding.computed(function, operands, dtype)
        result = result or folding.shortened(function, operands, dtype)
        if result is None:
            own = max((each.shape for each in operands), key=len)
            (result,) = self.add(Kind.MAP, operands, function, own, dtype)
        return self.broadcast(self.known(result), shape)

    def convert(self, value: Value, dtype: np.dtype) -> Value:
        return self.map("convert", value, dtype=dtype)

    def broadcast(self, value: Value, shape: Shape) -> Value:
        """Takes a scalar, or a value that already has the shape."""
        return value if value.shape else self.take(value, (), shape, (), ())

    def spread(self, value: Value, source: Shape, shape: Shape, axes: Sequence[int]) -> Value:
        """Puts each axis of the value at its place in `axes`, and repeats it along the others."""
        return self.take(value, source, shape, list(map(Walk, axes)), [ZERO] * len(source))

    def iota(self, shape: Shape, axis: int) -> Value:
        length = shape[axis]
        if (key := (Kind.IOTA, length)) not in self._made:
            self._made[key] = [leaf(Kind.IOTA, [length], INDEX) if length > 1 else ZERO]
        return self.spread(self._made[key][0], (length,), shape, [axis])

    def take(
        self, x: Value, source: Shape, shape: Shape, walks: Sequence[Walk], starts: Sequence[Value]
    ) -> Value:
        """The starts are scalars or have the result's shape. They must keep all reads in range."""
        if 0 in shape or x.made_by(Kind.EMPTY):
            return leaf(Kind.EMPTY, shape, x.dtype)
        kept, axes = [d for d, size in enumerate(source) if size != 1], _renumbered(shape)
        walks = [_walk(axes.get(walks[d].axis), walks[d].stride) for d in kept]
        starts, shape = [_unbroadcast(starts[d]) for d in kept], squeezed(shape)
        if (inner := x.made_by(Kind.TAKE)) and is_static(inner):
            x, walks, starts = self._through(inner, walks, starts)
        if all(each.number is not None for each in starts):
            is_in_order = walks == list(map(Walk, range(len(shape))))
            if x.shape == shape and is_in_order:
                return x
            if (table := x.made_by(Kind.CONSTANT)) and x.shape and math.prod(shape) <= x.size:
                return constant(_taken(table.detail, shape, walks, starts))
            if (place := x.made_by(Kind.PLACE)) and not shape:
                return self._element_of(place, [int(each.number) for each in starts])
        if x.made_by(Kind.IOTA) and walks[0].axis is None:
            return self.broadcast(starts[0], shape)
        return self.add(Kind.TAKE, (x, *starts), tuple(walks), shape, x.dtype)[0]

    def _through(
        self, inner: Node, walks: Sequence[Walk], starts: Sequence[Value]
    ) -> tuple[Value, list[Walk], list[Value]]:
        """Returns what reads straight from the operand of a static take."""
        new_walks, new_starts = [], []
        for (axis, stride), start in zip(inner.detail, inner.operands[1:], strict=True):
            if axis is not None:
                further = self.map("multiply", starts[axis], constant(stride, INDEX))
                start = self.map("add", further, start)
                axis, stride = walks[axis].axis, stride * walks[axis].stride
            new_walks.append(_walk(axis, stride))
            new_starts.append(start)
        return inner.operands[0], new_walks, new_starts

    def _element_of(self, place: Node, index: Sequence[int]) -> Value:
        x, pairs = place.operands[0], list(zip(index, place.detail, strict=True))
        if all(i in range(start, start + n * by, by) for i, (start, n, by) in pairs):
            x, index = (
                place.operands[1],
                [(i - start) // by for i, (start, n, by) in pairs if n > 1],
            )
        starts = [constant(i, INDEX) for i in index]
        return self.take(x, x.shape, (), [Walk(None)] * len(index), starts)

    def reshape(self, x: Value, shape: Shape) -> Value:
        x, shape = (inner.operands[0] if (inner := x.made_by(Kind.RESHAPE)) else x), squeezed(shape)
        if x.shape == shape:
            return x
        if 0 in shape or x.made_by(Kind.EMPTY):
            return leaf(Kind.EMPTY, shape, x.dtype)
        if table := x.made_by(Kind.CONSTANT):
            return constant(table.detail.reshape(shape))
        if not _unbroadcast(x).shape:
            return self.broadcast(_unbroadcast(x), shape)
        return self.add(Kind.RESHAPE, (x,), None, shape, x.dtype)[0]

    def place(self, background: Value, piece: Value, shape: Shape, spans: Sequence[Span]) -> Value:
        if piece.size in (0, background.size):
            return piece if piece.size else background
        spans = tuple(span for span, size in zip(spans, shape, strict=True) if size != 1)
        return self.add(Kind.PLACE, (background, piece), spans, background.shape, piece.dtype)[0]

    def scatter(
        self, operands: Sequence[Value], shape: Shape, of_update: Shape, how: Scattering
    ) -> Value:
        x, update, valid, *starts = operands
        kept, numbers = [d for d, size in enumerate(shape) if size != 1], _renumbered(of_update)
        axes = tuple(numbers.get(how.axes[d]) for d in kept)
        valid, starts = self.known(_unbroadcast(valid)), [_unbroadcast(starts[d]) for d in kept]
        if not x.size or not update.size or valid is FALSE:
            return x
        if x.shape == update.shape and axes == tuple(range(len(axes))):
            new = self.map(how.function, x, update) if how.function else update
            return self.map("select", valid, new, x)
        read = None if how.function else update.made_by(Kind.TAKE)
        if read and (*read.operands, *read.detail) == (x, *starts, *map(Walk, axes)):
            return x
        is_one_window = not any(each.shape for each in starts) and set(numbers.values()) <= {*axes}
        how = Scattering(axes, how.function, how.is_unique or is_one_window)
        return self.add(Kind.SCATTER, (x, update, valid, *starts), how, x.shape, x.dtype)[0]

    def reduce(self, operands: Sequence[Value], source: Shape, how: Reduction) -> Sequence[Value]:
        arrays, firsts = operands[: len(operands) // 2], operands[len(operands) // 2 :]
        shape = squeezed(size for d, size in enumerate(source) if d not in how.axes)
        if 0 in source:
            return [self.broadcast(each, shape) for each in firsts]
        numbers = _renumbered(source)
        if not (axes := tuple(sorted(numbers[d] for d in how.axes if d in numbers))):
            return [self.broadcast(x, shape) for x in self.combine(how.combiner, *firsts, *arrays)]
        dtypes = [each.dtype for each in firsts]
        return self.add(Kind.REDUCE, operands, how._replace(axes=axes), shape, *dtypes)

    def combine(self, combiner: Combiner, *operands: Value) -> list[Value]:
        """Applies a function of scalars to each element of the operands."""
        values = dict(zip(combiner.arguments, operands, strict=True))
        for node in combiner.block.nodes:
            (result,), inputs = node.results, (values.get(x, x) for x in node.operands)
            values[result] = self.map(node.detail, *inputs, dtype=result.dtype)
        return [values.get(each, each) for each in combiner.block.results]

    def check(self, has_failed: Value) -> None:
        if self.known(has_failed) is not FALSE:
            self.add(Kind.CHECK, (has_failed,), None, ())

    def loop(
        self, firsts: Sequence[Value], test: Fill, trip: Fill, fixed: Container[int] = ()
    ) -> list[Value]:
        """The carries at the positions `fixed` are known to keep their first values."""
        moving = [i for i, each in enumerate(firsts) if i not in fixed and each.size]
        carries = [Value(x.shape, x.dtype) if i in moving else x for i, x in enumerate(firsts)]
        blocks = self._block(test, carries), self._block(trip, carries)
        news, results = blocks[1].results, list(firsts)
        blocks[1].results = [news[i] for i in moving]
        node = Node(Kind.LOOP, [firsts[i] for i in moving], blocks=blocks)
        node.arguments = [carries[i] for i in moving]
        node.results = [Value(each.shape, each.dtype, node) for each in node.arguments]
        self.nodes.append(node)
        for i, result in zip(moving, node.results, strict=True):
            if news[i] is not carries[i] and blocks[0].results[0] is not FALSE:
                results[i] = result
        return results

    def branch(self, condition: Value, if_true: Fill, if_false: Fill) -> Sequence[Value]:
        if (truth := self.known(condition).number) is not None:
            return (if_true if truth else if_false)(self, ())
        blocks = self._block(if_true, ()), self._block(if_false, ())
        node = Node(Kind.BRANCH, (condition,), blocks=blocks)
        node.results = [Value(each.shape, each.dtype, node) for each in blocks[0].results]
        self.nodes.append(node)
        choices = zip(node.results, blocks[0].results, blocks[1].results, strict=True)
        return [one if one is other or not one.size else new for new, one, other in choices]

    def _block(self, fill: Fill, arguments: Sequence[Value]) -> Block:
        results = fill(inner := Builder(self), arguments)
        return Block(inner.nodes, results)


@functools.cache
def combiner_of(function: str, dtype: np.dtype) -> Combiner:
    builder, arguments = Builder(), (Value((), dtype), Value((), dtype))
    return Combiner(arguments, Block(builder.nodes, [builder.map(function, *arguments)]))


def _unbroadcast(value: Value) -> Value:
    """Returns the scalar that fills the value, if there is one, and otherwise the value."""
    take = value.made_by(Kind.TAKE)
    return take.operands[0] if take and not take.detail else value


def _renumbered(shape: Shape) -> dict[int | None, int]:
    """Returns the number that each axis has once those of size one are gone."""
    kept = (axis for axis, size in enumerate(shape) if size != 1)
    return {axis: number for number, axis in enumerate(kept)}


def _walk(axis: int | None, stride: int) -> Walk:
    return Walk(axis, 1 if axis is None else stride)


def _taken(
    table: np.ndarray, shape: Shape, walks: Sequence[Walk], starts: Sequence[Value]
) -> np.ndarray:
    grid = np.indices(shape, sparse=True)
    index = tuple(
        int(start.number) + (0 if axis is None else stride * grid[axis])
        for (axis, stride), start in zip(walks, starts, strict=True)
    )
    return np.broadcast_to(table[index], shape)
