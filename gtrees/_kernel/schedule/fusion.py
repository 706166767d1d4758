"""Decides which values are stored. Each other value is computed by the stage that uses it."""

import collections
import math
from collections.abc import Iterable, Mapping

from ..._compile import costs
from ..graph import Block, Kind, Node, Value, is_static, walk
from .steps import Team

Sources = Mapping[Value, bool]
"""These are stored values and leaves. The flag says that an element reads only its own position."""

_FUSIBLE = (Kind.MAP, Kind.TAKE, Kind.RESHAPE, Kind.PLACE)
# Rendering a fused value takes a few of Python's frames for each node in it.
_DEEPEST = 24
_MOST_FREE_INSTRUCTIONS = 6


class Fusion:
    """A *free* value is a view or a mask, which is no dearer to compute again than to load."""

    def __init__(self, body: Block, team: Team) -> None:
        self._team = team
        self.fused: set[Value] = set()
        self._free: set[Value] = set()
        self._read_only: set[Value] = set()
        self._of_indices: dict[Value, int] = {}
        """These depend on no array in memory. Each is listed with its instructions."""
        self._updated = {node.operands[0] for node in walk(body) if node.kind is Kind.SCATTER}
        self._uses: collections.defaultdict[Value, float] = collections.defaultdict(float)
        """This counts how often a lane would compute an element, if the value were fused."""
        self._depths: collections.Counter[Value] = collections.Counter()
        self._in_each_warp: set[Value] = set()
        self._sources: dict[Value, Sources] = {}
        for node in walk(body):
            if node.kind in _FUSIBLE and node.results[0].shape:
                self._classify(node, node.results[0])
        self._decide(body)

    def _classify(self, node: Node, result: Value) -> None:
        arrays = [each for each in node.operands if each.shape]
        counts = [0 if x.made_by(Kind.IOTA) else self._of_indices.get(x, math.inf) for x in arrays]
        if (count := sum(counts) + _instructions(node)) <= _MOST_FREE_INSTRUCTIONS:
            self._of_indices[result] = int(count)
            self._free.add(result)
        if node.kind in (Kind.TAKE, Kind.RESHAPE) and arrays in ([], [node.operands[0]]):
            x, is_view = node.operands[0], node.kind is Kind.RESHAPE or is_static(node)
            if x.is_leaf or x in self._read_only:
                self._read_only.add(result)
                is_view |= result.size > self._team.small
            # A part of an array is copied out before the array is updated in place.
            if is_view and (x not in self._updated or result.size >= x.size):
                self._free.add(result)

    def _decide(self, block: Block) -> None:
        own = {result for node in block.nodes for result in node.results}
        self._use_whole(block.results, own)
        for node in reversed(block.nodes):
            for inner in node.blocks:
                self._decide(inner)
            if node.blocks:
                self._use_whole(node.operands, own)
            elif node.results:
                self._decide_node(node, node.results[0], own)

    def _use_whole(self, values: Iterable[Value], own: set[Value]) -> None:
        for value in values:
            self._uses[value] += 1 if value in self._free and value in own else math.inf

    def _decide_node(self, node: Node, result: Value, own: set[Value]) -> None:
        team, is_fused = self._team, self._is_worth_fusing(node, result)
        if is_fused:
            self.fused.add(result)
        is_in_each_warp = is_fused and result in self._in_each_warp
        if node.kind is Kind.REDUCE:
            is_in_each_warp = team.lanes > 1 and result.size <= team.small < node.operands[0].size
        for operand in node.operands:
            uses = self._uses[result] if is_fused else 1
            if node.kind in (Kind.TAKE, Kind.PLACE) and operand.size:
                uses *= max(1, team.rounds(result.size) / team.rounds(operand.size))
            self._uses[operand] += uses if operand in own else math.inf
            depth = self._depths[result] + 1 if is_fused else 0
            self._depths[operand] = max(self._depths[operand], depth)
            if is_in_each_warp:
                self._in_each_warp.add(operand)

    def _is_worth_fusing(self, node: Node, result: Value) -> bool:
        if node.kind not in _FUSIBLE or not result.shape or self._depths[result] > _DEEPEST:
            return False
        if result in self._free:
            return True
        if node.kind is Kind.TAKE:
            x = node.operands[0]
            # Its operand may be updated in place before the take's user runs.
            if not (x.is_leaf or x in self._read_only):
                return False
        is_dear = _instructions(node) > _MOST_FREE_INSTRUCTIONS
        return self._uses[result] <= 1 and not (is_dear and result in self._in_each_warp)

    def sources(self, value: Value) -> Sources:
        """Returns what a stage reads in order to use the value."""
        if value not in self.fused:
            return {value: True}
        if value not in self._sources:
            assert value.node is not None
            self._sources[value] = self.sources_of_node(value.node)
        return self._sources[value]

    def sources_of_node(self, node: Node) -> Sources:
        """A scatter's array does not count, as it is the target."""
        found: dict[Value, bool] = {}
        for position, operand in enumerate(node.operands):
            if (node.kind, position) == (Kind.SCATTER, 0):
                continue
            is_moved = (node.kind, position) in ((Kind.TAKE, 0), (Kind.PLACE, 1))
            for source, is_own in self.sources(operand).items():
                found[source] = is_own and not is_moved and found.get(source, True)
        return found

    def instructions(self, work: Node | Value) -> float:
        """Returns about how many one element takes, with all that is fused into it."""
        if isinstance(work, Node):
            operands = work.operands[work.kind is Kind.SCATTER :]
            return _instructions(work) + sum(map(self.instructions, set(operands)))
        if work in self.fused and work.node is not None:
            return self.instructions(work.node)
        is_in_memory = work.size > self._team.small or work.made_by(Kind.PARAMETER)
        return 1 if is_in_memory and not work.made_by(Kind.IOTA) else 0


def _instructions(node: Node) -> float:
    match node.kind:
        case Kind.MAP:
            return costs.instructions(node.detail, node.operands[-1].dtype)
        case Kind.REDUCE:
            return len(node.detail.combiner.block.nodes)
        case Kind.PLACE | Kind.SCATTER:
            return 2
        case _:
            return sum(start.number is None for start in node.operands[1:])
