"""Puts a region's stored values into stages and buffers. It updates in place wherever it may."""

import collections
import functools
from collections.abc import Mapping, Sequence

from ..graph import Block, Kind, Node, Region, Value, trips
from . import barriers, reductions, storage
from .fusion import Fusion, Sources
from .steps import (
    Access,
    Branch,
    Buffer,
    Card,
    Check,
    Loop,
    Mode,
    Reach,
    Schedule,
    Space,
    Stage,
    Step,
    Team,
)

_CACHED = 128 << 10


def schedule(region: Region, team: Team, card: Card) -> Schedule:
    """Raises `Unsupported` if it needs too much memory."""
    scheduler, results = _Scheduler(region, team), region.body.results
    outputs = [Buffer(x.shape, x.dtype, Space.OUTPUT, number) for number, x in enumerate(results)]
    # Only an output that belongs to one member alone can be built up where it lies.
    hints = {
        result: buffer
        for result, buffer, output in zip(results, outputs, region.outputs, strict=True)
        if len({*output.coordinates} - {None}) == len(region.batch)
        and result.size > team.small
        and _is_filled_in_parts(result)
    }
    steps = _Scope(scheduler, region.body, hints, {}).steps_into(outputs)
    barriers.place(steps, team)
    return storage.assign(Schedule(region, team, steps, scheduler.buffers, 1, 0, 0), card)


def _is_filled_in_parts(value: Value) -> bool:
    if (node := value.node) is None or not node.blocks:
        return value.made_by(Kind.SCATTER) is not None
    position, blocks = node.results.index(value), node.blocks[node.kind is Kind.LOOP :]
    return any(_is_filled_in_parts(each.results[position]) for each in blocks)


class _Scheduler:
    """What all blocks of a region share."""

    def __init__(self, region: Region, team: Team) -> None:
        self.team, self.fusion = team, Fusion(region.body, team)
        self.buffers: dict[Value, Buffer] = {}
        self.reads = functools.cache(self._reads)

    def stored(self, block: Block) -> list[Node]:
        return [node for node in block.nodes if self.fusion.fused.isdisjoint(node.results)]

    def _reads(self, work: Node | Block) -> set[Value]:
        """Returns the stored values that it reads, in its own blocks too."""
        is_node = isinstance(work, Node)
        values = work.operands if is_node else work.results
        inner = map(self.reads, work.blocks if is_node else self.stored(work))
        return set().union(*map(self.fusion.sources, values), *inner)

    def new_buffer(self, like: Value) -> Buffer:
        """storage.py later moves the buffers that need not or cannot be in shared memory."""
        space = Space.REGISTERS if like.size <= self.team.small else Space.SHARED
        return Buffer(like.shape, like.dtype, space)

    def stage(self, work: Node | Value, targets: Sequence[Buffer]) -> Stage:
        fusion, team, size = self.fusion, self.team, targets[0].size
        is_private = team.lanes == 1 or targets[0].space is Space.REGISTERS
        mode = Mode.EVERY if is_private else Mode.SPREAD
        reach = writes = Reach.ANY if is_private else Reach.OWN
        instructions, group, terms = fusion.instructions(work), 1, 1
        if isinstance(work, Node) and work.kind is Kind.SCATTER:
            size, writes = work.operands[1].size, Reach.ANY
            if not is_private and (size == 1 or not work.detail.is_unique):
                mode, reach, writes = Mode.FIRST, Reach.FIRST, Reach.FIRST
        elif isinstance(work, Node) and work.kind is Kind.REDUCE:
            terms = reductions.length(work)
            group, instructions = reductions.group(work, team, instructions)
            reach = Reach.OWN if reductions.reads_own(work, team, group) else Reach.ANY
            writes = writes if group == 1 else Reach.ANY
        sources = fusion.sources_of_node(work) if isinstance(work, Node) else fusion.sources(work)
        accesses = [Access(each, writes, True) for each in targets] + [
            Access(self.buffers[x], reach if is_own or reach is Reach.FIRST else Reach.ANY)
            for x, is_own in sources.items()
            if x in self.buffers
        ]
        inputs = (x for x in sources if x.is_input and x.size * x.dtype.itemsize > _CACHED)
        streamed = sum(min(x.size, size * terms) * x.dtype.itemsize for x in inputs)
        return Stage(work, targets, size, mode, accesses, instructions, streamed, group)


class _Scope:
    """The scheduling of one block.

    It may overwrite only the values that it *holds*, and only after their last use. `hints` name
    the buffers in which its results are wanted, so that they need not be copied there.
    """

    def __init__(
        self,
        scheduler: _Scheduler,
        block: Block,
        hints: Mapping[Value, Buffer],
        held: Mapping[Buffer, Value],
    ) -> None:
        self._scheduler, self._block, self._buffers = scheduler, block, scheduler.buffers
        self._nodes, self._hints, self._held = scheduler.stored(block), dict(hints), dict(held)
        self._last_uses = {
            x: i for i, node in enumerate(self._nodes) for x in scheduler.reads(node)
        }
        for result in block.results:
            self._last_uses |= dict.fromkeys(scheduler.fusion.sources(result), len(self._nodes))
        for node in reversed(self._nodes):
            if node.kind in (Kind.SCATTER, Kind.LOOP):
                pairs = zip(node.operands, node.results, strict=False)
                self._hints |= {old: self._hints[new] for old, new in pairs if new in self._hints}
        self._steps: list[Step] = []
        self._now = 0

    def steps(self) -> list[Step]:
        for position, node in enumerate(self._nodes):
            self._now = position
            match node.kind:
                case Kind.CHECK:
                    self._steps.append(Check(node.operands[0]))
                case Kind.SCATTER:
                    self._scatter(node)
                case Kind.LOOP:
                    self._loop(node)
                case Kind.BRANCH:
                    self._branch(node)
                case _:
                    self._compute(node)
        return self._steps

    def steps_into(self, targets: Sequence[Buffer]) -> list[Step]:
        """The results go to the targets as if all at once, since one may lie in another's."""
        self.steps()
        pairs = zip(targets, self._block.results, strict=True)
        moves = {target: x for target, x in pairs if self._buffers.get(x) is not target}
        while moves:
            readers = collections.Counter(
                self._buffers.get(source)
                for target, value in moves.items()
                for source, is_own in self._scheduler.fusion.sources(value).items()
                if not (is_own and self._buffers.get(source) is target)
            )
            if not (ready := [target for target in moves if not readers[target]]):
                target, value = next(x for x in moves.items() if self._is_in_the_way(x[1], moves))
                moves[target] = saved = Value(value.shape, value.dtype)
                self._buffers[saved] = self._copy(value, self._scheduler.new_buffer(value))
            for target in ready:
                self._copy(moves.pop(target), target)
        return self._steps

    def _is_in_the_way(self, value: Value, moves: Mapping[Buffer, Value]) -> bool:
        return any(self._buffers.get(x) in moves for x in self._scheduler.fusion.sources(value))

    def _copy(self, value: Value, target: Buffer) -> Buffer:
        # Lanes must agree even on what is undefined, or they could take different ways.
        if value.size and (target.space is Space.REGISTERS or not value.made_by(Kind.EMPTY)):
            self._steps.append(self._scheduler.stage(value, [target]))
        return target

    def _hold(self, value: Value, buffer: Buffer) -> Buffer:
        self._buffers[value], self._held[buffer] = buffer, value
        return buffer

    def _ends_here(self, value: Value) -> bool:
        """Returns whether the value is held, and no later node or result uses it."""
        is_held = value in self._buffers and self._held.get(self._buffers[value]) is value
        return is_held and self._last_uses.get(value, -1) <= self._now

    def _buffer_for(self, value: Value, sources: Sources | None = None) -> Buffer:
        """The hinted buffer may still be read by this very node, if its `sources` allow that."""
        if (hint := self._hints.get(value)) is not None:
            old = self._held.get(hint)
            if old is None or self._last_uses.get(old, -1) < self._now:
                return self._hold(value, hint)
            if self._ends_here(old) and sources and sources.get(old):
                return self._hold(value, hint)
        return self._hold(value, self._scheduler.new_buffer(value))

    def _compute(self, node: Node) -> None:
        sources = None if node.kind is Kind.REDUCE else self._scheduler.fusion.sources_of_node(node)
        targets = [self._buffer_for(each, sources) for each in node.results]
        self._steps.append(self._scheduler.stage(node, targets))

    def _successor(self, old: Value, new: Value, is_still_read: bool) -> Buffer:
        """Returns a buffer for `new` that starts with the elements of `old`."""
        if self._ends_here(old) and not is_still_read:
            return self._hold(new, self._buffers[old])
        return self._copy(old, self._buffer_for(new))

    def _scatter(self, node: Node) -> None:
        x, sources = node.operands[0], self._scheduler.fusion.sources_of_node(node)
        target = self._successor(x, node.results[0], x in sources)
        self._steps.append(self._scheduler.stage(node, [target]))

    def _loop(self, node: Node) -> None:
        scheduler, (test, trip) = self._scheduler, node.blocks
        read = scheduler.reads(test) | scheduler.reads(trip)
        # A carry holds on to its buffer from here on, though nothing may use its last value.
        self._last_uses |= {x: self._last_uses.get(x, self._now) for x in node.results}
        pairs = zip(node.operands, node.results, strict=True)
        targets = [self._successor(first, last, first in read) for first, last in pairs]
        self._buffers.update(zip(node.arguments, targets, strict=True))
        hints = dict(zip(trip.results, targets, strict=True))
        scope = _Scope(scheduler, trip, hints, dict(zip(targets, node.arguments, strict=True)))
        testing = _Scope(scheduler, test, {}, {}).steps()
        self._steps.append(Loop(testing, test.results[0], scope.steps_into(targets), trips(node)))

    def _branch(self, node: Node) -> None:
        ending = {self._buffers[x]: x for x in self._scheduler.reads(node) if self._ends_here(x)}
        targets: list[Buffer] = []
        for position, result in enumerate(node.results):
            origins = (self._origin(each.results[position]) for each in node.blocks)
            choices = [*map(self._buffers.get, origins), self._hints.get(result)]
            reused = next((x for x in choices if x in ending and x not in targets), None)
            targets.append(self._hold(result, reused) if reused else self._buffer_for(result))
        sides = (
            _Scope(self._scheduler, each, dict(zip(each.results, targets, strict=True)), ending)
            for each in node.blocks
        )
        self._steps.append(Branch(node.operands[0], *(each.steps_into(targets) for each in sides)))

    def _origin(self, value: Value) -> Value:
        """Returns the value from outside a branch that its scatters and loops make this one of."""
        while value not in self._buffers and (node := value.node) is not None:
            if node.kind not in (Kind.SCATTER, Kind.LOOP):
                break
            value = node.operands[node.results.index(value)]
        return value
