"""The form that a region has between StableHLO and source: a few kinds of node, in nested blocks.

No value has an axis of size one, so that equal work looks equal however its shapes were spelled.
"""

import dataclasses
import enum
import math
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

Shape = tuple[int, ...]
BOOL, INDEX = np.dtype(np.bool_), np.dtype(np.int32)


class Unsupported(Exception):
    """Why a region cannot be one kernel."""

    def __init__(self, reason: str, is_in_loop: bool = False) -> None:
        super().__init__(reason)
        self.is_in_loop = is_in_loop
        """Whether the cause lies in a loop, so that less work around it would not help."""


class Kind(enum.Enum):
    """What a node does. The first five are *leaves*, which have no operands and are in no block."""

    PARAMETER = enum.auto()
    """The detail is its position."""
    CONSTANT = enum.auto()
    """The detail is its NumPy array."""
    EMPTY = enum.auto()
    """Its elements may be anything."""
    IOTA = enum.auto()
    COORDINATE = enum.auto()
    """This is the member's place along a batch axis, whose number is the detail."""
    MAP = enum.auto()
    """The detail names a function of elements. Each operand is a scalar or has the full shape."""
    TAKE = enum.auto()
    """The operands are an array and a start for each of its axes. The detail is their `Walk`s."""
    RESHAPE = enum.auto()
    PLACE = enum.auto()
    """The operands are a background and a piece. The detail has a `Span` for each axis."""
    SCATTER = enum.auto()
    """The operands are an array, an update, where it is valid, and starts. See `Scattering`."""
    REDUCE = enum.auto()
    """The operands are some arrays, and a first value for each. See `Reduction`."""
    LOOP = enum.auto()
    """The operands are the first carries. The blocks are the test and the trip."""
    BRANCH = enum.auto()
    """The first block runs if the operand is true, and the second if not."""
    CHECK = enum.auto()
    """If the operand is true, the kernel sets its flag, and its other results are meaningless."""


class Value:
    """An array. Values are compared by identity, and a block's argument has no node."""

    __slots__ = ("__weakref__", "dtype", "node", "shape", "size")

    def __init__(self, shape: Shape, dtype: np.dtype, node: "Node | None" = None) -> None:
        self.shape, self.dtype, self.node, self.size = shape, dtype, node, math.prod(shape)

    def made_by(self, kind: Kind) -> "Node | None":
        return self.node if self.node is not None and self.node.kind is kind else None

    def operands_of(self, function: str) -> Sequence["Value"]:
        """Returns the operands if the value is a map of this function, and otherwise none."""
        node = self.made_by(Kind.MAP)
        return node.operands if node and node.detail == function else ()

    @property
    def number(self) -> Any:
        """This is None unless the value is a constant scalar."""
        node = self.made_by(Kind.CONSTANT)
        return node.detail[()] if node and not self.shape else None

    @property
    def is_input(self) -> bool:
        return self.node is not None and self.node.kind in (Kind.PARAMETER, Kind.CONSTANT)

    @property
    def is_leaf(self) -> bool:
        return self.node is not None and self.node.kind in _LEAVES


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    """One operation. Its blocks may use any value from around it."""

    kind: Kind
    operands: Sequence[Value]
    detail: Any = None
    results: Sequence[Value] = ()
    blocks: Sequence["Block"] = ()
    arguments: Sequence[Value] = ()
    """A loop's carries, as both of its blocks see them."""


@dataclasses.dataclass(eq=False, slots=True)
class Block:
    """Nodes in the order in which they run."""

    nodes: list[Node]
    results: Sequence[Value]


class Walk(NamedTuple):
    """An index along one axis is its start, plus `stride` times the result's index along `axis`."""

    axis: int | None
    stride: int = 1


class Span(NamedTuple):
    """Where a piece lies along one axis of its background."""

    start: int
    length: int
    stride: int = 1


class Scattering(NamedTuple):
    """An element goes to the starts, plus its own index along the update's `axes`."""

    axes: tuple[int | None, ...]
    function: str | None
    """It combines the old element with the new. Without one the new replaces the old."""
    is_unique: bool


class Combiner(NamedTuple):
    """A function from two lists of scalars to one. Its block holds only maps."""

    arguments: tuple[Value, ...]
    block: Block

    @property
    def function(self) -> str | None:
        """This names the one map that it consists of, if it is no more than that."""
        nodes, (result, *others) = self.block.nodes, self.block.results
        if others or len(nodes) != 1 or result.node is not nodes[0]:
            return None
        return nodes[0].detail if tuple(nodes[0].operands) == self.arguments else None


class Reduction(NamedTuple):
    """How a reduction combines its elements."""

    axes: tuple[int, ...]
    combiner: Combiner
    is_shortcut: bool = False
    """Whether a library takes this `any` only to save work, so that a member may ask itself."""


class Output(NamedTuple):
    """A result of the whole region, of which each member writes its part."""

    shape: Shape
    coordinates: tuple[int | None, ...]
    """For each axis this has the number of the batch axis that it is, if it is one."""


class Region(NamedTuple):
    """What one member of a batch computes. Without batch axes there is one member."""

    body: Block
    outputs: Sequence[Output]
    batch: Shape = ()

    @property
    def members(self) -> int:
        return math.prod(self.batch)


_LEAVES = frozenset({Kind.PARAMETER, Kind.CONSTANT, Kind.EMPTY, Kind.IOTA, Kind.COORDINATE})
_constants: weakref.WeakValueDictionary[Any, Value] = weakref.WeakValueDictionary()


def squeezed(shape: Iterable[int]) -> Shape:
    return tuple(size for size in shape if size != 1)


def leaf(kind: Kind, shape: Iterable[int], dtype: np.dtype, detail: Any = None) -> Value:
    node = Node(kind, (), detail)
    node.results = [Value(squeezed(shape), dtype, node)]
    return node.results[0]


def constant(data: Any, dtype: np.dtype | None = None) -> Value:
    """Returns the same value for all equal constants."""
    array = np.asarray(data, dtype).squeeze()
    key = array.dtype, array.shape, array.tobytes()
    return _constants.get(key) or _constants.setdefault(
        key, leaf(Kind.CONSTANT, array.shape, array.dtype, array)
    )


def walk(block: Block) -> Iterator[Node]:
    """Yields each node before those that are nested in it."""
    for node in block.nodes:
        yield node
        for inner in node.blocks:
            yield from walk(inner)


def holds(block: Block, kind: Kind) -> bool:
    return any(node.kind is kind for node in walk(block))


def is_static(take: Node) -> bool:
    return all(start.number is not None for start in take.operands[1:])


def conjuncts(value: Value) -> list[Value]:
    """Returns values that are all true exactly if this one is."""
    found, waiting = [], [value]
    while waiting:
        parts = (last := waiting.pop()).operands_of("and")
        waiting += parts
        found += [] if parts else [last]
    return found


def counters(loop: Node) -> Iterator[tuple[int, int]]:
    """Yields the position and the bound of each carry that counts up by one to end the loop."""
    test, trip = loop.blocks
    for condition in conjuncts(test.results[0]):
        carry, bound = condition.operands_of("lt") or (None, None)
        if carry in loop.arguments and bound and bound.number is not None:
            position = loop.arguments.index(carry)
            old, step = trip.results[position].operands_of("add") or (None, None)
            if old is carry and step and step.number == 1 and step.dtype.kind in "iu":
                yield position, int(bound.number)


def trips(loop: Node) -> int | None:
    """Returns the number of trips, if a counter alone decides it."""
    if loop.blocks[0].results[0].operands_of("lt"):
        for position, bound in counters(loop):
            if (first := loop.operands[position].number) is not None:
                return max(bound - int(first), 0)
    return None


def prune(block: Block) -> Block:
    """Removes in place the nodes, carries and results of branches that nothing needs."""
    nodes = list(walk(block))
    causes: dict[Value | Node, Sequence[Value | Node]] = {}
    for node in nodes:
        causes |= _causes(node)
    checks = [
        x for x in nodes if x.kind is Kind.CHECK or any(holds(b, Kind.CHECK) for b in x.blocks)
    ]
    live: set[Value | Node] = set()
    waiting: list[Value | Node] = [*block.results, *checks]
    while waiting:
        if (each := waiting.pop()) not in live:
            live.add(each)
            waiting += causes.get(each, ())
    _sweep(block, live)
    return block


def _causes(node: Node) -> dict[Value | Node, Sequence[Value | Node]]:
    """Returns what the node needs to run, and what each of its values needs besides."""
    if node.kind is Kind.LOOP:
        test, trip = node.blocks
        carries = zip(node.arguments, node.operands, trip.results, strict=True)
        ends = zip(node.results, node.arguments, strict=True)
        return {
            node: test.results,
            **{carry: (first, new) for carry, first, new in carries},
            **{result: (node, carry) for result, carry in ends},
        }
    choices = zip(node.results, *(each.results for each in node.blocks), strict=True)
    return {node: node.operands, **{result: (node, *rest) for result, *rest in choices}}


def _sweep(block: Block, live: set[Value | Node]) -> None:
    block.nodes = [node for node in block.nodes if node in live]
    for node in block.nodes:
        if not node.blocks:
            continue
        is_loop = node.kind is Kind.LOOP
        kept = [i for i, x in enumerate(node.arguments if is_loop else node.results) if x in live]
        node.results = [node.results[i] for i in kept]
        if is_loop:
            node.operands = [node.operands[i] for i in kept]
            node.arguments = [node.arguments[i] for i in kept]
        for inner in node.blocks[is_loop:]:
            inner.results = [inner.results[i] for i in kept]
        for inner in node.blocks:
            _sweep(inner, live)
